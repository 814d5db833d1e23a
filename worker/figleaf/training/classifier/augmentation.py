"""Augmented copies of images, and synthetic skin maps of figures (silhouettes).

A silhouette exists only as a grey map in memory, never as an image.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from figleaf.media.pixels import SIDE, Rgb, SkinMap
from figleaf.training import synthesis
from figleaf.training.datasets import CLOTHES, SKIN, PartLabels


def augment_image(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` with a random crop, orientation, size, exposure, noise and compression.

    These are the properties that a classifier must not learn.
    """
    pixels = _crop_randomly(pixels, rng)
    if rng.random() < 0.5:
        pixels = pixels[:, ::-1]
    if rng.random() < 0.2:
        pixels = np.rot90(pixels, int(rng.choice([1, 3])))
    pixels = resize_long_side(pixels, SIDE if rng.random() < 0.6 else int(rng.integers(120, SIDE)))
    gains = np.exp(rng.normal(-0.05, 0.17) + rng.normal(0, 0.025, 3))
    pixels = np.asarray(cv2.transform(pixels, np.diag(gains)), np.uint8)
    if rng.random() < 0.2:
        pixels = synthesis.add_noise(pixels, rng.uniform(1, 6), rng)
    if rng.random() < 0.2:
        return synthesis.quantize_gif(pixels, rng)
    if rng.random() < 0.6:
        return synthesis.compress_jpeg(pixels, int(rng.integers(50, 96)))
    return pixels


def crop_detail(pixels: Rgb, min_fraction: float, rng: Generator) -> Rgb:
    """Return any part of `pixels` whose sides are from `min_fraction` to 80% of the image's."""
    shape = np.array(pixels.shape[:2])
    size = np.ceil(shape * rng.uniform(min_fraction, 0.8)).astype(int)
    top, left = rng.integers(shape - size + 1)
    return pixels[top : top + size[0], left : left + size[1]]


def crop_to_face(portrait: Rgb, rng: Generator) -> Rgb:
    """Return the centre of `portrait`, so that the face nearly fills the frame."""
    top, left = (rng.uniform(0.03, 0.17) * np.array(portrait.shape[:2])).astype(int) + 1
    return portrait[top:-top, left:-left]


def tile_as_group(person: Rgb, rng: Generator) -> Rgb:
    """Return a synthetic group photo: rows of randomly cropped copies of `person`."""
    height, width = person.shape[:2]
    rows, columns = (1, rng.integers(2, 5)) if rng.random() < 0.6 else (2, 4)
    tiles = [
        cv2.resize(_crop_randomly(person, rng), (width, height)) for _ in range(rows * columns)
    ]
    group = np.vstack([np.hstack(tiles[i : i + columns]) for i in range(0, len(tiles), columns)])
    above, below = (rng.uniform(0, (0.4, 0.8)) * height).astype(int)
    return resize_long_side(np.pad(group, ((above, below), (0, 0), (0, 0))), SIDE)


def replace_background(
    pixels: Rgb, is_person: NDArray[np.bool_], photos: Sequence[Rgb], rng: Generator
) -> Rgb:
    """Return the people in `pixels` in front of one of `photos`, a wall, a gradient or grey."""
    height, width = is_person.shape
    if (kind := rng.random()) < 0.6:
        backdrop = cv2.resize(photos[int(rng.integers(len(photos)))], (width, height))
    elif kind < 0.8:
        draw_surface = synthesis.draw_wall if kind < 0.7 else synthesis.draw_gradient
        backdrop = draw_surface(height, width, rng)
    else:
        backdrop = np.full_like(pixels, rng.integers(120, 256))
    # The mask is coarse, so its rim shows the original background.
    mask = cv2.morphologyEx(is_person.view(np.uint8), cv2.MORPH_OPEN, np.ones((7, 7), np.uint8))
    return synthesis.blend_images(pixels, backdrop, cv2.erode(mask, np.ones((5, 5), np.uint8)) > 0)


def resize_long_side(pixels: Rgb, side: int) -> Rgb:
    """Scale `pixels` up or down so that its long side is `side` pixels."""
    scale = side / max(pixels.shape[:2])
    size = [max(round(length * scale), 1) for length in pixels.shape[1::-1]]
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return np.asarray(cv2.resize(pixels, size, interpolation=method), np.uint8)


def _crop_randomly(pixels: Rgb, rng: Generator) -> Rgb:
    """Return a crop near the centre, with at least 60% of the long side and 80% of the short."""
    window = []
    for length in pixels.shape[:2]:
        min_fraction = 0.6 if length == max(pixels.shape[:2]) else 0.8
        crop_length = max(round(length * rng.uniform(min_fraction, 1)), 1)
        start = round((length - crop_length) * rng.beta(2, 2))
        window.append(slice(start, start + crop_length))
    return pixels[tuple(window)]


def draw_silhouette(
    parts: PartLabels, levels: NDArray[np.uint8], background: SkinMap, rng: Generator, dressed: bool
) -> SkinMap:
    """Composite the figure in `parts` over `background`, the skin map of a real photo.

    The figure is filled by sampling `levels`, the map values of real skin. If `dressed`, its
    clothes are left unfilled. That is the control: with it among the negatives, no artefact of the
    synthesis separates the classes.
    """
    figure = _transform_figure(parts, background.shape, rng, min_visible=0.7 if dressed else 0.3)
    mask = figure == SKIN if dressed else (figure == SKIN) | (figure == CLOTHES)
    backdrop = np.where(figure > 0, 0, background)
    alpha = cv2.blur(mask.astype(np.float32), (3, 3)) if rng.random() < 0.5 else mask
    composite = alpha * _generate_texture(levels, background.shape, rng) + (1.0 - alpha) * backdrop
    return np.asarray(composite.round(), np.uint8)


def _transform_figure(
    parts: PartLabels, shape: tuple[int, ...], rng: Generator, min_visible: float
) -> PartLabels:
    """Randomly crop, scale, mirror and rotate the figure in `parts` into an array of `shape`.

    `min_visible` is the smallest visible fraction of the figure's height; 0.3 shows only a torso.
    """
    left, top, width, height = cv2.boundingRect(parts)
    visible = rng.uniform(min_visible, 1.1)
    middle = visible / 2 + rng.uniform(-0.05, max(0.75 - visible, 0))
    centre = (left + width / 2, top + height * middle)
    angle = rng.normal(0, 12) if rng.random() < 0.6 else rng.uniform(-100, 100)
    extent = np.hypot(shape[0] * np.cos(np.radians(angle)), shape[1] * np.sin(np.radians(angle)))
    matrix = cv2.getRotationMatrix2D(centre, angle, extent / (visible * height))
    matrix[:, 2] += np.array(shape[::-1]) * rng.uniform(0.35, 0.65, 2) - centre
    warped = cv2.warpAffine(parts, matrix, shape[::-1], flags=cv2.INTER_NEAREST)
    return np.asarray(warped[:, ::-1] if rng.random() < 0.5 else warped, np.uint8)


def _generate_texture(levels: NDArray[np.uint8], shape: tuple[int, ...], rng: Generator) -> SkinMap:
    """Return noise of `shape` that is distributed like `levels`, at a scale of 1 to 32 pixels.

    The lowest levels may be omitted, because hands and faces have more edges and shadow than a
    torso.
    """
    scale = np.exp(rng.uniform(0, np.log(32)))
    noise = rng.random([int(side / scale) + 2 for side in shape], np.float32)
    field = cv2.resize(noise, shape[::-1], interpolation=cv2.INTER_LINEAR)
    steps = np.linspace(0, 1, 64)
    quantiles = np.quantile(levels, np.interp(steps, (0, 1), (rng.beta(0.7, 1.3), 1)))
    return np.asarray(np.interp(field, np.quantile(field[::3, ::3], steps), quantiles), np.uint8)
