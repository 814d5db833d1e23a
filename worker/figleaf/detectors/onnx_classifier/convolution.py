"""An 8-bit convolution for processors with AVX2 and no VNNI, faster than onnxruntime's.

Those multiply bytes into 16-bit sums of two products, and onnxruntime widens each sum with a second
multiplication. This kernel first adds eight of them, wherever the Cauchy–Schwarz inequality proves
that the total fits. That is nearly everywhere, since most activations are small. So the sums are
exact for any input.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numba.core.registry import cpu_target
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from figleaf.detectors.onnx_classifier.convolution_kernels import (
    BLOCK_SIZE,
    CACHE_LINE_BYTES,
    CHUNK_SIZE,
    TILE_LENGTH,
    WORD_COUNT,
    Indices,
    Integers,
    Levels,
    apply_filters,
)
from figleaf.media.kernels import F
from figleaf.media.pixels import Floats

MAX_SUM = 2**15 - 1


def get_target_features() -> set[str]:
    """Return the instruction sets that numba compiles for, by their names in LLVM."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return {name[1:] for name in features.split(",") if name.startswith("+")}


class Convolution:
    """Computes `scales` × (convolution + `biases`) + `zero_point`, rounded to uint8.

    `weights` are as ONNX's, with multiples of BLOCK_SIZE filters and of CHUNK_SIZE channels. Two
    adjacent ones add up to 128 at most. The input's zero point is 0.
    """

    def __init__(
        self,
        weights: NDArray[np.int8],
        biases: Integers,
        scales: Floats,
        zero_point: int,
        strides: Sequence[int],
        pads: Sequence[int],
    ) -> None:
        self._scales, self._offsets = scales, (scales * biases + zero_point).astype(F)
        self._residual_scale, self._is_signed = F(0), zero_point > 0
        self._shape, self._strides, self._pads = weights.shape, tuple(strides), pads
        # By block, chunk, word, filter and channel.
        blocks = weights.transpose(0, 2, 3, 1).reshape(len(weights) // BLOCK_SIZE, BLOCK_SIZE, -1)
        blocks = blocks.reshape(*blocks.shape[:2], -1, WORD_COUNT, 4).transpose(0, 2, 3, 1, 4)
        self._filters = _copy_aligned(blocks)
        # No activation is negative, so the weights of one sign bound the sum on that side.
        pairs = self._filters.reshape(*blocks.shape[:3], -1, 2)
        halves = (np.square(x, dtype=np.int32) for x in (pairs.clip(0), pairs.clip(max=0)))
        norms = np.max([x.sum(axis=2).sum(axis=-1) for x in halves], axis=(0, 3))
        self._max_norms = (MAX_SUM**2 // norms.clip(1)).astype(np.int32)

    def fuse_sum(
        self, scale: float, residual_scale: float, offset: float, *, is_signed: bool
    ) -> None:
        """Output `scale` × the unrounded result + `residual_scale` × a residual + `offset`."""
        self._scales, self._offsets = scale * self._scales, scale * self._offsets + offset
        self._residual_scale, self._is_signed = F(residual_scale), is_signed

    def __call__(self, values: Levels, residual: Levels | None = None) -> Levels | None:
        """Return the output for `values` and `residual`, or None if it may have clipped."""
        filter_count, depth, *window = self._shape
        top, left, bottom, right = self._pads
        if any(self._pads):
            count, rows, columns, _ = values.shape
            padded = np.zeros((count, top + rows + bottom, left + columns + right, depth), np.uint8)
            padded[:, top : top + rows, left : left + columns] = values
            values = padded
        size, starts, chunks = _locate_windows(values.shape, tuple(window), self._strides)
        out = np.empty((*size, filter_count), np.uint8)
        residual = out if residual is None else np.ascontiguousarray(residual)  # if None, times 0
        if values.shape[3] != depth or residual.shape != out.shape:
            raise ValueError(f"{self._shape} does not fit {values.shape} and {residual.shape}")
        lowest, highest = apply_filters(
            (np.ascontiguousarray(values), starts, chunks),
            (self._filters, self._max_norms),
            (self._scales, self._offsets, residual, self._residual_scale),
            np.empty(values.size // CHUNK_SIZE, np.int32),
            np.empty((len(starts), len(chunks)), np.int32),
            np.empty((2, BLOCK_SIZE), np.uint8),
            out,
        )
        return None if highest == 255 or (self._is_signed and lowest == 0) else out


def _copy_aligned(array: NDArray[np.int8]) -> NDArray[np.int8]:
    """Return a C-contiguous copy of `array` from which no vector load spans two cache lines."""
    buffer = np.empty(array.size + CACHE_LINE_BYTES, np.int8)
    copy = buffer[-buffer.ctypes.data % CACHE_LINE_BYTES :][: array.size].reshape(array.shape)
    copy[:] = array
    return copy


@cache
def _locate_windows(
    shape: tuple[int, ...], window: tuple[int, int], strides: tuple[int, int]
) -> tuple[tuple[int, ...], Indices, Indices]:
    """Return the output's size, each window's first chunk by tile, and the first window's chunks.

    The last tile repeats its last window.
    """
    indices = np.arange(np.prod(shape) // CHUNK_SIZE, dtype=np.uintp).reshape(*shape[:3], -1)
    windows = sliding_window_view(indices[..., 0], window, (1, 2))
    starts = windows[:, :: strides[0], :: strides[1], 0, 0]
    tiles = np.pad(starts.ravel(), (0, -starts.size % TILE_LENGTH), "edge")
    chunks = indices[0, : window[0], : window[1]].ravel()
    return starts.shape, tiles.reshape(-1, TILE_LENGTH), chunks
