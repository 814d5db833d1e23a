"""The skin model's coarse scale: texture features of the skin-coloured pixels around each cell.

Fur, wood and food have skin's colours but not its texture. Every feature describes the pixels
that the TFOM classifies as skin, and none encodes their position or count: a model with that
input learns from street photos that large areas are walls, and misses faces and torsos. Features
are also relative to the lightness, since a model otherwise learns that dim pixels are not skin.

Each loop accesses few arrays, because LLVM does not vectorise it otherwise.
"""

import numpy as np
from numpy.typing import NDArray

from figleaf.media.kernels import F, allocating_kernel, inline_kernel, kernel
from figleaf.media.pixels import Floats, Rgb, SkinMap

CELL_SIDE = 8  # in pixels
RADII = (0, 1, 3)  # in cells, which gives windows of 8, 24 and 56 pixels
MEASURE_COUNT = 12
FEATURE_COUNT = len(RADII) * MEASURE_COUNT

# Indices of the weighted sums. VALUE, SQUARE and GRADIENT each start three consecutive sums: of
# lightness, red − green and green − blue.
VALUE, SQUARE, GRADIENT = 0, 3, 6
GRAIN, LAPLACIAN, CROSS_PRODUCT, WEIGHT, SUM_COUNT = 9, 10, 11, 13, 14

type Planes = NDArray[np.int16]


@inline_kernel
def _estimate_sigmoid(log_odds: np.float32) -> np.float32:
    """Return the sigmoid of `log_odds` to within 0.0003, avoiding exp, which is not vectorised.

    The exponential is a short Taylor series, squared five times.
    """
    x = min(max(-log_odds, F(-12)), F(12)) * F(1 / 32)
    odds_against = F(1) + x + F(0.5) * x * x
    for _ in range(5):
        odds_against *= odds_against
    return F(1) / (F(1) + odds_against)


@inline_kernel
def _to_opponent_planes(pixels: Rgb) -> Planes:
    """Return 4 × lightness, red − green and green − blue, edge-padded: (3, height+2, width+2)."""
    height, width, _ = pixels.shape
    planes = np.empty((3, height + 2, width + 2), np.int16)
    for y in range(height + 2):
        row = pixels[min(max(y - 1, 0), height - 1)].reshape(-1)
        light, red, yellow = planes[0, y], planes[1, y], planes[2, y]
        for x in range(width):
            r, g, b = np.int16(row[3 * x]), np.int16(row[3 * x + 1]), np.int16(row[3 * x + 2])
            light[x + 1], red[x + 1], yellow[x + 1] = r + 2 * g + b, r - g, g - b
        for line in (light, red, yellow):
            line[0], line[-1] = line[1], line[-2]
    return planes


@inline_kernel
def _add_row_sums(planes: Planes, y: int, log_odds: Floats, weights: Floats, sums: Floats) -> None:
    """Add the colour and texture of row `y`, weighted by skin probability, to the column `sums`.

    Gradients are clipped, so that an object's outline has little influence.
    """
    width, light = len(weights), planes[0, y : y + 3]
    for x in range(width):
        weights[x] = _estimate_sigmoid(log_odds[x])
        sums[WEIGHT, x] += weights[x]
    for k, limit in enumerate((192, 12, 12)):
        middle, below = planes[k, y + 1], planes[k, y + 2]
        values, squares, gradients = sums[VALUE + k], sums[SQUARE + k], sums[GRADIENT + k]
        for x in range(width):
            centre = F(middle[x + 1])
            gradient = abs(F(middle[x + 2]) - centre) + abs(F(below[x + 1]) - centre)
            values[x] += weights[x] * centre
            squares[x] += weights[x] * centre * centre
            gradients[x] += weights[x] * min(gradient, F(limit))
    for k in range(2):
        chroma, products = planes[1 + k, y + 1], sums[CROSS_PRODUCT + k]
        for x in range(width):
            products[x] += weights[x] * F(light[1, x + 1]) * F(chroma[x + 1])
    grains, laplacians = sums[GRAIN], sums[LAPLACIAN]
    for x in range(width):
        centre, right, below = F(light[1, x + 1]), F(light[1, x + 2]), F(light[2, x + 1])
        laplacian = right + below + F(light[1, x]) + F(light[0, x + 1]) - F(4) * centre
        grains[x] += weights[x] * min(abs(right - centre) + abs(below - centre), F(24))
        laplacians[x] += weights[x] * min(abs(laplacian), F(64))


@allocating_kernel
def _sum_cells(pixels: Rgb, log_odds: Floats) -> Floats:
    """Return each cell's weighted sums over every second pixel row: (SUM_COUNT, rows, columns)."""
    height, width = log_odds.shape
    rows, columns = -(-height // CELL_SIDE), -(-width // CELL_SIDE)
    planes = _to_opponent_planes(pixels)
    weights = np.empty(width, np.float32)
    cells = np.empty((SUM_COUNT, rows, columns), np.float32)
    for row in range(rows):
        sums = np.zeros((SUM_COUNT, columns * CELL_SIDE), np.float32)
        for y in range(row * CELL_SIDE, min((row + 1) * CELL_SIDE, height), 2):
            _add_row_sums(planes, y, log_odds[y], weights, sums)
        for k in range(SUM_COUNT):
            line, out = sums[k], cells[k, row]
            for column in range(columns):
                total = F(0)
                for x in range(CELL_SIDE):
                    total += line[column * CELL_SIDE + x]
                out[column] = total
    return cells


@inline_kernel
def _copy_values(source: Floats, target: Floats) -> None:
    """Copy `source` to `target` in a loop; numba takes seconds to compile a slice assignment."""
    for i in range(len(target)):
        target[i] = source[i]


@allocating_kernel
def _sum_windows(cells: Floats, radius: int) -> Floats:
    """Return the sums of `cells` over square windows of `radius` cells, in the same shape.

    Zero padding separates the rows and planes, so that one flat loop covers all of them.
    """
    _, rows, columns = cells.shape
    padded = np.zeros((SUM_COUNT + 1, rows + radius, columns + radius), np.float32)
    for k in range(SUM_COUNT):
        for row in range(rows):
            _copy_values(cells[k, row], padded[k, row + radius, radius:])
    flat = padded.reshape(-1)
    for stride in (1, columns + radius):
        summed = flat.copy()
        for distance in range(1, 2 * radius + 1):
            shifted = flat[distance * stride :]
            for i in range(len(shifted)):
                summed[i] += shifted[i]
        flat = summed
    windows, padded_sums = np.empty_like(cells), flat.reshape(padded.shape)
    for k in range(SUM_COUNT):
        for row in range(rows):
            _copy_values(padded_sums[k, row], windows[k, row])
    return windows


@allocating_kernel
def _describe_windows(sums: Floats, out: Floats) -> None:
    """Write the measures of the window `sums` to `out`, shape (MEASURE_COUNT, cells).

    They are roughness, standard deviation, chroma, and the correlation of chroma with lightness.
    The small constants are noise floors.
    """
    count = sums.shape[1]
    means = np.empty((WEIGHT, count), np.float32)
    for k in range(WEIGHT):
        for i in range(count):
            means[k, i] = sums[k, i] / sums[WEIGHT, i]
    inverse_light = F(1) / (means[VALUE] + F(100))
    stds = np.empty((3, count), np.float32)
    for k, floor in enumerate((16, 1, 1)):
        for i in range(count):
            variance = max(means[SQUARE + k, i] - means[VALUE + k, i] ** 2, F(0))
            stds[k, i] = np.sqrt(variance + F(floor))
    for k in range(5):  # the three gradients, the grain and the Laplacian
        for i in range(count):
            out[k, i] = np.sqrt(means[GRADIENT + k, i] * inverse_light[i])
    for k in range(3):
        for i in range(count):
            out[5 + k, i] = np.sqrt(stds[k, i] * inverse_light[i])
    for k in range(2):
        light, chroma, product = means[VALUE], means[VALUE + 1 + k], means[CROSS_PRODUCT + k]
        for i in range(count):
            out[8 + k, i] = chroma[i] * inverse_light[i]
        for i in range(count):
            out[10 + k, i] = (product[i] - light[i] * chroma[i]) / stds[0, i] / stds[1 + k, i]


def compute_features(pixels: Rgb, log_odds: Floats) -> Floats:
    """Return the features of each cell of `pixels`, shape (FEATURE_COUNT, rows, columns).

    `log_odds` is the TFOM's output, (height, width). This function is not a kernel, because numba
    would compile its callees a second time.
    """
    cells = _sum_cells(pixels, log_odds)
    _, rows, columns = cells.shape
    out = np.empty((len(RADII), MEASURE_COUNT, rows * columns), np.float32)
    for index, radius in enumerate(RADII):
        windows = _sum_windows(cells, radius) if radius else cells
        _describe_windows(windows.reshape(SUM_COUNT, -1), out[index])
    return out.reshape(FEATURE_COUNT, rows, columns)


@inline_kernel
def _locate_pixel(pixel: int, cell_count: int) -> tuple[int, int, np.float32]:
    """Return the two cells whose centres enclose `pixel`, and the second's weight, from 0 to 1."""
    position = max(2 * pixel + 1 - CELL_SIDE, 0)  # in half pixels
    first = position // (2 * CELL_SIDE)
    return first, min(first + 1, cell_count - 1), F(position % (2 * CELL_SIDE)) / F(2 * CELL_SIDE)


@allocating_kernel
def add_shifts(log_odds: Floats, shifts: Floats) -> None:
    """Add the per-cell `shifts` to `log_odds` in place, interpolating between cell centres."""
    (height, width), (rows, columns) = log_odds.shape, shifts.shape
    resized = np.empty((rows, width), np.float32)
    for x in range(width):
        left, right, weight = _locate_pixel(x, columns)
        for row in range(rows):
            resized[row, x] = shifts[row, left] + weight * (shifts[row, right] - shifts[row, left])
    for y in range(height):
        up, down, weight = _locate_pixel(y, rows)
        for x in range(width):
            log_odds[y, x] += resized[up, x] + weight * (resized[down, x] - resized[up, x])


def to_skin_map(log_odds: Floats) -> SkinMap:
    """Convert `log_odds`, shape (height, width), to probabilities scaled to 0–255."""
    levels = np.empty(log_odds.size, np.uint8)
    _write_levels(log_odds.ravel(), levels)
    return levels.reshape(log_odds.shape)


@kernel
def _write_levels(log_odds: Floats, levels: SkinMap) -> None:
    for i in range(len(log_odds)):
        levels[i] = np.int32(F(255) * _estimate_sigmoid(log_odds[i]) + F(0.5))
