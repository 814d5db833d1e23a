"""Builds SigLIP's two transformers as ONNX graphs, from the tensors of its checkpoint.

Each graph takes one input, with no batch axis, and returns a unit vector of shape (1, width).
"""

from collections.abc import Callable, Sequence
from math import isqrt
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper

from figleaf.registry.graphs import CONTRIB_DOMAIN, compute_scales
from figleaf.registry.siglip.builder import GraphBuilder
from figleaf.registry.siglip.merging import TokenMerger

type Array = NDArray[np.float32]
type TensorReader = Callable[[str], Array]  # returns the checkpoint's tensor of a name
# "float16" halves the file and computes in float32; "int8" also computes in 8 bits.
type Precision = Literal["float32", "float16", "int8"]

EPSILON = 1e-6
BLOCK_SIZE = 16  # with one scale for a whole row, its few large values cost the others 2 bits
GELU_MINIMUM = -0.17
GELU_ZERO_POINT = 24  # the number of 8-bit levels for negative activations


def build_image_tower(
    read_tensor: TensorReader,
    head_count: int,
    merges: Sequence[int],
    precision: Precision,
    registers: Sequence[int] = (),
) -> ModelProto:
    """Return the graph from `pixels`, an RGB square of uint8, to its embedding.

    `merges` has, for each layer, the number of tokens that it removes by merging. The patches
    whose indices are in `registers` are never merged.
    """
    kernel = read_tensor("vision_model.embeddings.patch_embedding.weight")
    positions = read_tensor("vision_model.embeddings.position_embedding.weight")
    bias = read_tensor("vision_model.embeddings.patch_embedding.bias")
    width, patch, grid = len(kernel), kernel.shape[-1], isqrt(len(positions))
    shape = [grid * patch, grid * patch, 3]
    graph = GraphBuilder(helper.make_tensor_value_info("pixels", TensorProto.UINT8, shape))
    tower = _Transformer(graph, read_tensor, "vision_model", head_count, precision, registers)

    patches = graph.add("Reshape", "pixels", [grid, patch, grid, patch * 3])
    patches = graph.add("Transpose", patches, perm=[0, 2, 1, 3])
    patches = graph.add("Reshape", patches, [grid * grid, -1])
    # The weights absorb the scaling of the pixels to the range from -1 to 1.
    matrix = kernel.transpose(2, 3, 1, 0).reshape(-1, width) / np.float32(127.5)
    if precision == "int8":
        levels, scales = _quantise_patch_matrix(matrix)
        operands = patches, levels, 1.0, scales
        tokens = graph.add("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN)
        matrix = levels * scales
    else:
        tokens = graph.add("MatMul", graph.add("Cast", patches, to=TensorProto.FLOAT), matrix)
    tokens = graph.add("Add", tokens, positions + bias - 127.5 * matrix.sum(axis=0))
    for index, removed_count in enumerate(merges):
        tokens = tower.add_layer(tokens, index, removed_count)
    return tower.finish(tower.add_pooling(tokens))


def build_text_tower(
    read_tensor: TensorReader, head_count: int, layer_count: int, precision: Precision
) -> ModelProto:
    """Return the graph from `tokens`, the padded token ids of a prompt, to its embedding."""
    positions = read_tensor("text_model.embeddings.position_embedding.weight")
    shape = [len(positions)]
    graph = GraphBuilder(helper.make_tensor_value_info("tokens", TensorProto.INT64, shape))
    tower = _Transformer(graph, read_tensor, "text_model", head_count, precision)

    table_name = "text_model.embeddings.token_embedding.weight"
    if precision == "float32":
        tokens = graph.add("Gather", read_tensor(table_name), "tokens")
    else:  # the table is half of the checkpoint
        levels, scales = (
            graph.add("Cast", graph.add("Gather", array, "tokens"), to=TensorProto.FLOAT)
            for array in _quantise_table(read_tensor(table_name))
        )
        tokens = graph.add("Reshape", graph.add("Mul", levels, scales), [0, -1])
    tokens = graph.add("Add", tokens, positions)
    for index in range(layer_count):
        tokens = tower.add_layer(tokens, index)
    last = tower.add_norm(graph.add("Gather", tokens, [-1]), "final_layer_norm")
    return tower.finish(tower.add_linear(last, *tower.read_linear("head")))


def _quantise_matrix(matrix: Array) -> tuple[NDArray[np.int8], Array]:
    """Return `matrix` as levels, and each column's scale."""
    scales = compute_scales(matrix)
    return np.rint(matrix / scales).astype(np.int8), scales


def _quantise_patch_matrix(matrix: Array) -> tuple[NDArray[np.int8], Array]:
    """Like `_quantise_matrix`, but carry each rounding error to the next pixel's weight.

    Adjacent pixels are similar, so the errors then cancel.
    """
    scales = compute_scales(matrix) * np.float32(127 / 125.5)  # a pair's error may now reach 2
    totals = np.rint((matrix / scales).reshape(-1, 3, len(scales)).cumsum(axis=0))
    return np.diff(totals, axis=0, prepend=0).reshape(matrix.shape).astype(np.int8), scales


def _quantise_table(table: Array) -> tuple[NDArray[np.int8], NDArray[np.float16]]:
    """Return `table` as levels of shape (rows, blocks, `BLOCK_SIZE`), and each block's scale."""
    blocks = table.reshape(len(table), -1, BLOCK_SIZE)
    levels, scales = np.empty(blocks.shape, np.int8), np.empty((*blocks.shape[:2], 1), np.float16)
    for start in range(0, len(table), 4096):  # in parts, which bounds the temporary arrays
        rows = slice(start, start + 4096)
        scales[rows] = np.maximum(np.abs(blocks[rows]).max(axis=2, keepdims=True) / 127, 1e-4)
        levels[rows] = np.rint(blocks[rows] / scales[rows])
    return levels, scales


class _Transformer:
    """Appends to `graph` the blocks of the tower whose tensors' names start with `prefix`."""

    def __init__(
        self,
        graph: GraphBuilder,
        read_tensor: TensorReader,
        prefix: str,
        head_count: int,
        precision: Precision,
        registers: Sequence[int] = (),
    ) -> None:
        self._graph, self._head_count, self._precision = graph, head_count, precision
        self._read: TensorReader = lambda name: read_tensor(f"{prefix}.{name}")
        self._width = len(self._read("encoder.layers.0.layer_norm1.bias"))
        token_count = len(self._read("embeddings.position_embedding.weight"))
        self._merger = TokenMerger(graph, token_count, registers)

    def read_linear(self, name: str) -> tuple[Array, Array]:
        """Return the matrix, of shape (inputs, outputs), and the bias of the layer `name`."""
        return self._read(f"{name}.weight").T, self._read(f"{name}.bias")

    def add_linear(self, tokens: str, matrix: Array, bias: Array) -> str:
        add = self._graph.add
        if self._precision == "int8":
            operands = *_quantise_matrix(matrix), "", bias
            return add("DynamicQuantizeMatMul", tokens, *operands, domain=CONTRIB_DOMAIN)
        if self._precision == "float16":
            return add(
                "Gemm", tokens, add("Cast", matrix.astype(np.float16), to=TensorProto.FLOAT), bias
            )
        return add("Gemm", tokens, matrix, bias)

    def add_norm(self, tokens: str, name: str) -> str:
        scale, bias = self._read(f"{name}.weight"), self._read(f"{name}.bias")
        return self._graph.add("LayerNormalization", tokens, scale, bias, epsilon=EPSILON)

    def add_layer(self, tokens: str, index: int, removed_count: int = 0) -> str:
        add, name = self._graph.add, f"encoder.layers.{index}"
        normed = self.add_norm(tokens, f"{name}.layer_norm1")
        query, key, value = (
            self.add_linear(normed, *self.read_linear(f"{name}.self_attn.{part}_proj"))
            for part in "qkv"
        )
        mixed, attention = self._add_attention(query, key, value, is_self_attention=True)
        update = self.add_linear(mixed, *self.read_linear(f"{name}.self_attn.out_proj"))
        tokens = add("Add", tokens, update)
        if removed_count:
            features = key, self.add_norm(tokens, f"{name}.layer_norm2")
            tokens = self._merger.merge(tokens, features, attention, removed_count)
        return self._add_mlp(tokens, f"{name}.layer_norm2", f"{name}.mlp")

    def add_pooling(self, tokens: str) -> str:
        """Pool `tokens` into one, by the attention of a learnt probe."""
        normed = self.add_norm(tokens, "post_layernorm")
        matrices = np.split(self._read("head.attention.in_proj_weight").T, 3, axis=1)
        biases = np.split(self._read("head.attention.in_proj_bias"), 3)
        query = self._graph.add("Identity", self._read("head.probe")[0] @ matrices[0] + biases[0])
        key, value = (self.add_linear(normed, matrices[i], biases[i]) for i in (1, 2))
        mixed, _ = self._add_attention(query, key, value, is_self_attention=False)
        pooled = self.add_linear(mixed, *self.read_linear("head.attention.out_proj"))
        return self._add_mlp(pooled, "head.layernorm", "head.mlp")

    def finish(self, vector: str) -> ModelProto:
        name = self._graph.add("LpNormalization", vector)
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, self._width])
        return self._graph.finish(output)

    def _split_heads(self, tokens: str) -> str:
        return self._graph.add("Reshape", tokens, [0, self._head_count, -1])

    def _add_attention(
        self, query: str, key: str, value: str, *, is_self_attention: bool
    ) -> tuple[str, str]:
        """Return the mixed values, and the attention weights of shape (heads, queries, keys)."""
        add, depth = self._graph.add, self._width // self._head_count
        query, key, value = (
            add("Transpose", self._split_heads(tokens), perm=[1, 0, 2])
            for tokens in (query, key, value)
        )
        logits = add("FusedMatMul", query, key, alpha=depth**-0.5, transB=1, domain=CONTRIB_DOMAIN)
        weights = add(
            "Softmax", self._merger.add_size_bias(logits, is_self_attention=is_self_attention)
        )
        mixed = add("Transpose", add("MatMul", weights, value), perm=[1, 0, 2])
        return add("Reshape", mixed, [-1, self._width]), weights

    def _add_mlp(self, tokens: str, norm_name: str, name: str) -> str:
        add = self._graph.add
        hidden = self.add_linear(self.add_norm(tokens, norm_name), *self.read_linear(f"{name}.fc1"))
        hidden = add("Gelu", hidden, approximate="tanh")
        matrix, bias = self.read_linear(f"{name}.fc2")
        if self._precision != "int8":
            return add("Add", tokens, self.add_linear(hidden, matrix, bias))
        # A few tokens have huge activations here, so each token gets a scale of its own.
        zero_point = np.array(GELU_ZERO_POINT, np.uint8)
        scales = add("Div", add("ReduceMax", hidden, [1], keepdims=0), 255.0 - GELU_ZERO_POINT)
        scales = add("Max", scales, -GELU_MINIMUM / GELU_ZERO_POINT)
        zero_points = add("Expand", zero_point, add("Shape", scales))
        levels = add("QuantizeLinear", hidden, scales, zero_points, axis=0)
        weights, weight_scales = _quantise_matrix(matrix)
        operands = levels, weights, 1.0, weight_scales, zero_point
        update = add("MatMulIntegerToFloat", *operands, domain=CONTRIB_DOMAIN)
        update = add("Mul", update, add("Unsqueeze", scales, [1]))
        return add("Add", add("Add", tokens, bias), update)
