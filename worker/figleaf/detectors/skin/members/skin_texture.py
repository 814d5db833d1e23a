"""Whether the pixels that the map classifies as skin have skin's smooth shading and uniform hue.

Fur, food and wood have skin's colour but not its texture. Pixels are weighted by their map level,
so the background, which would distinguish an arena from a kitchen, has no influence. The image is
reduced to half size, where sharpness and compression have little effect.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member, PatchStage
from figleaf.media.kernels import F, allocating_kernel, inner_kernel, kernel
from figleaf.media.pixels import Floats, Rgb, SkinMap

type Doubles = NDArray[np.float64]

CELL_SIDE, GRID_SIDE = 6, 21  # in pixels, and in cells along the long side
RADII = (0, 1, 3)  # in cells, of the windows that describe a patch (one cell)
LOW_LEVEL, HIGH_LEVEL = 12, 80  # a pixel's weight rises from 0 to 1 between these map levels
MIN_COVERAGE = 0.15  # a cell with a lower mean weight is not a patch
SUM_COUNT, MEASURE_COUNT = 22, 20
ROW_LENGTH = 1 + len(RADII) * MEASURE_COUNT

_WEIGHT = np.clip((np.arange(256, dtype=np.float32) - LOW_LEVEL) / (HIGH_LEVEL - LOW_LEVEL), 0, 1)
_TOTALS = np.arange(3 * 255 + 1, dtype=np.float32) + 30  # the offset suppresses noise in shadows
_LIGHT, _INVERSE = np.log(_TOTALS / 400), 1 / _TOTALS


def observe_image(features: SkinFeatures) -> Floats:
    """Return one row per cell with skin: its weight, then MEASURE_COUNT measures per radius."""
    shape = features.skin_map.shape
    size = [CELL_SIDE * max(round(GRID_SIDE * side / max(shape)), 1) for side in shape[::-1]]
    pixels = np.asarray(cv2.resize(features.colours, size), np.uint8)
    skin_map = np.asarray(cv2.resize(features.skin_map, size), np.uint8)
    sums = sum_cells(pixels, skin_map, CELL_SIDE)
    return describe_patches(sums, find_patches(sums))


@allocating_kernel
def reduce_patches(weights: Floats, log_odds: Floats) -> Floats:
    """Return the patches' mean logit and mean probability, and three log areas, shape (5,).

    The areas are of all patches, weighted by 1, by their probability and by its fourth power.
    """
    area = mean = skin_area = confident_area = 0.0
    for i, weight in enumerate(weights):
        probability = 1 / (1 + math.exp(min(-log_odds[i, 0], 30)))
        area += weight
        mean += weight * log_odds[i, 0]
        skin_area += weight * probability
        confident_area += weight * probability**4
    out = np.empty(5, np.float32)
    out[0], out[1] = mean / (area + 0.01), skin_area / (area + 0.01)
    for i, amount in enumerate((area, skin_area, confident_area)):
        out[2 + i] = math.log(amount + 0.002)
    return out


def sum_cells(pixels: Rgb, skin_map: SkinMap, cell_side: int) -> Floats:
    """Return each cell's weighted sums of log brightness, two chromas and their gradients.

    The shape is (rows, columns, SUM_COUNT). The sums are divided by the cell's area.
    """
    height, width = skin_map.shape
    sums = np.zeros((height // cell_side, width // cell_side, SUM_COUNT), np.float32)
    _add_pixels(pixels, skin_map, np.empty((height, width, 4), np.float32), cell_side, sums)
    sums *= F(1 / cell_side**2)
    return sums


@kernel
def _add_pixels(pixels: Rgb, skin_map: SkinMap, planes: Floats, side: int, sums: Floats) -> None:
    height, width = skin_map.shape
    for y in range(height):
        for x in range(width):
            red, green = np.int32(pixels[y, x, 0]), np.int32(pixels[y, x, 1])
            blue = np.int32(pixels[y, x, 2])
            planes[y, x, 0] = _WEIGHT[skin_map[y, x]]
            planes[y, x, 1] = _LIGHT[red + green + blue]
            planes[y, x, 2] = F(red - green) * _INVERSE[red + green + blue]
            planes[y, x, 3] = F(green - blue) * _INVERSE[red + green + blue]
    for y in range(height):
        above, row, below = planes[max(y - 1, 0)], planes[y], planes[min(y + 1, height - 1)]
        for x in range(width):
            weight = row[x, 0]
            if weight == 0:
                continue
            light, u, v = row[x, 1], row[x, 2], row[x, 3]
            cell = sums[np.uint32(y) // np.uint32(side), np.uint32(x) // np.uint32(side)]
            cell[0] += weight
            cell[1] += F(skin_map[y, x]) / F(255)
            cell[2] += weight * light
            cell[3] += weight * u
            cell[4] += weight * v
            cell[5] += weight * light * light
            cell[6] += weight * u * u
            cell[7] += weight * v * v
            cell[8] += weight * u * v
            cell[9] += weight * light * u
            cell[10] += weight * light * v
            # A gradient has the lowest weight among the pixels of its stencil.
            left, right = max(x - 1, 0), min(x + 1, width - 1)
            inner = min(weight, row[left, 0], row[right, 0], above[x, 0], below[x, 0])
            dx, dy = row[right, 1] - row[left, 1], below[x, 1] - above[x, 1]
            laplacian = row[right, 1] + row[left, 1] + below[x, 1] + above[x, 1] - F(4) * light
            slope = np.sqrt(dx * dx + dy * dy) + F(0.001)
            cell[11] += inner
            cell[12] += inner * slope
            cell[13] += inner * np.sqrt(slope)
            cell[14] += inner * abs(laplacian)
            cell[15] += inner * laplacian
            cell[16] += inner * (abs(row[right, 2] - row[left, 2]) + abs(below[x, 2] - above[x, 2]))
            cell[17] += inner * (abs(row[right, 3] - row[left, 3]) + abs(below[x, 3] - above[x, 3]))
            cell[18] += inner / slope * (dx * dx - dy * dy)
            cell[19] += inner / slope * F(2) * dx * dy
            cell[20] += inner * dx
            cell[21] += inner * dy


def find_patches(sums: Floats) -> NDArray[np.bool_]:
    """Return which cells of `sums` have enough skin to be a patch, shape (rows, columns)."""
    return sums[:, :, 0] > F(MIN_COVERAGE)


def describe_patches(sums: Floats, is_patch: NDArray[np.bool_], spare_count: int = 0) -> Floats:
    """Return one row per patch: its area fraction, measures per radius, and `spare_count` zeros."""
    patches = np.zeros((np.count_nonzero(is_patch), ROW_LENGTH + spare_count), np.float32)
    integral = np.zeros((sums.shape[0] + 1, sums.shape[1] + 1, SUM_COUNT))
    _fill_patches(sums, is_patch, integral, np.empty(SUM_COUNT), patches)
    return patches


@kernel
def _fill_patches(
    sums: Floats, is_patch: NDArray[np.bool_], integral: Doubles, means: Doubles, patches: Floats
) -> None:
    rows, columns, _ = sums.shape
    for y in range(rows):
        for x in range(columns):
            for i in range(SUM_COUNT):
                previous = integral[y, x + 1, i] + integral[y + 1, x, i] - integral[y, x, i]
                integral[y + 1, x + 1, i] = previous + sums[y, x, i]
    count = 0
    for y in range(rows):
        for x in range(columns):
            if not is_patch[y, x]:
                continue
            coverage = sums[y, x, 0]
            patches[count, 0] = (coverage - MIN_COVERAGE) / (1 - MIN_COVERAGE) / (rows * columns)
            for index, radius in enumerate(RADII):
                up, down = max(y - radius, 0), min(y + radius + 1, rows)
                left, right = max(x - radius, 0), min(x + radius + 1, columns)
                for i in range(SUM_COUNT):
                    window = integral[down, right, i] - integral[down, left, i]
                    window -= integral[up, right, i] - integral[up, left, i]
                    means[i] = window / ((down - up) * (right - left))
                for i, measure in enumerate(_describe_window(means)):
                    patches[count, 1 + index * MEASURE_COUNT + i] = measure
            count += 1


@inner_kernel
def _describe_window(mean: Doubles) -> tuple[float, ...]:
    """Return the measures of a window from its `mean` sums. Small constants are noise floors."""
    weight, inner = mean[0], mean[11] + 0.01
    light, u, v = mean[2] / weight, mean[3] / weight, mean[4] / weight
    light_std = math.sqrt(max(mean[5] / weight - light * light, 0) + 0.02**2)
    u_std = math.sqrt(max(mean[6] / weight - u * u, 0) + 0.006**2)
    v_std = math.sqrt(max(mean[7] / weight - v * v, 0) + 0.006**2)
    slope = mean[12] / inner + 0.01
    return (
        weight,
        math.sqrt(max(mean[1], 0)),
        mean[11] / weight,  # the fraction of interior pixels
        light,
        u,
        v,
        math.sqrt(light_std),
        math.sqrt(u_std),
        math.sqrt(v_std),
        (mean[8] / weight - u * v) / (u_std * v_std),
        (mean[9] / weight - light * u) / (light_std * u_std),  # shaded skin turns red
        (mean[10] / weight - light * v) / (light_std * v_std),
        math.sqrt(slope),
        mean[13] / inner / math.sqrt(slope),  # separates even shading from sparse edges
        math.sqrt(mean[14] / inner + 0.02),
        mean[15] / (mean[14] + 0.005),  # a limb is brightest along its middle
        math.sqrt(mean[16] / inner + 0.01),
        math.sqrt(mean[17] / inner + 0.01),
        math.sqrt(mean[18] ** 2 + mean[19] ** 2) / inner / slope,  # anisotropy, as in wood
        math.sqrt(mean[20] ** 2 + mean[21] ** 2) / (mean[12] + 1e-5),  # high for a colour ramp
    )


PATCH_STAGE = PatchStage("mlp", reduce_patches)
MEMBER = Member(observe_image, "logistic", reads_colour=True, patch_stage=PATCH_STAGE)
