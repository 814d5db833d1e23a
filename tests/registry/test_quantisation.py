"""Any classifier is converted to 8 bits at installation, unless that changes its scores."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from PIL import Image

from figleaf.detectors.onnx_classifier.graphs import list_inputs
from figleaf.detectors.onnx_classifier.network import (
    PIXELS_INPUT,
    Network,
    Preprocessor,
)
from figleaf.detectors.onnx_classifier.preset import GRAPH, QUANTISED_GRAPH
from figleaf.detectors.onnx_classifier.sessions import SATURATION_OUTPUT, create_session
from figleaf.registry import packing
from figleaf.registry.quantisation import conversion
from figleaf.registry.quantisation.rewriting import GraphQuantiser
from figleaf.registry.quantisation.rounding import round_filters
from figleaf.registry.quantisation.stem import connect_stem_to_pixels
from tests.registry.networks import build_model, build_preset

SHAPE = (1, 3, 16, 16)
PRESET = build_preset(input={"size": 16, "range": 1, "mean": (0.5, 0.5, 0.5)})
PREPROCESSOR = Preprocessor(PRESET.input)


@pytest.fixture(autouse=True)
def quick_conversion(monkeypatch):
    for name, value in {
        "CALIBRATION_IMAGE_COUNT": 4,
        "CHECK_IMAGE_COUNT": 3,
        "MIN_SPEEDUP": 0,
    }.items():
        monkeypatch.setattr(conversion, name, value)


def build_classifier():
    """Return residual blocks, a depthwise convolution between float nodes, and a large matrix."""
    random, node = np.random.default_rng(0), helper.make_node
    shapes = {"stem": (8, 3, 3, 3), "branch": (8, 8, 3, 3), "depthwise": (8, 1, 3, 3), "bias": (8,)}
    shapes |= {"left": (8, 8, 1, 1), "right": (8, 8, 1, 1)}
    constants = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    constants["branch"][0] = 0  # trained networks have dead filters
    constants |= {
        "wide": random.normal(0, 0.1, (128, 512)),
        "last": random.normal(0, 0.05, (512, 3)),
    }
    nodes = [
        node("Conv", ["image", "stem", "bias"], ["a"], strides=[2, 2], pads=[1] * 4),
        node("Relu", ["a"], ["b"]),
        node("MaxPool", ["b"], ["c"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["c", "branch"], ["d"], pads=[1] * 4),
        node("Add", ["c", "d"], ["e"]),
        node("Relu", ["e"], ["block"]),
        node("Conv", ["c", "left"], ["shortcut"], kernel_shape=[1, 1]),
        node("Conv", ["block", "right"], ["projection"], kernel_shape=[1, 1]),
        node("Add", ["shortcut", "projection"], ["sum"]),
        node("Tanh", ["sum"], ["f"]),
        node("Conv", ["f", "depthwise", "bias"], ["g"], group=8, pads=[1] * 4),
        node("Flatten", ["g"], ["h"]),
        node("MatMul", ["h", "wide"], ["i"]),
        node("MatMul", ["i", "last"], ["logits"]),
        node("Softmax", ["logits"], ["probabilities"]),
    ]
    return build_model(nodes, constants, SHAPE)


def quantise_classifier(contrast):
    """Return the 8-bit classifier, calibrated on noise of `contrast` levels, and that noise."""
    model = conversion.prepare_graph(build_classifier(), PREPROCESSOR)
    noise = np.random.default_rng(0).integers(128 - contrast, 128 + contrast, (8, 16, 16, 3), "u1")
    inputs = [PREPROCESSOR.build_inputs(list_inputs(model), pixels) for pixels in noise]
    return GraphQuantiser(model).build_model(inputs), noise


def test_any_classifier_is_quantised_and_keeps_its_scores():
    graph = build_classifier().SerializeToString()
    files, warnings = packing.pack_network(graph, PRESET)
    assert warnings == [] and files[GRAPH] == graph
    assert b"QLinearAdd" in files[QUANTISED_GRAPH] and b"QuantizeMatMul" in files[QUANTISED_GRAPH]
    image = Image.radial_gradient("L").convert("RGB")
    expected = Network(PRESET, graph).predict_scores(image)
    actual = Network(PRESET, graph, files[QUANTISED_GRAPH]).predict_scores(image)
    assert actual != expected and actual == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("colour", ["black", "white"])
def test_image_beyond_the_calibrated_ranges_is_scored_in_float32(colour):
    graph, (quantised, faint) = build_classifier().SerializeToString(), quantise_classifier(3)
    quantised_graph, image = quantised.SerializeToString(), Image.new("RGB", (16, 16), colour)
    inputs = {PIXELS_INPUT: faint[:1]}
    assert not create_session(quantised_graph).run([SATURATION_OUTPUT], inputs)[0].any()
    scores = Network(PRESET, graph, quantised_graph).predict_scores(image)
    assert scores == Network(PRESET, graph).predict_scores(image)


@pytest.mark.parametrize(
    ("odds_factor", "is_exact"), [(0.1, False), (0.5, True), (2, True), (10, False)]
)
def test_score_near_the_block_threshold_is_computed_in_float32(odds_factor, is_exact):
    graph, (quantised, noise) = build_classifier().SerializeToString(), quantise_classifier(100)
    exact = Network(PRESET, graph).predict_scores(noise[0])["sexual"]
    odds = odds_factor * exact / (1 - exact)
    levels = {"labels": ["NSFW"], "strict": 0, "review": 0, "block": odds / (1 + odds)}
    preset = build_preset(input=PRESET.input.model_dump(), scores={"sexual": levels})
    scores = Network(preset, graph, quantised.SerializeToString()).predict_scores(noise[0])
    assert (scores["sexual"] == exact) == is_exact


def test_no_pair_of_products_can_overflow_16_bits():
    model, _ = quantise_classifier(100)
    arrays = map(numpy_helper.to_array, model.graph.initializer)
    filters = [x for x in arrays if x.dtype == np.int8 and x.ndim == 4 and x.shape[1] > 1]
    assert len(filters) == 3
    for weights in filters:
        assert np.abs(weights[:, 0::2].astype(int) + weights[:, 1::2]).max() * 255 < 2**15


def test_error_feedback_beats_plain_rounding_on_correlated_inputs():
    random = np.random.default_rng(0)
    weights = random.normal(0, 20, (64, 16, 1, 1)).astype(np.float32)
    inputs = random.normal(size=(16, 2)) @ random.normal(size=(2, 500))
    plain, compensated = (
        ((rounded - weights)[..., 0, 0] @ inputs).std()
        for rounded in (np.rint(weights), round_filters(weights, inputs @ inputs.T / 500))
    )
    assert compensated < 0.7 * plain


def connect_stem(prefix, kernel=(3, 3), pads=(1, 1, 1, 1)):
    """Return the inputs of a stem after the nodes `prefix`, and check that its output is kept."""
    weights = np.random.default_rng(0).normal(size=(4, 3, *kernel))
    constants = {"w": weights, "bias": [1, 2, 3, 4], "mean": np.reshape([-9, 0, 70], (3, 1, 1))}
    stem = helper.make_node("Conv", ["x", "w", "bias"], ["y"], strides=[2, 2], pads=pads)
    model = build_model([prefix, stem], constants, SHAPE, "y")
    preset = build_preset(input={"size": 16, "mean": (104, 117, 123), "std": (1, 1, 0.5)})
    preprocessor = Preprocessor(preset.input)
    pixels = np.random.default_rng(1).integers(0, 256, (16, 16, 3), np.uint8)

    def run_model():
        inputs = preprocessor.build_inputs(list_inputs(model), pixels)
        return create_session(model.SerializeToString()).run(None, inputs)[0]

    exact = run_model()
    connect_stem_to_pixels(model, preprocessor)
    np.testing.assert_allclose(run_model(), exact, atol=0.02)
    return list_inputs(model)


@given(
    kernel=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    pads=st.lists(st.integers(0, 3), min_size=4, max_size=4),
)
def test_stem_reads_pixels_through_a_linear_normalisation(kernel, pads):
    inputs = connect_stem(helper.make_node("Sub", ["image", "mean"], ["x"]), kernel, pads)
    assert PIXELS_INPUT in inputs


@pytest.mark.parametrize(
    "prefix",
    [
        helper.make_node("Abs", ["image"], ["x"]),
        helper.make_node("Transpose", ["image"], ["x"], perm=[0, 1, 3, 2]),
        helper.make_node("AveragePool", ["image"], ["x"], kernel_shape=[3, 3]),
        helper.make_node("Sum", ["image", *["mean"] * 9], ["x"]),  # no pixel becomes 0
    ],
)
def test_stem_stays_in_float32_after_any_other_operation(prefix):
    assert connect_stem(prefix) == ["image"]


@pytest.mark.parametrize(
    ("limit", "value", "reason"),
    [("MAX_LOGIT_CHANGE", 1e-5, "log odds"), ("MIN_SPEEDUP", 1000, "as fast")],
)
def test_classifier_that_fails_a_check_stays_in_float32(monkeypatch, limit, value, reason):
    monkeypatch.setattr(conversion, limit, value)
    files, (warning,) = packing.pack_network(build_classifier().SerializeToString(), PRESET)
    assert QUANTISED_GRAPH not in files and reason in warning
