"""Uploads and model files, in a directory or in S3. Transient errors raise `UnavailableError`."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Protocol

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.settings import Settings

UPLOADS = "uploads"
READ_AHEAD_BYTES = 2**22  # of each file in a batch
MIN_FREE_BYTES = 256 * 2**20  # left free, so that the database can still record verdicts


def get_upload_key(image_id: str) -> str:
    return f"{UPLOADS}/{image_id}"


class BlobStore(Protocol):
    """A store of files, whose keys have the form `directory/name`."""

    def put(self, key: str, content: IO[bytes]) -> None:
        """Store `content` from offset 0 under `key`. The write is atomic, and durable on return."""

    def get(self, key: str) -> bytes | None:
        """Return the content of `key`, or None if it does not exist."""

    def open(self, key: str) -> IO[bytes] | None:
        """Return the content of `key` as a seekable file on disk, or None if it does not exist."""

    def get_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        """Yield `get(key)` for each of `keys` in order, reading ahead to hide latency."""

    def delete(self, keys: Sequence[str]) -> None:
        """Delete `keys`, ignoring those that do not exist."""

    def list(self, directory: str) -> Iterator[tuple[str, datetime]]:
        """Yield each name in `directory` with its modification time."""


def open_blob_store(settings: Settings) -> BlobStore:
    """Return the store at FIGLEAF_STORAGE_URL, which defaults to a directory in the home."""
    url = settings.storage_url
    if url is None:
        return DirectoryBlobStore(settings.ensure_directory("storage"))
    if url.startswith("s3://"):
        from figleaf.storage.s3 import S3BlobStore

        return S3BlobStore(url)
    directory = url.removeprefix("file://")
    if "://" in directory:
        raise FigleafError("FIGLEAF_STORAGE_URL must be s3://bucket/prefix or a directory")
    return DirectoryBlobStore(Path(directory))


@contextmanager
def _wrap_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UnavailableError(f"the storage is unavailable: {error.strerror}") from error


class DirectoryBlobStore:
    """A `BlobStore` in the directory `root`, which may be a mounted volume."""

    def __init__(self, root: Path) -> None:
        self._root = root
        with _wrap_os_errors():
            root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def put(self, key: str, content: IO[bytes]) -> None:
        path = self._root / key
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        with _wrap_os_errors():
            if shutil.disk_usage(self._root).free < size + MIN_FREE_BYTES:
                raise UnavailableError("the storage is full")
            if not path.parent.exists():
                path.parent.mkdir(mode=0o700, exist_ok=True)
                _sync_directory(self._root)
            # Named after its key, so that retention can identify a file left by a crash.
            descriptor, temporary_path = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)
            try:
                with os.fdopen(descriptor, "wb") as file:
                    shutil.copyfileobj(content, file, 2**20)
                    file.flush()
                    os.fsync(descriptor)
                Path(temporary_path).replace(path)
            except OSError:
                Path(temporary_path).unlink()
                raise
            _sync_directory(path.parent)

    def get(self, key: str) -> bytes | None:
        with _wrap_os_errors():
            with suppress(FileNotFoundError):
                return (self._root / key).read_bytes()
            self._root.stat()  # an unmounted volume is an outage, not a missing key
        return None

    def open(self, key: str) -> IO[bytes] | None:
        with _wrap_os_errors():
            with suppress(FileNotFoundError):
                return (self._root / key).open("rb")
            self._root.stat()
        return None

    def get_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        # A backlog outgrows the page cache, so the kernel is told what will be read next.
        # It is only a hint, which macOS lacks.
        for key in keys[1:]:
            with suppress(OSError, AttributeError), (self._root / key).open("rb", 0) as file:
                os.posix_fadvise(file.fileno(), 0, READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
        return map(self.get, keys)

    def delete(self, keys: Sequence[str]) -> None:
        errors = []
        with _wrap_os_errors():
            for key in keys:
                try:
                    (self._root / key).unlink()
                except FileNotFoundError:
                    self._root.stat()  # an unmounted volume still has the file
                except OSError as error:  # the other keys are still deleted
                    errors.append(error)
            if errors:
                raise errors[0]

    def list(self, directory: str) -> Iterator[tuple[str, datetime]]:
        with (
            _wrap_os_errors(),
            suppress(FileNotFoundError),
            os.scandir(self._root / directory) as entries,
        ):
            for entry in entries:
                with suppress(FileNotFoundError):  # moderated and deleted concurrently
                    yield entry.name, datetime.fromtimestamp(entry.stat().st_mtime, UTC)


def _sync_directory(directory: Path) -> None:
    """Flush `directory` to disk, without which a new entry may not survive a power failure."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
