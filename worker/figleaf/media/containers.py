"""Finds video containers in files, and checks their outer structure, without importing FFmpeg."""

import io
import os
import re
from collections.abc import Iterator
from typing import IO

from ahocorasick_rs import BytesAhoCorasick, MatchKind

HEAD_BYTES = 256  # every video signature lies within this prefix of the file
SCAN_CHUNK_BYTES = 2**20

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT_ID = b"\x18\x53\x80\x67"
# HEIF, AVIF, JPEG XL and Canon's raw files start with the same box as MP4.
_IMAGE_BRANDS = rb"avi[fs]|he[iv][cxms]|mif[12]|msf1|jxl |crx "
_SIGNATURES = {
    name: re.compile(signature, re.DOTALL)
    for name, signature in {
        "MOV": rb"....ftypqt  |[\0-\x7f]...(moov|mdat)|\0...(wide|free|skip)",
        "3GP": rb"....ftyp3g",
        "MP4": rb"....ftyp(?!" + _IMAGE_BRANDS + rb")",
        "WEBM": _EBML + rb".{0,64}webm",
        "MKV": _EBML,
        "AVI": rb"RIFF....AVI ",
    }.items()
}
# These start an image, whatever the bytes at offset 4 are.
_IMAGE_MAGIC = re.compile(rb"\xff[\xd8\x0a]|BM|II[*+]\0|MM\0[*+]|GIF8")
# Stricter than `_SIGNATURES`, so that compressed pixels do not match by chance.
_EMBEDDED_MP4 = re.compile(rb"\0\0..ftyp(?!" + _IMAGE_BRANDS + rb")[ -~]{4}", re.DOTALL)
_EMBEDDED_MATROSKA = re.compile(_EBML + rb".{0,64}(webm|matroska)", re.DOTALL)
# Several times faster than `bytes.find`. Each marker has its offset in a header, and that header.
_MARKERS = BytesAhoCorasick([b"ftyp", _EBML], MatchKind.LeftmostFirst)
_EMBEDDED_HEADERS = (4, _EMBEDDED_MP4), (0, _EMBEDDED_MATROSKA)
_MEDIA_BOXES = b"moov", b"moof", b"mdat"
_MAX_BOXES = 200_000  # bounds the time that a file of empty boxes takes


def detect_video_format(head: bytes) -> str | None:
    """Return the name of the video container that starts with `head`, if there is one."""
    if _IMAGE_MAGIC.match(head):
        return None
    return next((name for name, regex in _SIGNATURES.items() if regex.match(head)), None)


def read_head(file: IO[bytes]) -> bytes:
    """Return the first `HEAD_BYTES` of `file`, and leave its position unchanged."""
    position = file.tell()
    file.seek(0)
    head = file.read(HEAD_BYTES)
    file.seek(position)
    return head


def is_video_file(file: IO[bytes]) -> bool:
    return detect_video_format(read_head(file)) is not None


def iter_embedded_videos(data: bytes) -> Iterator[int]:
    """Yield the offset of each MP4 or Matroska file inside `data`, as in a motion photo.

    The metadata that declares such a video is ignored: it differs by vendor, and can be false.
    """
    view = memoryview(data)
    for start in range(0, len(data), SCAN_CHUNK_BYTES):  # which bounds the list of matches
        chunk = view[start : start + SCAN_CHUNK_BYTES + len(_EBML) - 1]
        for kind, index, _ in _MARKERS.find_matches_as_indexes(chunk):
            lead, regex = _EMBEDDED_HEADERS[kind]
            if (offset := start + index - lead) > 0 and regex.match(data, offset):
                yield offset


def has_image_sequence(head: bytes) -> bool:
    """Return whether `head` starts a HEIC or AVIF file whose brands declare an image sequence."""
    if head[4:8] != b"ftyp":
        return False
    brands = head[8 : min(int.from_bytes(head[:4]), HEAD_BYTES)]
    return any(brand in brands for brand in (b"msf1", b"avis", b"hevc", b"hevx"))


def has_top_level_box(data: bytes, box_type: bytes) -> bool:
    return any(kind == box_type for kind, _, _ in iter_boxes(io.BytesIO(data), 0, len(data)))


def is_sequence_only(data: bytes) -> bool:
    """Return whether `data` is a HEIC sequence without the still image that libheif requires."""
    is_heic = has_image_sequence(data) and b"avis" not in data[:HEAD_BYTES]
    return is_heic and not has_top_level_box(data, b"meta")


def contains_video(file: IO[bytes]) -> bool:
    """Return whether `file` is a video, an image sequence, or an image with an appended video.

    This only schedules a job, so it does not search a JPEG that ends as an ordinary one does.
    """
    file.seek(max(file.seek(0, os.SEEK_END) - 2, 0))
    if file.read(2) == b"\xff\xd9" and read_head(file).startswith(b"\xff\xd8"):
        return False
    file.seek(0)
    chunk = file.read(SCAN_CHUNK_BYTES)
    if detect_video_format(chunk) or has_image_sequence(chunk):
        return True
    while not any(iter_embedded_videos(chunk)):
        if not (following := file.read(SCAN_CHUNK_BYTES)):
            return False
        chunk = chunk[-HEAD_BYTES:] + following
    return True


def iter_boxes(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """Yield the type, offset and size of each ISO 14496-12 box of `file` from `start` to `end`."""
    for _ in range(_MAX_BOXES):
        if start + 8 > end:
            return
        file.seek(start)
        header = file.read(16)
        size = int.from_bytes(header[:4]) or end - start
        size = int.from_bytes(header[8:]) if size == 1 else size
        if size < 8:
            return
        yield header[4:8], start, size
        start += size


def iter_box_contents(data: bytes, parent: slice) -> Iterator[tuple[bytes, slice]]:
    """Yield the type and the content range of each box in the range `parent` of `data`."""
    stop = min(parent.stop, len(data))
    for kind, offset, size in iter_boxes(io.BytesIO(data), parent.start, stop):
        header_bytes = 16 if int.from_bytes(data[offset : offset + 4]) == 1 else 8
        yield kind, slice(offset + header_bytes, min(offset + size, stop))


def is_truncated(file: IO[bytes]) -> bool:
    """Return whether the container `file` declares more bytes than it has."""
    end = file.seek(0, os.SEEK_END)
    head = read_head(file)
    if head.startswith(b"RIFF"):
        return int.from_bytes(head[4:8], "little") + 8 > end
    if head.startswith(_EBML):
        return _is_matroska_truncated(file, end)
    boxes = iter_boxes(file, 0, end)
    return any(kind in _MEDIA_BOXES and start + size > end for kind, start, size in boxes)


def _is_matroska_truncated(file: IO[bytes], end: int) -> bool:
    """Walk the EBML elements (RFC 8794) of `file`, entering those whose size is unknown."""
    offset = 0
    for _ in range(_MAX_BOXES):
        file.seek(offset)
        header = file.read(12)
        # A browser's recording may end with the one-byte id of a block that was never written.
        if len(header) <= 1 or (id_length := 9 - header[0].bit_length()) > 4:
            return offset > end
        if len(header) <= id_length:
            return True
        size_length = 9 - header[id_length].bit_length()
        unknown_size = 2 ** (7 * size_length) - 1
        size = int.from_bytes(header[id_length : id_length + size_length]) & unknown_size
        offset += id_length + size_length + (0 if size == unknown_size else size)
        if offset > end or (header.startswith(_SEGMENT_ID) and size != unknown_size):
            return offset > end
    return True
