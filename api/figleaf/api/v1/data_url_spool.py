"""Moves the `data:` URLs of a request body into spooled files as they arrive.

A short token takes the place of each. So an image in a URL costs no more memory than an upload, and
the rest of the body keeps its small limit.
"""

import json
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO

from starlette.datastructures import UploadFile

from figleaf.api.body_limits import BodyReader
from figleaf.api.problems import Problem
from figleaf.core.data_urls import DataUrl
from figleaf.core.upload_options import MAX_METADATA_BYTES
from figleaf.services.submissions import MAX_BATCH_SIZE

MAX_KEY_BYTES = 256  # from `"url"` to `data:`; a URL after more whitespace stays in the JSON
MAX_ESCAPE_BYTES = len(r"\u0000")

_STRING_CONTENT = re.compile(rb'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])*+')


@dataclass(frozen=True)
class ImageField:
    """The JSON strings that hold an image."""

    start: re.Pattern[bytes]  # matches the key and the opening quote
    url_prefix: str = ""  # turns the string into a data: URL


URL_FIELD = ImageField(re.compile(rb'"url"\s*:\s*"(?= *(?i:data):)'))


class DataUrlSpool:
    """The `data:` URLs of one request. `stack` closes their files."""

    def __init__(self, reader: BodyReader, stack: ExitStack, field: ImageField = URL_FIELD) -> None:
        self._reader = reader
        self._field = field
        self._stack = stack
        self._files: dict[str, BinaryIO] = {}

    def create_upload(self) -> tuple[str, UploadFile]:
        """Return a new token, and the file to which the URL that it stands for must be written."""
        if len(self._files) == MAX_BATCH_SIZE:
            raise Problem(422, f"the body has more than {MAX_BATCH_SIZE} data: URLs")
        token, upload = secrets.token_hex(16), self._reader.create_upload(self._stack)
        self._files[token] = upload.file
        return token, upload

    def resolve_url(self, url: str) -> DataUrl | str:
        """Return the URL that `url` stands for if it is a token, or else the URL in full."""
        return DataUrl(self._files[url]) if url in self._files else self._field.url_prefix + url

    def restore_urls(self, value: Any) -> Any:
        """Return the JSON `value` with each token replaced by its URL.

        `metadata` may have a key `url` too. One that is past its limit is cut just beyond it.
        """
        match value:
            case str() if value in self._files:
                (file := self._files[value]).seek(0)
                return file.read(MAX_METADATA_BYTES + 1).decode(errors="replace")
            case list():
                return list(map(self.restore_urls, value))
            case dict():
                return {key: self.restore_urls(child) for key, child in value.items()}
        return value

    async def read_json(self, chunks: AsyncIterator[bytes], max_bytes: int) -> bytes:
        """Return the JSON in `chunks` with tokens for its `data:` URLs, within `max_bytes`."""
        body, search_start = bytearray(), 0
        async for chunk in chunks:
            search_start = max(len(body) - MAX_KEY_BYTES, search_start)  # never before a token
            body += chunk
            while match := self._field.start.search(body, search_start):
                search_start = match.end()
                token, upload = self.create_upload()
                await upload.write(self._field.url_prefix.encode())
                remainder = await _copy_string(bytes(body[search_start:]), chunks, upload)
                body[search_start:] = token.encode() + remainder
            if len(body) > max_bytes:
                raise Problem(413, f"the JSON is larger than {max_bytes} bytes without data: URLs")
        return bytes(body)


async def _copy_string(text: bytes, chunks: AsyncIterator[bytes], upload: UploadFile) -> bytes:
    """Unescape the JSON string that starts in `text` and continues in `chunks` into `upload`.

    Return what was read beyond it, from its closing quote on.
    """
    while True:
        content = text.partition(b'"')[0]  # much faster than the regular expression
        if has_escape := b"\\" in content:
            content = match[0] if (match := _STRING_CONTENT.match(text)) else b""
        text = text[len(content) :]
        if has_escape:
            unescaped = json.loads(f'"{content.decode(errors="replace")}"', strict=False)
            content = unescaped.encode(errors="surrogatepass")
        await upload.write(content)
        if text.startswith(b'"'):
            return text
        if len(text) >= MAX_ESCAPE_BYTES or (chunk := await anext(chunks, None)) is None:
            raise Problem(422, "the data: URL is not a valid JSON string")
        text += chunk
