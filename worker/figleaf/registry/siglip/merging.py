"""Token merging (Bolya et al., 2023): later layers process fewer tokens, each of several patches.

The paper pairs tokens of even and odd index by their keys. Here any two may merge, and the cost
rises with the attention that they receive, so that a small subject outlasts a plain background.

Registers never merge. They are the patches whose tokens the model has learnt to use for global
state, whatever they show.
"""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from figleaf.registry.siglip.builder import GraphBuilder, Operand

# A token's logit for itself is higher than those between its patches would be, so on the diagonal
# of self-attention the size bias is reduced by this fraction.
SELF_ATTENTION_DISCOUNT = 0.3
IMPORTANCE_EXPONENT = 0.75  # of the attention received, in the cost of a merge


class TokenMerger:
    """Appends merging steps to `graph`, and tracks how many patches each token stands for."""

    def __init__(self, graph: GraphBuilder, token_count: int, registers: Sequence[int]) -> None:
        self._graph, self._token_count, self._registers = graph, token_count, list(registers)
        self._sizes: Operand = np.ones(token_count, np.float32)

    def add_size_bias(self, logits: str, *, is_self_attention: bool) -> str:
        """Bias attention `logits`, so that a token weighs as much as the patches in it."""
        if not isinstance(self._sizes, str):
            return logits
        add = self._graph.add
        bias = add("Log", self._sizes)
        if is_self_attention:
            diagonal = np.eye(self._token_count, dtype=np.float32)
            bias = add("Mul", bias, 1 - SELF_ATTENTION_DISCOUNT * diagonal)
        return add("Add", logits, bias)

    def merge(
        self, tokens: str, features: Sequence[str], attention: str, removed_count: int
    ) -> str:
        """Return `tokens` with `removed_count` of them averaged into others, registers first.

        Tokens are compared by each of `features`, which have a row per token. `attention` has the
        shape (heads, tokens, tokens).
        """
        add = self._graph.add
        candidates = [i for i in range(self._token_count) if i not in self._registers]
        if removed_count >= len(candidates):
            raise ValueError(f"cannot merge {removed_count} of {len(candidates)} tokens")
        received = add("ReduceSum", add("MatMul", self._sizes, attention), [0], keepdims=0)
        clusters = self._assign_clusters(
            self._compute_distances([add("Gather", x, candidates) for x in features]),
            add("Gather", received, candidates),
            len(candidates),
            len(candidates) - removed_count,
        )
        register_count = len(self._registers)
        targets = np.zeros(self._token_count, np.int64)
        targets[self._registers] = np.arange(register_count)
        clusters = add("Add", clusters, [register_count])
        self._token_count -= removed_count
        self._registers = list(range(register_count))
        return self._compute_means(tokens, add("ScatterElements", targets, candidates, clusters))

    def _compute_distances(self, features: Sequence[str]) -> str:
        """Return the sum over `features` of the cosine distances between their rows."""
        add = self._graph.add
        parts = []
        for rows in features:
            # Adding a row's two halves keeps the distances approximately, at half the cost.
            folded = add("ReduceSum", add("Reshape", rows, [0, 2, -1]), [1], keepdims=0)
            parts.append(add("Div", folded, add("ReduceL2", folded, [1])))
        directions = add("Concat", *parts, axis=1)
        return add("Sub", float(len(features)), add("Gemm", directions, directions, transB=1))

    def _assign_clusters(
        self, distances: str, importances: str, token_count: int, cluster_count: int
    ) -> str:
        """Return each token's cluster: the index of the nearest of `cluster_count` centres.

        The centres are the tokens that would cost most to merge into a more important one.
        """
        graph, add = self._graph, self._graph.add
        tie_breakers = np.linspace(1, 1.001, token_count, dtype=np.float32)
        weights = add("Pow", add("Add", importances, 1e-9), IMPORTANCE_EXPONENT)
        inverses = add("Div", tie_breakers, weights)
        column = add("Unsqueeze", inverses, [1])
        costs = add("Div", distances, add("Add", column, inverses))  # Ward's criterion
        costs = add("Where", add("Less", inverses, column), costs, np.inf)
        min_costs = add("ReduceMin", costs, [1], keepdims=0)
        _, centres = graph.add_multiple("TopK", 2, min_costs, [cluster_count])
        nearest = add("ArgMin", add("Gather", distances, centres), axis=0, keepdims=0)
        # Of two identical centres, one would otherwise get no member.
        return add("ScatterElements", nearest, centres, np.arange(cluster_count))

    def _compute_means(self, tokens: str, targets: str) -> str:
        """Return the mean direction and the mean length of the `tokens` of each of `targets`."""
        add = self._graph.add
        is_member = add("Equal", np.arange(self._token_count)[:, np.newaxis], targets)
        weights = add("Mul", add("Cast", is_member, to=TensorProto.FLOAT), self._sizes)
        sizes = add("ReduceSum", weights, [1])
        self._sizes = add("Reshape", sizes, [-1])
        sums = add("MatMul", weights, tokens)
        lengths = add("Div", add("MatMul", weights, add("ReduceL2", tokens, [1])), sizes)
        return add("Mul", sums, add("Div", lengths, add("ReduceL2", sums, [1])))
