"""Reduces a PNG to the chunks that carry pixels, and reads its metadata separately.

Decoders disagree about ancillary chunks that are repeated, misplaced or corrupt. Pillow rejects
files that a browser shows, and skips frames that a browser plays, so it sees none of these chunks.
"""

import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import imagecodecs

from figleaf.core.findings import Reason
from figleaf.media import srgb
from figleaf.media.cost import MAX_SEGMENTS, build_cost_error
from figleaf.media.decoders.metadata import Metadata
from figleaf.media.frame import MAX_ALTERNATIVES, TOO_MUCH_METADATA, TRUNCATED

type Chunk = tuple[bytes, memoryview]  # the type and the body
type _SplitChunk = tuple[bytes, *tuple[bytes | memoryview, ...]]  # the type and the body's parts

SIGNATURE_BYTES = 8
FRAME_CONTROL_BYTES = 26
MAX_XMP_BYTES = 2**21  # after decompression
SECOND_PALETTE = Reason("unread_frames", "The PNG has a second palette, which was not applied.")
_XMP = b"XML:com.adobe.xmp\0"
_COLOUR_TYPES = b"cICP", b"iCCP", b"sRGB", b"gAMA"  # in order of precedence
_METADATA_TYPES = {*_COLOUR_TYPES, b"cHRM", b"eXIf", b"iTXt", b"tRNS", b"acTL"}
_KEY_BYTES = {0: 2, 2: 6}  # of the one transparent colour, by colour type


@dataclass
class _Frame:
    control: bytes | None  # without its sequence number; None for an image outside the animation
    parts: list[memoryview] = field(default_factory=list)


def normalize_png(data: bytes, gaps: list[Reason]) -> tuple[bytes, Metadata]:
    """Return a PNG with only the pixels and frames of `data`, and the metadata of `data`."""
    header, palettes, control, has_end = b"", list[bytes](), None, False
    frames = [_Frame(None)]
    leading: list[Chunk] = []  # the metadata before the pixels, which alone a browser applies
    trailing: list[Chunk] = []
    for kind, body in _iter_chunks(data):
        if kind == b"IHDR":
            header = header or bytes(body)
        elif kind == b"PLTE":
            palettes.append(bytes(body))
        elif kind == b"fcTL" and len(body) == FRAME_CONTROL_BYTES:
            control = bytes(body[4:])
        elif kind == b"IDAT":
            if not frames[0].parts and control and control.startswith(header[:8] + bytes(8)):
                frames[0].control, control = control, None
            frames[0].parts.append(body)
        elif kind == b"fdAT":
            if control:
                frames.append(_Frame(control))
            frames[-1].parts.append(body[4:])
            control = None
        elif kind == b"tRNS" and header[9:10] == b"\3" and not palettes:
            continue  # a browser ignores it, and applies a later one
        elif kind in _METADATA_TYPES:
            (trailing if frames[0].parts else leading).append((kind, body))
        has_end = kind == b"IEND"
    if len(header) != 13 or not frames[0].parts:
        raise SyntaxError("it ends before its pixels")

    chunks: list[_SplitChunk] = [(b"IHDR", header)]
    if header[9] == 3:
        chunks += [(b"PLTE", palette) for palette in palettes[:1]]
        gaps += [SECOND_PALETTE] * (len(set(palettes)) > 1)
    transparencies = (_normalize_transparency(x, header) for x in _list_bodies(leading, b"tRNS"))
    chunks += [(b"tRNS", body) for body in transparencies if body][:1]
    frame_count = sum(frame.control is not None for frame in frames)
    if not has_end and any(
        int.from_bytes(x[:4]) > frame_count for x in _list_bodies(leading, b"acTL")
    ):
        gaps.append(TRUNCATED)
    if len(frames) > 1:
        chunks.append((b"acTL", struct.pack(">2L", frame_count, 0)))
    chunks += [*_iter_frame_chunks(frames), (b"IEND", b"")]
    parts: list[bytes | memoryview] = [data[:SIGNATURE_BYTES]]
    for kind, *contents in chunks:
        checksum = zlib.crc32(kind)
        for content in filter(None, contents):
            checksum = imagecodecs.deflate_crc32(content, checksum)  # faster than zlib
        parts += sum(map(len, contents)).to_bytes(4), kind, *contents, checksum.to_bytes(4)
    return b"".join(parts), _read_metadata(leading, trailing, gaps)


def _normalize_transparency(body: bytes, header: bytes) -> bytes:
    """Return what a browser applies of the tRNS chunk `body`, in a PNG with the IHDR `header`."""
    bit_depth, colour_type = header[8:10]
    if colour_type == 3:
        return body if len(body) <= 256 else b""
    if len(body) < (length := _KEY_BYTES.get(colour_type, 0)):
        return b""
    key = bytearray(body[:length])
    if bit_depth < 16:
        key[::2] = bytes(length // 2)  # it reads only the low byte of each sample
    return bytes(key)


def _iter_chunks(data: bytes) -> Iterator[Chunk]:
    """Yield the chunks of `data` up to its end chunk, except metadata with a wrong checksum."""
    view, offset, kind = memoryview(data), SIGNATURE_BYTES, b""
    for _ in range(MAX_SEGMENTS):
        if offset + 8 > len(data) or kind == b"IEND":
            return
        length, kind = struct.unpack_from(">L4s", data, offset)
        end = offset + 8 + length
        checksum = int.from_bytes(data[end : end + 4])
        if kind not in _METADATA_TYPES or zlib.crc32(view[offset + 4 : end]) == checksum:
            yield kind, view[offset + 8 : end]
        offset = end + 4
    raise build_cost_error(len(data), "memory")


def _iter_frame_chunks(frames: list[_Frame]) -> Iterator[_SplitChunk]:
    """Yield the control and data chunks of `frames`, with consecutive sequence numbers."""
    number = 0
    for index, frame in enumerate(frames):
        if frame.control and len(frames) > 1:
            yield b"fcTL", number.to_bytes(4) + frame.control
            number += 1
        if index:
            parts: list[bytes | memoryview] = [number.to_bytes(4), *frame.parts]
            yield b"fdAT", *parts
            number += 1
        else:
            yield b"IDAT", *frame.parts


def _list_bodies(chunks: list[Chunk], kind: bytes) -> list[bytes]:
    """Return the distinct bodies of the `chunks` of type `kind`."""
    return list(dict.fromkeys(bytes(body) for each, body in chunks if each == kind))


def _read_metadata(leading: list[Chunk], trailing: list[Chunk], gaps: list[Reason]) -> Metadata:
    def list_conversions(chunks: list[Chunk]) -> list[srgb.Conversion | None]:
        bodies = [(kind, body) for kind in _COLOUR_TYPES for body in _list_bodies(chunks, kind)]
        points = [body for body in _list_bodies(chunks, b"cHRM") if len(body) == 32] or [b""]
        options = [(k, body, x) for k, body in bodies for x in (points if k == b"gAMA" else [b""])]
        options = options or [(b"gAMA", b"", each) for each in points]
        gaps.extend([TOO_MUCH_METADATA] * (len(options) > MAX_ALTERNATIVES))
        return [x for option in options[:MAX_ALTERNATIVES] for x in _parse_colour_chunk(*option)]

    conversions = list_conversions(leading) or [None]
    if any(kind in (*_COLOUR_TYPES, b"cHRM") for kind, _ in trailing):
        conversions += list_conversions(trailing)
    exif = _list_bodies(leading, b"eXIf")[:1] or [b""]
    exif = list(dict.fromkeys(exif + _list_bodies(leading + trailing, b"eXIf")))
    packets = [x for x in _list_bodies(leading + trailing, b"iTXt") if x.startswith(_XMP)]
    gaps += [TOO_MUCH_METADATA] * (len(packets) > MAX_ALTERNATIVES)
    return Metadata(conversions, exif, b"".join(map(_read_xmp, packets[:MAX_ALTERNATIVES])))


def _read_xmp(body: bytes) -> bytes:
    """Return the text of the iTXt chunk `body`, which follows two flags and two names."""
    text = body[len(_XMP) + 2 :].split(b"\0", 2)[-1]
    if body.startswith(b"\1", len(_XMP)):
        with suppress(zlib.error):
            return zlib.decompressobj().decompress(text, MAX_XMP_BYTES)
    return text


def _parse_colour_chunk(kind: bytes, body: bytes, points: bytes) -> list[srgb.Conversion | None]:
    """Return the conversions of a chunk, or none if it is invalid. `points` is a cHRM's body."""
    if kind == b"cICP":
        return [srgb.from_codes(body[0], body[1])] if len(body) == 4 and not body[2] else []
    if kind == b"iCCP":
        with suppress(zlib.error):
            compressed = body.partition(b"\0")[2][1:]
            profile = zlib.decompressobj().decompress(compressed, srgb.MAX_PROFILE_BYTES + 1)
            return srgb.list_profile_conversions(profile)
        return []
    if kind == b"sRGB":
        return [None]
    coordinates = [value / 100_000 for (value,) in struct.iter_unpack(">L", points)]
    return [srgb.from_gamma(int.from_bytes(body[:4]) / 100_000, coordinates)]
