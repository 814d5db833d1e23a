"""Inspects a TIFF's directories: whether it is a camera raw file, and what decoding it costs."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast, override

from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from figleaf.core.findings import Reason
from figleaf.media.cost import build_cost_error
from figleaf.media.formats import build_unsupported_error

Tag = ExifTags.Base

UNREAD_SUB_IMAGES = Reason("unread_frames", "The TIFF holds sub-images, which were not read.")

MAX_DIRECTORIES = 8  # of each kind that are searched for sensor data
RAW_TAGS = {Tag.DNGVersion, Tag.CFARepeatPatternDim, 0x828E, 0xC634}  # CFAPattern, DNGPrivateData
RAW_PHOTOMETRICS = {32803, 34892}  # a colour filter array, and linear raw
RAW_COMPRESSIONS = {32767, 32769, 32770, 32772, 34713, 65000, 65535}  # of camera makers
RGB_PHOTOMETRIC = 2
PLAIN_COMPRESSIONS = {1, 5, 8, 32773, 32946}  # none, LZW, Deflate, PackBits and the old Deflate
JPEG_COMPRESSIONS = {6, 7}
JPEG_COST_FACTOR = 5  # a strip may be progressive, and libtiff accepts 100 scans
SAMPLE_BYTE_NANOSECONDS, STORED_BYTE_NANOSECONDS, TILE_NANOSECONDS = 3, 10, 10_000
READ_CALL_BYTES = 16  # a call to `read` counts as this many bytes


class MeteredFile(io.BytesIO):
    """Raises `ModerationError` once its content has been read many times over.

    Directories can overlap, so that Pillow parses the same bytes for each of them.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._size, self._remaining = len(data), 8 * len(data) + 2**20

    @override
    def read(self, size: int | None = -1, /) -> bytes:
        content = super().read(size)
        self._remaining -= len(content) + READ_CALL_BYTES
        if self._remaining < 0:
            raise build_cost_error(self._size, "CPU time")
        return content


def reject_camera_raw(data: bytes) -> None:
    """Raise `ModerationError` if the TIFF `data` holds sensor data, and so only a preview."""
    for tags in _iter_directories(data):
        is_preview = Tag.Make in tags and Tag.SubIFDs in tags
        is_preview &= tags.get(Tag.NewSubfileType) == 1 or Tag.ImageWidth not in tags
        if (
            is_preview
            or any(tag in tags for tag in RAW_TAGS)
            or tags.get(Tag.PhotometricInterpretation) in RAW_PHOTOMETRICS
            or tags.get(Tag.Compression) in RAW_COMPRESSIONS
        ):
            raise build_unsupported_error("a camera raw file")


def _iter_directories(data: bytes) -> Iterator[TiffImagePlugin.ImageFileDirectory_v2]:
    """Yield the first directories of `data`, sub-directories included."""
    header, file = data[: 16 if 43 in data[2:4] else 8], MeteredFile(data)
    offsets = [TiffImagePlugin.ImageFileDirectory_v2(header).next]
    with suppress(OSError, ValueError, TypeError, OverflowError):
        for _ in range(MAX_DIRECTORIES):
            if not (offsets := [each for each in offsets if each]):
                return
            tags = TiffImagePlugin.ImageFileDirectory_v2(header)
            file.seek(offsets.pop(0))
            tags.load(file)
            yield tags
            offsets += [*_to_tuple(tags.get(Tag.SubIFDs))[:MAX_DIRECTORIES], tags.next]


def iter_page_costs(
    image: Image.Image, gaps: list[Reason]
) -> Iterator[tuple[tuple[int, int], int, int]]:
    """Yield each page's size, the nanoseconds to decompress it, and the bytes of one tile."""
    for page in ImageSequence.Iterator(image):
        tags = cast(TiffImagePlugin.TiffImageFile, page).tag_v2
        if Tag.SubIFDs in tags:
            gaps.append(UNREAD_SUB_IMAGES)
        width, height = tags[Tag.ImageWidth], tags[Tag.ImageLength]
        tile_width = tags.get(Tag.TileWidth) or width
        tile_height = tags.get(Tag.TileLength) or min(tags.get(Tag.RowsPerStrip) or height, height)
        bits = max(_to_tuple(tags.get(Tag.BitsPerSample, 1))) * tags.get(Tag.SamplesPerPixel, 1)
        tile_bytes = tile_width * tile_height * bits // 8
        tile_count = -(-width // tile_width) * -(-height // tile_height)
        stored = _to_tuple(tags.get(Tag.TileByteCounts) or tags.get(Tag.StripByteCounts))
        offsets = _to_tuple(tags.get(Tag.TileOffsets) or tags.get(Tag.StripOffsets))
        nanoseconds = tile_count * tile_bytes * SAMPLE_BYTE_NANOSECONDS
        nanoseconds *= JPEG_COST_FACTOR if tags.get(Tag.Compression) in JPEG_COMPRESSIONS else 1
        nanoseconds += sum(stored) * STORED_BYTE_NANOSECONDS
        yield page.size, nanoseconds + max(tile_count, len(offsets)) * TILE_NANOSECONDS, tile_bytes


def is_plain_page(page: Image.Image) -> bool:
    """Return whether `page` is upright 8-bit RGB in lossless strips, which needs no conversion."""
    tags = cast(TiffImagePlugin.TiffImageFile, page).tag_v2
    return (
        page.getexif().get(Tag.Orientation, 1) == 1
        and tags.get(Tag.BitsPerSample) == (8, 8, 8)
        and tags.get(Tag.PhotometricInterpretation) == RGB_PHOTOMETRIC
        and tags.get(Tag.PlanarConfiguration, 1) == 1
        and tags.get(Tag.Compression, 1) in PLAIN_COMPRESSIONS
        and Tag.TileWidth not in tags
    )


def _to_tuple(value: Any) -> tuple[int, ...]:
    return value if isinstance(value, tuple) else () if value is None else (value,)
