"""A fitted learner as plain arrays, so that inference needs no scikit-learn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from figleaf.media.pixels import Floats


@dataclass(frozen=True)
class Layers:
    """Dense layers with tanh between them, which keeps the output smooth and bounded.

    A linear model is a single layer.
    """

    weights: tuple[Floats, ...]  # each (inputs, outputs)
    biases: tuple[Floats, ...]

    def __call__(self, inputs: Floats) -> Floats:
        """Return the outputs, shape (..., outputs), for `inputs` of shape (..., inputs)."""
        values = inputs @ self.weights[0] + self.biases[0]
        for weights, biases in zip(self.weights[1:], self.biases[1:], strict=True):
            values = np.tanh(values) @ weights + biases
        return values

    def to_arrays(self, prefix: str) -> dict[str, Floats]:
        """Return one array per layer, keyed `prefix.INDEX`, with the biases as its last row."""
        layers = enumerate(zip(self.weights, self.biases, strict=True))
        return {f"{prefix}.{index}": np.vstack(layer) for index, layer in layers}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats], prefix: str) -> Self:
        """Read the layers that `to_arrays` stored under `prefix`. Raises KeyError if none exist."""
        layers = [arrays[f"{prefix}.0"]]
        while (key := f"{prefix}.{len(layers)}") in arrays:
            layers.append(arrays[key])
        return cls(tuple(layer[:-1] for layer in layers), tuple(layer[-1] for layer in layers))


def sigmoid(log_odds: Floats) -> Floats:
    """Convert `log_odds` to float32 probabilities from 0 to 1."""
    return np.asarray(0.5 + 0.5 * np.tanh(log_odds / 2), np.float32)
