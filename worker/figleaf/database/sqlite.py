"""SQLite's settings, and the removal of deleted rows from its files."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import cycle
from pathlib import Path

from sqlalchemy import Connection, text

from figleaf.core.errors import UnavailableError
from figleaf.database import sqlite_scrub

SQLITE_SETUP = (
    "PRAGMA journal_mode = WAL",
    "PRAGMA synchronous = FULL",
    "PRAGMA foreign_keys = ON",
    "PRAGMA secure_delete = ON",
)
# A checkpoint blocks writers while it waits for readers, so most attempts time out early.
CHECKPOINT_MILLISECONDS = (50, 3000, *[50] * 28)
PURGE_INTERVAL_SECONDS = 5
MAX_VACUUM_BYTES = 64 * 2**20  # writers wait for a VACUUM, which takes about 10 ms per MB
IDLE_FACTOR = 5  # the pause after a purge is at least this many times its duration

log = logging.getLogger(__name__)


class CorruptDatabaseError(UnavailableError):
    def __init__(self, path: Path | str | None, cause: object) -> None:
        super().__init__(
            f"the database is damaged: {path}: {cause}. Restore a complete backup, or delete "
            "the file to start with no records, lists or models"
        )


class LogPurger:
    """Checkpoints and truncates the write-ahead log in a background thread, on request.

    `secure_delete` writes zeroed pages to the log. The old pages stay in the log and in the main
    file until a checkpoint has copied the log and truncated it.
    """

    def __init__(
        self,
        connect: Callable[[], AbstractContextManager[Connection]],
        write_lock: AbstractContextManager[object],
    ) -> None:
        self._connect, self._write_lock = connect, write_lock
        self._closed = threading.Event()
        self._is_requested = False
        self._thread: threading.Thread | None = None
        self._state_lock = threading.Lock()

    def request_purge(self) -> None:
        with self._state_lock:
            self._is_requested = True
            if self._thread is None:
                self._thread = threading.Thread(target=self._purge_until_done, daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Stop the thread, and make a last attempt at an outstanding request."""
        self._closed.set()
        if thread := self._thread:
            thread.join()
        if self._is_requested:
            self._is_requested = not self._purge_files(CHECKPOINT_MILLISECONDS[0])

    def _purge_until_done(self) -> None:
        timeouts = cycle(CHECKPOINT_MILLISECONDS)
        while True:
            with self._state_lock:
                if not self._is_requested or self._closed.is_set():
                    self._thread = None
                    return
                self._is_requested = False
            started_at = time.monotonic()
            if is_purged := self._purge_files(next(timeouts)):
                timeouts = cycle(CHECKPOINT_MILLISECONDS)
            else:
                self._is_requested = True
            idle_seconds = max(
                PURGE_INTERVAL_SECONDS, IDLE_FACTOR * (time.monotonic() - started_at)
            )
            self._closed.wait(idle_seconds if is_purged else 1)

    def _purge_files(self, timeout_milliseconds: int) -> bool:
        """Return False if a reader still needs the log after `timeout_milliseconds`."""
        with suppress(UnavailableError, OSError), self._connect() as connection:
            path = Path(connection.engine.url.database or "")
            # A page that was rebalanced keeps copies of the rows that left it, which
            # `secure_delete` misses. A small file is rewritten, and a large one is scrubbed.
            with self._write_lock:
                if not _truncate_log(connection, timeout_milliseconds):
                    return False
                if path.stat().st_size <= MAX_VACUUM_BYTES:
                    connection.exec_driver_sql("VACUUM")
                    return _truncate_log(connection, timeout_milliseconds)
            return _scrub_in_subprocess(path, timeout_milliseconds)
        return False


def _truncate_log(connection: Connection, timeout_milliseconds: int) -> bool:
    """Checkpoint and truncate the log. Return False if a reader blocks that until the timeout."""
    previous_timeout = connection.scalar(text("PRAGMA busy_timeout"))
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {timeout_milliseconds}")
    try:
        return not connection.scalar(text("PRAGMA wal_checkpoint(TRUNCATE)"))
    finally:
        connection.exec_driver_sql(f"PRAGMA busy_timeout = {previous_timeout}")


def _scrub_in_subprocess(path: Path, timeout_milliseconds: int) -> bool:
    """Run `sqlite_scrub` on `path`. Return False if it was blocked, and should run again."""
    arguments = map(str, (path, timeout_milliseconds))
    command = [sys.executable, "-P", "-m", sqlite_scrub.__name__, *arguments]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode not in (0, sqlite_scrub.BLOCKED_STATUS):
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        log.warning("%s may keep copies of erased rows until a VACUUM: %s", path, cause)
    return result.returncode != sqlite_scrub.BLOCKED_STATUS
