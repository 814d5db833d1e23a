"""Splits an 8-bit graph into a body for `Convolution`, and a head and a tail for onnxruntime.

The body is a chain of convolutions with their residual sums, as in a ResNet. Its tensors have the
channels last.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from figleaf.detectors.onnx_classifier.convolution import Convolution
from figleaf.detectors.onnx_classifier.convolution_kernels import BLOCK_SIZE, CHUNK_SIZE, Levels
from figleaf.detectors.onnx_classifier.graphs import (
    build_model,
    get_attribute,
    has_plain_window,
    list_consumers,
    list_inputs,
)
from figleaf.detectors.onnx_classifier.sessions import VALUE_PREFIX


class Step(NamedTuple):
    function: Callable[..., Levels | None]  # returns None if its output may have clipped
    inputs: Sequence[str]
    output: str
    last_reads: Sequence[str] = ()  # freed afterwards, so that the next output reuses cached memory


class Partition(NamedTuple):
    """Serialized graphs, and the steps between them. Each reads its predecessors' outputs."""

    inputs: Sequence[str]  # of the whole graph
    head: bytes
    body: Sequence[Step]
    tail: bytes


def split_graph(graph: bytes) -> Partition | None:
    """Return the parts of the 8-bit `graph`, or None if most convolutions do not fit the body."""
    model = onnx.load_model_from_string(graph)
    builder = _BodyBuilder(model)
    others = [node for node in model.graph.node if not builder.add_node(node)]
    steps = builder.steps.values()
    convolution_count = sum(isinstance(step.function, Convolution) for step in steps)
    if convolution_count <= sum(node.op_type == "QLinearConv" for node in others):
        return None
    entries = sorted({name for step in steps for name in step.inputs} - builder.steps.keys())

    # The head also checks the ranges of its own tensors, so that the tail need not repeat it.
    ancestors = _extract_model(model, others, [], entries).graph.node
    tensors = {name for node in ancestors for name in node.output}
    extremes = [x.output[0] for x in others if _is_range_check(x) and x.input[0] in tensors]
    exports = [
        helper.make_node("Transpose", [x], [_rename_tensor(x)], perm=[0, 2, 3, 1]) for x in entries
    ]
    head = _extract_model(
        model, [*others, *exports], [], [*map(_rename_tensor, entries), *extremes]
    )

    imports = [
        helper.make_node("Transpose", [_rename_tensor(x)], [x], perm=[0, 3, 1, 2])
        for x in builder.steps
    ]
    remaining = [node for node in others if node.output[0] not in extremes]
    for node in remaining:  # a step checks its own range
        node.input[:] = [name for name in node.input if name not in builder.extremes]
    inputs, outputs = (
        [*map(_rename_tensor, builder.steps), *extremes],
        [x.name for x in model.graph.output],
    )
    tail = _extract_model(model, [*imports, *remaining], inputs, outputs)

    body = [
        Step(f, [*map(_rename_tensor, names)], _rename_tensor(name)) for f, names, name, _ in steps
    ]
    body = _mark_last_reads(body, set(list_inputs(tail)))
    return Partition(list_inputs(model), head.SerializeToString(), body, tail.SerializeToString())


def _is_generated(node: NodeProto) -> bool:
    """Return whether quantisation added `node`. The source graph may use the same operators."""
    return bool(node.output[0].startswith(VALUE_PREFIX))


def _is_range_check(node: NodeProto) -> bool:
    return node.op_type in ("ReduceMax", "ReduceMin") and _is_generated(node)


def _rename_tensor(name: str) -> str:
    return f"{name}/channels_last"


def _extract_model(
    model: ModelProto, nodes: Sequence[NodeProto], inputs: Sequence[str], outputs: Sequence[str]
) -> ModelProto:
    """Return a model of `nodes`, which may read what `model` does, and the further `inputs`."""
    further = (helper.make_tensor_value_info(name, TensorProto.UINT8, None) for name in inputs)
    results, graph = [ValueInfoProto(name=name) for name in outputs], model.graph
    return build_model(
        nodes, [*graph.input, *further], results, graph.initializer, model.opset_import
    )


def _mark_last_reads(steps: Sequence[Step], kept: set[str]) -> list[Step]:
    """Return `steps`, each with those of its inputs that no later one reads, except `kept`."""
    last_readers = {name: step for step in steps for name in step.inputs if name not in kept}
    return [
        step._replace(last_reads=[name for name, x in last_readers.items() if x is step])
        for step in steps
    ]


class _BodyBuilder:
    """Collects the nodes of `model` that can run as steps, with no other node in between."""

    def __init__(self, model: ModelProto) -> None:
        self.steps: dict[str, Step] = {}  # by output, in the order in which they run
        self.extremes: set[str] = set()  # the outputs of the range checks that steps replace
        self._constants = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
        self._consumers = list_consumers(model)
        self._tail_tensors: set[str] = set()

    def add_node(self, node: NodeProto) -> bool:
        """Add `node`, the next one of the model, to the body if it can be. Return whether it is."""
        is_after_body = any(name in self.steps for name in node.input)
        is_in_tail = not self._tail_tensors.isdisjoint(node.input)
        if is_after_body and _is_range_check(node):
            self.extremes.update(node.output)
            return True
        can_follow = not is_in_tail and (is_after_body or node.op_type == "QLinearConv")
        if can_follow and _is_generated(node) and (step := self._build_step(node)):
            self.steps[step.output] = step
            return True
        if is_after_body or is_in_tail:
            self._tail_tensors.update(node.output)
        return False

    def _build_step(self, node: NodeProto) -> Step | None:
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        match node.op_type, attributes:
            case "QLinearConv", _:
                return self._build_convolution(node)
            case "QLinearAdd", _:
                return self._fuse_sum(node)
            case "Concat", {"axis": 1}:
                return Step(lambda *parts: np.concatenate(parts, -1), node.input, node.output[0])
            case "MaxPool", {"kernel_shape": [1, 1], "strides": [2, 2], **rest} if not rest:
                return Step(lambda values: values[:, ::2, ::2], node.input, node.output[0])
        return None

    def _build_convolution(self, node: NodeProto) -> Step | None:
        if not self._constants.keys() >= set(node.input[1:]):  # it reads the pixels
            return None
        arrays = (self._constants[name] for name in node.input[1:])
        in_scale, in_zero, weights, scales, _, out_scale, out_zero, biases = arrays
        if (
            in_zero
            or len(weights) % BLOCK_SIZE
            or weights.shape[1] % CHUNK_SIZE
            or not has_plain_window(node)
        ):
            return None
        strides, pads = get_attribute(node, "strides", [1, 1]), get_attribute(node, "pads", [0] * 4)
        scales = in_scale * scales / out_scale
        convolution = Convolution(weights, biases, scales, int(out_zero), strides, pads)
        return Step(convolution, node.input[:1], node.output[0])

    def _fuse_sum(self, node: NodeProto) -> Step | None:
        """Replace the step of a convolution that only the sum `node` reads, with one for both.

        That saves a tensor, with its rounding and its range.
        """
        out_scale, out_zero = (self._constants[name].item() for name in node.input[6:])
        terms = [
            (name, self._constants[scale].item() / out_scale, self._constants[zero].item())
            for name, scale, zero in (node.input[:3], node.input[3:6])
        ]
        for (name, scale, zero), (other, other_scale, other_zero) in (terms, terms[::-1]):
            readers = [x for x in self._consumers[name] if not _is_range_check(x)]
            function, inputs = self.steps[name][:2] if name in self.steps else (None, ())
            # With a zero point of 0, the convolution's range stands for a Relu.
            if isinstance(function, Convolution) and len(inputs) == len(readers) == 1 and zero:
                del self.steps[name]
                offset = out_zero - scale * zero - other_scale * other_zero
                function.fuse_sum(scale, other_scale, offset, is_signed=out_zero > 0)
                return Step(function, [*inputs, other], node.output[0])
        return None
