import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from figleaf.detectors.skin import tfom
from figleaf.detectors.skin.model import COLOUR_RANGE, MAX_DEPTH, PAIR_RANGE
from tests.detectors.skin import naive

DEPTHS = range(MAX_DEPTH + 1)


def create_tables(sample):
    """Return asymmetric colour and pair tables with values from `sample(limits, shape)`."""
    colours, pairs = sample(COLOUR_RANGE, tfom.BINS**3), sample(PAIR_RANGE, (tfom.BINS**3, 3))
    pairs[tfom.NO_EDGE] = 1
    return colours.astype(np.float32), pairs.astype(np.float32)


RNG = np.random.default_rng(0)
MODERATE_TABLES = create_tables(lambda _, shape: RNG.lognormal(0, 1, shape))
EXTREME_TABLES = create_tables(RNG.choice)


def create_image(shape, seed=0, contrast=30):
    noise = np.random.default_rng(seed).normal((170, 130, 110), contrast, (*shape, 3))
    pixels = noise.clip(0, 255).astype(np.uint8)
    pixels.flags.writeable = False  # as in SkinModel, which avoids recompilation
    return pixels


def run_kernel(pixels, colours, pairs, depth):
    return tfom.propagate_beliefs(pixels, colours, tfom.expand_pair_table(pairs), depth)


def assert_matches_reference(pixels, tables, depth):
    expected = naive.compute_skin_odds(pixels, *tables, depth)
    np.testing.assert_allclose(run_kernel(pixels, *tables, depth), expected, rtol=1e-3)


@pytest.mark.parametrize("depth", DEPTHS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (1, 2), (2, 1), (1, 70), (70, 1), (2 * tfom.STRIP_HEIGHT + 3, 3), (4, 37)]
)
def test_kernel_matches_reference_implementation(shape, depth):
    assert_matches_reference(create_image(shape), MODERATE_TABLES, depth)


@given(
    st.tuples(st.integers(1, 9), st.integers(1, 9)),
    st.integers(0, 1000),
    st.sampled_from([0, 3, 30, 300]),
    st.sampled_from(DEPTHS),
)
def test_kernel_matches_reference_at_any_contrast(shape, seed, contrast, depth):
    assert_matches_reference(create_image(shape, seed, contrast), MODERATE_TABLES, depth)


@pytest.mark.parametrize("depth", DEPTHS)
def test_tables_at_their_limits_do_not_overflow(depth):
    assert_matches_reference(create_image((12, 12)), EXTREME_TABLES, depth)


def test_beliefs_on_a_chain_are_the_exact_marginals():
    pixels, (colours, pairs) = create_image((1, MAX_DEPTH + 1)), MODERATE_TABLES
    line = pixels[0]
    phi = [(1, colours[naive.compute_colour_bin(pixel)]) for pixel in line]
    psi = [(1, *pairs[naive.compute_gradient_bin(*pair)]) for pair in itertools.pairwise(line)]
    labellings = np.array(list(np.ndindex((2,) * len(line))))
    joint = [
        np.prod([*map(np.take, [*phi, *psi], [*y, *(2 * y[:-1] + y[1:])], strict=True)])
        for y in labellings
    ]
    exact = (joint @ labellings) / (joint @ (1 - labellings))
    np.testing.assert_allclose(run_kernel(pixels, *MODERATE_TABLES, MAX_DEPTH)[0], exact, rtol=1e-4)


def test_calibration_is_linear_in_the_log_odds():
    odds = np.geomspace(1e-30, 1e30, 10_000, dtype=np.float32).reshape(100, 100)
    calibrated = tfom.calibrate_odds(odds, 0.5, -2.0)
    np.testing.assert_allclose(calibrated, 0.5 * np.log(odds) - 2, atol=1e-4)
