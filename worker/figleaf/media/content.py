"""A file's content: an image's bytes, or the open file of a video, which may not fit in memory."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import IO, cast

from figleaf.core.limits import Limits
from figleaf.media.containers import is_video_file
from figleaf.runtime.paths import check_file_size, open_regular_file

type Content = bytes | IO[bytes]


@contextmanager
def open_content(path: Path, limits: Limits) -> Iterator[Content]:
    """Yield the content of `path`. Raises `ModerationError` if it is unreadable or too large."""
    with open_regular_file(path) as file:
        is_video = is_video_file(file)
        size = check_file_size(file, limits.get_max_bytes(is_video=is_video))
        yield file if is_video else file.read(size)


def compute_sha256(content: Content) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    content.seek(0)
    return hashlib.file_digest(cast(BufferedIOBase, content), "sha256").hexdigest()
