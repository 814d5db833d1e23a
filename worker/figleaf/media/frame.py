"""One frame of a file, which can be decoded at several scales."""

import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffTags

from figleaf.core.findings import Reason
from figleaf.media import gain_map, srgb
from figleaf.media.pixels import Rgb, shrink_image

Pixels = NDArray[np.uint8]  # (height, width, 3), or 4 with premultiplied alpha

LIGHT, DARK = 255, 0  # the backgrounds that a transparent image is composited on
BAND_PIXELS = 2**21  # converted at a time, so that a large image is never in memory twice

SAMPLE_SIDE = 64  # the maximum resolution at which renderings are compared
UNMANAGED = "without colour metadata"  # the name of a rendering
MAX_EXIF_TAGS = 1_000  # a camera writes a few dozen in the first directory
MAX_ALTERNATIVES = 8  # of each kind: colour descriptions, EXIF blocks, thumbnails, gain maps

TRUNCATED = Reason("truncated", "The file is truncated or corrupt, so it was analyzed in part.")
UNREAD_ITEMS = Reason("unread_frames", "The file holds further images that could not be read.")
TOO_MUCH_METADATA = Reason(
    "unread_frames", "The file has more colour descriptions or embedded images than were analyzed."
)

# OpenCV's flip code for each EXIF orientation. Orientations from 5 up are transposed first.
_FLIP_CODES = {1: None, 2: 1, 3: -1, 4: 0, 5: None, 6: 1, 7: -1, 8: 0}


@dataclass(frozen=True)
class Frame:
    stored_size: tuple[int, int]
    read: Callable[[int], Pixels]  # in the stored orientation, downscaled by the given power of 2
    to_srgb: srgb.Conversion | None = None
    orientation: int = 1
    duration_seconds: float = 0  # of an animation's frame
    # What some viewers show instead. `renderings.py` decides which of these get views.
    other_conversions: Sequence[srgb.Conversion | None] = ()
    read_opaque: Callable[[int], Pixels] | None = None  # like `read`, but ignores alpha
    variants: Mapping[str, Frame] = field(default_factory=dict)  # by the rendering's name
    thumbnails: Sequence[Frame] = ()
    gain_maps: Sequence[GainMap] = ()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height after applying the orientation."""
        width, height = self.stored_size
        return (height, width) if self.orientation >= 5 else (width, height)

    def render(self, pixels: Pixels, background: int) -> Rgb:
        """Composite `pixels`, from `read`, on `background`, and return it upright in sRGB."""
        if pixels.shape[2] == 4:
            transparency = cv2.bitwise_not(cv2.extractChannel(pixels, 3))
            pixels = cast(Rgb, cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB))
            if background == LIGHT:
                pixels = cast(Rgb, cv2.add(pixels, cv2.cvtColor(transparency, cv2.COLOR_GRAY2RGB)))
        if self.to_srgb:
            pixels = self.to_srgb(pixels)
        if self.orientation >= 5:
            pixels = cast(Rgb, cv2.transpose(pixels))
        flip = _FLIP_CODES[self.orientation]
        return pixels if flip is None else cast(Rgb, cv2.flip(pixels, flip))


@dataclass(frozen=True)
class GainMap:
    frame: Frame
    parameters: gain_map.Parameters


@dataclass(frozen=True)
class OpenedFile:
    """A file whose headers are parsed, but whose pixels are not yet decoded."""

    sizes: list[tuple[int, int]]  # of each frame; counting may stop once past the limit
    bytes_per_pixel: int  # at the peak of decoding the largest frame
    frames: Iterator[Frame]  # each is valid only until the iterator advances
    gaps: list[Reason] = field(default_factory=list)  # may grow while frames are read
    nanoseconds: int = 0  # the estimated CPU time of decoding all frames; see `cost.py`


def build_frame(pixels: NDArray[np.uint8], **fields: Any) -> Frame:
    """Return a frame of the grey or RGB `pixels`, with or without alpha, and with `fields`."""
    read, read_opaque = (partial(downscale_image, pixels, is_opaque=x) for x in (False, True))
    return Frame((pixels.shape[1], pixels.shape[0]), read, read_opaque=read_opaque, **fields)


def choose_sample_factor(size: tuple[int, int]) -> int:
    """Return the largest power of 2 that leaves an image of `size` over half of `SAMPLE_SIDE`."""
    return 1 << ((max(size) - 1) // SAMPLE_SIDE).bit_length()


def read_orientation(exif: bytes | None) -> int:
    """Return the orientation in `exif`, from 1 to 8. Invalid metadata gives 1, as in a browser."""
    block = (exif or b"").removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")
    if block:
        with suppress(LookupError, struct.error):
            orientation = read_directory(block)[1][ExifTags.Base.Orientation][1]
            return orientation if orientation in _FLIP_CODES else 1
    return 1


def read_directory(block: bytes, index: int = 0) -> tuple[str, dict[int, tuple[int, int]], int]:
    """Return the byte order of the TIFF structure `block`, and its directory `index`.

    That is each tag's count and value, and the directory's offset. A value is an offset if it
    exceeds four bytes. This takes a fraction of Pillow's time. Raises `LookupError` or
    `struct.error` if `block` is invalid, or has no such directory.
    """
    order, link = {b"II": "<", b"MM": ">"}[block[:2]], 4
    for _ in range(index + 1):
        (offset,) = struct.unpack_from(f"{order}L", block, link)
        (tag_count,) = struct.unpack_from(f"{order}H", block, offset or len(block))
        link = offset + 2 + 12 * tag_count
    table = block[offset + 2 : offset + 2 + 12 * min(tag_count, MAX_EXIF_TAGS)]
    tags: dict[int, tuple[int, int]] = {}
    for tag, kind, count, field_bytes in struct.iter_unpack(
        f"{order}2HL4s", table[: len(table) // 12 * 12]
    ):
        value = field_bytes[:2] if kind == TiffTags.SHORT else field_bytes
        tags.setdefault(tag, (count, int.from_bytes(value, "little" if order == "<" else "big")))
    return order, tags, offset


def downscale_image(
    source: Image.Image | NDArray[np.uint8],
    factor: int,
    profile: bytes | None = None,
    is_opaque: bool = False,
) -> Pixels:
    """Average `source`, of any mode, over squares of side `factor`.

    Only CMYK uses `profile`. If `is_opaque`, alpha is ignored.
    """
    if isinstance(source, np.ndarray):
        if source.shape[2:] == (3,):
            return np.ascontiguousarray(shrink_image(source, factor))
    elif source.mode == "RGB" and factor > 1 and not source.has_transparency_data:
        return np.asarray(source.reduce(factor))  # needs no conversion, and so no bands
    width, height = source.size if isinstance(source, Image.Image) else source.shape[1::-1]
    rows = max(1, BAND_PIXELS // (width * factor)) * factor
    bands = []
    for top in range(0, height, rows):
        bottom = min(top + rows, height)
        if not isinstance(source, Image.Image):
            band = Image.fromarray(source[top:bottom])
        else:
            band = source.crop((0, top, width, bottom)) if rows < height else source
        band = _normalize_mode(band, is_opaque)
        band = band.reduce(factor) if factor > 1 else band
        if band.mode == "CMYK":
            band = srgb.from_cmyk(band, profile)
        bands.append(np.asarray(band))
    return np.concatenate(bands) if len(bands) > 1 else bands[0]


def _normalize_mode(image: Image.Image, is_opaque: bool) -> Image.Image:
    """Convert `image` to a mode that can be averaged: 8-bit RGB, RGBa or CMYK."""
    if image.mode.startswith(("I", "F")):  # high-bit-depth grey, which Pillow would clip
        levels = np.nan_to_num(np.asarray(image))
        top = float(levels.max())
        white = 65535 if image.mode.startswith("I;16") else 1 if top <= 1 else max(top, 255)
        image = Image.fromarray((levels.clip(0) * np.float32(255 / white)).round().astype(np.uint8))
    if image.has_transparency_data and not is_opaque:
        # Premultiplied, so that the colours of transparent pixels do not bleed into the average.
        return image.convert("RGBA").convert("RGBa")
    return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
