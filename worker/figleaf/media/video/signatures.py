"""A frame's signature, which is the mean colour of each cell of a grid, and distances on it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from figleaf.media.kernels import allocating_kernel, inline_kernel, kernel

type Signature = NDArray[np.uint8]  # (channel, GRID_SIDE, GRID_SIDE): Y, Cb, Cr and maybe alpha

GRID_SIDE = 32
# Compression changes a cell's mean by less. Chroma spans fewer levels than luma.
LUMA_TOLERANCE, CHROMA_TOLERANCE = 10, 5


@allocating_kernel
def compute_cell_means(plane: NDArray[Any], width: int, shift: int, cells: Signature) -> None:
    """Average the first `width` columns of `plane` into `cells`, discarding `shift` low bits.

    Every pixel counts, so that no image can hide between sample points.
    """
    height, sums = len(plane), np.empty(width, np.uint32)
    for cell_y in range(GRID_SIDE):
        top = cell_y * height // GRID_SIDE
        bottom = max((cell_y + 1) * height // GRID_SIDE, top + 1)
        sums[:] = 0
        y = top
        while y + 4 <= bottom:  # four rows at a time, which saves most accesses to `sums`
            first, second, third, fourth = plane[y], plane[y + 1], plane[y + 2], plane[y + 3]
            for x in range(width):
                sums[x] += np.uint16(first[x] + second[x] + third[x] + fourth[x])
            y += 4
        for row in plane[y:bottom]:
            for x in range(width):
                sums[x] += row[x]
        for cell_x in range(GRID_SIDE):
            left = cell_x * width // GRID_SIDE
            right = max((cell_x + 1) * width // GRID_SIDE, left + 1)
            total = np.uint32(0)
            for x in range(right - left):
                total = np.uint32(total + sums[np.uintp(left + x)])
            mean = np.float32(total) / np.float32((right - left) * (bottom - top) << shift)
            cells[cell_y, cell_x] = min(int(mean), 255)


@kernel
def measure_change(first: Signature, second: Signature) -> tuple[float, float]:
    """Return the fraction of cells that differ, and the fraction that motion does not explain.

    Motion by up to one cell keeps a cell's value within the range of its neighbours.
    """
    changed_count = novel_count = 0
    for y in range(GRID_SIDE):
        for x in range(GRID_SIDE):
            if _is_changed(first, second, y, x):
                changed_count += 1
                novel_count += _is_novel(first, second, y, x) or _is_novel(second, first, y, x)
    return changed_count / GRID_SIDE**2, novel_count / GRID_SIDE**2


@kernel
def has_duplicate(signatures: NDArray[np.uint8], signature: Signature, max_fraction: float) -> bool:
    """Return whether one of `signatures` differs from `signature` in under `max_fraction` of it."""
    limit = max_fraction * GRID_SIDE**2
    for other in signatures:
        changed_count = 0
        for cell in range(GRID_SIDE**2):
            changed_count += _is_changed(signature, other, cell // GRID_SIDE, cell % GRID_SIDE)
            if changed_count >= limit:
                break
        else:
            return True
    return False


@inline_kernel
def _get_tolerance(channel: int) -> int:
    return CHROMA_TOLERANCE if 1 <= channel <= 2 else LUMA_TOLERANCE


@inline_kernel
def _is_changed(first: Signature, second: Signature, y: int, x: int) -> bool:
    is_changed = False
    for channel in range(len(first)):
        difference = np.int32(first[channel, y, x]) - np.int32(second[channel, y, x])
        is_changed |= bool(abs(difference) > _get_tolerance(channel))
    return is_changed


@inline_kernel
def _is_novel(first: Signature, second: Signature, y: int, x: int) -> bool:
    is_novel = False
    for channel in range(len(first)):
        low, high = 255, 0
        for row in range(max(y - 1, 0), min(y + 2, GRID_SIDE)):
            for column in range(max(x - 1, 0), min(x + 2, GRID_SIDE)):
                level: Any = np.int64(second[channel, row, column])
                low, high = min(low, level), max(high, level)
        tolerance = _get_tolerance(channel)
        is_novel |= not low - tolerance <= np.int64(first[channel, y, x]) <= high + tolerance
    return is_novel
