"""Decodes a baseline JPEG (ITU-T T.81, annex F.2) at a reduced scale, faster than libjpeg does.

libjpeg's time at such a scale goes into decoding the coefficients one by one. Any irregular file
is left to libjpeg.
"""

import struct
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import cast

import cv2
import numpy as np
from cv2.typing import MatLike
from numpy.typing import NDArray

from figleaf.media.decoders import jpeg_kernels as kernels
from figleaf.media.decoders.jpeg_kernels import (
    BLOCK_SIDE,
    CODE_BITS,
    HALF_SIDE,
    Bytes,
    Indices,
    Records,
    Words,
)
from figleaf.media.pixels import Floats, Rgb, shrink_image

type Segments = list[tuple[bytes, bytes]]  # the marker and the payload of each

MAX_PLANE_BYTES = 2**24  # they are copied twice, whereas libjpeg allocates only its result
MAX_BLOCK_BYTES = 256  # 64 symbols of at most 31 bits
_BASELINE, _HUFFMAN, _QUANTIZATION, _RESTART, _SCAN = b"\xc0", b"\xc4", b"\xdb", b"\xdd", b"\xda"


def _compute_basis() -> Floats:
    """Return the 2×2 averages of the inverse DCT of each coefficient, in zigzag order: (64, 16)."""
    frequencies, positions = np.ogrid[:BLOCK_SIDE, :BLOCK_SIDE]
    waves = np.cos(frequencies * (positions + 0.5) * np.pi / BLOCK_SIDE) / 2
    waves[0] /= np.sqrt(2)
    waves = waves.reshape(BLOCK_SIDE, HALF_SIDE, 2).mean(axis=2)
    zigzag = sorted(np.ndindex(BLOCK_SIDE, BLOCK_SIDE), key=lambda x: (sum(x), x[1 - sum(x) % 2]))
    return np.array([np.outer(waves[y], waves[x]).ravel() for y, x in zigzag], np.float32)


_BASIS = _compute_basis()


def decode_baseline(data: bytes, segments: Segments, start: int, factor: int) -> Rgb | None:
    """Return the YCbCr or grey JPEG `data` downscaled by `factor`, or None if it is irregular.

    `segments` are those before its only scan, whose data begins at `start`. The result is also
    None if the chroma at half its stored size is coarser than `factor`.
    """
    payloads = dict(segments)
    frame, scan = payloads.get(_BASELINE, b""), payloads[_SCAN]
    if len(set(frame[6::3])) != scan[0] or frame[6::3] != scan[1:-3:2] or scan[-3:] != b"\0\x3f\0":
        return None
    height, width, channel_count = struct.unpack_from(">xHHB", frame)
    across, down = divmod(frame[7], 16) if channel_count > 1 else (1, 1)
    subsampling = max(across, down)
    if frame[10::3].strip(b"\x11") or not {across, down} <= {1, 2} or factor < 2 * subsampling:
        return None
    selectors = [x for each in scan[2:-3:2] for x in (each >> 4, 16 | each & 15)]
    table_ids = sorted(set(selectors))
    symbols = _build_symbols(segments, table_ids)
    rows, columns = -(-height // (BLOCK_SIDE * down)), -(-width // (BLOCK_SIDE * across))
    interval = int.from_bytes(payloads.get(_RESTART, b"")) or rows * columns
    samplings = [(down, across), *[(1, 1)] * (channel_count - 1)]
    blocks = [
        (channel, *map(table_ids.index, selectors[2 * channel :][:2]), *sampling, y, x)
        for channel, sampling in enumerate(samplings)
        for y, x in product(*map(range, sampling))
    ]
    side = 1 if factor >= BLOCK_SIDE * subsampling else HALF_SIDE
    shape = channel_count, rows * down * side, columns * across * side
    if symbols is None or prod(shape) > MAX_PLANE_BYTES:
        return None
    if not (stream := _split_intervals(data, start, -(-rows * columns // interval), len(blocks))):
        return None
    quantizations = dict(_iter_quantization_tables(segments))
    steps = np.array([quantizations[x] for x in frame[8::3]], np.int64)
    planes, layout = np.empty(shape, np.uint8), np.array(blocks, kernels.BLOCK)
    tables = _build_ac_tables(symbols, table_ids, steps, side)
    totals = np.zeros(channel_count, np.int64)
    buffer, ends = stream
    if not kernels.read_blocks(buffer, ends, interval, layout, symbols, *tables, totals, planes):
        return None
    # To the scale that libjpeg would decode at, and with the padding, so that the pixels agree.
    scale = min(factor, BLOCK_SIDE)
    size = columns * across * BLOCK_SIDE // scale, rows * down * BLOCK_SIDE // scale
    stored = [planes[0], *planes[:0:-1, : rows * side, : columns * side]]  # as Y, Cr and Cb
    merged = cv2.merge([_resize_plane(x, size) for x in stored])
    conversion = cv2.COLOR_YCrCb2RGB if channel_count > 1 else cv2.COLOR_GRAY2RGB
    pixels = cv2.cvtColor(merged[: -(-height // scale), : -(-width // scale)], conversion)
    return shrink_image(cast(Rgb, pixels), factor // scale)


def _resize_plane(plane: Bytes, size: tuple[int, int]) -> MatLike:
    if plane.shape[::-1] == size:
        return plane
    return cv2.resize(plane, size, interpolation=cv2.INTER_AREA)


def _build_symbols(segments: Segments, table_ids: list[int]) -> Records | None:
    """Return the look-up table of each of the Huffman tables `table_ids`, if all are valid."""
    definitions = dict(_iter_huffman_tables(segments))
    symbols = np.zeros((len(table_ids), kernels.SYMBOL_COUNT), kernels.SYMBOL)
    for table_id, table in zip(table_ids, symbols, strict=True):
        definition = definitions.get(table_id, b"")
        if len(definition) != CODE_BITS + sum(definition[:CODE_BITS]):
            return None
        # libjpeg rejects such a DC symbol, even if it is unused.
        if table_id < 16 and max(definition[CODE_BITS:], default=0) > 15:
            return None
        if not kernels.fill_symbols(np.frombuffer(definition, np.uint8), table):
            return None
    return symbols


def _build_ac_tables(
    symbols: Records, table_ids: list[int], steps: Indices, side: int
) -> tuple[Records, Floats, Records, Indices, Floats]:
    """Return the arguments of `read_blocks` from `pairs` to `bases`, for a block's `side`."""
    pairs = np.zeros((len(symbols), 2**kernels.SHORT_BITS), kernels.PAIR)
    values = np.zeros((len(symbols), 2 * pairs.shape[1]), np.float32)
    runs = np.empty((len(symbols), 2**kernels.RUN_BITS if side == 1 else 0), kernels.RUN)
    max_value = kernels.MAX_COEFFICIENT // max(int(steps.max()), 1)
    for index in (index for index, table_id in enumerate(table_ids) if table_id >= 16):
        if side == 1:
            kernels.fill_runs(symbols[index], runs[index])
        else:
            kernels.fill_pairs(symbols[index], max_value, pairs[index], values[index])
    # The further rows are for indices past the block, such as that of its end.
    bases = np.zeros(
        (len(steps), kernels.END_OF_BLOCK + 2 * len(_BASIS), _BASIS.shape[1]), np.float32
    )
    bases[:, : len(_BASIS)] = steps[..., None].astype(np.float32) * _BASIS
    return pairs, values, runs, steps, bases


def _split_intervals(
    data: bytes, start: int, interval_count: int, block_count: int
) -> tuple[Bytes, Indices] | None:
    """Return the scan from `start` without escapes, and the offsets around its restart intervals.

    Return None unless it has `interval_count` of them, followed by the end marker.
    """
    scan = np.frombuffer(data, np.uint8)[start:]
    # The position is checked once for each unit of `block_count` blocks, so there is room for one.
    buffer = np.empty(len(scan) + MAX_BLOCK_BYTES * (block_count + 1), np.uint8)
    ends = np.zeros(interval_count + 1, np.int64)
    is_regular = kernels.remove_escapes(scan, buffer, _view_words(scan), _view_words(buffer), ends)
    return (buffer, ends) if is_regular else None


def _view_words(array: Bytes) -> Words:
    """Return the 8 bytes from each index of `array` that has so many, as one item."""
    return np.ndarray(max(len(array) - 7, 0), np.uint64, array, strides=(1,))


def _iter_huffman_tables(segments: Segments) -> Iterator[tuple[int, bytes]]:
    """Yield each table's class and id, then its number of codes of each length with its symbols."""
    for payload in (payload for marker, payload in segments if marker == _HUFFMAN):
        while len(payload) > CODE_BITS:
            end = 1 + CODE_BITS + sum(payload[1 : 1 + CODE_BITS])
            yield payload[0], payload[1:end]
            payload = payload[end:]


def _iter_quantization_tables(segments: Segments) -> Iterator[tuple[int, NDArray[np.integer]]]:
    """Yield the id and the 64 steps of each table. Raises `ValueError` if one is incomplete."""
    for payload in (payload for marker, payload in segments if marker == _QUANTIZATION):
        while payload:
            steps = np.frombuffer(payload, ">u2" if payload[0] >> 4 else "u1", BLOCK_SIDE**2, 1)
            yield payload[0] & 15, steps
            payload = payload[1 + steps.nbytes :]
