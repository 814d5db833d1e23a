"""The PDQ hashes that crops and tilts of an image would have.

A crop or a tilt changes too many bits for a match, so a list entry also has these hashes. PDQ reads
only low frequencies, so they are computed from a small luminance grid, and need no original.
"""

import math
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from figleaf.core.hashes import GRID_SIDE, LuminanceGrid

type Floats = NDArray[np.floating]

SAMPLES = 64  # along each side
FREQUENCIES = 16  # along each side, excluding the DC term
# The reference filter works in whole pixels, which shifts its samples by a fraction of their
# spacing that depends on the image size. This value is typical; a constant keeps the hashes of
# resized copies close.
OFFSET = 0.1
# A grid stores `GRID_GAIN * luminance + GRID_BIAS`, which leaves room for the overshoot at edges.
GRID_GAIN, GRID_BIAS = 0.75, 32

SIDE_CROPS = 0, 0.025, 0.05  # fractions of each side, in every combination
CENTRED_CROPS = 0.0125, 0.0375, 0.065, 0.08, 0.1  # fractions of all four sides
TILT_DEGREES = -5, -3, -1.5, 1.5, 3, 5
CORNER_LEVELS = 0, 128, 255  # the luminances with which an editor may fill a tilt's corners

_CENTRES = (np.arange(SAMPLES, dtype=np.float32) + 0.5) / SAMPLES  # of the samples, from 0 to 1


def derive_hashes(grid: LuminanceGrid) -> bytes:
    """Return the concatenated upright hashes of the crops and tilts of the image in `grid`."""
    levels = np.frombuffer(grid.levels, np.uint8).reshape(GRID_SIDE, GRID_SIDE)
    analysis = _build_analysis_matrix(GRID_SIDE)
    spectrum = analysis @ ((levels.astype(np.float32) - GRID_BIAS) / GRID_GAIN) @ analysis.T
    samples = np.stack([*_iter_crops(spectrum), *_iter_tilts(spectrum, grid.aspect_ratio)])
    transform = build_dct_matrix()
    values = (transform @ samples @ transform.T).reshape(len(samples), -1)
    medians = np.quantile(values, 0.5, axis=1, method="lower", keepdims=True)
    return np.packbits(values > medians).tobytes()


@cache
def build_dct_matrix() -> Floats:
    """Return the matrix from a line of samples to the frequencies that PDQ reads."""
    indices, identity = np.arange(SAMPLES), np.eye(SAMPLES)
    shifted = (1 - OFFSET) * identity + OFFSET * identity[np.minimum(indices + 1, SAMPLES - 1)]
    # The highest frequency comes first, as it does in a hash's hexadecimal form.
    angles = np.pi / SAMPLES * np.outer(np.arange(FREQUENCIES, 0, -1), indices + 0.5)
    return np.asarray(np.sqrt(2 / SAMPLES) * np.cos(angles) @ shifted, np.float32)


@cache
def build_grid_matrix() -> Floats:
    """Return the matrix from a line of samples to a line of a grid, without aliasing."""
    centres = (np.arange(GRID_SIDE, dtype=np.float32) + 0.5) / GRID_SIDE
    return _evaluate_cosines(centres) @ _build_analysis_matrix(SAMPLES)


def _iter_crops(spectrum: Floats) -> Iterator[Floats]:
    """Yield the samples of each crop of the image whose cosine series is `spectrum`."""

    def evaluate_span(start: float, end: float) -> Floats:
        return _evaluate_cosines(start + (1 - start - end) * _CENTRES)

    spans = [evaluate_span(start, end) for start, end in product(SIDE_CROPS, repeat=2)]
    centred = [(evaluate_span(crop, crop),) * 2 for crop in CENTRED_CROPS]
    for rows, columns in [*product(spans, repeat=2), *centred][1:]:  # the first crops nothing
        yield rows @ spectrum @ columns.T


def _iter_tilts(spectrum: Floats, aspect_ratio: float) -> Iterator[Floats]:
    """Yield the samples of each tilt, on each canvas that editors offer."""
    for angle in map(math.radians, TILT_DEGREES):
        cosine, sine = math.cos(angle), math.sin(angle)
        width, height = cosine + abs(sine) / aspect_ratio, cosine + abs(sine) * aspect_ratio
        inscribed = 1 / max(width, height)
        # Relative to the image: the same size, expanded to fit, and cropped to hide the corners.
        for x_scale, y_scale in (1, 1), (width, height), (inscribed, inscribed):
            x, y = np.meshgrid((_CENTRES - 0.5) * x_scale, (_CENTRES - 0.5) * y_scale)
            x, y = cosine * x - sine * y / aspect_ratio, sine * x * aspect_ratio + cosine * y
            by_column = _evaluate_cosines(y + 0.5) @ spectrum
            samples = np.vecdot(by_column, _evaluate_cosines(x + 0.5))
            if x_scale == inscribed:
                yield samples
            else:
                coverage = np.clip((0.5 - np.maximum(abs(x), abs(y))) * SAMPLES + 0.5, 0, 1)
                yield from (level + coverage * (samples - level) for level in CORNER_LEVELS)


def _evaluate_cosines(positions: Floats) -> Floats:
    """Return the first `GRID_SIDE` cosines at `positions`, which run from 0 to 1, in a new axis."""
    return np.cos(positions[..., None] * (np.pi * np.arange(GRID_SIDE)).astype(np.float32))


@cache
def _build_analysis_matrix(length: int) -> Floats:
    """Return the matrix from a line of `length` values to its weights of `_evaluate_cosines`."""
    matrix = _evaluate_cosines((np.arange(length, dtype=np.float32) + 0.5) / length).T * 2 / length
    matrix[0] /= 2
    return matrix
