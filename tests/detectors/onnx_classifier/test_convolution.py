"""The AVX2 convolution against a plain one in 64-bit integers."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

from figleaf.detectors.onnx_classifier.convolution import Convolution, get_target_features

needs_avx2 = pytest.mark.skipif("avx2" not in get_target_features(), reason="needs AVX2")
pytestmark = needs_avx2


def create_weights(random, shape, spread):
    """Return weights of which each adjacent pair adds up to 128 at most."""
    weights = random.normal(0, spread, shape).round().clip(-127, 127)
    weights[:, 1::2] = weights[:, 1::2].clip(-128 - weights[:, ::2], 128 - weights[:, ::2])
    return weights.astype(np.int8)


def sum_products(values, weights, strides=(1, 1), pads=(0, 0, 0, 0)):
    padded = np.pad(values.astype(int), ((0, 0), pads[::2], pads[1::2], (0, 0)))
    windows = sliding_window_view(padded, weights.shape[2:], (1, 2))
    windows = windows[:, :: strides[0], :: strides[1]]
    return np.tensordot(windows, weights.astype(int), ((3, 4, 5), (1, 2, 3)))


def build_convolution(weights, scale, zero_point=128, strides=(1, 1), pads=(0, 0, 0, 0)):
    biases, scales = np.zeros(len(weights), np.int32), np.full(len(weights), scale, np.float32)
    return Convolution(weights, biases, scales, zero_point, strides, pads)


def test_target_features_are_those_of_the_processor():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert ("avx512bw" in get_target_features()) == ("avx512bw" in flags)


@given(
    size=st.tuples(st.integers(1, 2), st.integers(3, 14), st.integers(3, 14)),
    window=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    strides=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    pads=st.tuples(*[st.integers(0, 2)] * 4),
    depths=st.tuples(st.sampled_from([16, 48]), st.sampled_from([32, 96])),
    spreads=st.tuples(st.sampled_from([10, 40, 200]), st.sampled_from([10, 50, 1000])),
)
def test_result_is_exact_for_small_and_large_values(size, window, strides, pads, depths, spreads):
    random = np.random.default_rng(0)
    weights = create_weights(random, (*depths, *window), spreads[0])
    values = random.normal(0, spreads[1], (*size, depths[1])).clip(0, 255).astype(np.uint8)
    biases = random.integers(-999, 999, depths[0], np.int32)
    sums = sum_products(values, weights, strides, pads) + biases
    scales = (random.uniform(60, 120, depths[0]) / np.abs(sums).max()).astype(np.float32)
    actual = Convolution(weights, biases, scales, 128, strides, pads)(values)
    np.testing.assert_allclose(actual, sums * scales + 128, atol=0.501)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("half", [0, 2])
@pytest.mark.parametrize("level", [31, 32, 33, 255])
def test_sum_at_the_limit_of_16_bits_does_not_wrap(sign, half, level):
    """16 products of 64 and 32 add up to 2 ** 15. Only one filter and one position have them."""
    channels = np.isin(np.arange(64) % 4, [half, half + 1]) & (np.arange(64) >= 32)
    weights, values = np.zeros((32, 64, 1, 1), np.int8), np.zeros((1, 3, 4, 64), np.uint8)
    weights[29, channels], values[0, 2, 1, channels] = sign * 64, level
    expected = sum_products(values, weights) / 4096 + 128
    actual = build_convolution(weights, 1 / 4096)(values)
    np.testing.assert_allclose(actual, expected, atol=0.501)


@pytest.mark.parametrize(
    ("weight", "zero_point", "expected"),
    [(126, 128, 254), (127, 128, None), (-127, 128, 1), (-128, 128, None), (-128, 0, 0)],
)
def test_level_at_the_end_of_the_range_gives_no_output(weight, zero_point, expected):
    weights, values = np.zeros((32, 32, 1, 1), np.int8), np.zeros((1, 11, 11, 32), np.uint8)
    weights[17, 0], values[0, -1, -1, 0] = weight, 1
    actual = build_convolution(weights, 1, zero_point)(values)
    assert (None if actual is None else actual[0, -1, -1, 17]) == expected


def test_mismatched_shapes_are_rejected():
    convolution = build_convolution(np.zeros((16, 32, 1, 1), np.int8), 1)
    with pytest.raises(ValueError, match="does not fit"):
        convolution(np.zeros((1, 4, 4, 64), np.uint8))
    with pytest.raises(ValueError, match="does not fit"):
        convolution(np.zeros((1, 4, 4, 32), np.uint8), np.zeros((1, 2, 2, 16), np.uint8))
