"""Generates abstract images with the statistics of photos, on which ranges are calibrated."""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 448
SHAPE_COUNT = 1500


def iter_synthetic_images(count: int, seed: int = 0) -> Iterator[Image.Image]:
    """Yield `count` images of overlapping shapes of all sizes (the dead leaves model)."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        pixels = cv2.GaussianBlur(_draw_shapes(random), (0, 0), random.uniform(0.3, 1.5))
        pixels = pixels * (1 + _create_noise(random, 1)) + 128 * _create_noise(random, 3) / 3
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _draw_shapes(random: np.random.Generator) -> NDArray[np.uint8]:
    """Return ellipses and rectangles whose colours share a random tint and contrast."""
    count = int(SHAPE_COUNT ** random.uniform(0.4, 1))
    greys = random.normal(random.uniform(50, 200), random.uniform(25, 80), (count, 1))
    tints = random.normal(random.normal(0, 20, 3), random.uniform(2, 35), (count, 3))
    pixels = np.empty((SIDE, SIDE, 3), np.uint8)
    pixels[:] = (greys + tints)[0].clip(0, 255)
    for index, colour in enumerate((greys + tints).clip(0, 255).tolist()):
        sides = SIDE * 1.2 / np.sqrt(index + 1) * random.uniform(0.1, 1, 2) ** 2
        angle = float(random.choice([0, random.uniform(0, 180)]))
        box = random.uniform(0, SIDE, 2).tolist(), sides.tolist(), angle
        if index % 2:
            cv2.ellipse(pixels, box, colour, cv2.FILLED)
        else:
            cv2.fillConvexPoly(pixels, cv2.boxPoints(box).astype(np.int32), colour)
    return pixels


def _create_noise(random: np.random.Generator, channel_count: int) -> NDArray[np.float32]:
    """Return shading and texture: noise at every scale, whose strength varies over the image."""

    def create_layer(side: int) -> NDArray[np.float32]:
        values = random.standard_normal((side, side, channel_count), np.float32)
        resized = cv2.resize(values, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
        return np.asarray(resized, np.float32).reshape(SIDE, SIDE, -1)

    shading = sum(create_layer(side) * random.uniform(0, 0.12) for side in (3, 7, 14))
    texture = sum(create_layer(side) * random.uniform(0, 0.12) for side in (28, 56, 112, 224))
    return np.asarray(shading + texture * create_layer(4).clip(0), np.float32)
