"""The loops of `convolution.py`. numba would not choose their instructions, so three are in IR.

numba checks no bounds, so `Convolution` validates the shapes.
"""

from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from figleaf.media.kernels import emit_broadcast, emit_bytes, kernel, unpack_arguments
from figleaf.media.pixels import Floats

type Levels = NDArray[np.uint8]  # (batch, rows, columns, channels)
type Integers = NDArray[np.int32]
type Indices = NDArray[np.uintp]

BLOCK_SIZE = 16  # filters that are applied together, in two vectors
TILE_LENGTH = 5  # positions that are computed together; their sums fill the registers
BAND_LENGTH = 20  # tiles that stay in the cache for all blocks
# A word has 4 channels. The products of its first and its last two go to different 16-bit sums.
WORD_COUNT, CHUNK_SIZE = 8, 32  # the words and the channels of a chunk, which shares those sums
CACHE_LINE_BYTES = 64

_BYTES, _SHORTS, _INTEGERS = (ir.VectorType(ir.IntType(n), 256 // n) for n in (8, 16, 32))
_SUMS, _FLOATS, _LEVELS = (
    ir.VectorType(x, BLOCK_SIZE) for x in (ir.IntType(32), ir.FloatType(), ir.IntType(8))
)
_READ_INTO_L1 = [ir.IntType(32)(x) for x in (0, 3, 1)]  # the options of llvm.prefetch


@kernel
def apply_filters(
    windows: tuple[Levels, Indices, Indices],
    blocks: tuple[NDArray[np.int8], Integers],
    terms: tuple[Floats, Floats, Levels, np.float32],
    norms: Integers,
    tile_norms: Integers,
    extremes: NDArray[np.uint8],
    out: Levels,
) -> tuple[int, int]:
    """Fill `out`, and return its minimum and maximum. The three arrays before it are scratch.

    `blocks` has the filters, and the largest squared norm that each chunk of them can multiply.
    """
    (values, starts, chunks), (filters, max_norms) = windows, blocks
    scales, offsets, residual, residual_scale = terms
    for chunk in range(len(norms)):
        norms[chunk] = _measure_norm(values, chunk)
    for tile in range(len(starts)):
        for index in range(len(chunks)):
            norm = np.int32(0)
            for position in range(TILE_LENGTH):
                norm = max(norm, norms[starts[tile, position] + chunks[index]])
            tile_norms[tile, index] = norm
    for lane in range(BLOCK_SIZE):
        extremes[0, lane], extremes[1, lane] = 255, 0
    for band in range(0, len(starts), BAND_LENGTH):
        for block in range(len(filters)):
            for tile in range(band, min(band + BAND_LENGTH, len(starts))):
                # Each tile prefetches one cache line for each chunk of the next block.
                ahead = filters.strides[0] + tile % WORD_COUNT * CACHE_LINE_BYTES
                weights, limits = filters[block], max_norms[block]
                sums = _sum_products(
                    values, starts[tile], chunks, tile_norms[tile], weights, limits, ahead
                )
                _store_sums(
                    sums, tile, block, scales, offsets, residual, residual_scale, extremes, out
                )
    lowest, highest = 255, 0
    for lane in range(BLOCK_SIZE):
        lowest, highest = min(lowest, extremes[0, lane]), max(highest, extremes[1, lane])
    return lowest, highest


@intrinsic
def _measure_norm(_, values, chunk):  # type: ignore[no-untyped-def]
    """Return the larger squared norm of the two sets of channels in `chunk` that share a sum."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, chunk = unpack_arguments(context, builder, signature, arguments)
        start = _locate_item(builder, values.data, chunk, _BYTES)
        halves = (builder.load(_locate_item(builder, start, x, _LEVELS), align=1) for x in range(2))
        shorts = (builder.zext(x, _SHORTS) for x in halves)
        total = builder.add(
            *(_call_llvm(builder, "x86.avx2.pmadd.wd", _INTEGERS, x, x) for x in shorts)
        )
        for distance in (4, 2):
            order = _INTEGERS([index ^ distance for index in range(_INTEGERS.count)])
            total = builder.add(total, builder.shuffle_vector(total, total, order))
        sums = [builder.extract_element(total, chunk.type(index)) for index in range(2)]
        return _call_llvm(builder, "smax.i32", sums[0].type, *sums)

    return types.int32(values, chunk), emit_body


@intrinsic
def _sum_products(_, values, starts, chunks, norms, filters, max_norms, ahead):  # type: ignore[no-untyped-def]
    """Return a pointer to the sums of one tile and one block, on the stack.

    Its windows are at `starts`, and consist of `chunks`. It prefetches `ahead` bytes after each
    chunk of `filters`.
    """

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values, starts, chunks, norms, filters, max_norms, ahead = unpack_arguments(
            context, builder, signature, arguments
        )
        locate_item = partial(_locate_item, builder)
        firsts = (builder.load(locate_item(starts.data, index)) for index in range(TILE_LENGTH))
        windows = [locate_item(values.data, first, _BYTES) for first in firsts]
        totals = cgutils.alloca_once(builder, _INTEGERS, 2 * TILE_LENGTH)
        for index in range(2 * TILE_LENGTH):
            builder.store(_INTEGERS(0), locate_item(totals, index))
        _pin_value(builder, totals, "r")  # in memory, which leaves the registers to 16-bit sums
        with cgutils.for_range(builder, chunks.nitems) as loop:
            chunk, norm, max_norm = (
                builder.load(locate_item(x.data, loop.index)) for x in (chunks, norms, max_norms)
            )
            weights = locate_item(filters.data, loop.index, ir.ArrayType(_BYTES, 2 * WORD_COUNT))
            sources = [locate_item(window, chunk) for window in windows]
            line = builder.gep(builder.bitcast(weights, cgutils.voidptr_t), [ahead])
            _call_llvm(builder, "prefetch.p0", ir.VoidType(), line, *_READ_INTO_L1)
            fits = builder.icmp_signed("<=", norm, max_norm)
            with builder.if_else(fits, likely=True) as (then, otherwise):
                with then:
                    _emit_words(builder, sources, weights, range(WORD_COUNT), totals)
                with otherwise, cgutils.for_range(builder, chunk.type(WORD_COUNT)) as word:
                    _emit_words(builder, sources, weights, [word.index], totals)
        return builder.bitcast(totals, cgutils.voidptr_t)

    return types.voidptr(values, starts, chunks, norms, filters, max_norms, ahead), emit_body


def _emit_words(builder: Any, sources: Any, weights: Any, words: Any, totals: Any) -> None:
    """Sum the products for `words` of the chunks at `sources` in 16 bits, and add to `totals`."""
    locate_item = partial(_locate_item, builder)
    sums = [_SHORTS(0)] * (2 * TILE_LENGTH)
    for word in words:
        row = locate_item(weights, word, ir.ArrayType(_BYTES, 2))
        vectors = [builder.load(locate_item(row, half, _BYTES), align=1) for half in range(2)]
        for position, source in enumerate(sources):
            scalar = builder.load(locate_item(source, word, _INTEGERS.element), align=1)
            levels = builder.bitcast(emit_broadcast(builder, scalar, _INTEGERS), _BYTES)
            for index, vector in enumerate(vectors, 2 * position):
                products = _call_llvm(builder, "x86.avx2.pmadd.ub.sw", _SHORTS, levels, vector)
                # LLVM would otherwise reorder the additions, and run out of registers.
                sums[index] = _pin_value(builder, builder.add(sums[index], products), "x")
    for index, shorts in enumerate(sums):
        widened = _call_llvm(builder, "x86.avx2.pmadd.wd", _INTEGERS, shorts, _SHORTS(1))
        total = locate_item(totals, index)
        builder.store(builder.add(builder.load(total), widened), total)


@intrinsic
def _store_sums(_, sums, tile, block, scales, offsets, residual, scale, extremes, out):  # type: ignore[no-untyped-def]
    """Write `scales` × `sums` + `offsets` + `scale` × `residual` to `out`. Update `extremes`."""

    def emit_body(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums, tile, block, scales, offsets, residual, scale, extremes, out = unpack_arguments(
            context, builder, signature, arguments
        )
        locate_item, to_index = partial(_locate_item, builder), tile.type
        load = partial(builder.load, align=1)
        multiply_add = partial(_call_llvm, builder, "fmuladd.v16f32", _FLOATS)
        *lengths, depth = cgutils.unpack_tuple(builder, out.shape)
        last = builder.sub(reduce(builder.mul, lengths), to_index(1))
        factors, terms = (load(locate_item(x.data, block, _FLOATS)) for x in (scales, offsets))
        terms, scale = builder.fadd(terms, _FLOATS(0.5)), emit_broadcast(builder, scale, _FLOATS)
        results = []
        for index in range(TILE_LENGTH):
            position = builder.add(builder.mul(tile, to_index(TILE_LENGTH)), to_index(index))
            start = builder.mul(_call_llvm(builder, "smin.i64", to_index, position, last), depth)
            source, target = (locate_item(x.data, start) for x in (residual, out))
            source, target = (locate_item(x, block, _LEVELS) for x in (source, target))
            total = builder.sitofp(load(locate_item(sums, index, _SUMS)), _FLOATS)
            total = multiply_add(total, factors, terms)
            total = multiply_add(builder.uitofp(load(source), _FLOATS), scale, total)
            results.append(emit_bytes(builder, total))
            builder.store(results[-1], target, align=1)
        for index, name in enumerate(["umin.v16i8", "umax.v16i8"]):
            extreme = locate_item(extremes.data, index, _LEVELS)
            builder.store(
                reduce(partial(_call_llvm, builder, name, _LEVELS), results, load(extreme)),
                extreme,
                1,
            )

    return types.void(sums, tile, block, scales, offsets, residual, scale, extremes, out), emit_body


def _locate_item(builder: Any, pointer: Any, index: Any, item_type: Any = None) -> Any:
    """Return the address of item `index` after `pointer`, for items of `item_type` if given."""
    pointer = builder.bitcast(pointer, item_type.as_pointer()) if item_type else pointer
    return cgutils.gep_inbounds(builder, pointer, index)


def _call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(result_type, [x.type for x in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments)


def _pin_value(builder: Any, value: Any, register_class: str) -> Any:
    """Return `value` through empty inline assembly, across which LLVM cannot optimize."""
    binding.initialize_native_asmparser()
    signature = ir.FunctionType(value.type, [value.type])
    return builder.asm(signature, "", f"={register_class},0", [value], side_effect=True)
