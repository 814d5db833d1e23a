"""Extracts the thumbnails that metadata holds in another form than a plain JPEG."""

import binascii
import html
import re
import struct
from contextlib import suppress

import imagecodecs
import numpy as np
from PIL import ExifTags

from figleaf.core.findings import Reason
from figleaf.media.frame import TOO_MUCH_METADATA, Pixels, read_directory

MAX_THUMBNAIL_PIXELS = 4_000_000
MAX_XMP_IMAGE_BYTES = 2**20  # of Base64 in all; bounds the time for character references

Tag = ExifTags.Base
# The property `xmpGImg:image`, as an element or an attribute, with a JPEG in Base64.
_XMP_IMAGE = re.compile(rb""":image\s*(?:>|=\s*["'])([^<"']{64,})""")


def extract_xmp_images(xmp: bytes, gaps: list[Reason]) -> bytes:
    """Return the concatenated files of the thumbnails in the packet `xmp`."""
    files, texts = [], _XMP_IMAGE.findall(xmp)
    if sum(map(len, texts)) > MAX_XMP_IMAGE_BYTES:
        gaps.append(TOO_MUCH_METADATA)
        return b""
    for text in texts:
        with suppress(ValueError):
            files.append(binascii.a2b_base64(html.unescape(text.decode()) + "=="))
    return b"".join(files)


def decode_bitmap(block: bytes) -> Pixels | None:
    """Return the uncompressed thumbnail in the JFIF or EXIF metadata `block`, if there is one."""
    return _decode_jfif_bitmap(block) if block.startswith(b"JF") else _decode_exif_bitmap(block)


def _decode_exif_bitmap(exif: bytes) -> Pixels | None:
    block = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
    with suppress(LookupError, struct.error, ValueError, RuntimeError):
        order, tags, offset = read_directory(block, 1)
        width, height = tags[Tag.ImageWidth][1], tags[Tag.ImageLength][1]
        is_bitmap = Tag.StripOffsets in tags and tags.get(Tag.Compression, (1, 1))[1] == 1
        # The least that a bitmap takes is a bit for each pixel.
        if (
            is_bitmap
            and Tag.TileWidth not in tags
            and 0 < width * height <= min(8 * len(block), MAX_THUMBNAIL_PIXELS)
        ):
            file = block[:4] + struct.pack(f"{order}L", offset) + block[8:]
            pixels = np.empty((height, width, 4), np.uint8)
            imagecodecs.tiff_decode(file, 0, asrgb=True, out=pixels)  # unlike Pillow, reads YCbCr
            return pixels[..., :3].copy()
    return None


def _decode_jfif_bitmap(payload: bytes) -> Pixels | None:
    start = {b"JFXX\0\x11": 6, b"JFXX\0\x13": 6, b"JFIF\0\1": 12}.get(payload[:6], len(payload))
    if not payload[start : start + 2].strip(b"\0"):
        return None
    with suppress(ValueError):
        width, height = payload[start : start + 2]
        levels = np.frombuffer(payload, np.uint8, offset=start + 2)
        if payload[5] == 0x11:
            levels = levels[:768].reshape(256, 3)[levels[768:]].ravel()
        return levels[: 3 * width * height].reshape(height, width, 3) if width * height else None
    return None
