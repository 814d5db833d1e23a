"""Rewrites a graph to compute in 8 bits.

Convolutions get static ranges, so that a chain of them stays in 8 bits. Those ranges come from
calibration images, so the graph also outputs whether an image reached the end of any of them.
Matrix products get dynamic ranges, which cannot clip.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from figleaf.detectors.onnx_classifier.graphs import build_model, get_attribute, list_inputs
from figleaf.detectors.onnx_classifier.sessions import SATURATION_OUTPUT, VALUE_PREFIX
from figleaf.registry.graphs import CONTRIB_DOMAIN, compute_scales
from figleaf.registry.quantisation.calibration import (
    PIXEL_WINDOWS,
    Array,
    Inputs,
    Step,
    measure_ranges,
    select_steps,
)
from figleaf.registry.quantisation.rounding import round_filters

MIN_MATRIX_SIZE = 2**16  # a smaller matrix, such as the last layer's, gains no time


class Levels(NamedTuple):
    """The names of a tensor of uint8, and of the scale and the zero point that restore it."""

    values: str
    scale: str
    zero_point: str


class GraphQuantiser:
    """Builds the 8-bit version of `model`, whose opset must be at least 13."""

    def __init__(self, model: ModelProto) -> None:
        self._source, self._steps = model, select_steps(model)
        self._weights = {tensor.name: tensor for tensor in model.graph.initializer}
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._levels: dict[str, Levels] = {}  # by the name of the float tensor
        self._maxima: list[str] = []
        self._minima: list[str] = []

    def has_candidates(self) -> bool:
        return bool(self._steps) or any(map(self._is_large_product, self._source.graph.node))

    def build_model(self, inputs: Sequence[Inputs]) -> ModelProto:
        """Return the new graph, calibrated on `inputs`. Call this once."""
        steps = list(self._steps.values())
        self._ranges = measure_ranges(self._source, steps, inputs) if steps else {}
        for node in self._source.graph.node:
            if node.output[0] in self._steps:
                self._add_step(self._steps[node.output[0]])
            elif self._is_large_product(node):
                self._add_product(node)
            elif node.output[0] == PIXEL_WINDOWS:
                self._levels[PIXEL_WINDOWS] = Levels(*node.input)
            elif node.output[0] not in self._levels:  # or else it is the Relu of a step
                self._nodes.append(node)
        self._add_saturation_output()
        source, names = self._source.graph, list_inputs(self._source)
        flag = helper.make_tensor_value_info(SATURATION_OUTPUT, TensorProto.BOOL, None)
        versions = {each.domain: each.version for each in self._source.opset_import}
        return build_model(
            self._nodes,
            (each for each in source.input if each.name in names),
            [*source.output, flag],
            [*source.initializer, *self._constants],
            [helper.make_opsetid(*each) for each in (versions | {CONTRIB_DOMAIN: 1}).items()],
        )

    def _is_large_product(self, node: NodeProto) -> bool:
        if node.op_type != "MatMul" or (matrix := self._weights.get(node.input[1])) is None:
            return False
        is_float_matrix = (matrix.data_type, len(matrix.dims)) == (TensorProto.FLOAT, 2)
        return is_float_matrix and int(np.prod(matrix.dims)) >= MIN_MATRIX_SIZE

    def _add_product(self, node: NodeProto) -> None:
        matrix = numpy_helper.to_array(self._weights[node.input[1]])
        scales = compute_scales(matrix)
        operands = node.input[0], np.rint(matrix / scales).astype(np.int8), scales
        self._add("DynamicQuantizeMatMul", *operands, output=node.output[0], domain=CONTRIB_DOMAIN)

    def _add_step(self, step: Step) -> None:
        """Append `step`, and restore its output for the nodes that compute in floating point."""
        first, *others = map(self._quantise_tensor, step.inputs)
        if step.node.op_type in ("MaxPool", "Concat"):
            values = self._add(step.node.op_type, first.values, *(x.values for x in others))
            self._nodes[-1].attribute.extend(step.node.attribute)
            levels, parts = first._replace(values=values), [self._ranges[x] for x in step.inputs]
            # The levels are only copied, so gains make up for the differences between the scales.
            gains = np.concatenate([x.gains * (parts[0].scale / x.scale) for x in parts])
            measured = self._ranges[step.output]
            self._ranges[step.output] = replace(measured, gains=gains, scale=parts[0].scale)
        else:
            parameters = self._add_parameters(step.output)
            if step.node.op_type == "Add":
                operands = *first, *others[0], *parameters
                values = self._add("QLinearAdd", *operands, domain=CONTRIB_DOMAIN)
            else:
                values = self._add_convolution(step, first, parameters)
            levels = Levels(values, *parameters)
            self._add_extremes(values, step.output)
        self._levels[step.output] = levels
        gains = self._ranges[step.output].gains.reshape(-1, 1, 1)
        self._add("Div", self._add("DequantizeLinear", *levels), gains, output=step.output)

    def _add_convolution(self, step: Step, levels: Levels, parameters: tuple[str, str]) -> str:
        source, gains = self._ranges[step.inputs[0]], self._ranges[step.output].gains
        weights, *biases = (numpy_helper.to_array(self._weights[x]) for x in step.node.input[1:])
        group_count = get_attribute(step.node, "group", 1)

        def repeat_by_filter(channels: Array) -> Array:
            rows = channels.reshape(group_count, -1, 1, 1)
            return rows.repeat(len(weights) // group_count, axis=0)

        weights = weights * gains.reshape(-1, 1, 1, 1) / repeat_by_filter(source.gains)
        bias = gains * (biases[0] if biases else 0)
        means = repeat_by_filter(source.means * source.gains)
        scales = compute_scales(weights.transpose(2, 3, 1, 0).reshape(-1, len(weights)))
        scales = np.maximum(scales, np.abs(bias) / source.scale / 2**30)  # the bias fits 32 bits
        moments = source.moments * np.outer(source.gains, source.gains)
        rounded = round_filters(weights / scales.reshape(-1, 1, 1, 1), moments)
        # The bias compensates for the mean effect of the weights' rounding errors.
        bias += ((weights - rounded * scales.reshape(-1, 1, 1, 1)) * means).sum(axis=(1, 2, 3))
        filters = rounded.astype(np.int8), scales, np.zeros(len(weights), np.int8)
        bias_levels = np.rint(bias / scales / source.scale).astype(np.int32)
        values = self._add("QLinearConv", *levels, *filters, *parameters, bias_levels)
        self._nodes[-1].attribute.extend(step.node.attribute)
        return values

    def _quantise_tensor(self, name: str) -> Levels:
        if name not in self._levels:
            amplified = self._add("Mul", name, self._ranges[name].gains.reshape(-1, 1, 1))
            parameters = self._add_parameters(name)
            values = self._add("QuantizeLinear", amplified, *parameters)
            self._levels[name] = Levels(values, *parameters)
            self._add_extremes(values, name)
        return self._levels[name]

    def _add_parameters(self, name: str) -> tuple[str, str]:
        """Add the scale and the zero point of the tensor `name`."""
        scale, zero_point = self._ranges[name].scale, self._ranges[name].zero_point
        arrays = np.array(scale, np.float32), np.array(zero_point, np.uint8)
        return self._add_constant(arrays[0]), self._add_constant(arrays[1])

    def _add_extremes(self, values: str, name: str) -> None:
        """Add the extremes of `values`, the levels of the tensor `name`, at which it may clip."""
        self._maxima.append(self._add("ReduceMax", values, keepdims=0))
        if self._ranges[name].is_signed:
            self._minima.append(self._add("ReduceMin", values, keepdims=0))

    def _add_saturation_output(self) -> None:
        middle = np.array(128, np.uint8)  # a list may be empty
        highest, lowest = (
            self._add("Cast", self._add(operator, middle, *extremes), to=TensorProto.INT32)
            for operator, extremes in (("Max", self._maxima), ("Min", self._minima))
        )
        is_high = self._add("Equal", highest, np.array(255, np.int32))
        is_low = self._add("Equal", lowest, np.array(0, np.int32))
        self._add("Or", is_high, is_low, output=SATURATION_OUTPUT)

    def _add(
        self, operator: str, *operands: str | NDArray[Any], output: str = "", **attributes: Any
    ) -> str:
        """Append a node, and return its output. An operand that is not a name is a constant."""
        inputs = [x if isinstance(x, str) else self._add_constant(x) for x in operands]
        output = output or f"{VALUE_PREFIX}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def _add_constant(self, array: NDArray[Any]) -> str:
        name = f"int8/constant/{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(array, name))
        return name
