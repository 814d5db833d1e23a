"""Zeroes the unallocated space in the pages of a SQLite file, without blocking writers for long.

Rebalancing leaves copies of rows between a page's cell pointers and its cells, which
`secure_delete` misses. SQLite never reads that region, and has no statement that clears it short
of VACUUM. This runs as a process of its own, because closing a file drops all of a process's
POSIX locks on it, which include SQLite's. The layout is that of sqlite.org/fileformat2.html.
"""

import os
import sqlite3
import sys
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

from filelock import FileLock, Timeout

BLOCKED_STATUS = 75  # the exit status if a reader or a writer is in the way
PAGES_PER_LOCK = 2_000
SCAN_BYTES = 2**20  # a multiple of every page size
LOCK_TIMEOUT_SECONDS = 10
_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by the first byte of a b-tree page
# Other pages start with a page number. Below this, its first byte is no key of `_HEADER_BYTES`.
_MAX_PAGE_COUNT = 2**25


class BlockedError(Exception):
    """The write-ahead log could not be emptied."""


def scrub_file(path: Path, timeout_milliseconds: int) -> None:
    """Scrub `path`, whose log was just checkpointed. Raises `BlockedError` or `Timeout`."""
    lock = FileLock(f"{path}.lock", LOCK_TIMEOUT_SECONDS, poll_interval=0.001)
    with path.open("r+b", buffering=0) as file:
        connection = sqlite3.connect(path, timeout_milliseconds / 1000, autocommit=True)
        try:
            page_size, page_count, auto_vacuum = (
                connection.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_size", "page_count", "auto_vacuum")
            )
            if auto_vacuum or page_count >= _MAX_PAGE_COUNT // 2:  # it may grow meanwhile
                sys.exit("pages cannot be told apart with auto_vacuum, or in a file this large")
            offsets = _find_stale_pages(file.fileno(), page_size)
            for batch in batched(offsets, PAGES_PER_LOCK, strict=False):
                with lock:
                    _scrub_pages(connection, path, file.fileno(), batch, page_size)
        finally:
            with lock:  # closing the last connection runs a checkpoint
                connection.close()


def _find_stale_pages(descriptor: int, page_size: int) -> Iterator[int]:
    """Yield the offset of each page that may need scrubbing. It takes no lock."""
    # The first page has a longer header, and holds only the schema.
    for offset in range(page_size, os.fstat(descriptor).st_size, SCAN_BYTES):
        chunk = os.pread(descriptor, SCAN_BYTES, offset)
        for start in range(0, len(chunk), page_size):
            if _find_stale_range(chunk[start : start + page_size]):
                yield offset + start


def _find_stale_range(page: bytes) -> range | None:
    """Return the unallocated region of `page`, if it is a b-tree page and that is not all zero."""
    if not page or page[0] not in _HEADER_BYTES:
        return None
    start = _HEADER_BYTES[page[0]] + 2 * int.from_bytes(page[3:5])  # after the cell pointers
    end = int.from_bytes(page[5:7]) or 65536
    is_stale = start < end <= len(page) and page[start:end] != bytes(end - start)
    return range(start, end) if is_stale else None


def _scrub_pages(
    connection: sqlite3.Connection, path: Path, descriptor: int, offsets: Sequence[int], size: int
) -> None:
    """Scrub the pages of `size` bytes at `offsets`, while nothing else can write to the file."""
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    connection.execute("BEGIN IMMEDIATE")
    # No commit can fill the log now, so if it is empty, no checkpoint can move a cell.
    if Path(f"{path.resolve()}-wal").stat().st_size:
        connection.execute("ROLLBACK")
        raise BlockedError
    for offset in offsets:
        if stale := _find_stale_range(os.pread(descriptor, size, offset)):
            os.pwrite(descriptor, bytes(len(stale)), offset + stale.start)
    # Any commit makes other connections drop their cached pages, which they might write back.
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    connection.execute(f"PRAGMA user_version = {version}")
    connection.execute("COMMIT")
    os.fsync(descriptor)


if __name__ == "__main__":
    try:
        scrub_file(Path(sys.argv[1]), int(sys.argv[2]))
    except BlockedError, Timeout, sqlite3.OperationalError:
        sys.exit(BLOCKED_STATUS)
