"""Augmentations that imitate other cameras, lighting and framing.

Labelled datasets are narrow: one camera, soft light, people at one distance. Photos on the web are
closer, more saturated, and more harshly or dimly lit.
"""

import math

import cv2
import numpy as np
from numpy.random import Generator

from figleaf.media.pixels import SIDE, reduce_image
from figleaf.training import synthesis
from figleaf.training.edits import sample_log_uniform
from figleaf.training.skin.dataset import LabelledImage


def augment_photometry(image: LabelledImage, rng: Generator) -> LabelledImage:
    """Randomize the contrast, saturation, exposure, white balance, noise and codec of `image`."""
    values = image.pixels.astype(np.float32) / 255
    grey = np.asarray(cv2.transform(values, np.full((1, 3), 1 / 3))) + 0.05
    surround = cv2.blur(grey, (2 * int(rng.integers(1, 10)) + 1,) * 2)
    values *= ((grey / surround) ** rng.uniform(0, 1))[..., None]

    saturation = math.exp(rng.normal(0.08, 0.25))
    mixed = cv2.transform(values, saturation * np.eye(3) + (1 - saturation) / 3)
    toned = cv2.pow(np.maximum(mixed, 1e-4), math.exp(rng.normal(0.05, 0.2)))
    # Mostly darker, as indoors, since brightening only clips the highlights.
    gains = np.exp(rng.normal(-0.17, 0.35) + rng.normal(0, 0.05, 3))
    pixels = np.asarray(cv2.convertScaleAbs(cv2.transform(toned, np.diag(255 * gains))), np.uint8)
    if rng.random() < 0.3:
        pixels = synthesis.add_noise(pixels, rng.uniform(0, 3), rng)
    codec = rng.random()
    if codec > 0.92:
        pixels = synthesis.quantize_gif(pixels, rng)
    elif codec < 0.5:
        pixels = synthesis.compress_jpeg(pixels, int(rng.integers(60, 96)))
    return LabelledImage(pixels, image.skin)


def add_backdrop(image: LabelledImage, rng: Generator) -> LabelledImage:
    """Cover one side or all of `image` with a wall or gradient, which street photos rarely show."""
    height, width = image.skin.shape
    y, x = np.ogrid[:height, :width]
    angle = rng.uniform(0, 2 * math.pi)
    projection = (x / width - 0.5) * math.cos(angle) + (y / height - 0.5) * math.sin(angle)
    hidden = projection > rng.uniform(-0.8, 0.2)
    draw_surface = synthesis.draw_wall if rng.random() < 0.6 else synthesis.draw_gradient
    pixels = np.where(hidden[..., None], draw_surface(height, width, rng), image.pixels)
    return LabelledImage(pixels, image.skin & ~hidden)


def crop_close_up(detail: LabelledImage, rng: Generator) -> LabelledImage:
    """Return a random crop of `detail`, usually of a large skin area, enlarged up to 3 times."""
    height, width = detail.skin.shape
    radius = max(round(max(height, width) * sample_log_uniform(0.05, 0.6, rng) / 2), 8)
    density = cv2.blur(detail.skin[::4, ::4].astype(np.float64), (5, 5)).clip(0) ** 3
    if not density.any() or rng.random() < 0.3:
        density[:] = 1
    centre = rng.choice(density.size, p=density.ravel() / density.sum())
    y, x = (4 * index for index in divmod(int(centre), density.shape[1]))
    window = np.s_[max(y - radius, 0) : y + radius, max(x - radius, 0) : x + radius]

    pixels = detail.pixels[window]
    zoom = min(sample_log_uniform(1, 3, rng), SIDE / max(pixels.shape[:2]))
    if zoom > 1:
        enlarged = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        pixels = np.asarray(enlarged, np.uint8)
    return LabelledImage.from_mask(np.ascontiguousarray(reduce_image(pixels)), detail.skin[window])
