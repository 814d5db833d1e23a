"""Belief propagation on the pixel grid: the TFOM of Zheng, Daoudi and Jedynak (2004).

Beliefs and messages are odds, so a sweep needs no exp or log. Planes are flat, and every inner
loop counts from zero over slices, which is the form that LLVM vectorises. numba checks no bounds,
so `SkinModel` validates the shapes.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from figleaf.media.kernels import F, inline_kernel, inner_kernel, kernel
from figleaf.media.pixels import Floats, Rgb

type Bins = NDArray[np.uint16]
type Channels = NDArray[np.uint8]  # interleaved pixels: red, green, blue, red, ...

BINS = 32  # per axis of the colour and the gradient tables
STRIP_HEIGHT = 128  # rows per strip, which bounds the memory of the planes

# A row of the pair table is ψ(0, 0), ψ(0, 1), ψ(1, 0) and ψ(1, 1). No gradient falls into the
# first bin, whose row is all ones: it removes the edge from a row's end to the next row.
NO_EDGE = 0


@inline_kernel
def _clip_bin(level: np.int32, min_bin: int) -> np.int16:
    return min(max(np.int16(level), np.int16(min_bin)), np.int16(BINS - 1))


@inline_kernel
def _to_flat_bin(first: np.int32, second: np.int32, third: np.int32, min_bin: int) -> np.int16:
    row = _clip_bin(first, min_bin) * BINS + _clip_bin(second, min_bin)
    return row * BINS + _clip_bin(third, min_bin)


@kernel
def compute_colour_bins(channels: Channels, bins: Bins) -> None:
    """Write the colour table index of each pixel of `channels` to `bins`.

    The axes are lightness (8 levels per bin), red − green and green − blue (4 levels per bin).
    """
    for i in range(len(channels) // 3):
        red, green = np.int32(channels[3 * i]), np.int32(channels[3 * i + 1])
        blue = np.int32(channels[3 * i + 2])
        lightness = red + 2 * green + blue
        bins[i] = _to_flat_bin(lightness >> 5, (red - green + 18) >> 2, (green - blue + 46) >> 2, 0)


@kernel
def compute_gradient_bins(channels: Channels, stride: int, bins: Bins) -> None:
    """Write the pair table index of each pixel's gradient to `bins`.

    The gradient is the difference to the pixel at offset `stride`, with 4 levels per bin on each
    channel and zero in bin 16.
    """
    shifted = channels[3 * stride :]
    for i in range(len(shifted) // 3):
        red = np.int32(shifted[3 * i]) - np.int32(channels[3 * i])
        green = np.int32(shifted[3 * i + 1]) - np.int32(channels[3 * i + 1])
        blue = np.int32(shifted[3 * i + 2]) - np.int32(channels[3 * i + 2])
        bins[i] = _to_flat_bin((red + 66) >> 2, (green + 66) >> 2, (blue + 66) >> 2, 1)


def expand_pair_table(pairs: Floats) -> Floats:
    """Prepend the constant ψ(0, 0) = 1 to the stored `pairs`: (BINS³, 3) to (BINS³, 4)."""
    return np.insert(pairs, 0, 1, axis=1)


@inner_kernel
def _send_messages(belief: Floats, stride: int, psi: Floats, messages: Floats) -> None:
    """Update `messages` by equation 12, both ways between each pixel s and t = s + `stride`.

    The product in that equation is the sender's belief divided by the last message that it got
    from the receiver. `old_s` and `old_t` are the last messages to s and t.
    """
    belief_t, to_s, to_t = belief[stride:], messages[0], messages[1, stride:]
    for i in range(len(belief_t)):
        psi00, psi01, psi10, psi11 = psi[4 * i], psi[4 * i + 1], psi[4 * i + 2], psi[4 * i + 3]
        old_s, old_t = to_s[i], to_t[i]
        to_s[i] = (psi10 * old_t + psi11 * belief_t[i]) / (psi00 * old_t + psi01 * belief_t[i])
        to_t[i] = (psi01 * old_s + psi11 * belief[i]) / (psi00 * old_s + psi10 * belief[i])


def propagate_beliefs(pixels: Rgb, colours: Floats, pairs: Floats, depth: int) -> Floats:
    """Return each pixel's odds of skin, shape (height, width), after `depth` synchronous sweeps.

    `colours` has the odds of skin by colour, (BINS³,). `pairs` is from `expand_pair_table`.
    """
    height, width, _ = pixels.shape
    odds = np.empty(height * width, np.float32)
    size = (STRIP_HEIGHT + 2 * depth) * width  # messages propagate one row per sweep
    bins, beliefs = np.empty(size, np.uint16), np.empty((2, size), np.float32)
    psi, messages = np.empty((2, 4 * size), np.float32), np.empty((2, 2, size), np.float32)
    # As complex numbers, each row of four floats is copied with one instruction.
    rows, psi_rows = pairs.reshape(-1).view(np.complex128), psi.view(np.complex128)
    for first_row in range(0, height, STRIP_HEIGHT):
        top = max(first_row - depth, 0)
        channels = pixels[top : first_row + STRIP_HEIGHT + depth].reshape(-1)
        count = len(channels) // 3
        compute_colour_bins(channels, bins)
        _look_up_values(bins[:count], colours, beliefs[0])
        for axis, stride in enumerate((1, width)):
            compute_gradient_bins(channels, stride, bins)
            if axis == 0:
                bins[width - 1 :: width] = NO_EDGE
            _look_up_values(bins[: count - stride], rows, psi_rows[axis])
        _sweep_strip(beliefs[0, :count], width, depth, psi, messages, beliefs[1, :count])
        out = odds[first_row * width : (first_row + STRIP_HEIGHT) * width]
        out[:] = beliefs[1, (first_row - top) * width :][: len(out)]
    return odds.reshape(height, width)


@kernel
def _look_up_values(bins: Bins, table: NDArray[Any], values: NDArray[Any]) -> None:
    for i in range(len(bins)):
        values[i] = table[bins[i]]


@kernel
def _sweep_strip(
    unary: Floats, width: int, depth: int, psi: Floats, messages: Floats, belief: Floats
) -> None:
    """Write the odds after `depth` sweeps to `belief`. `psi` and `messages` are by axis."""
    right, left, below, above = messages[0, 0], messages[0, 1], messages[1, 0], messages[1, 1]
    for i in range(len(unary)):
        right[i] = left[i] = below[i] = above[i] = 1
        belief[i] = unary[i]
    for _ in range(depth):
        for axis in range(2):
            _send_messages(belief, width if axis else 1, psi[axis], messages[axis])
        for i in range(len(unary)):  # equation 13
            belief[i] = unary[i] * right[i] * left[i] * below[i] * above[i]


def calibrate_odds(odds: Floats, slope: float, offset: float) -> Floats:
    """Return `slope` · log(`odds`) + `offset`, in the shape of `odds`."""
    values = np.empty(odds.size, np.float32)
    _scale_logarithms(odds.ravel().view(np.int32), slope, offset, values)
    return values.reshape(odds.shape)


@kernel
def _scale_logarithms(bits: NDArray[np.int32], slope: float, offset: float, values: Floats) -> None:
    """Compute each logarithm from its float's `bits`, because a call to log is not vectorised."""
    for i in range(len(bits)):
        exponent = F(np.int32(bits[i] >> 23)) - F(127)
        x = F(np.int32(bits[i] & 0x7FFFFF)) / F(2**23)
        # The least-squares quartic for log(1 + x), accurate to 0.0002.
        log_mantissa = x * (F(0.997122) + x * (F(-0.469990) + x * (F(0.224282) + x * F(-0.058397))))
        values[i] = F(slope) * (exponent * F(math.log(2)) + log_mantissa) + F(offset)
