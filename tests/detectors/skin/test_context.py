import cv2
import numpy as np
import pytest
from scipy.special import expit

from figleaf.detectors.skin import context
from tests.detectors.skin.test_tfom import create_image


def compute_reference_features(pixels, log_odds):
    red, green, blue = np.pad(pixels, ((1, 1), (1, 1), (0, 0)), "edge").transpose(2, 0, 1) / 1
    planes = np.array([red + 2 * green + blue, red - green, green - blue])
    centre, right, below = planes[:, 1:-1, 1:-1], planes[:, 1:-1, 2:], planes[:, 2:, 1:-1]
    gradients = abs(right - centre) + abs(below - centre)
    laplacian = abs(right + below + planes[:, 1:-1, :-2] + planes[:, :-2, 1:-1] - 4 * centre)[0]
    with_limits = zip((*gradients, gradients[0], laplacian), (192, 12, 12, 24, 64), strict=True)
    roughness = np.array([np.minimum(values, limit) for values, limit in with_limits])
    y, x = np.indices(log_odds.shape)

    def describe_window(row, column, radius):
        in_window = (
            np.maximum(abs(y // context.CELL_SIDE - row), abs(x // context.CELL_SIDE - column))
            <= radius
        )
        weights = (expit(log_odds) * in_window * (y % 2 == 0)).ravel()
        colours = centre.reshape(3, -1)
        light, *chroma = np.average(colours, 1, weights)
        covariance = np.cov(colours, aweights=weights, bias=True)
        stds = np.sqrt(covariance.diagonal() + np.array([16, 1, 1]))
        mean_roughness = np.average(roughness.reshape(5, -1), 1, weights)
        roots = np.sqrt(np.append(mean_roughness, stds) / (light + 100))
        shading = covariance[0, 1:] / stds[0] / stds[1:]
        return [*roots, *(chroma / (light + 100)), *shading]

    grid = y.max() // context.CELL_SIDE + 1, x.max() // context.CELL_SIDE + 1
    cells = [
        [describe_window(*cell, radius) for radius in context.RADII] for cell in np.ndindex(grid)
    ]
    return np.reshape(cells, (*grid, -1)).transpose(2, 0, 1)


@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (8, 8), (43, 70)])
def test_features_match_reference_implementation(shape):
    pixels = create_image(shape, contrast=8)
    log_odds = np.random.default_rng(1).normal(0, 1.5, shape).astype(np.float32)
    expected = compute_reference_features(pixels, log_odds)
    np.testing.assert_allclose(context.compute_features(pixels, log_odds), expected, atol=0.01)


@pytest.mark.parametrize("shape", [(1, 1), (8, 8), (21, 43)])
def test_shift_interpolation_matches_opencv_resize(shape):
    cells = [-(-side // context.CELL_SIDE) for side in shape]
    shifts = np.random.default_rng(2).normal(0, 3, cells).astype(np.float32)
    log_odds = np.ones(shape, np.float32)
    context.add_shifts(log_odds, shifts)
    enlarged = cv2.resize(shifts, None, fx=context.CELL_SIDE, fy=context.CELL_SIDE)
    np.testing.assert_allclose(log_odds, 1 + enlarged[: shape[0], : shape[1]], atol=1e-5)


def test_map_level_is_255_times_the_probability():
    log_odds = np.linspace(-40, 40, 10_000, dtype=np.float32).reshape(100, 100)
    assert abs(context.to_skin_map(log_odds) - 255 * expit(log_odds)).max() < 0.6
