import numpy as np
import pytest

from figleaf.detectors.skin.classifier import KNOTS, Combiner


@pytest.mark.parametrize("shape", [(3,), (3, 500)])
def test_combiner_sums_interpolated_curves(shape):
    rng = np.random.default_rng(0)
    curves = rng.normal(0, 2, (3, len(KNOTS))).astype(np.float32)
    logits = rng.normal(0, 8, shape).astype(np.float32)
    expected = sum(np.interp(x, KNOTS, curve) for x, curve in zip(logits, curves, strict=True))
    np.testing.assert_allclose(Combiner(curves)(logits), expected, atol=1e-4)


def test_nan_logit_raises():
    with pytest.raises(ValueError, match="not a number"):
        Combiner(np.zeros((2, len(KNOTS)), np.float32))(np.float32([1, np.nan]))


def test_wrong_knot_count_is_rejected():
    with pytest.raises(ValueError, match="knots"):
        Combiner(np.zeros((2, 21), np.float32))
