import sys

import numpy as np
import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.network import Network
from figleaf.detectors.onnx_classifier.preset import GRAPH
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.settings import load_settings
from tests.registry.networks import GORE, SAFE, SEXUAL, build_graph, build_preset, install_network
from tests.shapes import create_png

LEVELS = {"strict": 0.1, "review": 0.5}


def score_colour(network, colour):
    return network.predict_scores(Image.new("RGB", (50, 30), colour))


def test_each_score_comes_from_its_own_label():
    network = Network(build_preset(), build_graph())
    assert score_colour(network, GORE) == pytest.approx({"gore": 1, "sexual": 0}, abs=1e-3)
    assert score_colour(network, SEXUAL) == pytest.approx({"gore": 0, "sexual": 1}, abs=1e-3)
    assert score_colour(network, SAFE) == pytest.approx({"gore": 0, "sexual": 0}, abs=1e-3)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ({"activation": "softmax"}, 2 / 3),
        ({"activation": "sigmoid", "exclusive": False}, 1 / (1 + np.exp(-1))),
    ],
)
def test_exclusive_labels_are_summed_and_others_take_the_maximum(output, expected):
    either = {"either": LEVELS | {"labels": ["NSFL", "NSFW"]}}
    network = Network(build_preset(output=output, scores=either), build_graph(last="Identity"))
    assert score_colour(network, (20, 20, 20)) == pytest.approx({"either": expected})


def test_a_graph_with_free_dimensions_is_accepted():
    network = Network(build_preset(), build_graph(shape=("batch", 3, "height", "width")))
    assert score_colour(network, SEXUAL)["sexual"] > 0.99


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shape": (8, 3, 224, 224)}, r"takes tensor\(float\) of shape \[8, 3, 224, 224\]"),
        ({"weights": np.ones((3, 2))}, "2 values, and the preset has 3 labels"),
        ({"output": "out"}, r"outputs are \['out'\]"),
        ({"last": "Identity"}, "not between 0 and 1"),
        ({"last": "Sigmoid"}, "does not add up to 1"),
        ({"weights": np.full((3, 3), np.nan)}, "not finite"),
        ({"last": "NoSuchOperator"}, "NoSuchOperator"),
    ],
)
def test_graph_that_mismatches_its_preset_fails_to_load(options, cause):
    with pytest.raises(FigleafError, match=f"image-safety-xs cannot be used: .*{cause}"):
        Network(build_preset(), build_graph(**options))


def test_network_with_a_missing_file_fails_to_load():
    install_network()
    (model,) = catalog.load_active_models(load_settings()).networks
    (model.directory / GRAPH).unlink()
    with pytest.raises(FigleafError, match=f"{model.id} cannot be read"):
        Network.load(model)


def test_inference_failure_affects_only_that_image():
    logarithms = build_preset(output={"activation": "softmax"})
    install_network(build_graph(last="Log"), logarithms)
    pipeline = ModerationPipeline(catalog.load_active_models(load_settings()))
    verdict = pipeline.moderate(
        create_png(((0, 0, 200), (0, 90, 200)))
    ).verdict  # the logarithm of 0 red
    assert verdict.is_retryable and "not finite" in verdict.decision.reasons[0].detail
    assert "sexual" in pipeline.moderate(create_png((SAFE, SEXUAL))).verdict.findings.scores


def test_session_does_not_keep_the_bytes_of_its_graph():
    graph = build_graph()
    reference_count = sys.getrefcount(graph)
    session = create_session(graph)
    assert sys.getrefcount(graph) == reference_count and session.get_inputs()
