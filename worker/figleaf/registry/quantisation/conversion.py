"""Quantises a classifier, and checks that it then gives the same scores in less time."""

from time import thread_time

import numpy as np
from onnx import ModelProto, version_converter

from figleaf.detectors.onnx_classifier.graphs import list_inputs
from figleaf.detectors.onnx_classifier.network import Network, Preprocessor
from figleaf.detectors.onnx_classifier.preset import Preset
from figleaf.registry import graphs
from figleaf.registry.quantisation.rewriting import GraphQuantiser
from figleaf.registry.quantisation.stem import connect_stem_to_pixels
from figleaf.registry.quantisation.synthetic import iter_synthetic_images
from figleaf.runtime.terminal import escape_text

MIN_OPSET = 13
CALIBRATION_IMAGE_COUNT = 32
CHECK_IMAGE_COUNT = 24
# Generated images score near 0, so scores are compared as log odds. At a score of 0.5, where it
# is largest, a change of the score is a quarter of that of its log odds.
MAX_LOGIT_CHANGE = 0.3
MIN_PROBABILITY = 1e-6  # float32 cannot tell a probability that is nearer to 1 from 1
MIN_SPEEDUP = 1.15


class QuantisationError(Exception):
    """The reason why a classifier stays in float32."""


def quantise_network(model: ModelProto, preset: Preset) -> bytes | None:
    """Return the 8-bit graph of the valid `model`, or None if it has nothing to quantise.

    It may modify `model`. Raises `QuantisationError` if that graph fails a check.
    """
    if graphs.has_subgraphs(model):
        return None
    graph = model.SerializeToString()
    try:
        preprocessor = Preprocessor(preset.input)
        model = prepare_graph(model, preprocessor)
        quantiser = GraphQuantiser(model)
        if not quantiser.has_candidates():
            return None
        images = map(preprocessor.to_pixels, iter_synthetic_images(CALIBRATION_IMAGE_COUNT))
        inputs = [preprocessor.build_inputs(list_inputs(model), each) for each in images]
        quantised_graph = quantiser.build_model(inputs).SerializeToString()
        change, speedup = _compare_networks(
            Network(preset, graph), Network(preset, graph, quantised_graph)
        )
    except Exception as error:  # the errors of onnx and onnxruntime have no common base class
        raise QuantisationError(f"it does not run: {escape_text(error)[:200]}") from error
    if change > MAX_LOGIT_CHANGE:
        raise QuantisationError(
            f"a score's log odds change by {change:.2f} on average; the limit is {MAX_LOGIT_CHANGE}"
        )
    if speedup < MIN_SPEEDUP:
        raise QuantisationError(f"it is only {speedup:.2f} times as fast")
    return bytes(quantised_graph)


def prepare_graph(model: ModelProto, preprocessor: Preprocessor) -> ModelProto:
    """Return an equivalent of `model` that suits 8 bits. It may be `model`, modified."""
    if any(each.domain == "" and each.version < MIN_OPSET for each in model.opset_import):
        model = version_converter.convert_version(model, MIN_OPSET)
    graphs.propagate_strides(model)
    graphs.merge_projections(model)
    connect_stem_to_pixels(model, preprocessor)
    return model


def _compare_networks(original: Network, quantised: Network) -> tuple[float, float]:
    """Return the largest mean change of a score's log odds, and the speed-up of `quantised`."""
    rows = []
    for image in iter_synthetic_images(CHECK_IMAGE_COUNT, seed=1):
        row = []
        for network in (original, quantised):  # in turns, so that load affects both equally
            start = thread_time()
            row.append([*network.predict_scores(image).values(), thread_time() - start])
        rows.append(row)
    values = np.array(rows)  # by image, network and score, with the seconds last
    scores = values[..., :-1].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    changes = np.abs(np.diff(np.log(scores / (1 - scores)), axis=1))
    original_seconds, quantised_seconds = values[..., -1].sum(axis=0)
    return float(changes.mean(axis=0).max()), float(original_seconds / quantised_seconds)
