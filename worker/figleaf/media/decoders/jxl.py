"""Decodes JPEG XL stills and animations with libjxl, through imagecodecs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, cast

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.media import cost, gain_map, srgb
from figleaf.media.containers import iter_box_contents
from figleaf.media.decoders import libjxl
from figleaf.media.decoders.jpeg import open_thumbnails
from figleaf.media.frame import (
    TOO_MUCH_METADATA,
    UNREAD_ITEMS,
    Frame,
    GainMap,
    OpenedFile,
    build_frame,
)
from figleaf.runtime.cpu_limit import CpuLimitError, call_with_limit

PIXEL_NANOSECONDS = 30
BYTES_PER_PIXEL = 16  # libjxl's own buffers, for a still
REFERENCE_BYTES_PER_PIXEL = 64  # with layers or frames: four reference frames of float32 RGBA
# The headers omit frames that serve only as references, and the cost of the entropy model. So
# decoding also has a CPU time limit: a minimum, or else the sum over its pixels and its bytes.
MIN_SECONDS, PIXEL_SECONDS, BYTE_SECONDS = 0.6, 8e-7, 5e-7
MAX_BOX_BYTES = 2**21  # after decompression

_CHANNEL = imagecodecs.JPEGXL.CHANNEL
_SRGB: dict[str, Any] = {
    "primaries": imagecodecs.JPEGXL.PRIMARIES.SRGB,
    "transfer": imagecodecs.JPEGXL.TRANSFER_FUNCTION.SRGB,
}


def open_jxl(data: bytes, limits: Limits) -> OpenedFile:
    """Read the headers of all frames in `data`, and of its preview and gain map."""
    file = _open_codestream(data, limits, [])
    boxes = _read_boxes(data, file.gaps)
    parameters, codestream = _split_gain_map(boxes.get(b"jhgm", b""))
    gains, bytes_per_pixel, nanoseconds = None, file.bytes_per_pixel, file.nanoseconds
    if codestream:
        try:
            gains = _open_codestream(codestream, limits, file.gaps)
            limits.check_frames(gains.sizes)
            bytes_per_pixel += gains.bytes_per_pixel * prod(gains.sizes[0]) // prod(file.sizes[0])
            nanoseconds += gains.nanoseconds
        except ValueError, RuntimeError:
            file.gaps.append(UNREAD_ITEMS)

    def iter_frames() -> Iterator[Frame]:
        first = next(file.frames)
        exif, xmp = boxes.get(b"Exif", b"")[4:], boxes.get(b"xml ", b"")  # EXIF follows an offset
        thumbnails = open_thumbnails([exif], xmp, first.orientation, file.gaps)
        maps = [GainMap(next(gains.frames), parameters)] if gains else []
        yield replace(first, thumbnails=[*first.thumbnails, *thumbnails], gain_maps=maps)
        yield from file.frames

    return OpenedFile(file.sizes, bytes_per_pixel, iter_frames(), file.gaps, nanoseconds)


def _open_codestream(data: bytes, limits: Limits, gaps: list[Reason]) -> OpenedFile:
    structure = libjxl.read_structure(data, limits.max_frames)
    info: dict[str, Any] = dict(imagecodecs.jpegxl_info(data, planar=False, keeporientation=True))
    frame_count, is_grey = info["frames"], info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY
    channel_count = (1 if is_grey else 3) + len(info["extrachannels"])
    height, width = info["shape"][-3:-1] if channel_count > 1 else info["shape"][-2:]
    sizes = [(width, height)] * min(frame_count, limits.max_frames + 1)
    # imagecodecs has no frame iterator, so all frames are in memory at once. The child process
    # holds them with libjxl's buffers, and then with this process's copy.
    output_bytes = frame_count * channel_count * info["dtype"].itemsize
    buffer_bytes = REFERENCE_BYTES_PER_PIXEL if len(structure.layer_sizes) > 1 else BYTES_PER_PIXEL
    bytes_per_pixel = output_bytes + max(output_bytes, buffer_bytes + 4 * channel_count)
    shape = frame_count, height, width, channel_count
    frames = _iter_frames(data, info, shape, structure.preview_size)
    # A layer is blended over the whole canvas, and may exceed it.
    areas = [max(prod(size), width * height) for size in structure.layer_sizes] or [width * height]
    bytes_per_pixel = bytes_per_pixel * max(areas) // (width * height)
    pixel_count = sum(areas) + prod(structure.preview_size or (0,))
    return OpenedFile(sizes, bytes_per_pixel, frames, gaps, pixel_count * PIXEL_NANOSECONDS)


def _iter_frames(
    data: bytes, info: dict[str, Any], shape: tuple[int, ...], preview_size: tuple[int, int] | None
) -> Iterator[Frame]:
    # libjxl converts only lossy (XYB) files to sRGB.
    options = _SRGB if info["xyb"] else {}
    profile = None if info["xyb"] else info["iccprofile"]
    to_srgb, *conversions = srgb.list_profile_conversions(profile) or [None]

    orientation, thumbnails = int(info["orientation"]), []
    if preview_size:
        pixels = _decode_in_child(
            partial(libjxl.decode_preview, data, preview_size), data, prod(preview_size)
        )
        thumbnails.append(build_frame(pixels, orientation=orientation))
    if _compute_time_limit(data, pixel_count := prod(shape[:3])) > MIN_SECONDS:
        # No pixels count for these, so a large canvas does not delay their rejection.
        _decode_in_child(partial(libjxl.decode_reference_frames, data), data, 0)
    decode = partial(
        imagecodecs.jpegxl_decode, data, planar=False, keeporientation=True, numthreads=1, **options
    )
    build = partial(build_frame, to_srgb=to_srgb, other_conversions=conversions)
    for samples in _decode_in_child(decode, data, pixel_count).reshape(shape):
        yield build(_select_channels(samples, info), orientation=orientation, thumbnails=thumbnails)
        thumbnails = []


def _compute_time_limit(data: bytes, pixel_count: int) -> float:
    """Return the CPU seconds that decoding `pixel_count` pixels of the file `data` may take."""
    budget_seconds = cost.count_budgets(len(data)) * cost.MAX_NANOSECONDS / 1e9
    seconds = PIXEL_SECONDS * pixel_count + BYTE_SECONDS * len(data)
    return min(max(seconds, MIN_SECONDS), budget_seconds)


def _decode_in_child[Result](decode: Callable[[], Result], data: bytes, pixel_count: int) -> Result:
    """Return the result of `decode`, within the time limit for `data` and `pixel_count`."""
    try:
        return call_with_limit(decode, _compute_time_limit(data, pixel_count))
    except CpuLimitError as error:
        raise cost.build_cost_error(len(data), "CPU time") from error


def _select_channels(samples: NDArray[Any], info: dict[str, Any]) -> NDArray[np.uint8]:
    """Return the colour and alpha channels of `samples` in 8 bits, with any black ink applied."""
    if samples.dtype.kind == "f":
        samples = np.rint(np.fmin(np.fmax(samples, 0), 1) * 255).astype(np.uint8)
    elif (white := 2 ** info["bitspersample"] - 1) != 255:
        samples = cv2.convertScaleAbs(samples, alpha=255 / white).reshape(samples.shape)
    extras = list(info["extrachannels"])
    colour_count = samples.shape[2] - len(extras)
    pixels = samples[..., :colour_count]
    if _CHANNEL.BLACK in extras:  # 0 is full ink
        black = samples[..., colour_count + extras.index(_CHANNEL.BLACK), None]
        pixels = (pixels.astype(np.uint16) * black // 255).astype(np.uint8)
    if _CHANNEL.ALPHA in extras:
        pixels = np.dstack([pixels, samples[..., colour_count + extras.index(_CHANNEL.ALPHA)]])
    return cast(NDArray[np.uint8], pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _read_boxes(data: bytes, gaps: list[Reason]) -> dict[bytes, bytes]:
    """Return the content of the boxes of `data` that may hold images, decompressed, by type."""
    boxes: dict[bytes, bytes] = {}
    end = 0 if data.startswith(b"\xff\x0a") else len(data)  # a bare codestream has none
    for kind, box in iter_box_contents(data, slice(0, end)):
        is_compressed, content = kind == b"brob", memoryview(data)[box]
        kind = bytes(content[:4]) if is_compressed else kind
        if kind in boxes:
            gaps.append(TOO_MUCH_METADATA)
        elif kind in (b"Exif", b"xml ", b"jhgm"):
            boxes[kind] = b"" if is_compressed else bytes(content)
            if is_compressed:
                with suppress(imagecodecs.BrotliError):
                    boxes[kind] = bytes(imagecodecs.brotli_decode(content[4:], out=MAX_BOX_BYTES))
    return boxes


def _split_gain_map(bundle: bytes) -> tuple[gain_map.Parameters, bytes]:
    """Return the parameters and the codestream in `bundle`, the content of a `jhgm` box."""
    fields, offset = [], 1  # after the version
    for length_bytes in 2, 1, 4:  # the parameters, a colour encoding and an ICC profile
        start = offset + length_bytes
        offset = start + int.from_bytes(bundle[offset:start])
        fields.append(bundle[start:offset])
    return gain_map.parse_iso_parameters(fields[0]) or gain_map.Parameters(), bundle[offset:]
