"""Calls the libjxl that imagecodecs links, for what imagecodecs hides: layers and the preview.

The constants and the fields are those of `jxl/decode.h` and `jxl/codestream_header.h`.
"""

import ctypes
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import ModerationError

_NEED_PREVIEW_BUFFER, _NEED_IMAGE_BUFFER = 3, 5
_BASIC_INFO, _PREVIEW_IMAGE, _FRAME, _FULL_IMAGE = 0x40, 0x200, 0x400, 0x1000
_FINAL_STATUSES = 0, 1, 2  # success, an error, and the end of the input
_UINT8 = 2
# Both structures consist of 32-bit fields, and are shorter than this.
_Fields = ctypes.c_uint32 * 128
_HAVE_PREVIEW, _PREVIEW_WIDTH, _LAYER_WIDTH = 10, 18, 7  # each height follows its width


@dataclass(frozen=True)
class Structure:
    layer_sizes: list[tuple[int, int]]  # of every frame, before layers are merged
    preview_size: tuple[int, int] | None  # before the orientation is applied


def read_structure(data: bytes, max_layers: int) -> Structure:
    """Read the headers of `data`. Raises `ModerationError` past `max_layers`."""
    library, fields = _load_library(), _Fields()
    sizes: list[tuple[int, int]] = []
    preview_size = None
    with closing(_iter_events(data, _BASIC_INFO | _FRAME)) as events:
        for status, decoder in events:
            if status == _BASIC_INFO:
                library.JxlDecoderGetBasicInfo(decoder, fields)
                if fields[_HAVE_PREVIEW]:
                    preview_size = fields[_PREVIEW_WIDTH], fields[_PREVIEW_WIDTH + 1]
            elif len(sizes) < max_layers:
                library.JxlDecoderGetFrameHeader(decoder, fields)
                sizes.append((fields[_LAYER_WIDTH], fields[_LAYER_WIDTH + 1]))
            else:
                detail = f"The file has too many frames; the limit is {max_layers:,}."
                raise ModerationError("too_many_frames", detail)
    return Structure(sizes, preview_size)


def decode_reference_frames(data: bytes) -> None:
    """Decode only the frames of `data` that are never displayed, which `read_structure` omits."""
    for status, decoder in _iter_events(data, _FRAME | _FULL_IMAGE):
        if status == _NEED_IMAGE_BUFFER and _load_library().JxlDecoderSkipCurrentFrame(decoder):
            return


def decode_preview(data: bytes, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return the preview of `data`, which has `size`, as RGB. Raises `RuntimeError`."""
    pixel_format = _Fields(3, _UINT8)  # channels and type; no byte order and no alignment
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    buffer = ctypes.c_void_p(pixels.ctypes.data), ctypes.c_size_t(pixels.size)
    with closing(_iter_events(data, _PREVIEW_IMAGE)) as events:
        for status, decoder in events:
            if status != _NEED_PREVIEW_BUFFER:
                return pixels
            if _load_library().JxlDecoderSetPreviewOutBuffer(decoder, pixel_format, *buffer):
                break
    raise RuntimeError("its preview could not be decoded")


def _iter_events(data: bytes, events: int) -> Generator[tuple[int, ctypes.c_void_p]]:
    """Yield each status that the mask `events` causes while `data` is read, with the decoder."""
    library = _load_library()
    decoder = ctypes.c_void_p(library.JxlDecoderCreate(None))
    if not decoder:
        raise MemoryError
    try:
        library.JxlDecoderSubscribeEvents(decoder, events)
        library.JxlDecoderSetCoalescing(decoder, not events & _FRAME)
        library.JxlDecoderSetKeepOrientation(decoder, True)
        library.JxlDecoderSetInput(decoder, data, ctypes.c_size_t(len(data)))
        while (status := library.JxlDecoderProcessInput(decoder)) not in _FINAL_STATUSES:
            yield status, decoder
    finally:
        library.JxlDecoderDestroy(decoder)


@cache
def _load_library() -> ctypes.CDLL:
    """Return the extension module, through which the symbols of its libraries resolve."""
    library = ctypes.CDLL(import_module("imagecodecs._jpegxl").__file__)
    library.JxlDecoderCreate.restype = ctypes.c_void_p
    return library
