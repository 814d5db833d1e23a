"""Decodes JPEG, the common case, at a reduced scale directly from the DCT coefficients.

The header (ITU-T T.81, annex B) is parsed here, because Pillow also parses the tables, the
resolution and Photoshop's resources, which takes a tenth as long as decoding a web photo.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from math import prod

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from figleaf.core.errors import ModerationError
from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.media import gain_map, srgb
from figleaf.media.cost import MAX_SEGMENTS, build_cost_error, estimate_conversions
from figleaf.media.decoders import previews
from figleaf.media.decoders.jpeg_baseline import decode_baseline
from figleaf.media.decoders.jpeg_scans import find_data_end
from figleaf.media.frame import (
    MAX_ALTERNATIVES,
    TOO_MUCH_METADATA,
    TRUNCATED,
    UNMANAGED,
    Frame,
    GainMap,
    OpenedFile,
    Pixels,
    build_frame,
    choose_sample_factor,
    downscale_image,
    read_directory,
    read_orientation,
)
from figleaf.media.pixels import shrink_image

MAX_FACTOR = 8  # of libjpeg's scaled decoding
MIN_BASELINE_BYTES = 40_000  # below this, building tables costs what `decode_baseline` saves
SCANS_PER_DECODE = 16  # one scan costs less than 1/16 of a full decode
# For each pixel. A damaged file with panels is decoded up to nine times.
PIXEL_NANOSECONDS, SCAN_NANOSECONDS = 12, 4
SEARCH_BYTES = 2**18  # what a failed search for a header counts as
MAX_THUMBNAIL_NANOSECONDS = 100_000_000
START_OF_IMAGE, END_OF_IMAGE = b"\xff\xd8", b"\xff\xd9"
FILLER = bytes(range(255)) * 4  # without 255, which starts a marker

BROKEN_INDEX = Reason("unread_frames", "The JPEG lists further images that could not be read.")

# libjpeg's warnings that pixels were lost, as opposed to harmless ones such as padding. simplejpeg
# raises all as `ValueError` with no code, and a partly decoded upload must not be allowed.
_DATA_LOSS = re.compile("premature end|bad (huffman|arithmetic) code|instead of RST", re.IGNORECASE)
_GAIN_MAP = re.compile(rb"hdr-gain-map|HDRGainMap|hdrgainmap|iso:ts:21496")
# The metadata of a depth map or a matte, which no viewer displays.
_AUXILIARY = re.compile(rb"AuxiliaryImageType|/depthmap")
_IMAGE_START = re.compile(rb"\xff\xd8\xff")
_SCAN_START = re.compile(rb"\xff\xda\0[\x08\x0a\x0c\x0e]")
_COUNT, _ENTRIES = 0xB001, 0xB002  # the tags of a multi-picture (MPF) index
_OTHER_FORMAT, _TYPE_MASK = 0x07000000, 0x00FFFFFF  # in an entry's flags
# Large thumbnails, parts of a panorama, other angles, and the primary image.
_VISIBLE_TYPES = {0x10001, 0x10002, 0x20001, 0x20002, 0x20003, 0x30000}

# Like libjpeg, this skips padding and the markers that have no payload.
_SEGMENT = re.compile(rb"\xff([^\x00\x01\xd0-\xd9\xff])(..)", re.DOTALL)
_PROGRESSIVE = b"\xc2\xc6\xca\xce"
_FRAMES = b"\xc0\xc1\xc3\xc5\xc7\xc9\xcb\xcd\xcf" + _PROGRESSIVE
_SCAN, _APP0, _APP1, _APP2, _APP13 = b"\xda", b"\xe0", b"\xe1", b"\xe2", b"\xed"
_METADATA = bytes([*range(0xE0, 0xF0), 0xFE])
_EXIF, _ICC, _INDEX = b"Exif\0\0", b"ICC_PROFILE\0", b"MPF\0"
_XMP, _ISO = b"http://ns.adobe.com/xap/1.0/\0", b"urn:iso:std:iso:ts:21496:-1\0"
_ADOBE, _EXTENSION = b"http://ns.adobe.com/", b"http://ns.adobe.com/xmp/extension/\0"
_EXTENSION_BYTES = len(_EXTENSION) + 40  # with the digest, length and offset of extended XMP
_PLAIN_JFIF_BYTES = 14
_PHOTOSHOP, _PHOTOSHOP_THUMBNAIL = b"Photoshop 3.0\0", b"8BIM\x04\x0c"
# The two application segments that libjpeg reads, for the colour transform.
_TRANSFORM = re.compile(rb"\xff\xe0..JFIF\0.{9}|\xff\xee..Adobe.{7}", re.DOTALL)


@dataclass(frozen=True)
class JpegHeader:
    size: tuple[int, int]
    channels: int
    is_multiscan: bool  # it is progressive, or its first scan lacks one of the channels
    exif: bytes
    profile: bytes
    index: slice | None  # the byte range of the MPF index
    end: int  # the offset of the first scan's data
    segments: list[tuple[bytes, int, int]]  # the marker, start and end of each payload
    other_profiles: list[bytes]  # what decoders may read from segments that do not form one

    def list_payloads(self, data: bytes, marker: bytes, prefix: bytes = b"") -> list[bytes]:
        """Return what follows `prefix` in each segment of `data` that has it and `marker`."""
        return [
            data[start + len(prefix) : end]
            for kind, start, end in self.segments
            if kind == marker and data.startswith(prefix, start, end)
        ]


def open_jpeg(data: bytes, limits: Limits) -> OpenedFile:
    """Read the headers of all images in `data`, and reject a scan count that exceeds `limits`."""
    gaps: list[Reason] = []
    first = read_header(data)
    images = [(0, first)]
    maps: list[tuple[int, JpegHeader]] = []
    try:
        for start, header, is_gain_map in _iter_extra_images(data, first, limits.max_frames):
            (maps if is_gain_map else images).append((start, header))
    except SyntaxError, OSError, TypeError, LookupError, struct.error:
        gaps.append(BROKEN_INDEX)
    if len(maps) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    headers = [header for _, header in images + maps[:MAX_ALTERNATIVES]]
    # With several scans, libjpeg buffers every coefficient, regardless of the output scale.
    buffered = max((prod(header.size) for header in headers if header.is_multiscan), default=0)
    scans = len(_SCAN_START.findall(data)) if buffered else 0
    if scans * buffered > SCANS_PER_DECODE * limits.max_total_pixels:
        raise ModerationError("too_much_work", f"The JPEG has {scans:,} scans, too many to decode.")
    if maps:
        limits.check_frames([header.size for header in headers])

    def iter_frames() -> Iterator[Frame]:
        frame = _build_frame(data, first, gaps)
        thumbnails = _open_all_thumbnails(data, first, frame.orientation, gaps)
        gain_maps = [
            each
            for start, header in maps[:MAX_ALTERNATIVES]
            for each in _open_gain_maps(data[start:], header, gaps)
        ]
        if thumbnails or gain_maps:
            frame = replace(frame, thumbnails=thumbnails, gain_maps=gain_maps)
        yield frame
        yield from (_build_frame(data[start:], header, gaps) for start, header in images[1:])

    sizes = [header.size for _, header in images]
    bytes_per_pixel = max(1, -(-9 * buffered // max(map(prod, sizes))))
    nanoseconds = sum(_estimate_nanoseconds(header, scans) for header in headers)
    return OpenedFile(sizes, bytes_per_pixel, iter_frames(), gaps, nanoseconds)


def _open_all_thumbnails(
    data: bytes, header: JpegHeader, orientation: int, gaps: list[Reason]
) -> list[Frame]:
    """Return the thumbnails of EXIF, XMP, JFIF and Photoshop in the JPEG `data`."""
    jfif, resources, xmp = [], [], []
    for kind, start, end in header.segments:
        if kind == _APP0 and end - start > _PLAIN_JFIF_BYTES:
            jfif.append(data[start:end])
        elif kind == _APP13 and data.startswith(_PHOTOSHOP, start):
            resources.append(data[start + len(_PHOTOSHOP) : end])
        elif kind == _APP1 and data.startswith(_ADOBE, start):
            xmp.append(data[start + _EXTENSION_BYTES * data.startswith(_EXTENSION, start) : end])
    if not (header.exif or jfif or resources or xmp):
        return []
    if len(jfif) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    photoshop = b"".join(resources).partition(_PHOTOSHOP_THUMBNAIL)[2]
    blocks = [header.exif, *jfif[:MAX_ALTERNATIVES], photoshop]
    return open_thumbnails(blocks, b"".join(xmp), orientation, gaps)


def open_thumbnails(
    blocks: list[bytes], xmp: bytes, orientation: int, gaps: list[Reason]
) -> list[Frame]:
    """Return the thumbnails in the metadata `blocks` and `xmp`, to be shown in `orientation`.

    A JPEG counts anywhere in a block, and a bitmap where EXIF or JFIF has it.
    """
    bitmaps = map(previews.decode_bitmap, filter(None, blocks))
    frames = [build_frame(x, orientation=orientation) for x in bitmaps if x is not None]
    metadata = b"".join([*blocks, previews.extract_xmp_images(xmp, gaps)])
    for count, match in enumerate(_IMAGE_START.finditer(metadata), 1):
        if count > MAX_ALTERNATIVES:
            gaps.append(TOO_MUCH_METADATA)
            break
        data = metadata[match.start() :]
        with suppress(SyntaxError, ValueError, OSError, struct.error):  # no viewer shows it either
            header = read_header(data)
            scans = len(_SCAN_START.findall(data)) if header.is_multiscan else 0
            is_costly = _estimate_nanoseconds(header, scans) > MAX_THUMBNAIL_NANOSECONDS
            if is_costly or prod(header.size) > previews.MAX_THUMBNAIL_PIXELS:
                gaps.append(TOO_MUCH_METADATA)
                continue
            frame = _build_frame(data, header, [])
            read = cache(frame.read)
            read(choose_sample_factor(header.size))
            frames.append(replace(frame, read=read, orientation=orientation))
    return frames


def _estimate_nanoseconds(header: JpegHeader, scans: int) -> int:
    per_pixel = PIXEL_NANOSECONDS + header.is_multiscan * scans * SCAN_NANOSECONDS
    if not header.other_profiles:
        return prod(header.size) * per_pixel
    conversions = map(srgb.from_profile, header.other_profiles[:MAX_ALTERNATIVES])
    return prod(header.size) * per_pixel + estimate_conversions(conversions, [header.size])


def _iter_extra_images(
    data: bytes, first: JpegHeader, limit: int
) -> Iterator[tuple[int, JpegHeader, bool]]:
    """Yield the offset and header of up to `limit` further images, and if each is a gain map."""
    types = _read_index(data, first.index) if first.index else {}
    # Editors drop the images and keep the index.
    types = {start: kind for start, kind in types.items() if data.startswith(START_OF_IMAGE, start)}
    # Without an index, a browser finds a gain map through the XMP's list of appended files.
    is_indexed = bool(types)
    if not is_indexed and any(map(_GAIN_MAP.search, first.list_payloads(data, _APP1, _XMP))):
        types = {match.start(): 0 for match in _IMAGE_START.finditer(data, first.end)}
    header_bytes = 0
    for start, kind in islice(types.items(), limit):
        try:
            header = read_header(data[start : start + 2**20])
        except SyntaxError:
            if is_indexed:
                raise
            header = None  # a chance match in a video
        header_bytes += header.end if header else SEARCH_BYTES
        if header_bytes > len(data):
            raise SyntaxError("the images overlap")
        if header is None:
            continue
        if _GAIN_MAP.search(data, start, start + header.end):
            yield start, header, True
            is_visible = kind in _VISIBLE_TYPES
        else:
            is_auxiliary = _AUXILIARY.search(data, start, start + header.end)
            is_visible = is_indexed and (kind in _VISIBLE_TYPES or not is_auxiliary)
        if is_visible:
            yield start, header, False


def _read_index(data: bytes, index: slice) -> dict[int, int]:
    """Return the type of each further image in the MPF `index` (CIPA DC-007), by its offset."""
    block = data[index]
    order, tags, _ = read_directory(block)
    layout = f"{order}3L"  # flags, size, offset
    (length, start), count = tags[_ENTRIES], tags[_COUNT][1]
    table = block[start : start + length]
    entries = [struct.unpack_from(layout, table, 16 * n) for n in range(count)]
    if any(flags & _OTHER_FORMAT for flags, _, _ in entries):
        raise SyntaxError("one of the images is not a JPEG")
    return {index.start + offset: flags & _TYPE_MASK for flags, _, offset in entries[1:]}


def _open_gain_maps(data: bytes, header: JpegHeader, gaps: list[Reason]) -> list[GainMap]:
    """Return the gain map `data` with each distinct set of parameters that it states."""
    stated = [
        *map(gain_map.parse_iso_parameters, header.list_payloads(data, _APP2, _ISO)),
        *map(gain_map.parse_xmp_parameters, header.list_payloads(data, _APP1, _XMP)),
    ]
    distinct = list(dict.fromkeys(filter(None, stated))) or [gain_map.Parameters()]
    if len(distinct) > 2:
        gaps.append(TOO_MUCH_METADATA)

    @cache
    def read_gains(factor: int) -> Pixels:
        try:
            return _decode_pixels(data, header, [], factor)
        except SyntaxError, ValueError, OSError:  # a viewer then shows the base image
            return np.zeros((1, 1, 3), np.uint8)

    return [GainMap(Frame(header.size, read_gains), parameters) for parameters in distinct[:2]]


def _build_frame(data: bytes, header: JpegHeader, gaps: list[Reason]) -> Frame:
    read = partial(_decode_pixels, data, header, gaps)
    orientation = read_orientation(header.exif)
    if len(header.other_profiles) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    profiles = [header.profile, *header.other_profiles[:MAX_ALTERNATIVES]]
    if header.channels == 4 and header.profile:  # `read` applies a CMYK profile
        plain = _build_frame(data, replace(header, profile=b""), gaps)
        return Frame(header.size, read, None, orientation, variants={UNMANAGED: plain})
    conversions = [x for each in profiles for x in srgb.list_profile_conversions(each) or [None]]
    # Only some viewers apply a profile to a grey image.
    to_srgb, *others = conversions if header.channels == 3 else [None, *filter(None, conversions)]
    return Frame(header.size, read, to_srgb, orientation, other_conversions=others)


def _decode_pixels(data: bytes, header: JpegHeader, gaps: list[Reason], factor: int) -> Pixels:
    """Decode `data` downscaled by `factor`, and add `TRUNCATED` to `gaps` if pixels are lost."""
    if (pixels := _decode_baseline(data, header, factor)) is not None:
        return pixels
    scale = min(factor, MAX_FACTOR)
    try:
        pixels = _decode_strictly(data, header, scale)
    except ValueError:
        pixels = _decode_irregular_file(data, header, gaps, scale)
    return shrink_image(pixels, factor // scale)


def _decode_baseline(data: bytes, header: JpegHeader, factor: int) -> Pixels | None:
    """Return the result of `decode_baseline`, if `data` is large and libjpeg accepts its header."""
    if factor == 1 or header.is_multiscan or len(data) - header.end < MIN_BASELINE_BYTES:
        return None
    with suppress(ValueError, KeyError):
        if simplejpeg.decode_jpeg_header(data)[2] in ("YCbCr", "Gray"):
            segments = [
                (kind, data[x:y]) for kind, x, y in header.segments if kind not in _METADATA
            ]
            return decode_baseline(data, segments, header.end, factor)
    return None


def _decode_irregular_file(
    data: bytes, header: JpegHeader, gaps: list[Reason], scale: int
) -> Pixels:
    """Decode only the tables and scans of `data`, since damage to the rest loses no pixel."""
    segments = [data[start - 4 : end] for _, start, end in header.segments]
    kept = [each for each in segments if each[1] not in _METADATA or _TRANSFORM.match(each)]
    end, is_complete = find_data_end(data, header.segments[-1][1] - 4, header.channels)
    data = b"".join([START_OF_IMAGE, *kept, data[header.end : end]])
    try:
        pixels = _decode_strictly(data + END_OF_IMAGE, header, scale)
    except ValueError as warning:
        if "memory" in str(warning).lower():  # simplejpeg has no other sign of it
            raise MemoryError from warning
        pixels = _decode_leniently(data + END_OF_IMAGE, header, scale)
        # libjpeg reports only its first warning, so a harmless one can mask a premature end of
        # data. Appended bytes then change the pixels.
        is_complete &= not _DATA_LOSS.search(str(warning)) and np.array_equal(
            pixels, _decode_leniently(data + FILLER + END_OF_IMAGE, header, scale)
        )
    if not is_complete:
        gaps.append(TRUNCATED)
    return pixels


def _decode_strictly(data: bytes, header: JpegHeader, scale: int) -> Pixels:
    """Decode `data` with simplejpeg, which is faster than Pillow and reports more errors."""
    width, height = (-(-side // scale) for side in header.size)
    space = "CMYK" if header.channels == 4 else "RGB"
    pixels: Pixels = simplejpeg.decode_jpeg(data, space, min_width=width, min_height=height)
    if space == "CMYK":  # stored inverted, by Adobe's convention
        return downscale_image(Image.fromarray(~pixels, "CMYK"), 1, header.profile)
    return pixels


def _decode_leniently(data: bytes, header: JpegHeader, scale: int) -> Pixels:
    image = JpegImageFile(io.BytesIO(data))
    image.draft(None, (max(1, image.width // scale), max(1, image.height // scale)))
    image.load()
    return downscale_image(image, 1, header.profile)


def read_header(data: bytes) -> JpegHeader:
    """Parse `data` up to its first scan. Raises `SyntaxError`, as Pillow's plugins do."""
    frame, progressive, index, end = b"", False, None, 0
    exif, icc_parts, segments = [], [], []
    while segment := _SEGMENT.search(data, end):
        kind, start = segment[1], segment.end()
        end = start + max(int.from_bytes(segment[2]) - 2, 0)
        segments.append((kind, start, end))
        if len(segments) > MAX_SEGMENTS:
            raise build_cost_error(len(data), "memory")
        if kind in _FRAMES:
            frame, progressive = data[start:end], kind in _PROGRESSIVE
        elif kind == _APP1 and data.startswith(_EXIF, start, end):
            exif.append(data[start + len(_EXIF) : end])
        elif kind == _APP2 and data.startswith(_ICC, start, end):
            icc_parts.append(data[start + len(_ICC) : end])
        elif kind == _APP2 and data.startswith(_INDEX, start, end):
            index = slice(start + len(_INDEX), end)
        elif kind == _SCAN and start < end <= len(data):
            size, channels = _parse_frame_header(frame)
            is_multiscan = progressive or data[start] != channels
            profile, *others = _join_profiles(icc_parts)
            fields = b"".join(exif), profile, index, end, segments, others
            return JpegHeader(size, channels, is_multiscan, *fields)
    raise SyntaxError("it ends before its pixels")


def _parse_frame_header(frame: bytes) -> tuple[tuple[int, int], int]:
    bits, height, width, channels = struct.unpack_from(">BHHB", frame.ljust(6, b"\0"))
    if not width or not height:
        raise SyntaxError("it states no size")
    if bits != 8 or channels not in (1, 3, 4):
        raise SyntaxError(f"it has {channels} channels of {bits} bits")
    return (width, height), channels


def _join_profiles(parts: list[bytes]) -> list[bytes]:
    """Return the profile in the ICC segments `parts`, which each start with an index and a count.

    If they do not form one, it is empty, and is followed by what a lenient decoder may use.
    """
    if not parts:
        return [b""]
    if int.from_bytes(parts[0][1:2]) == len(parts):
        return [b"".join(part[2:] for part in sorted(parts))]
    joined = b"".join(part[2:] for part in sorted(set(parts)))
    return [b"", *dict.fromkeys([joined, *(part[2:] for part in parts if part[:2] == b"\1\1")])]
