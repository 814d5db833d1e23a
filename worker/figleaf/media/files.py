"""Lists the image files in directories, without trusting their names."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from figleaf.media.formats import SIGNATURE_BYTES, can_contain_image
from figleaf.runtime.paths import get_file_mode

SORT_BATCH_SIZE = 10_000  # entries sorted at a time, which bounds memory in a huge directory

# Images, and other formats that could contain one. Those get the outcome `error`, and are not
# skipped.
SUFFIXES = re.compile(
    r"\.(jpe?g?|jfif|pjpe?g?|mpo|a?png|webp|gif|avifs?|hei[cf]s?|hif|jxl|bmp|dib|tiff?"
    r"|ico|jp2|j2k|jxr|tga|p[bgpna]m|qoi|exr|dds|pcx|psd|xcf|[we]mf|svgz?|e?ps|pdf"
    r"|dng|cr[23]|nef|arw|orf|raf|rw2|mp4|m4v|mov|webm|mkv|avi|wmv|flv|mpe?g|m2?ts|3gp|ogv"
    r"|zip|rar|7z|tar|t?gz)\Z",
    re.IGNORECASE,
)
# The signature of the "._photo.jpg" that macOS writes beside photo.jpg.
APPLE_DOUBLE = b"\0\x05\x16\x07"


@dataclass(frozen=True)
class FoundFile:
    path: Path
    root: Path  # the argument that led to it; `path` itself for a file argument
    is_skipped: bool = False  # found in a directory, and certainly not an image


def walk_paths(paths: Iterable[Path], excluded: Path | None = None) -> Iterator[FoundFile]:
    """Yield each file in `paths`, and each file below a directory in `paths`, in name order.

    Symbolic links are followed, but no directory is entered twice, and `excluded` is never entered.
    A path that is missing or cannot be listed is yielded like a file, so that reading it reports
    the error.
    """
    for root in paths:
        if not os.path.isdir(root):  # noqa: PTH112 (the later read reports a permission error)
            yield FoundFile(root, root)
            continue
        visited = set()
        for directory in [*root.resolve().parents, *([excluded] if excluded else [])]:
            with suppress(OSError):  # an inaccessible directory cannot be entered anyway
                visited.add(_get_inode(directory))
        yield from _walk_directory(root, visited)


def list_images(directory: Path) -> list[Path]:
    return [file.path for file in walk_paths([directory]) if not file.is_skipped]


def _walk_directory(root: Path, visited: set[tuple[int, int]]) -> Iterator[FoundFile]:
    pending = [root]
    while pending:
        directory, subdirectories = pending.pop(), []
        try:
            if (inode := _get_inode(directory)) in visited:
                continue
            visited.add(inode)
            for entry in _iter_entries(directory):
                path = directory / entry.name
                if _is_directory(entry):
                    subdirectories.append(path)
                else:
                    yield FoundFile(path, root, _should_skip(path))
        except OSError:
            yield FoundFile(directory, root)
        pending += reversed(subdirectories)


def _iter_entries(directory: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        while batch := sorted(islice(entries, SORT_BATCH_SIZE), key=lambda entry: entry.name):
            yield from batch


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a symbolic link loop
        return False


def _get_inode(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino


def _should_skip(path: Path) -> bool:
    """Return whether the name and first bytes of `path` show that it contains no image."""
    has_suffix = bool(SUFFIXES.search(path.name))
    if has_suffix and not path.name.startswith("._"):
        return False
    try:
        if not stat.S_ISREG(get_file_mode(path)):
            return not has_suffix
        with path.open("rb", buffering=0) as file:
            head = file.read(SIGNATURE_BYTES)
    except OSError:
        return False  # the content is unknown
    return head.startswith(APPLE_DOUBLE) or not (has_suffix or can_contain_image(head))
