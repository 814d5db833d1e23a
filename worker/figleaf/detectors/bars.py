"""Finds the content inside bars, borders and padding of a flat colour, with or without a caption.

A photo's own edge may have the colour of its bar, so the boundary can be ambiguous. Each plausible
box is returned, since a wrong one costs only a hash that matches nothing.
"""

import numpy as np
from numpy.typing import NDArray

from figleaf.core.views import Box
from figleaf.media.kernels import inline_kernel, inner_kernel, kernel
from figleaf.media.pixels import Rgb

type Sides = tuple[int, int, int, int]  # top, bottom, left and right
type Counts = NDArray[np.int64]

LINE_SAMPLES = 48  # pixels that are compared in each line
# The differences from a bar's colour that compression causes. Chroma bleeds further.
LUMINANCE_TOLERANCE, CHANNEL_TOLERANCE = 8, 40
MAX_FLAT_OUTLIERS = 1  # samples of another colour in a flat line
MIN_EDGE_OUTLIERS = LINE_SAMPLES // 3  # samples that change colour at a straight edge
MIN_CONTENT_FRACTION = 0.25  # of each side of the image
MIN_CONTENT_SIDE = 16
MIN_TRIMMED_FRACTION = 0.005  # of the area; a thinner bar hardly changes a hash
MAX_NESTED_BARS = 3
BLEED_PIXELS = 2  # next to a removed bar, where its colour mixes with that of the next one


def find_content_boxes(pixels: Rgb) -> list[Box]:
    """Return the distinct candidates for the content of `pixels`, the most likely one first."""
    height, width = pixels.shape[:2]
    if min(height, width) < MIN_CONTENT_SIDE:
        return []
    # Otherwise numba compiles the kernels twice, since some decoders return read-only arrays.
    pixels = pixels.view()
    pixels.setflags(write=False)
    transposed, outliers = pixels.transpose(1, 0, 2), np.empty(max(height, width), np.int64)
    boxes = []
    for prefers_edge in True, False:
        sides = 0, height, 0, width
        for _ in range(MAX_NESTED_BARS):
            previous, sides = sides, _trim_box(pixels, transposed, sides, prefers_edge, outliers)
            if sides == previous:
                break
            boxes.append(Box(*sides))
    if not boxes:  # as for most photos
        return []
    boxes.append(_centre_box(boxes[0], height, width))
    return [
        box
        for box in dict.fromkeys(boxes)
        if box.area < (1 - MIN_TRIMMED_FRACTION) * height * width
        and box.height >= max(MIN_CONTENT_FRACTION * height, MIN_CONTENT_SIDE)
        and box.width >= max(MIN_CONTENT_FRACTION * width, MIN_CONTENT_SIDE)
    ]


def _centre_box(box: Box, height: int, width: int) -> Box:
    """Return `box` with each pair of opposite bars as thin as the thinner one."""
    y, x = min(box.top, height - box.bottom), min(box.left, width - box.right)
    rows = (y, height - y) if y else (box.top, box.bottom)
    return Box(*rows, *((x, width - x) if x else (box.left, box.right)))


@kernel
def _trim_box(
    pixels: Rgb, transposed: Rgb, sides: Sides, prefers_edge: bool, outliers: Counts
) -> Sides:
    """Return the box `sides` of `pixels` without one bar on each side. `outliers` is scratch."""
    top, bottom, left, right = sides
    for is_transposed in False, True:
        box = (
            transposed[left:right, top:bottom] if is_transposed else pixels[top:bottom, left:right]
        )
        margin = BLEED_PIXELS if box.size < pixels.size else 0
        lines = box[:, margin : box.shape[1] - margin]
        start = _measure_bar(lines, prefers_edge, margin, outliers)
        end = _measure_bar(lines[::-1], prefers_edge, margin, outliers)
        if is_transposed:
            left, right = left + start, right - end
        else:
            top, bottom = top + start, bottom - end
    return top, bottom, left, right


@inner_kernel
def _starts_with_bar(lines: Rgb) -> bool:
    """Return whether the first of `lines` has one colour, except where a caption may touch it."""
    if min(lines.shape[0], lines.shape[1]) < MIN_CONTENT_SIDE:
        return False
    if _is_outlier(lines, 0, lines.shape[1] - 1):
        return False
    return _count_outliers(lines, 0) <= LINE_SAMPLES // 4


@inner_kernel
def _measure_bar(lines: Rgb, prefers_edge: bool, margin: int, outliers: Counts) -> int:
    """Return how many of the first `lines` are a bar, which may start `margin` lines in.

    The content is the longest run of lines that are not flat, since a caption is shorter. With
    `prefers_edge`, it starts at the most complete straight edge instead.
    """
    skipped = 0 if _starts_with_bar(lines) else margin
    lines = lines[skipped:]
    if not _starts_with_bar(lines):
        return 0
    start = longest = length = 0
    for y in range(len(lines)):
        outliers[y] = _count_outliers(lines, y)
        length = length + 1 if outliers[y] > MAX_FLAT_OUTLIERS else 0
        if length > longest:
            start, longest = y + 1 - length, length
    edge = _find_edge(outliers[: start + longest // 2]) if prefers_edge else start
    return skipped + _refine_edge(lines, edge) if edge else 0


@inner_kernel
def _find_edge(outliers: Counts) -> int:
    """Return the line at which the counts in `outliers` rise most from a bar's level, or else 0."""
    edge, largest_rise, total = 0, MIN_EDGE_OUTLIERS, 0
    for y in range(1, len(outliers) - 1):
        total += outliers[y - 1]
        # Compression blurs an edge over several lines.
        rise = min(outliers[y], outliers[y + 1]) - min(outliers[max(y - 2, 0)], outliers[y - 1])
        if rise > largest_rise and total < y * LINE_SAMPLES // 3:
            edge, largest_rise = y, rise
    return edge


@inner_kernel
def _refine_edge(lines: Rgb, edge: int) -> int:
    """Return the first line from `edge` on that is more content than bar."""
    if edge + 3 >= len(lines):
        return edge
    content_contrast = _sum_contrast(lines, edge + 3)
    while 2 * _sum_contrast(lines, edge) < content_contrast:
        edge += 1
    return edge


@inner_kernel
def _sum_contrast(lines: Rgb, y: int) -> int:
    total = 0
    for x in range(lines.shape[1]):
        total += _compare_pixel(lines, y, x)[0]
    return total


@inner_kernel
def _count_outliers(lines: Rgb, y: int) -> int:
    count = 0
    for index in range(LINE_SAMPLES):
        count += _is_outlier(lines, y, (2 * index + 1) * lines.shape[1] // (2 * LINE_SAMPLES))
    return count


@inline_kernel
def _is_outlier(lines: Rgb, y: int, x: int) -> bool:
    luminance, channel = _compare_pixel(lines, y, x)
    return (luminance > LUMINANCE_TOLERANCE) | (channel > CHANNEL_TOLERANCE)


@inner_kernel
def _compare_pixel(lines: Rgb, y: int, x: int) -> tuple[int, int]:
    """Return how far a pixel is from the first one: in luminance, and in the furthest channel."""
    red = np.int32(lines[y, x, 0]) - np.int32(lines[0, 0, 0])
    green = np.int32(lines[y, x, 1]) - np.int32(lines[0, 0, 1])
    blue = np.int32(lines[y, x, 2]) - np.int32(lines[0, 0, 2])
    luminance = abs(77 * red + 150 * green + 29 * blue) >> 8
    return int(luminance), int(max(abs(red), abs(green), abs(blue)))
