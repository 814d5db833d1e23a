"""Queries on the nodes of an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper


def get_attribute(node: NodeProto, name: str, default: Any) -> Any:
    values = (helper.get_attribute_value(item) for item in node.attribute if item.name == name)
    return next(values, default)


def has_plain_window(convolution: NodeProto) -> bool:
    """Return whether `convolution` has no groups, no dilation and no automatic padding."""
    return (
        get_attribute(convolution, "group", 1) == 1
        and get_attribute(convolution, "dilations", [1, 1]) == [1, 1]
        and get_attribute(convolution, "auto_pad", b"NOTSET") in (b"NOTSET", b"VALID")
    )


def list_inputs(model: ModelProto) -> list[str]:
    """Return the names of the inputs that a run of `model` needs. Old graphs list weights too."""
    constants = {tensor.name for tensor in model.graph.initializer}
    return [each.name for each in model.graph.input if each.name not in constants]


def list_consumers(model: ModelProto) -> dict[str, list[NodeProto]]:
    """Return the nodes that read each tensor. An empty node stands for an output of `model`."""
    consumers = defaultdict(list, {output.name: [NodeProto()] for output in model.graph.output})
    for node in model.graph.node:
        for name in node.input:
            consumers[name].append(node)
    return consumers


def build_model(
    nodes: Sequence[NodeProto],
    inputs: Iterable[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    constants: Iterable[TensorProto],
    opsets: Iterable[Any],
) -> ModelProto:
    """Return a model of those `nodes`, `inputs` and `constants` on which the `outputs` depend."""
    needed, selected = {output.name for output in outputs}, []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
            selected.append(node)
    graph = helper.make_graph(
        selected[::-1],
        "network",
        [each for each in inputs if each.name in needed],
        outputs,
        [each for each in constants if each.name in needed],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)
