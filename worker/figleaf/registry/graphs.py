"""Parses ONNX graphs, and rewrites them to run faster."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.graphs import get_attribute, has_plain_window, list_consumers

CONTRIB_DOMAIN = "com.microsoft"  # onnxruntime's own operators


def parse_graph(content: bytes) -> ModelProto:
    """Parse `content`, rejecting external data, which would make onnxruntime open other files."""
    try:
        model = onnx.load_model_from_string(content)
    except Exception as error:  # protobuf's DecodeError, whose package has no types
        raise FigleafError("the file is not an ONNX model, or is damaged") from error
    if not model.graph.node:
        raise FigleafError("the file is not an ONNX model, or is empty")
    for message in _iter_messages(model):
        if isinstance(message, TensorProto) and message.data_location == TensorProto.EXTERNAL:
            raise FigleafError(
                "the graph keeps weights in other files (ONNX external data); export it as one file"
            )
    return model


def infer_shapes(model: ModelProto) -> dict[str, list[int]]:
    """Return the shapes of the inputs and intermediate tensors of `model`; 0 where unknown."""
    graph = shape_inference.infer_shapes(model).graph
    return {
        item.name: [length.dim_value for length in item.type.tensor_type.shape.dim]
        for item in (*graph.input, *graph.value_info)
    }


def list_non_negative_tensors(model: ModelProto) -> set[str]:
    names: set[str] = set()
    for node in model.graph.node:
        is_selection = node.op_type in ("MaxPool", "Concat")
        if node.op_type == "Relu" or (is_selection and names.issuperset(node.input)):
            names.add(node.output[0])
    return names


def is_convolution(node: NodeProto, stride: int) -> bool:
    """Return whether `node` is a 2-D convolution of `stride`, with no groups and no dilation."""
    return (
        (node.domain, node.op_type) == ("", "Conv")
        and get_attribute(node, "strides", [1, 1]) == [stride, stride]
        and has_plain_window(node)
    )


def _iter_messages(message: Any) -> Iterator[Any]:
    """Yield `message` and its descendants: attributes, branches and functions hold tensors too."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None:
            continue
        if field.is_repeated:
            for inner in getattr(message, field.name):
                yield from _iter_messages(inner)
        elif message.HasField(field.name):
            yield from _iter_messages(getattr(message, field.name))


def has_subgraphs(model: ModelProto) -> bool:
    """Return whether `model` has a branch or a loop, which may read any tensor."""
    return any(item.HasField("g") for node in model.graph.node for item in node.attribute)


def propagate_strides(model: ModelProto) -> None:
    """Rewrite `model` to skip the values that no node reads. Its output is unchanged.

    A ResNet stage begins with 1 × 1 convolutions of stride 2, which read one position in four.
    Moving that stride into the preceding block cuts the work of its last layers to a quarter.
    """
    graph, shapes = model.graph, infer_shapes(model)
    if has_subgraphs(model):
        return
    producers = {name: node for node in graph.node for name in node.output}
    consumers = list_consumers(model)

    def try_subsample(name: str) -> bool:
        """Make the producer of `name` output every second row and column. Return whether it can."""
        node = producers.get(name, NodeProto())
        if _is_pointwise(node, stride=1):
            reduce_input(node, 0)
        elif is_convolution(node, stride=1):
            _set_stride(node, 2)
        elif node.op_type in ("Relu", "Add") and all(
            shapes.get(item) == shapes.get(name, ()) for item in node.input
        ):
            for index in range(len(node.input)):
                reduce_input(node, index)
        else:
            return False
        return True

    def reduce_input(node: NodeProto, index: int) -> None:
        if len(consumers[name := node.input[index]]) > 1 or not try_subsample(name):
            node.input[index] = f"{node.output[0]}/halved/{index}"
            subsampler = _make_subsampler(name, node.input[index])
            graph.node.insert(list(graph.node).index(node), subsampler)

    for name, nodes in list(consumers.items()):
        strided = all(_is_pointwise(node, stride=2) and node.input[0] == name for node in nodes)
        if strided and try_subsample(name):
            for node in nodes:
                _set_stride(node, 1)
    del graph.value_info[:]  # sizes have changed


def _is_pointwise(node: NodeProto, stride: int) -> bool:
    return (
        is_convolution(node, stride)
        and get_attribute(node, "kernel_shape", None) == [1, 1]
        and not any(get_attribute(node, "pads", []))
    )


def _set_stride(node: NodeProto, stride: int) -> None:
    others = [item for item in node.attribute if item.name != "strides"]
    del node.attribute[:]
    node.attribute.extend([*others, helper.make_attribute("strides", [stride, stride])])


def _make_subsampler(name: str, halved: str) -> NodeProto:
    # Unlike Slice, a pooling keeps the blocked layout in which onnxruntime runs convolutions.
    return helper.make_node("MaxPool", [name], [halved], kernel_shape=[1, 1], strides=[2, 2])


def merge_projections(model: ModelProto) -> None:
    """Rewrite each sum of two 1 × 1 convolutions as one over both inputs. The output is unchanged.

    A ResNet stage starts with such a sum. In 8 bits, this saves two tensors and their rounding.
    """
    graph, shapes, consumers = model.graph, infer_shapes(model), list_consumers(model)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    rectified = list_non_negative_tensors(model)  # these share the zero point 0
    candidates = {
        node.output[0]: node
        for node in graph.node
        if _is_pointwise(node, stride=1)
        and node.input[0] in rectified
        and constants.keys() >= set(node.input[1:])
        and len(consumers[node.output[0]]) == 1
        and all(shapes.get(node.output[0], [0])[1:])
    }
    for node in [x for x in graph.node if x.op_type == "Add" and candidates.keys() >= {*x.input}]:
        if shapes[node.input[0]] != shapes[node.input[1]]:
            continue
        terms = [candidates[name] for name in node.input]
        arrays = [[numpy_helper.to_array(constants[x]) for x in term.input[1:]] for term in terms]
        weights = np.concatenate([each[0] for each in arrays], axis=1)
        bias = sum((x for each in arrays for x in each[1:]), np.zeros(len(weights), weights.dtype))
        names = [f"{node.output[0]}/merged/{part}" for part in ("input", "weights", "bias")]
        graph.initializer.extend(
            map(numpy_helper.from_array, (weights, bias), names[1:], strict=True)
        )
        concatenation = helper.make_node("Concat", [x.input[0] for x in terms], names[:1], axis=1)
        graph.node.insert(list(graph.node).index(node), concatenation)
        node.op_type, node.input[:] = "Conv", names
        for term in terms:
            graph.node.remove(term)


def compute_scales(matrix: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return a scale per column of `matrix` that keeps each pair of weights within 128 in sum.

    Without VNNI, x86 adds the products in pairs in 16 bits, where 255 × 128 is the maximum.
    """
    pairs = np.add.reduceat(matrix, np.arange(0, len(matrix), 2))
    largest = np.abs(np.concatenate([matrix, pairs])).max(axis=0)
    return np.asarray(np.maximum(largest / 127, 1e-20), np.float32)
