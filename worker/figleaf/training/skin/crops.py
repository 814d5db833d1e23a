"""Random, augmented crops of images with part labels, on which the segmenter is fitted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from figleaf.detectors.skin.model import SkinModel
from figleaf.detectors.skin.segmenter import CELL_SIDE, WORKING_SIDE
from figleaf.media.pixels import Floats, Rgb, halve_image
from figleaf.training import edits, synthesis
from figleaf.training.skin.augmentation import augment_photometry
from figleaf.training.skin.dataset import LabelledImage

UNKNOWN, BACKGROUND, FACE, BODY, HAIR, CLOTHES = range(6)  # labels; the last four are PARTS
CROP_SIDE = 80
DESCRIPTOR_SIDE = CROP_SIDE // (2 * CELL_SIDE)
WHOLE_FRACTION = 0.5  # of the crops, which have about the scale of a whole image

type Labels = NDArray[np.uint8]


@dataclass(frozen=True)
class Source:
    """An image to crop from, with a label for each pixel."""

    pixels: Rgb
    labels: Labels
    max_zoom: float  # relative to the whole image at the working size
    weight: float  # proportional to the number of its crops
    descriptors: Floats | None = None  # (rows, columns, depth); only the teacher's labels have any


@dataclass(frozen=True)
class Crop:
    pixels: Rgb
    labels: Labels
    descriptors: Floats | None  # (DESCRIPTOR_SIDE, DESCRIPTOR_SIDE, depth)


class CropSampler:
    """Draws crops of `source` at random scales and angles, mostly around its skin.

    In a photo that the teacher labelled, what `model` mistakes for skin counts as well.
    """

    def __init__(self, source: Source, model: SkinModel) -> None:
        self._source = source
        self._pyramid = [source.pixels]
        while max(self._pyramid[-1].shape) > 1.5 * WORKING_SIDE:
            self._pyramid.append(halve_image(self._pyramid[-1]))
        coarse = source.labels[::4, ::4]
        # Wide areas of a body are rare in the sources, so most crops are centred on one.
        density = (coarse == BODY) + 0.6 * (coarse == FACE)
        self.has_skin = bool(density.any())
        if source.descriptors is not None:
            density += model.compute_map(source.pixels)[::4, ::4] / 255
        self._cumulative = (cv2.blur(density, (7, 7)) ** 2 + 1e-6).cumsum()

    def draw_crop(self, rng: Generator) -> Crop:
        """Return a random crop of CROP_SIDE × CROP_SIDE."""
        source = self._source
        matrix, scale = self._draw_transform(rng)
        level = min(max(round(-math.log2(scale) - 0.2), 0), len(self._pyramid) - 1)
        pixels = self._warp_grid(self._pyramid[level], matrix, CROP_SIDE, cv2.INTER_LINEAR)
        labels = self._warp_grid(source.labels, matrix, CROP_SIDE, cv2.INTER_NEAREST)
        if source.descriptors is None:
            return Crop(pixels, labels, None)
        rows, columns, depth = source.descriptors.shape
        indices = np.arange(rows * columns, dtype=np.uint16).reshape(rows, columns)
        indices = self._warp_grid(indices, matrix, DESCRIPTOR_SIDE, cv2.INTER_NEAREST)
        return Crop(pixels, labels, source.descriptors.reshape(-1, depth)[indices])

    def _draw_transform(self, rng: Generator) -> tuple[np.ndarray, float]:
        """Return a random affine matrix from the source to a crop, and its scale."""
        height, width = self._source.labels.shape
        zoom = edits.sample_log_uniform(0.85, self._source.max_zoom, rng)
        if rng.random() < WHOLE_FRACTION:
            zoom = rng.uniform(0.9, 1.3)
        scale = zoom * WORKING_SIDE / max(height, width)
        centre = np.array([width, height]) * rng.uniform(0.25, 0.75, 2)
        if rng.random() < (0.8 if zoom > 1.5 else 0.3):
            index = int(self._cumulative.searchsorted(rng.random() * self._cumulative[-1]))
            centre = 4.0 * np.array(divmod(index, -(-width // 4))[::-1])
            centre += rng.normal(0, 0.18 * CROP_SIDE / scale, 2)
        angle = rng.normal(0, 8) if rng.random() < 0.7 else rng.uniform(-180, 180)
        matrix = cv2.getRotationMatrix2D(centre.tolist(), angle, scale)
        matrix[:, 2] += CROP_SIDE / 2 - centre
        if rng.random() < 0.5:
            matrix[0] = (0, 0, CROP_SIDE - 1) - matrix[0]
        return np.vstack([matrix, (0, 0, 1)]), scale

    def _warp_grid(
        self, grid: np.ndarray, matrix: np.ndarray, side: int, method: int
    ) -> np.ndarray:
        """Apply `matrix` to `grid`, which covers the source, with an output of `side` × `side`."""
        ratios = np.divide(self._source.labels.shape, grid.shape[:2])
        to_output = _build_scaling(side / CROP_SIDE, side / CROP_SIDE)
        combined = to_output @ matrix @ _build_scaling(*ratios[::-1])
        return cv2.warpAffine(grid, combined[:2], (side, side), None, method, cv2.BORDER_REFLECT)


def _build_scaling(x: float, y: float) -> np.ndarray:
    """Return the affine matrix that scales a grid by `x` and `y`, keeping its outer edges."""
    return np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])


def augment_crop(crop: Crop, backdrops: Sequence[CropSampler], rng: Generator) -> Rgb:
    """Return the pixels of `crop` with a random light and quality."""
    is_skin = (crop.labels == FACE) | (crop.labels == BODY)
    pixels = crop.pixels
    if crop.descriptors is None:  # an edit along the teacher's coarse outlines would reveal them
        pixels = _vary_figure(crop, is_skin, backdrops, rng)
    if rng.random() < 0.3:
        pixels = augment_photometry(LabelledImage(pixels, is_skin), rng).pixels
    else:
        saturation = math.exp(rng.normal(0, 0.2))
        gains = np.exp(rng.normal(0, 0.22) + rng.normal(0, 0.05, (3, 1)))
        mixed = cv2.transform(pixels, gains * (saturation * np.eye(3) + (1 - saturation) / 3))
        pixels = _apply_gamma(mixed, math.exp(rng.normal(-0.05, 0.2)))
    if rng.random() < 0.3:
        pixels = edits.rotate_hue(pixels, rng.normal(0, 7), rng)
    return edits.degrade_image(pixels, rng) if rng.random() < 0.18 else pixels


def _vary_figure(
    crop: Crop, is_skin: NDArray[np.bool_], backdrops: Sequence[CropSampler], rng: Generator
) -> Rgb:
    """Return the pixels of `crop`, possibly with another background and skin tone."""
    pixels = crop.pixels
    if rng.random() < 0.2:
        if (kind := rng.random()) < 0.4:
            backdrop = backdrops[int(rng.integers(len(backdrops)))].draw_crop(rng).pixels
        else:
            draw_surface = synthesis.draw_wall if kind < 0.75 else synthesis.draw_gradient
            backdrop = draw_surface(CROP_SIDE, CROP_SIDE, rng)
        dimmed = cv2.convertScaleAbs(backdrop, alpha=min(rng.uniform(0.05, 2), 1))
        pixels = synthesis.blend_images(dimmed, pixels, crop.labels == BACKGROUND)
    if rng.random() < 0.35:  # few of the labelled people are dark or very pale
        exponent = math.exp(rng.uniform(-0.6, 0.6))
        toned = _apply_gamma(pixels, exponent, min(exponent, 1.6) ** -rng.uniform(0, 1))
        pixels = synthesis.blend_images(toned, pixels, is_skin)
    return pixels


def _apply_gamma(pixels: np.ndarray, exponent: float, gain: float = 1) -> Rgb:
    table = 255 * gain * (np.arange(256) / 255) ** exponent
    return np.asarray(cv2.LUT(pixels, table.clip(0, 255).astype(np.uint8)), np.uint8)
