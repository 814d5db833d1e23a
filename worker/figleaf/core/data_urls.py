"""Decodes `data:` URLs (RFC 2397). Their media type is ignored, as that of any upload is."""

import binascii
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Self
from urllib.parse import unquote_to_bytes

import pybase64

from figleaf.core.errors import FigleafError

CHUNK_BYTES = 2**16  # the media type must end within the first chunk

_PREFIX = re.compile(r"\s*data:", re.IGNORECASE)
_BASE64_SUFFIX = re.compile(rb";\s*base64\s*$", re.IGNORECASE)
_PARTIAL_ESCAPE = re.compile(rb"%[^%]?\Z")


class InvalidDataUrlError(FigleafError):
    """The URL cannot be decoded. The message never quotes it."""


def is_data_url(text: str) -> bool:
    return _PREFIX.match(text) is not None


@dataclass(frozen=True)
class DataUrl:
    """A `data:` URL, held in a seekable and writable `file` because it may be very long."""

    file: IO[bytes]

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(io.BytesIO(text.encode(errors="surrogatepass")))

    def decode_in_place(self) -> IO[bytes]:
        """Replace the URL in `file` with its content, and return `file` at position 0.

        The content is never longer than its encoding, so it overwrites only what has been read.
        Raises `InvalidDataUrlError`.
        """
        file, size = self.file, 0
        file.seek(0)
        media_type, comma, first_chunk = file.read(CHUNK_BYTES).partition(b",")
        if not comma:
            raise InvalidDataUrlError("the data: URL has no comma before its content")
        chunks = _unquote_chunks(chain([first_chunk], iter(partial(file.read, CHUNK_BYTES), b"")))
        for content in _decode_base64(chunks) if _BASE64_SUFFIX.search(media_type) else chunks:
            read_position = file.tell()
            file.seek(size)
            size += file.write(content)
            file.seek(read_position)
        file.truncate(size)
        file.seek(0)
        return file


def _delete_bytes(text: bytes, deleted: bytes) -> bytes:
    """Remove the bytes in `deleted` from `text`. If they are rare, `translate` is far slower."""
    for byte in deleted:
        text = text.replace(bytes([byte]), b"")
    return text


def _unquote_chunks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Percent-decode `chunks`, ignoring tabs and newlines as a browser does."""
    pending = b""
    for chunk in chunks:
        # A browser would read other bytes from these, and so might show another image.
        if not chunk.isascii() or b"#" in chunk:
            raise InvalidDataUrlError("the data: URL has # or a character that is not ASCII")
        text = pending + _delete_bytes(chunk, b"\t\r\n")
        partial_escape = _PARTIAL_ESCAPE.search(text[-2:])
        pending = partial_escape[0] if partial_escape else b""
        yield unquote_to_bytes(text.removesuffix(pending)) if b"%" in text else text
    yield pending


def _decode_base64(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Decode `chunks`, which may have whitespace, the URL-safe alphabet and no padding."""
    pending = b""
    try:
        for chunk in chunks:
            digits = pending + _delete_bytes(chunk, b" \t\r\n\f")
            digits = digits.replace(b"-", b"+").replace(b"_", b"/")
            # The last group is held back, since only that one may have padding.
            end = max(len(digits) - 1, 0) // 4 * 4
            if b"=" in digits[:end]:
                raise binascii.Error
            yield pybase64.b64decode(digits[:end], validate=True)
            pending = digits[end:]
        yield binascii.a2b_base64(pending + b"=" * (-len(pending) % 4), strict_mode=True)
    except binascii.Error:
        raise InvalidDataUrlError("the data: URL's content is not valid base64") from None
