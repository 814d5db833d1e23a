"""Decompresses a GIF's frames, and composites them as a browser does.

Pillow's decompression takes twice as long, and its compositing converts the whole canvas for
each frame, however small the frame is.
"""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.core.views import Box
from figleaf.media.decoders.pillow import smooth_dithering
from figleaf.media.frame import TRUNCATED, Frame, OpenedFile, Pixels
from figleaf.media.kernels import allocating_kernel, kernel
from figleaf.media.pixels import shrink_image

type Canvas = NDArray[np.uint32]  # premultiplied RGBA

EXTENSION, TRAILER = b"!;"
INTERLACED = 0x40
INTERLACE_PASSES = (0, 8), (4, 8), (2, 4), (1, 2)  # the first row and the step of each
MAX_INDEX_BITS, MAX_CODE_BITS = 8, 12
CLEAR, RESTORE = (2,), (3, 4)  # disposal methods; browsers accept 4 for 3
BYTES_PER_PIXEL = 12
# For each pixel: of the canvas once, of the canvas at each frame, and of a frame's own rectangle.
SETUP_NANOSECONDS, CANVAS_NANOSECONDS, FRAME_PIXEL_NANOSECONDS = 25, 1.5, 3
RENDERED_PIXELS, RENDERED_NANOSECONDS = 130_000, 3  # at each frame, for the downscaled canvas

_GREYS = np.arange(256, dtype=np.uint8).repeat(3).tobytes()  # for a file without a palette
_BLOCK_START = re.compile(rb"[!,;]")


@dataclass(frozen=True)
class _Patch:
    """One frame as it is stored."""

    box: Box
    codes: bytes  # the bits of an index, and the sub-blocks of LZW codes
    is_interlaced: bool
    palette: bytes
    transparent_index: int  # -1 if there is none
    disposal: int
    duration_seconds: float


def open_gif(data: bytes, limits: Limits) -> OpenedFile:
    """Read the headers of the frames in `data`, and stop once past `limits`."""
    gaps: list[Reason] = []
    patches = _read_patches(data, limits.max_frames, gaps)
    width, height = struct.unpack_from("<HH", data, 6)
    # A browser extends the screen to fit the first frame, and clips later frames to it.
    screen = max(width, patches[0].box.right), max(height, patches[0].box.bottom)
    inside: list[_Patch] = []
    outside: list[_Patch] = []
    for patch in patches:
        box = patch.box
        if box.area and (box.left >= screen[0] or box.top >= screen[1]):
            moved = box.translate(-box.top, -box.left)
            outside.append(replace(patch, box=moved, duration_seconds=0))
            box = Box(0, 0, 0, 0)  # a browser still shows the canvas after the last disposal
        inside.append(replace(patch, box=box))
    corners = [screen, *((x.box.right, x.box.bottom) for x in inside if x.box.area)]
    size = max(x for x, _ in corners), max(y for _, y in corners)
    sizes = [size] * len(inside) + [(x.box.width, x.box.height) for x in outside]

    def iter_frames() -> Iterator[Frame]:
        yield from _iter_frames(inside, size, screen, gaps)
        for patch, patch_size in zip(outside, sizes[len(inside) :], strict=True):
            yield from _iter_frames([patch], patch_size, patch_size, gaps)

    nanoseconds = _estimate_nanoseconds(patches, sizes, 1 + (size != screen))
    nanoseconds += SETUP_NANOSECONDS * sum(map(prod, [size, *sizes[len(inside) :]]))
    return OpenedFile(sizes, BYTES_PER_PIXEL, iter_frames(), gaps, nanoseconds)


def _estimate_nanoseconds(
    patches: list[_Patch], sizes: list[tuple[int, int]], rendering_count: int
) -> int:
    """Return the CPU time of drawing `patches`, and of rendering canvases of `sizes`."""
    drawn = sum(patch.box.area * (1 + (patch.disposal > 1)) for patch in patches)
    areas = list(map(prod, sizes))
    rendering = CANVAS_NANOSECONDS * sum(areas)
    rendering += RENDERED_NANOSECONDS * sum(min(area, RENDERED_PIXELS) for area in areas)
    return int(FRAME_PIXEL_NANOSECONDS * drawn + rendering_count * rendering)


def _iter_frames(
    patches: list[_Patch], size: tuple[int, int], screen: tuple[int, int], gaps: list[Reason]
) -> Iterator[Frame]:
    """Draw `patches` on a canvas of `size`, of which a browser shows the size `screen`."""
    canvas = np.zeros(size[::-1], np.uint32)
    pixels = canvas[..., None].view(np.uint8)
    for patch in patches:
        region = canvas[patch.box.slices]
        previous = region.copy() if patch.disposal in RESTORE else 0
        if patch.box.area:
            _draw_patch(patch, canvas, gaps)
        read = partial(_read_canvas, pixels[: screen[1], : screen[0]])
        variants = (
            {"unclipped": Frame(size, partial(_read_canvas, pixels))} if size != screen else {}
        )
        yield Frame(screen, read, duration_seconds=patch.duration_seconds, variants=variants)
        if patch.disposal in CLEAR + RESTORE:
            region[:] = previous


def _draw_patch(patch: _Patch, canvas: Canvas, gaps: list[Reason]) -> None:
    indices, box = np.empty(patch.box.area, np.uint8), patch.box
    if (count := _decode_lzw(np.frombuffer(patch.codes, np.uint8), indices)) < box.area:
        gaps.append(TRUNCATED)
    passes = INTERLACE_PASSES if patch.is_interlaced else [(0, 1)]
    rows = np.concatenate([np.arange(box.top + first, box.bottom, step) for first, step in passes])
    palette = np.frombuffer(patch.palette.ljust(3 * 256, b"\0"), np.uint8).reshape(1, 256, 3)
    colours = cv2.cvtColor(palette, cv2.COLOR_RGB2RGBA).view(np.uint32).ravel()
    _copy_colours(
        indices[:count], colours, patch.transparent_index, canvas, rows, box.left, box.width
    )


@allocating_kernel
def _decode_lzw(data: NDArray[np.uint8], indices: NDArray[np.uint8]) -> int:
    """Fill `indices` from `data`, a patch's `codes`, and return how many precede any damage.

    Each LZW string already occurs in `indices`, so the table holds only its start and its length.
    """
    index_bits = int(data[0])
    if index_bits > MAX_INDEX_BITS:
        return 0
    starts, lengths = np.empty(2**MAX_CODE_BITS, np.int64), np.empty(2**MAX_CODE_BITS, np.int64)
    clear_code = 1 << index_bits  # the end code follows it
    next_code, code_bits = clear_code + 2, index_bits + 1
    offset, block_end, count, word, bit_count = 1, 1, 0, 0, 0
    while count < len(indices):
        while bit_count < code_bits:
            if offset == block_end and offset < len(data):
                offset, block_end = offset + 1, offset + 1 + data[offset]
            if offset >= min(block_end, len(data)):
                return count
            word, bit_count, offset = word | data[offset] << bit_count, bit_count + 8, offset + 1
        code, word, bit_count = (
            word & (1 << code_bits) - 1,
            word >> code_bits,
            bit_count - code_bits,
        )
        if code == clear_code:
            next_code, code_bits = clear_code + 2, index_bits + 1
            continue
        if code < clear_code:
            indices[count], length = code, 1
        elif clear_code + 1 < code < next_code:
            start, length = starts[code], min(lengths[code], len(indices) - count)
            for step in range(length):  # in order, since the ranges may overlap
                indices[np.uintp(count + step)] = indices[np.uintp(start + step)]
        else:
            return count
        if next_code < len(starts):  # the new string ends with the index after this one
            starts[next_code], lengths[next_code] = count, length + 1
            code_bits, next_code = code_bits + (next_code >> code_bits), next_code + 1
        count += length
    return count


@kernel
def _copy_colours(
    indices: NDArray[np.uint8],
    colours: Canvas,
    transparent: int,
    canvas: Canvas,
    rows: NDArray[np.intp],
    left: int,
    width: int,
) -> None:
    for y in range(len(rows)):
        source, target = indices[y * width : (y + 1) * width], canvas[rows[y], left:]
        for x in range(len(source)):
            if source[x] != transparent:
                target[x] = colours[source[x]]


def _read_canvas(pixels: Pixels, factor: int) -> Pixels:
    """Return a smoothed copy of `pixels`, downscaled by `factor`, and without alpha if opaque."""
    reduced = shrink_image(pixels, factor)
    if cv2.extractChannel(reduced, 3).min() == 255:
        reduced = cast(Pixels, cv2.cvtColor(reduced, cv2.COLOR_RGBA2RGB))
    elif factor == 1:
        reduced = reduced.copy()
    step = factor + 1  # odd if above 2, so that it also samples each cell of an ordered dither
    sample = cv2.resize(
        pixels, [-(-side // step) for side in pixels.shape[1::-1]], interpolation=cv2.INTER_NEAREST
    )
    return smooth_dithering(reduced, Image.fromarray(sample), factor)


def _read_patches(data: bytes, max_frames: int, gaps: list[Reason]) -> list[_Patch]:
    """Split `data` into frames, and stop once there are more than `max_frames`."""
    offset = 13 + _count_palette_bytes(data[10])
    global_palette, control, patches = data[13:offset] or _GREYS, bytes(4), list[_Patch]()
    while len(patches) <= max_frames and (block := _BLOCK_START.search(data, offset)):
        start = block.start()
        if data[start] == TRAILER:
            break
        if data[start] == EXTENSION:
            if data.startswith(b"!\xf9", start):
                control = data[start + 3 : start + 7]
            offset = _skip_sub_blocks(data, start + 2)
        elif (offset := start + 11) <= len(data):
            left, top, width, height, flags = struct.unpack_from("<4HB", data, start + 1)
            codes = start + 10 + _count_palette_bytes(flags)
            offset = _skip_sub_blocks(data, codes + 1)
            stored = data[codes:offset], bool(flags & INTERLACED)
            options, delay, index = struct.unpack("<BHB", control)
            box, palette = Box(top, top + height, left, left + width), data[start + 10 : codes]
            fields = index if options & 1 else -1, options >> 2 & 7, delay / 100
            if codes < len(data):
                patches.append(_Patch(box, *stored, palette or global_palette, *fields))
            control = bytes(4)
        if offset > len(data):
            gaps.append(TRUNCATED)
    if not patches:
        raise SyntaxError("it ends before its pixels")
    return patches


def _count_palette_bytes(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


def _skip_sub_blocks(data: bytes, offset: int) -> int:
    """Return the offset after the sub-blocks at `offset`. It exceeds a truncated `data`."""
    while offset < len(data) and data[offset]:
        offset += data[offset] + 1
    return offset + 1
