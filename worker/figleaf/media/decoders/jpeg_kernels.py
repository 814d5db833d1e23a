"""The loops of `jpeg_baseline.py`, which decode several Huffman symbols for each table look-up.

At half the size, each coefficient adds its basis function to the block's 4×4 levels. numba does
not keep those in vector registers by itself, so three steps are written in LLVM's IR. At an eighth,
only the DC coefficient matters, and the others are skipped.

numba checks no bounds: every index here is bounded by a table's size, whatever the file contains.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from figleaf.media.kernels import (
    F,
    emit_broadcast,
    emit_bytes,
    inner_kernel,
    kernel,
    unpack_arguments,
)
from figleaf.media.pixels import Floats

type Bytes = NDArray[np.uint8]
type Words = NDArray[np.uint64]
type Indices = NDArray[np.int64]
type Records = NDArray[Any]

U = np.uint64  # numba promotes a mix of signed and unsigned integers to float64
BLOCK_SIDE, HALF_SIDE = 8, 4
LAST_INDEX = 63  # of a block's coefficients
END_OF_BLOCK = 128  # the advance of that symbol; above any index
MAX_COEFFICIENT = 2**11  # after dequantization; far above it, libjpeg wraps around
# The bits that index a table: of any code, of a short code or a pair, and of a run of symbols.
CODE_BITS, SHORT_BITS, RUN_BITS = 16, 10, 13
# A table has the short codes, then the long ones, which an encoder assigns last.
SYMBOL_COUNT = 4096
MIN_LONG_CODE = 2**CODE_BITS - SYMBOL_COUNT + 2**SHORT_BITS

# `bit_count` covers the codes and their values, and is 0 in an invalid entry. `advance` is added to
# the coefficient's index. `size` is that of the value, in bits.
RUN = np.dtype([("bit_count", "u1"), ("advance", "u1")])
SYMBOL = np.dtype([*RUN.descr, ("size", "u1")])
# Two symbols or one. From the index `end`, the second would belong to the next block.
PAIR = np.dtype([*RUN.descr, ("first_advance", "u1"), ("end", "u1")])
# A block of a unit: its tables, and its position among its channel's `down` × `across` blocks.
BLOCK = np.dtype([(x, U) for x in ("channel", "dc", "ac", "down", "across", "y", "x")])

_LOW_BITS, _HIGH_BITS = U(0x0101_0101_0101_0101), U(0x8080_8080_8080_8080)  # of each byte
_LEVELS = ir.VectorType(ir.FloatType(), HALF_SIDE**2)


@inner_kernel
def _locate_code(word: U) -> U:
    """Return the index in a table of symbols for the code at the top of `word`."""
    code = np.int64(word >> U(64 - CODE_BITS))
    return U(max(code >> CODE_BITS - SHORT_BITS, code - 2**CODE_BITS + SYMBOL_COUNT))


@inner_kernel
def _read_value(word: U, bit_count: int, size: int) -> np.int64:
    """Return the coefficient in the last `size` of the top `bit_count` bits of `word`."""
    mask = (1 << size) - 1
    bits = np.int64(word >> U(64 - bit_count)) & mask
    return bits if 2 * bits > mask else bits - mask


@inner_kernel
def _read_word(buffer: Bytes, position: U) -> U:
    """Return at least 57 bits of `buffer` from the bit `position`, at the top of a word."""
    word = U(0)
    for index in range(8):
        word = word << U(8) | U(buffer[(position >> U(3)) + U(index)])
    return word << (position & U(7))


@kernel
def fill_symbols(definition: Bytes, table: Records) -> bool:
    """Store each symbol of `definition` at every index that starts with its code, if all fit."""
    code, offset = 0, CODE_BITS
    for length in range(1, CODE_BITS + 1):
        for _ in range(definition[length - 1]):
            zeros, size = definition[offset] >> 4, definition[offset] & 15
            end = code + (2**CODE_BITS >> length)
            if end >= 2**CODE_BITS or (length > SHORT_BITS and code < MIN_LONG_CODE):
                return False
            for index in range(_locate_code(U(code) << U(48)), _locate_code(U(end) << U(48))):
                symbol = table[index]
                symbol.bit_count, symbol.size = length + size, size
                symbol.advance = zeros + 1 if size or zeros == 15 else END_OF_BLOCK
            code, offset = end, offset + 1
    return True


@kernel
def remove_escapes(scan: Bytes, buffer: Bytes, words: Words, copies: Words, ends: Indices) -> bool:
    """Copy `scan` to `buffer` without markers and stuffing, and store where each interval ends.

    Return whether the markers are the expected ones. `words` and `copies` are views of both arrays,
    with an item at every byte. `buffer` must be as long as `scan`.
    """
    start = length = count = 0
    while start + 1 < len(scan):
        if start < len(words):
            copies[U(length)] = word = words[U(start)]
            if not (~word - _LOW_BITS) & word & _HIGH_BITS:  # no byte is 255
                start, length = start + 8, length + 8
                continue
            while scan[U(start)] != 255 and start + 2 < len(scan):
                start, length = start + 1, length + 1
        byte, marker = scan[start], scan[start + 1]
        buffer[length] = byte
        if byte != 255 or not marker:
            start, length = start + 1 + (byte == 255), length + 1
        else:
            ends[count + 1], is_last = length, count + 2 == len(ends)
            if is_last or marker != 0xD0 + count % 8:
                return is_last and marker == 0xD9
            start, count = start + 2, count + 1
    return False


@kernel
def fill_pairs(table: Records, max_value: int, pairs: Records, values: Floats) -> None:
    """Store the AC symbols of `table` that lie wholly in each index of `pairs`, and their values.

    A symbol whose value exceeds `max_value` is left out, so that its reader checks it.
    """
    for index in range(len(pairs)):
        pair, bit_count, advance = pairs[index], 0, 0
        for number in range(2):
            word = U(index) << U(64 - SHORT_BITS + bit_count)
            symbol = table[_locate_code(word)]
            if not 0 < symbol.bit_count <= SHORT_BITS - bit_count:
                break
            value = _read_value(word, symbol.bit_count, symbol.size)
            if abs(value) > max_value or advance >= END_OF_BLOCK:
                break
            values[2 * index + number] = value
            bit_count, advance = bit_count + symbol.bit_count, advance + symbol.advance
            pair.end = LAST_INDEX - pair.first_advance
            pair.first_advance = pair.first_advance or advance
        pair.bit_count, pair.advance = bit_count, advance


@kernel
def fill_runs(table: Records, runs: Records) -> None:
    """Store what the AC symbols of `table` cover whose codes lie wholly in each index of `runs`."""
    for index in range(len(runs)):
        bit_count = advance = 0
        while bit_count < RUN_BITS and advance < 48:
            symbol = table[_locate_code(U(index) << U(64 - RUN_BITS + bit_count))]
            if not 0 < symbol.bit_count - symbol.size <= RUN_BITS - bit_count:
                break
            bit_count, advance = bit_count + symbol.bit_count, advance + symbol.advance
        runs[index].bit_count, runs[index].advance = bit_count, advance


@kernel
def read_blocks(
    buffer: Bytes,
    ends: Indices,
    interval: int,
    blocks: Records,
    symbols: Records,
    pairs: Records,
    values: Floats,
    runs: Records,
    steps: Indices,
    bases: Floats,
    totals: Indices,
    planes: Bytes,
) -> bool:
    """Fill `planes` from `buffer`, and return whether each interval has enough valid symbols.

    An interval has `interval` units of `blocks`. Those have one level each if there are `runs`, and
    else 4×4. `steps` and `bases` are by channel and coefficient, and `totals` is scratch.
    """
    side = U(1 if runs.shape[1] else HALF_SIDE)
    row_count = U(planes.shape[1]) // (side * blocks[0].down)
    column_count = U(planes.shape[2]) // (side * blocks[0].across)
    row = column = position = U(0)
    number = remaining = 0
    while row < row_count:
        if not remaining:
            position, remaining, number = U(8 * ends[number]), interval, number + 1
            for channel in range(len(totals)):
                totals[channel] = 0
        for block in blocks:
            channel, ac = block.channel, block.ac
            basis, word = bases[channel], _read_word(buffer, position)
            symbol = symbols[block.dc, _locate_code(word)]
            if not symbol.bit_count or symbol.size > 11:
                return False
            totals[channel] += _read_value(word, symbol.bit_count, symbol.size)
            average = totals[channel] * steps[channel, 0]
            if abs(average) > MAX_COEFFICIENT:
                return False
            levels = _create_levels(F(average) / F(BLOCK_SIDE) + F(128.5))  # the half rounds
            index, bits = U(0), symbol.bit_count
            while index < U(LAST_INDEX):
                # The look-up reads the previous word, so that it need not wait for the next.
                previous, position = word << U(bits & 63), position + U(bits)
                word = _read_word(buffer, position)
                if side == U(1):
                    run = runs[ac, previous >> U(64 - RUN_BITS)]
                    bits, advance = run.bit_count, U(run.advance)
                    if bits and index + advance % U(END_OF_BLOCK) < U(LAST_INDEX):
                        index += advance
                        continue
                else:
                    key = previous >> U(64 - SHORT_BITS)
                    pair = pairs[ac, key]
                    if index < U(pair.end):
                        first = index + U(pair.first_advance)
                        index, bits = index + U(pair.advance), pair.bit_count
                        _add_basis(levels, basis, first, values[ac, U(2) * key])
                        _add_basis(levels, basis, index, values[ac, U(2) * key + U(1)])
                        continue
                symbol = symbols[ac, _locate_code(word)]
                index, bits = index + U(symbol.advance), symbol.bit_count
                if not bits:
                    return False
                if side != U(1):
                    value = _read_value(word, symbol.bit_count, symbol.size)
                    if abs(value) * steps[channel, index & U(LAST_INDEX)] > MAX_COEFFICIENT:
                        return False
                    _add_basis(levels, basis, index, F(value))
            if U(LAST_INDEX) < index < U(END_OF_BLOCK):
                return False
            position += U(bits)
            y, x = row * block.down + block.y, column * block.across + block.x
            if side == U(1):
                planes[channel, y, x] = min(max((average + 4 >> 3) + 128, 0), 255)
            else:
                _store_levels(levels, planes[channel], side * y, side * x)
        if position > U(8 * ends[number]):
            return False
        remaining, column = remaining - 1, column + U(1)
        if column == column_count:
            row, column = row + U(1), U(0)
    return True


@intrinsic
def _create_levels(_, level):  # type: ignore[no-untyped-def]
    """Return a pointer to 4×4 copies of `level` on the stack, which LLVM keeps in registers."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        levels = cgutils.alloca_once(builder, _LEVELS)
        builder.store(emit_broadcast(builder, arguments[0], _LEVELS), levels)
        return builder.bitcast(levels, cgutils.voidptr_t)

    return types.voidptr(types.float32), emit_body


@intrinsic
def _add_basis(_, levels, basis, index, value):  # type: ignore[no-untyped-def]
    """Add `value` times the row `index` of `basis` to `levels`."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        levels, basis, index, value = unpack_arguments(context, builder, signature, arguments)
        levels, rows = (builder.bitcast(x, _LEVELS.as_pointer()) for x in (levels, basis.data))
        row = builder.load(builder.gep(rows, [index]), align=4)
        factors = emit_broadcast(builder, value, _LEVELS)
        product = builder.fmul(factors, row, flags=["contract"])
        builder.store(builder.fadd(builder.load(levels), product, flags=["contract"]), levels)

    return types.void(levels, basis, index, value), emit_body


@intrinsic
def _store_levels(_, levels, plane, y, x):  # type: ignore[no-untyped-def]
    """Clip `levels` to bytes, and store them in `plane` with their first at row `y`, column `x`."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        levels, plane, y, x = unpack_arguments(context, builder, signature, arguments)
        width = builder.extract_value(plane.shape, 1)
        result = builder.load(builder.bitcast(levels, _LEVELS.as_pointer()))
        row_type = ir.IntType(8 * HALF_SIDE)
        rows = builder.bitcast(emit_bytes(builder, result), ir.VectorType(row_type, HALF_SIDE))
        offset = builder.add(builder.mul(y, width), x)
        target = builder.gep(plane.data, [offset])
        for index in range(HALF_SIDE):
            row = builder.extract_element(rows, width.type(index))
            builder.store(row, builder.bitcast(target, row_type.as_pointer()), align=1)
            target = builder.gep(target, [width])

    return types.void(levels, plane, y, x), emit_body
