"""Runs ONNX graphs on one thread."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from figleaf.detectors.onnx_classifier.convolution import get_target_features

SATURATION_OUTPUT = "int8/is_saturated"  # of a quantised graph: whether any range clipped
VALUE_PREFIX = "int8/value/"  # of the tensors that quantisation adds to a graph


def create_session(graph: bytes | Path, *, keeps_order: bool = False) -> Any:
    """Return a single-threaded onnxruntime session of `graph`.

    With `keeps_order`, nodes run about in the graph's order. The default is depth first, which
    defers a quantised graph's range checks to the end, and so keeps every tensor in memory.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, on import
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors reach the caller as exceptions
    if keeps_order:  # nodes of equal priority run by index
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    session = onnxruntime.InferenceSession(
        graph, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    session._model_bytes = None  # it keeps `graph` only to load it again for another provider
    return session


def should_split() -> bool:
    """Return whether `Convolution` runs on this processor, and faster than onnxruntime does."""
    features = get_target_features()
    return "avx2" in features and features.isdisjoint({"avxvnni", "avx512bw"})


class QuantisedSession:
    """Runs an 8-bit graph: in the parts of `split_graph` if `is_split` and it has any."""

    def __init__(self, graph: bytes, *, is_split: bool) -> None:
        partition = None
        if is_split:
            from figleaf.detectors.onnx_classifier.partition import split_graph  # onnx takes 20 MB

            partition = split_graph(graph)
        self._head = partition and create_session(partition.head, keeps_order=True)
        self._body = partition.body if partition else ()
        self._tail = create_session(partition.tail if partition else graph, keeps_order=True)
        self.input_names = (
            partition.inputs if partition else [x.name for x in self._tail.get_inputs()]
        )

    def run(self, output: str, inputs: Mapping[str, NDArray[Any]]) -> Any:
        """Return the tensor `output` for `inputs`, or None if a range may have clipped."""
        tensors: dict[str, Any] = dict(inputs)
        if head := self._head:
            values = head.run(None, {x.name: tensors[x.name] for x in head.get_inputs()})
            tensors.update(zip((x.name for x in head.get_outputs()), values, strict=True))
        for step in self._body:
            tensors[step.output] = step.function(*map(tensors.get, step.inputs))
            if tensors[step.output] is None:
                return None
            for name in step.last_reads:
                del tensors[name]
        feed = {x.name: tensors[x.name] for x in self._tail.get_inputs()}
        result, is_saturated = self._tail.run([output, SATURATION_OUTPUT], feed)
        return None if is_saturated.any() else result
