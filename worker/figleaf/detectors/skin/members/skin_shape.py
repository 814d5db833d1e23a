"""The position and solidity of the skin, measured without a threshold.

Recompressing an image can merge or split its regions, which changes the nine features abruptly.
These measures are continuous, and their coarse grid suppresses the noise of the skin map.
"""

import math

import cv2
import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member
from figleaf.media.kernels import F, inline_kernel, kernel
from figleaf.media.pixels import Floats, SkinMap

GRID_SIDE, CELL_SIDE = 32, 4  # in cells, and in pixels
RADII = (0, 1, 3, 6)  # in cells, of the windows in which solidity is measured
MEASURE_COUNT, PADDING = 12 + len(RADII), max(RADII)

_Y, _X = ((2 * np.indices((GRID_SIDE, GRID_SIDE)) + 1) / GRID_SIDE - 1).reshape(2, -1)
_NORM = np.maximum(abs(_X), abs(_Y))  # the Chebyshev distance from the centre
_ZONES = _NORM > 0.85, _NORM < 0.5, _Y < -0.85, _Y > 0.85
_BASES = np.array([np.ones_like(_X), _X, _Y, _X * _X, _X * _Y, _Y * _Y, *_ZONES], np.float32)
_DISTANCES = abs(np.arange(GRID_SIDE) - np.arange(GRID_SIDE)[:, None])
_SPANS = np.array([(radius >= _DISTANCES).sum(axis=1) for radius in RADII])
_INVERSE_AREAS = (1 / (_SPANS[:, :, None] * _SPANS[:, None])).astype(np.float32)  # of the windows


def observe_image(features: SkinFeatures) -> Floats:
    """Return the shape measures of the skin map under three weightings: (3 × MEASURE_COUNT,)."""
    square = cv2.resize(features.skin_map, (CELL_SIDE * GRID_SIDE, CELL_SIDE * GRID_SIDE))
    weightings = np.zeros((3, GRID_SIDE, GRID_SIDE), np.float32)
    _weight_cells(np.asarray(square, np.uint8), weightings)
    sums = weightings.reshape(3, -1) @ _BASES.T
    out = np.empty((3, MEASURE_COUNT), np.float32)
    integral = np.zeros((GRID_SIDE + 2 * PADDING + 1,) * 2, np.float32)
    for index in range(3):
        _measure_shape(weightings[index], sums[index], integral, out[index])
    return out.ravel()


@kernel
def _weight_cells(square: SkinMap, weightings: Floats) -> None:
    """Write the cells' means with low probabilities boosted, unchanged, and cubed."""
    boosted, cells, cubed = weightings[0], weightings[1], weightings[2]
    for y in range(GRID_SIDE):
        row = cells[y]
        for offset in range(CELL_SIDE):
            line = square[CELL_SIDE * y + offset]
            for x in range(GRID_SIDE):
                for i in range(CELL_SIDE):
                    row[x] += F(line[CELL_SIDE * x + i]) / F(255 * CELL_SIDE**2)
        for x in range(GRID_SIDE):
            boosted[y, x] = min(max(F(4) * row[x] - F(0.15), F(0)), F(1))
            cubed[y, x] = row[x] * row[x] * row[x]


@kernel
def _measure_shape(skin: Floats, sums: Floats, integral: Floats, out: Floats) -> None:
    """Write the area, centroid, spread, perimeter, border contact and solidity of `skin` to `out`.

    All are invariant to mirroring. `sums` has the products of `skin` with `_BASES`.
    """
    total = sums[0] + 1  # the extra cell makes the measures 0 for a map without skin
    x, y = sums[1] / total, sums[2] / total
    xx, xy, yy = sums[3] / total, sums[4] / total, sums[5] / total
    xx, xy, yy = max(xx - x * x, F(0)), xy - x * y, max(yy - y * y, F(0))
    minor_variance = max(float(xx + yy) / 2 - math.hypot((xx - yy) / 2, xy), 0.0)
    perimeter = F(0)
    for row in range(GRID_SIDE):
        line, above = skin[row], skin[max(row - 1, 0)]
        for column in range(GRID_SIDE):
            perimeter += abs(line[column] - above[column])
        for column in range(GRID_SIDE - 1):
            perimeter += abs(line[column + 1] - line[column])
    out[0], out[1], out[2], out[3] = math.sqrt(total) / GRID_SIDE, math.log(total), abs(x), y
    out[4], out[5], out[6] = math.sqrt(xx), math.sqrt(yy), math.sqrt(minor_variance)
    out[7] = perimeter / total
    for i in range(4):  # the border, the centre, the top and the bottom
        out[8 + i] = sums[6 + i] / total
    _fill_integral_image(skin, integral)
    for index, radius in enumerate(RADII):
        solidity, near, far = F(0), PADDING - radius, PADDING + radius + 1
        for row in range(GRID_SIDE):
            up, down = integral[row + near], integral[row + far]
            for i in range(GRID_SIDE):
                window = down[i + far] - down[i + near] - up[i + far] + up[i + near]
                solidity += skin[row, i] * window * _INVERSE_AREAS[index, row, i]
        out[12 + index] = math.sqrt(max(solidity / total, F(0)))


@inline_kernel
def _fill_integral_image(skin: Floats, sums: Floats) -> None:
    """Write the integral image of `skin` to `sums`, whose padding keeps windows unclipped."""
    for row in range(GRID_SIDE + PADDING):
        above, line = sums[PADDING + row, PADDING + 1 :], sums[PADDING + row + 1, PADDING + 1 :]
        row_sum = F(0)
        for column in range(GRID_SIDE + PADDING):
            if row < GRID_SIDE and column < GRID_SIDE:
                row_sum += skin[row, column]
            line[column] = above[column] + row_sum


MEMBER = Member(observe_image, "mlp")
