"""Rewrites a network's first convolution to read the image's own 8-bit pixels.

Normalising them and quantising the result again would take time, and add rounding errors.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from figleaf.detectors.onnx_classifier.graphs import get_attribute, list_inputs
from figleaf.detectors.onnx_classifier.network import PIXELS_INPUT, Preprocessor
from figleaf.registry import graphs
from figleaf.registry.quantisation.calibration import (
    CHANNEL_MULTIPLE,
    PIXEL_WINDOWS,
    Array,
    create_probe_session,
)

STRIDE = 2


def connect_stem_to_pixels(model: ModelProto, preprocessor: Preprocessor) -> None:
    """Add the input `PIXELS_INPUT` to `model`, and make its RGB convolution of stride 2 read it.

    The output is unchanged, except that the colour of the padding is rounded to a whole level.
    """
    graph, side = model.graph, preprocessor.side
    constants = {tensor.name: tensor for tensor in graph.initializer}
    stem = next((node for node in graph.node if node.op_type == "Conv"), NodeProto())
    if not (graphs.is_convolution(stem, STRIDE) and constants.keys() >= set(stem.input[1:])):
        return
    weights, *biases = (numpy_helper.to_array(constants[name]) for name in stem.input[1:])
    normalisation = _measure_normalisation(model, stem.input[0], preprocessor)
    if not normalisation or weights.dtype != np.float32:
        return
    slopes, offsets = normalisation
    pads = np.reshape(get_attribute(stem, "pads", [0] * 4), (2, 2))
    colour = np.rint(-offsets / slopes)  # the pixel that is normalised to 0
    if colour.min() < 0 or colour.max() > 255:
        return
    bias = (biases[0] if biases else 0) + weights.sum(axis=(2, 3)) @ offsets
    weights = weights * slopes.reshape(3, 1, 1)
    filter_count, _, height, width = weights.shape
    column_count = (side + pads[:, 1].sum() - width) // STRIDE + 1
    # With 3 channels 8 bits are slow, so each row of a window becomes one position.
    weights = np.pad(weights, [(0, 0), (0, 0), (0, 0), (0, -width % CHANNEL_MULTIPLE)])
    filters = weights.transpose(0, 3, 1, 2).reshape(filter_count, -1, height, 1)
    nodes = _make_window_nodes(side, pads, weights.shape[3], column_count, colour.astype(np.uint8))
    for node in reversed(nodes):
        graph.node.insert(0, node)
    stem.input[:] = nodes[-1].output[0], "stem/weights", "stem/bias"
    del stem.attribute[:]
    stem.attribute.append(helper.make_attribute("strides", [STRIDE, 1]))
    for name, array in zip(stem.input[1:], (filters, bias), strict=True):
        graph.initializer.append(numpy_helper.from_array(array.astype(np.float32), name))
    shape = 1, side, side, 3
    graph.input.append(helper.make_tensor_value_info(PIXELS_INPUT, TensorProto.UINT8, shape))


def _measure_normalisation(
    model: ModelProto, name: str, preprocessor: Preprocessor
) -> tuple[Array, Array] | None:
    """Return each channel's slope and offset if the tensor `name` is linear in the pixels.

    It runs `model`, since a graph may normalise its input with any operators.
    """
    session, side = create_probe_session(model, [name]), preprocessor.side
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    images = np.zeros_like(noise), np.full_like(noise, 255), noise
    inputs = (preprocessor.build_inputs(list_inputs(model), each) for each in images)
    black, white, actual = (session.run([name], each)[0][0].transpose(1, 2, 0) for each in inputs)
    slopes, offsets = (white[0, 0] - black[0, 0]) / 255, black[0, 0]
    if actual.shape != noise.shape or not slopes.all():
        return None
    return (slopes, offsets) if np.abs((actual - offsets) / slopes - noise).max() < 0.01 else None


def _make_window_nodes(
    side: int, pads: NDArray[Any], window: int, column_count: int, colour: NDArray[np.uint8]
) -> list[NodeProto]:
    """Return nodes that pad `PIXELS_INPUT` with `colour`, and cut each row into windows.

    There are `column_count` of them, each of `window` pixels. `pads` has the rows and columns to
    add before and after. The nodes keep the channels last, as onnxruntime's 8-bit convolutions do.
    """
    nodes: list[NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"stem/{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def add_constant(value: Any) -> str:
        return add_node("Constant", value=numpy_helper.from_array(np.array(value)))

    def add_slice(tensor: str, start: int, length: int) -> str:
        return add_node("Slice", tensor, *(add_constant([x]) for x in (start, start + length, 2)))

    # The windows of one phase are adjacent, so a reshape cuts them: far quicker than a Gather.
    phase_count = window // STRIDE
    span = window * -(-column_count // phase_count)
    height, width = side + pads[:, 0].sum(), max(span + window - STRIDE, side + pads[0, 1])
    margins = pads[0, 1], width - side - pads[0, 1]
    left, right = (add_constant(np.tile(colour, (1, side, x, 1))) for x in margins)
    top, bottom = (add_constant(np.tile(colour, (1, x, width, 1))) for x in pads[:, 0])
    middle = add_node("Concat", left, PIXELS_INPUT, right, axis=2)
    padded = add_node("Concat", top, middle, bottom, axis=1)
    shape = add_constant([1, height, -1, 3 * window])
    starts = range(0, window, STRIDE)
    phases = [add_node("Reshape", add_slice(padded, x, span), shape) for x in starts]
    windows = add_node("Reshape", add_node("Concat", *phases, axis=3), shape)
    if column_count % phase_count:
        windows = add_slice(windows, 0, column_count)
    planes = add_node("Transpose", windows, perm=[0, 3, 1, 2])
    add_node("DequantizeLinear", planes, add_constant(np.float32(1)), add_constant(np.uint8(0)))
    nodes[-1].output[0] = PIXEL_WINDOWS
    return nodes
