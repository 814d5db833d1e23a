"""A small convolutional network as plain arrays. `training/convnet.py` fits it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from figleaf.detectors.skin.convolution import LANE_COUNT, add_convolution, pack_weights
from figleaf.detectors.skin.layers import Layers
from figleaf.media.kernels import F, kernel
from figleaf.media.pixels import Floats, Rgb

_TOTALS = np.arange(3 * 255 + 1, dtype=np.float32) + 40  # the offset suppresses noise in shadows
_LIGHTNESSES = (np.sqrt(_TOTALS) * np.float64(F(0.2)) - F(3.6)).astype(np.float32)
_CHROMA_SCALES = 8 / _TOTALS


class Operation(IntEnum):
    """How a layer arranges its input. Model files store these values."""

    DENSE = 1  # each position separately
    HALVE = 2  # disjoint blocks of 2×2 positions
    CONVOLVE = 3  # the zero-padded 3×3 neighbourhood of each position
    QUARTER = 4  # disjoint blocks of 4×4 positions
    DOUBLE = 5  # each position yields 2×2, which are added to the latest activation of that size
    POOL = 6  # the mean and the maximum of all positions


# The side and the stride of an operation's window, where they are not 1.
_WINDOWS = {Operation.HALVE: (2, 2), Operation.CONVOLVE: (3, 1), Operation.QUARTER: (4, 4)}


type _Arguments = tuple[Floats, int, int, float]  # of `add_convolution`, from `packed` to `floor`


class _Step(NamedTuple):
    """What a layer does with inputs of one shape."""

    is_pooled: bool
    arguments: _Arguments
    shape: tuple[int, int, int]  # of the padded output
    source: int | None  # the layer to whose output it adds


@dataclass(frozen=True)
class ConvNet:
    """Layers with ReLU between them. Activations have the shape (rows, columns, depth).

    The depth of a hidden layer must be a multiple of LANE_COUNT.
    """

    operations: tuple[Operation, ...]
    layers: Layers
    _plans: dict[tuple[int, ...], list[_Step]] = field(default_factory=dict, init=False)  # by shape

    def compute_activations(self, inputs: Floats) -> list[Floats]:
        """Return the output of every layer for the `inputs` of one image; the last has no ReLU.

        Raises ValueError if a layer does not fit its input.
        """
        values, margin = np.ascontiguousarray(inputs, np.float32), 0
        if values.shape not in self._plans:
            self._plans[values.shape] = self._plan_layers(*values.shape)
        outputs: list[Floats] = []  # with one position of zero padding
        plan = self._plans[values.shape]
        if self.operations[0] is Operation.CONVOLVE:
            values, margin = np.pad(values, ((1, 1), (1, 1), (0, 0))), 1
        for is_pooled, arguments, shape, source in plan:
            if is_pooled:
                values, margin = pool_positions(values[1:-1, 1:-1] if margin else values), 0
            out = np.zeros(shape, F) if source is None else outputs[source].copy()
            add_convolution(values, margin, *arguments, out)
            outputs.append(out)
            values, margin = out, 1
        outputs[-1] = values[..., : len(self.layers.biases[-1])]
        return [output[1:-1, 1:-1] for output in outputs]

    def _plan_layers(self, height: int, width: int, depth: int) -> list[_Step]:
        """Return each layer's step for an input of that shape. Raises ValueError if one cannot."""
        steps: list[_Step] = []
        for operation, (packed, side, stride, _) in zip(
            self.operations, self._arguments, strict=True
        ):
            if is_pooled := operation is Operation.POOL:
                height, width, depth = 1, 1, 2 * depth
            if packed.shape[1] != side * side * depth + 1:
                raise ValueError(f"layer {len(steps)} does not fit the depth {depth}")
            height, width, depth = height // stride, width // stride, len(packed) * LANE_COUNT
            if is_doubled := operation is Operation.DOUBLE:
                height, width, depth = 2 * height, 2 * width, depth // 4
            shape = height + 2, width + 2, depth
            source = find_skip_source(steps, shape) if is_doubled else None
            steps.append(_Step(is_pooled, self._arguments[len(steps)], shape, source))
        return steps

    @cached_property
    def _arguments(self) -> list[_Arguments]:
        floors = [0.0] * (len(self.operations) - 1) + [-1e30]
        layers = zip(self.operations, self.layers.weights, self.layers.biases, floors, strict=True)
        return [
            (pack_weights(weights, biases), *_WINDOWS.get(operation, (1, 1)), floor)
            for operation, weights, biases, floor in layers
        ]

    def to_arrays(self, prefix: str) -> dict[str, ArrayLike]:
        """Return the arrays that `from_arrays` reads, with keys that start with `prefix`."""
        return {f"{prefix}.operations": np.array(self.operations), **self.layers.to_arrays(prefix)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats], prefix: str) -> Self:
        """Read the network that `to_arrays` stored under `prefix`."""
        operations = tuple(Operation(int(value)) for value in arrays[f"{prefix}.operations"])
        layers = Layers.from_arrays(arrays, prefix)
        if len(operations) != len(layers.weights):
            raise ValueError(f"its network does not have {len(operations)} layers")
        return cls(operations, layers)


def find_skip_source(earlier: Sequence[Floats | _Step], shape: tuple[int, ...]) -> int:
    """Return the index of the last of the `earlier` activations that has `shape`."""
    return max(index for index, other in enumerate(earlier) if other.shape == shape)


def pool_positions(values: Floats) -> Floats:
    """Return the mean and the maximum of each channel of `values`: (..., 1, 1, 2 × depth)."""
    flat = values.reshape(*values.shape[:-3], -1, values.shape[-1])
    pooled = np.concatenate([flat.sum(-2) / F(flat.shape[-2]), flat.max(-2)], axis=-1)
    return pooled[..., None, None, :]


@kernel
def encode_colours(pixels: Rgb, out: Floats) -> None:
    """Write the lightness and two chromaticities of `pixels` to the first channels of `out`.

    Chromaticities hardly depend on exposure, so dark and pale skin get similar inputs.
    """
    height, width, _ = pixels.shape
    for y in range(height):
        source, target = pixels[y], out[y]
        for x in range(width):
            red, green = np.int32(source[x, 0]), np.int32(source[x, 1])
            blue = np.int32(source[x, 2])
            total = np.uintp(red + green + blue)
            lightness, scale = _LIGHTNESSES[total], _CHROMA_SCALES[total]
            target[x, 0] = lightness
            target[x, 1] = F(red - green) * scale
            target[x, 2] = F(green - blue) * scale
