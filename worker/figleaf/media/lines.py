"""Detects straight lines in an image: flat lines (margins), seams between photos, and insets.

The code is written for rows; columns are the rows of the transposed image. It runs on every photo,
so the loops are numba kernels. Most allocate nothing, which keeps compilation short.
"""

from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.views import Box
from figleaf.media.kernels import inner_kernel, kernel
from figleaf.media.pixels import Plane, Rgb, halve_image

Mask = NDArray[np.bool_]
Fractions = NDArray[np.float64]

FLAT_RANGE = 8  # levels along a line; JPEG leaves about this much noise beside a photo
GRID_FRACTION = 0.64  # the minimum edge fraction of evenly spaced seams
MIN_EDGE_FRACTION = 0.2  # the same, where the rest of the line is page background
MAX_GRID = 8
EDGE_RADIUS = 3  # pixels over which an edge is measured
RINGING_PIXELS = 10  # pixels of a flat margin that JPEG may disturb

# The minimum edge fraction of an inset's outline: on any background, and on a blurred one.
INSET_FRACTION, BLURRED_FRACTION = 0.8, 0.66
CENTRED_FRACTION = 0.2  # the same, of the box's extent, for two sides symmetric about its centre
CANDIDATE_COUNT = 5  # lines tried as sides of an inset, plus one per 100 pixels


class RowProfile:
    """A greyscale image with its horizontal edges."""

    def __init__(self, grey: Plane) -> None:
        self.grey = grey
        self.edges = np.zeros(grey.shape, np.uint8)
        _mark_edges(grey, self.edges)

    def find_flat(self, box: Box) -> Mask | None:
        """Return a mask of the rows of `box` that have a uniform level, or None if none has."""
        flat = np.zeros(box.height, bool)
        margin = min(EDGE_RADIUS, box.width // 16)  # adjacent content bleeds into these pixels
        left, right = box.left + margin, box.right - margin
        return flat if _mark_flat(self.grey, box.top, left, right, flat) else None

    def find_peaks(self, box: Box) -> Fractions:
        """Return the edge fraction of each row of `box`, after non-maximum suppression.

        Rows on the outline of `box` are 0.
        """
        peaks = np.zeros(box.height)
        _mark_peaks(self.edges, box.top, box.left, box.right, peaks)
        return peaks

    def find_seams(self, box: Box, peaks: Fractions, fraction: float) -> Mask | None:
        """Return a mask of the seam rows of `box`, or None if it has none.

        A seam has a value of at least `fraction` in `peaks`, or is part of an even grid.
        """
        mask = np.zeros(box.height, bool)
        has_seams = _mark_seams(self.grey, box.top, box.left, box.right, peaks, fraction, mask)
        return mask if has_seams else None

    def measure_edge_near(self, row: int, left: int, right: int) -> float:
        """Return the highest edge fraction from `left` to `right` among the rows near `row`."""
        near = self.edges[max(row - RINGING_PIXELS, 0) : row + RINGING_PIXELS, left:right]
        return float(near.mean(axis=1).max())


def build_rows_and_columns(page: Rgb) -> tuple[RowProfile, RowProfile]:
    """Return the profiles of `page` and of its transpose."""
    grey = cast(Plane, cv2.cvtColor(page, cv2.COLOR_RGB2GRAY))
    return RowProfile(grey), RowProfile(cast(Plane, cv2.transpose(grey)))


@kernel
def _mark_edges(grey: Plane, edges: Plane) -> None:
    """Set `edges` where the step across a row of `grey` is 3 times that on its smoother side."""
    for y in range(EDGE_RADIUS, len(grey) - EDGE_RADIUS):
        far_up, up, down, far_down = grey[y - 3], grey[y - 1], grey[y + 1], grey[y + 3]
        marks = edges[y]
        for x in range(len(marks)):
            noise = min(_get_difference(far_up[x], up[x]), _get_difference(down[x], far_down[x]))
            marks[x] = np.uint16(_get_difference(up[x], down[x])) > np.uint16(3 * noise + 3)


@inner_kernel
def _get_difference(a: np.uint8, b: np.uint8) -> np.uint8:
    return np.uint8(max(a, b) - min(a, b))


@inner_kernel
def _measure_edge(edges: Plane, y: int, left: int, right: int) -> float:
    """Return the fraction of row `y` of `edges` that is set, from `left` to `right`."""
    count = np.uint32(0)
    for x in range(np.uintp(left), np.uintp(right)):  # unsigned, or the loop is not vectorised
        count = np.uint32(count + edges[y, x])
    return float(count / (right - left))


@inner_kernel
def _measure_background(grey: Plane, y: int, left: int, right: int) -> float:
    """Return the fraction of row `y` that crosses uniform background, where no seam is visible."""
    above, on, below, count = grey[y - 2], grey[y], grey[y + 2], 0
    for x in range(left + 2, right):
        count += int(above[x] == on[x] and below[x] == on[x] and on[x - 2] == on[x])
    return count / (right - left)


@kernel
def _mark_flat(grey: Plane, top: int, left: int, right: int, flat: Mask) -> bool:
    found = False
    for y in range(top, top + len(flat)):
        darkest = lightest = grey[y, (left + right) // 2]
        for x in range(left, right):
            darkest, lightest = min(darkest, grey[y, x]), max(lightest, grey[y, x])
            if lightest - darkest > FLAT_RANGE:
                break
        else:
            flat[y - top] = found = True
    return found


@kernel
def _mark_peaks(edges: Plane, top: int, left: int, right: int, peaks: Fractions) -> None:
    best = 0
    for y in range(EDGE_RADIUS, len(peaks) - EDGE_RADIUS):
        fraction = _measure_edge(edges, top + y, left, right)
        if y - best > EDGE_RADIUS:
            peaks[y], best = fraction, y
        elif fraction > peaks[best]:
            peaks[best] = 0
            peaks[y], best = fraction, y


@kernel
def _mark_seams(
    grey: Plane, top: int, left: int, right: int, peaks: Fractions, fraction: float, seams: Mask
) -> bool:
    found, length = False, len(peaks)
    for y in range(length):
        if peaks[y] >= fraction:
            seams[y] = found = True
    for cells in range(2, min(MAX_GRID, length // 24) + 1):
        total, weakest = 0.0, 1.0
        for cell in range(1, cells):
            row = _find_peak_near(peaks, cell * length // cells)
            peak = peaks[row]
            if cells > 2 and peak > MIN_EDGE_FRACTION:  # photos that do not fill their cells
                background = _measure_background(grey, top + row, left, right)
                peak /= max(1 - background, peak, GRID_FRACTION / 2)
            total, weakest = total + peak, min(weakest, peak)
        if total >= GRID_FRACTION * (cells - 1) and weakest >= GRID_FRACTION * 2 / 3:
            for cell in range(1, cells):
                seams[_find_peak_near(peaks, cell * length // cells)] = found = True
    return found


@inner_kernel
def _find_peak_near(peaks: Fractions, row: int) -> int:
    best, radius = row, 1 + len(peaks) // 150
    for y in range(row - radius, row + radius + 1):
        if peaks[y] > peaks[best]:
            best = y
    return best


def find_inset(
    rows: RowProfile,
    columns: RowProfile,
    peaks: tuple[Fractions, Fractions],
    box: Box,
    min_side: int,
) -> Box | None:
    """Return the strongest rectangle of edges in `box` with sides of at least `min_side`, or None.

    This finds a photo on a pattern, on a blurred copy of itself or on another photo. `peaks` has
    the results of `find_peaks` for `rows` and for `columns`.
    """
    min_side = max(min_side, min(box.height, box.width) // 4)
    ys, xs = _select_peaks(peaks[0], box.top), _select_peaks(peaks[1], box.left)
    fraction, sides = _find_rectangle(rows.edges, columns.edges, ys, xs, min_side)
    inset = Box(*sides)
    if fraction >= INSET_FRACTION or (inset.area and _is_smooth_outside(rows.grey, inset)):
        return inset
    y, x = map(_find_margin, peaks)
    inset = Box(box.top + y, box.bottom - y, box.left + x, box.right - x)
    fits = inset.area < 0.6 * box.area and min(inset.height, inset.width) >= min_side
    return inset if fits and _is_smooth_outside(rows.grey, inset) else None


def _is_smooth_outside(grey: Plane, hole: Box) -> bool:
    """Return whether `grey` has no detail outside `hole`, at a scale that removes noise."""
    scale = 1
    while max(grey.shape) > 300:
        grey, scale = halve_image(grey), 2 * scale
    detail = np.abs(cv2.Laplacian(grey, cv2.CV_16S)) > 24
    detail[hole.scale(1 / scale).expand(3).slices] = False
    return int(np.count_nonzero(detail)) < 0.01 * detail.size


@kernel
def _find_margin(peaks: Fractions) -> int:
    """Return the offset from both ends at which `peaks` has two lines, or 0 if there is none.

    Both lines must be much stronger than any line outside them.
    """
    length, outside = len(peaks), 0.0
    for y in range(3, length * 3 // 8):
        outside = max(outside, max(peaks[y - 3], peaks[length - y + 2]))
        for opposite in range(length - y - 2, length - y + 2):
            fraction = min(peaks[y], peaks[opposite])
            if y >= length // 8 and fraction > max(CENTRED_FRACTION, 1.5 * outside):
                return y
    return 0


def _select_peaks(peaks: Fractions, start: int) -> NDArray[np.intp]:
    """Return the indices of the highest `peaks`, plus `start`."""
    lines = np.empty(CANDIDATE_COUNT + len(peaks) // 100, np.intp)
    _move_peaks(peaks.copy(), start, lines)
    return lines


@kernel
def _move_peaks(remaining: Fractions, start: int, lines: NDArray[np.intp]) -> None:
    """Fill `lines` by selection sort. NumPy's sort would cost more than the rest of the search."""
    for rank in range(len(lines)):
        best = 0
        for y in range(len(remaining)):
            best = y if remaining[y] > remaining[best] else best
        lines[rank], remaining[best] = start + best, -1


@kernel
def _find_rectangle(
    rows: Plane, columns: Plane, ys: NDArray[np.intp], xs: NDArray[np.intp], min_side: int
) -> tuple[float, tuple[int, int, int, int]]:
    """Return the edge fraction and the sides of the best rectangle on the lines `ys` and `xs`."""
    best, best_score, floor = (0, 0, 0, 0), BLURRED_FRACTION, 0.35
    for left in xs:
        for right in xs:
            if right - left < min_side:
                continue
            for top in ys:
                upper = _measure_edge(rows, top, left, right)
                if upper < floor:
                    continue
                for bottom in ys:
                    height, width = bottom - top, right - left
                    if height < min_side or max(height, width) > 2.4 * min(height, width):
                        continue
                    lower = _measure_edge(rows, bottom, left, right)
                    first = _measure_edge(columns, left, top, bottom)
                    last = _measure_edge(columns, right, top, bottom)
                    mean = (upper + lower + first + last) / 4
                    if mean > best_score and min(lower, first, last) >= floor:
                        best, best_score = (top, bottom, left, right), mean
    return best_score, best
