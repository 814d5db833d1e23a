"""Serializes large decodes on one host, so that together they fit in memory.

Each process locks a file whose name contains its byte count. The kernel releases the lock when the
process exits, even after a crash, so a wait never outlasts the other processes' work.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from figleaf.core.errors import ModerationError

MAX_UNRESERVED_BYTES = 128 * 2**20  # a decode up to this size needs no reservation
POLL_SECONDS = 0.05
CGROUP = Path("/sys/fs/cgroup")

# For cgroups v2 and v1: the directory, the limit, the usage, and its reclaimable part.
_CGROUP_FILES = (
    (".", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def acquire_memory(byte_count: int) -> AbstractContextManager[None]:
    """Return a context that blocks until `byte_count` fits beside any other reservations."""
    return _reserve_memory(byte_count) if byte_count > MAX_UNRESERVED_BYTES else nullcontext()


@contextmanager
def _reserve_memory(byte_count: int) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            _lock_reservation(byte_count, stack)
        except OSError as error:
            detail = f"A large image needs a writable temporary directory: {error.strerror}."
            raise ModerationError("no_temporary_folder", detail, is_retryable=True) from error
        yield


def get_available_memory() -> int:
    """Return the available memory in bytes, within the cgroup's limit if there is one."""
    import psutil  # slow to import, and few images need it

    available: int = psutil.virtual_memory().available
    for name, limit, usage, reclaimable in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such controller, or the limit is "max"
            fields = (CGROUP / name / "memory.stat").read_text().split()
            cached = int(fields[fields.index(reclaimable) + 1])
            used = int((CGROUP / name / usage).read_text()) - cached
            available = min(available, int((CGROUP / name / limit).read_text()) - used)
    return available


def _lock_reservation(byte_count: int, stack: ExitStack) -> None:
    directory = Path(tempfile.gettempdir(), f"figleaf-decoding-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    with (directory / "queue.lock").open("a") as queue_lock:
        # The first waiter holds this lock, so small reservations cannot starve a large one.
        fcntl.flock(queue_lock, fcntl.LOCK_EX)
        # Memory that others have already allocated counts twice, which is conservative.
        while (used := _sum_reservations(directory)) and used + byte_count > get_available_memory():
            time.sleep(POLL_SECONDS)
        file = tempfile.NamedTemporaryFile(dir=directory, suffix=f".{byte_count}.claim")  # noqa: SIM115
        fcntl.flock(stack.enter_context(file), fcntl.LOCK_EX)


def _sum_reservations(directory: Path) -> int:
    """Return the bytes reserved in `directory`, and delete the files of dead processes."""
    total = 0
    for path in directory.glob("*.claim"):
        with suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                total += int(path.name.split(".")[-2])
            else:
                path.unlink()
    return total
