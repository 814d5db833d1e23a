"""File access with user-facing errors, and temporary directories that a crash does not leak."""

import errno
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from figleaf.core.errors import FigleafError, ModerationError

TEMP_PREFIX = ".figleaf-draft-"
BUFFER_BYTES = 4096  # with the default, reading a header would copy most of an image twice


def get_file_mode(path: Path, *, follow_symlinks: bool = True) -> int:
    """Return `st_mode`, or 0 if `path` does not exist. Raises `OSError` if that is unknown.

    The predicates of `Path` and `os.path` return False instead when access is denied.
    """
    try:
        return path.stat(follow_symlinks=follow_symlinks).st_mode
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            return 0
        raise


@contextmanager
def create_temp_directory(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty directory below `parent`, by default the system's temporary directory.

    It is removed after the block or, if the process is killed, by the next call.
    """
    parent = parent or Path(tempfile.gettempdir())
    remove_stale_temp_directories(parent)
    lock = None
    while lock is None:  # another process may remove the directory as stale before it is locked
        root = Path(tempfile.mkdtemp(prefix=TEMP_PREFIX, dir=parent))
        lock = _acquire_lock(root)
    try:
        with lock:
            (root / "files").mkdir()
            yield root / "files"
    finally:
        shutil.rmtree(root, ignore_errors=True)


def remove_stale_temp_directories(parent: Path | None = None) -> None:
    """Remove this user's temporary directories in `parent` that no live process has locked."""
    for root in (parent or Path(tempfile.gettempdir())).glob(f"{TEMP_PREFIX}*"):
        with suppress(OSError):
            if root.lstat().st_uid == os.geteuid() and (lock := _acquire_lock(root)):
                with lock:
                    shutil.rmtree(root)


def _acquire_lock(root: Path) -> IO[bytes] | None:
    """Lock `root` and return the open lock file, or None if `root` is in use or was removed.

    The kernel releases the lock of a dead process.
    """
    with suppress(FileNotFoundError):
        file = (root / "lock").open("ab")
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:
                return file
        file.close()
    return None


def read_regular_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, which must be a regular file of at most `max_bytes`.

    Raises `ModerationError` otherwise. A pipe or a device is never opened.
    """
    with open_regular_file(path) as file:
        return file.read(check_file_size(file, max_bytes))


def check_file_size(file: IO[bytes], max_bytes: int) -> int:
    """Return the size of the open `file`. Raises `ModerationError` if it exceeds `max_bytes`."""
    if (size := os.fstat(file.fileno()).st_size) > max_bytes:
        detail = f"The file has {size:,} bytes; the limit is {max_bytes:,}."
        raise ModerationError("too_large", detail)
    return size


@contextmanager
def open_regular_file(path: Path) -> Iterator[IO[bytes]]:
    """Open `path`. Raises `ModerationError` unless it is regular, readable, and keeps its size."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            os.scandir(path).close()  # raises the error that kept a walk from listing it
            raise ModerationError("unreadable", "This is a directory, not a file.")
        if not stat.S_ISREG(status.st_mode):
            raise ModerationError("unreadable", "This is a pipe, a socket or a device, not a file.")
        with path.open("rb", BUFFER_BYTES) as file:
            yield file
            file.seek(status.st_size)
            has_grown = bool(file.read(1))
    except OSError as error:
        detail = f"The {'directory' if path.is_dir() else 'file'} cannot be read: {error.strerror}."
        raise ModerationError("unreadable", detail) from None
    if has_grown:
        raise ModerationError("unreadable", "The file is still being written.")


def write_output_file(path: Path, data: bytes) -> None:
    """Write `data` to `path`, creating its parent directories. Raises `FigleafError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise FigleafError(f"cannot write {path}: {error.strerror}") from None
