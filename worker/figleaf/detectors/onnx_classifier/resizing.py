"""Resizes as Pillow does, which networks were trained with, in less time."""

from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.media.kernels import allocating_kernel
from figleaf.media.pixels import Plane, Rgb

FRACTION_BITS = 22  # of a weight
FILTER_RADII = {"bilinear": 1, "bicubic": 2}

type Integers = NDArray[np.int32]


def resize_and_crop(pixels: Rgb, resized_side: int, side: int, filter_name: str) -> Rgb:
    """Stretch `pixels` to a square of `resized_side`, and return its central square of `side`."""

    def resize_height(rows: Plane) -> Plane:  # whole rows are combined, which vectorises
        return _combine_rows(rows, *_compute_taps(len(rows), resized_side, side, filter_name))

    def resize_width(rows: Plane) -> Plane:  # OpenCV transposes bytes twice as fast as pixels
        columns = np.asarray(cv2.transpose(rows), np.uint8).reshape(-1, 3 * len(rows))
        return np.asarray(cv2.transpose(resize_height(columns).reshape(3 * side, -1)), np.uint8)

    # Each pass rounds, so the order matters to the last bit. This is the order of Pillow 13.
    height, width = pixels.shape[:2]
    rows = np.ascontiguousarray(pixels).reshape(height, -1)
    if height - resized_side > max(0, 2 * (width - resized_side)):
        return resize_width(resize_height(rows)).reshape(side, side, 3)
    return resize_height(resize_width(rows)).reshape(side, side, 3)


@lru_cache(maxsize=512)
def _compute_taps(
    length: int, resized_length: int, kept_length: int, filter_name: str
) -> tuple[Integers, Integers]:
    """Return, for each kept output row, the input rows under the filter and their weights."""
    scale = length / resized_length
    stretch = max(scale, 1)
    radius = FILTER_RADII[filter_name] * stretch
    centres = (np.arange(kept_length)[:, None] + (resized_length - kept_length) // 2 + 0.5) * scale
    indices = np.floor(centres - radius + 0.5) + np.arange(np.ceil(2 * radius))
    x = np.abs(indices + 0.5 - centres) / stretch
    if filter_name == "bilinear":
        weights = np.maximum(1 - x, 0)
    else:  # Keys's cubic, with a = -0.5
        inner, outer = (1.5 * x - 2.5) * x * x + 1, (2.5 - 0.5 * x) * x * x - 4 * x + 2
        weights = np.select([x < 1, x < 2], [inner, outer])
    weights *= (indices >= 0) & (indices < length)
    weights *= 2**FRACTION_BITS / weights.sum(axis=1, keepdims=True)
    return indices.clip(0, length - 1).astype(np.int32), np.rint(weights).astype(np.int32)


@allocating_kernel
def _combine_rows(rows: Plane, indices: Integers, weights: Integers) -> Plane:
    output = np.empty((len(indices), rows.shape[1]), np.uint8)
    sums = np.empty(rows.shape[1], np.int32)
    for y in range(len(indices)):
        sums[:] = 1 << (FRACTION_BITS - 1)
        for tap in range(indices.shape[1]):
            row, weight = rows[indices[y, tap]], weights[y, tap]
            for x in range(len(sums)):
                sums[x] += weight * row[x]
        for x in range(len(sums)):
            output[y, x] = min(max(sums[x] >> FRACTION_BITS, 0), 255)
    return output
