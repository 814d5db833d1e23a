"""Array types of the pipeline, and downscaling to the input size of the skin models."""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

SIDE = 256  # the long side that skin models are fitted and run at, since gradients depend on it

Rgb = NDArray[np.uint8]  # (height, width, 3), sRGB, C-contiguous
SkinMap = NDArray[np.uint8]  # (height, width), 255 times the probability of skin
Plane = NDArray[np.uint8]  # (height, width)
Floats = NDArray[np.float32]


# Up to this scale an output pixel covers about two input pixels per axis, so bilinear interpolation
# has the weights of an area average.
MAX_BILINEAR_SCALE = 1.3
# Halving may stop at this side, just below SIDE, which halves the time for sides of 500, 1000 and
# 2000.
MIN_HALVED_SIDE = 250
BLANK_RANGE = 6  # levels that compression and dithering leave on a flat colour


def reduce_image(rgb: Rgb) -> Rgb:
    """Area-average `rgb` until its long side is about `SIDE`. A smaller image is unchanged.

    It halves first, as a scaled JPEG decoder does, so that every format gives the same pixels.
    OpenCV's area filter takes three to six times as long as these bilinear steps.
    """
    height, width = rgb.shape[:2]
    longest = max(height, width)
    width, height = max(1, round(width * SIDE / longest)), max(1, round(height * SIDE / longest))
    while max(rgb.shape[:2]) >= 2 * MIN_HALVED_SIDE:
        rgb = halve_image(rgb)
    if max(rgb.shape[:2]) <= SIDE:
        return rgb
    if max(rgb.shape[:2]) <= MAX_BILINEAR_SCALE * SIDE:
        return cast(Rgb, cv2.resize(rgb, (width, height)))
    return halve_image(cast(Rgb, cv2.resize(rgb, (2 * width, 2 * height))))


def halve_image(rgb: Rgb) -> Rgb:
    height, width = rgb.shape[:2]
    return cast(Rgb, cv2.resize(rgb, ((width + 1) // 2, (height + 1) // 2)))


def shrink_image(pixels: NDArray[np.uint8], factor: int) -> NDArray[np.uint8]:
    """Halve `pixels` until it is downscaled by `factor`, a power of 2."""
    for _ in range(factor.bit_length() - 1):
        pixels = halve_image(pixels)
    return pixels


def choose_scale_factor(width: int, height: int, min_side: int = 0) -> int:
    """Return the largest power of 2 by which an image of `width` × `height` can be downscaled.

    The result stays large enough for `reduce_image`, and keeps a short side of `min_side`.
    """
    longest = max(width, height)
    shortest = max(min(width, height), longest // 8)  # a strip's tiles provide its detail
    max_factor = min(longest // MIN_HALVED_SIDE, shortest // max(min_side, 1))
    return 1 << max(max_factor.bit_length() - 1, 0)


def is_blank(pixels: Rgb) -> bool:
    """Return whether `pixels` has one uniform colour."""
    middle_row = pixels[len(pixels) // 2, :32, 1].tolist()  # a fast exit for most photos
    return max(middle_row) - min(middle_row) <= BLANK_RANGE and all(
        np.ptp(channel) <= BLANK_RANGE for channel in cv2.split(pixels)
    )
