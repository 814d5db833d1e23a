"""One layer of a small convolutional network, as a kernel that reads its input in place.

With so few channels, unfolding the input for BLAS costs more than the arithmetic. numba does not
keep a tile of sums in vector registers by itself, so the innermost loop is written in LLVM's IR.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from figleaf.media.kernels import F, emit_broadcast, kernel, unpack_arguments
from figleaf.media.pixels import Floats

LANE_COUNT = 8  # output channels per vector
TILE_LENGTH = 8  # positions per tile: enough independent sums to hide the latency of a multiply-add


def pack_weights(weights: Floats, biases: Floats) -> Floats:
    """Return `weights`, (inputs, outputs), then `biases`, as (vectors, inputs + 1, LANE_COUNT)."""
    matrix = np.pad(np.vstack([weights, biases]), ((0, 0), (0, -len(biases) % LANE_COUNT)))
    return np.ascontiguousarray(matrix.reshape(len(matrix), -1, LANE_COUNT).swapaxes(0, 1), F)


def add_convolution(
    values: Floats, margin: int, packed: Floats, side: int, stride: int, floor: float, out: Floats
) -> None:
    """Add the `packed` weights' response to each window of `values` to `out`, then apply `floor`.

    Both arrays are (rows, columns, depth), with `margin` and 1 positions of zero padding. Windows
    are `side` × `side` and `stride` apart. If `packed` has four times the channels of `out`, each
    window yields 2×2 positions. numba checks no bounds, so `ConvNet` validates the shapes.
    """
    starts = np.empty(2 * TILE_LENGTH, np.intp)
    _add_tiles(values, margin, packed, side, stride, floor, out, starts)


@kernel
def _add_tiles(
    values: Floats,
    margin: int,
    packed: Floats,
    side: int,
    stride: int,
    floor: float,
    out: Floats,
    starts: NDArray[np.intp],
) -> None:
    """`starts` is scratch, for a tile's flat indices in `values` and then in `out`."""
    _, width, depth = values.shape
    out_height, out_width, out_depth = out.shape
    vector_count = out_depth // LANE_COUNT
    scale = 1 if len(packed) == vector_count else 2
    rows, columns = (out_height - 2) // scale, (out_width - 2) // scale
    origin = (margin - (side - stride) // 2) * (width + 1)
    row = column = 0
    while row < rows:
        for index in range(TILE_LENGTH):
            starts[index] = depth * (origin + stride * (row * width + column))
            target = (scale * row + 1) * out_width + scale * column + 1
            starts[TILE_LENGTH + index] = out_depth * target
            # The last tile repeats its last position, which is harmless: it reads before it writes.
            is_last = row == rows - 1 and column == columns - 1
            if not is_last or index == TILE_LENGTH - 1:
                row, column = (row + 1, 0) if column == columns - 1 else (row, column + 1)
        for vector in range(len(packed)):
            is_lower = vector >= scale * vector_count
            shift = vector + is_lower * (out_width - scale) * vector_count
            _add_tile(values, packed, vector, side, F(floor), starts, out, shift)


@intrinsic
def _add_tile(_, values, packed, vector, side, floor, starts, out, shift):  # type: ignore[no-untyped-def]
    """Add one `vector` of channels to `out`, `shift` vectors after each position in `starts`."""
    return types.void(values, packed, vector, side, floor, starts, out, shift), _emit_tile


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    """Emit the body of `_add_tile`."""
    values, packed, vector, side, floor, starts, out, shift = unpack_arguments(
        context, builder, signature, arguments
    )
    vector_type, to_index = ir.VectorType(ir.FloatType(), LANE_COUNT), side.type

    def add_offset(pointer: Any, count: Any) -> Any:
        return builder.gep(pointer, [count], inbounds=True)

    def as_vectors(pointer: Any) -> Any:
        return builder.bitcast(pointer, vector_type.as_pointer())

    _, width, depth = cgutils.unpack_tuple(builder, values.shape)
    row_count = cgutils.unpack_tuple(builder, packed.shape)[1]
    indices = [builder.load(add_offset(starts.data, to_index(i))) for i in range(2 * TILE_LENGTH)]
    weights = add_offset(as_vectors(packed.data), builder.mul(vector, row_count))
    biases = builder.load(add_offset(weights, builder.sub(row_count, to_index(1))), align=4)
    sums = [cgutils.alloca_once_value(builder, biases) for _ in range(TILE_LENGTH)]
    row_length = builder.mul(side, depth)
    with cgutils.for_range(builder, side) as row:
        line = add_offset(values.data, builder.mul(row.index, builder.mul(width, depth)))
        sources = [add_offset(line, start) for start in indices[:TILE_LENGTH]]
        row_weights = add_offset(weights, builder.mul(row.index, row_length))
        with cgutils.for_range(builder, row_length) as column:
            weight = builder.load(add_offset(row_weights, column.index), align=4)
            for source, total in zip(sources, sums, strict=True):
                scalar = builder.load(add_offset(source, column.index))
                value = emit_broadcast(builder, scalar, vector_type)
                product = builder.fmul(value, weight, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
    floors = emit_broadcast(builder, floor, vector_type)
    targets = [
        add_offset(as_vectors(add_offset(out.data, x)), shift) for x in indices[TILE_LENGTH:]
    ]
    pairs = zip(targets, sums, strict=True)
    results = [builder.fadd(builder.load(x, align=4), builder.load(total)) for x, total in pairs]
    for target, result in zip(targets, results, strict=True):
        is_below = builder.fcmp_ordered("<", result, floors)
        builder.store(builder.select(is_below, floors, result), target, align=4)
