"""Writes an ONNX graph node by node. Tensors are named by strings."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from figleaf.registry.graphs import CONTRIB_DOMAIN

type Operand = str | NDArray[Any] | float | list[int]


class GraphBuilder:
    def __init__(self, graph_input: ValueInfoProto) -> None:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        graph = helper.make_graph([], "siglip", [graph_input], [])
        self._model = helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def add(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Append a node with one output, and return that output."""
        return self.add_multiple(operator, 1, *operands, **attributes)[0]

    def add_multiple(
        self, operator: str, output_count: int, *operands: Operand, **attributes: Any
    ) -> list[str]:
        """Append a node, and return its outputs. An operand that is not a name is a constant."""
        nodes = self._model.graph.node
        inputs = [x if isinstance(x, str) else self._add_constant(x) for x in operands]
        outputs = [f"{operator}_{len(nodes)}_{index}" for index in range(output_count)]
        nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def finish(self, output: ValueInfoProto) -> ModelProto:
        self._model.graph.output.append(output)
        return self._model

    def _add_constant(self, value: NDArray[Any] | float | list[int]) -> str:
        if not isinstance(value, np.ndarray):
            value = np.array(value, np.int64 if isinstance(value, list) else np.float32)
        constants = self._model.graph.initializer
        constants.append(numpy_helper.from_array(value, f"constant_{len(constants)}"))
        return str(constants[-1].name)
