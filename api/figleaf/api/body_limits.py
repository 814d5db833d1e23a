"""Limits on request bodies: the size and rate of each, and a budget that all of them share."""

import asyncio
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO, cast

from fastapi import Request
from starlette.datastructures import UploadFile
from starlette.types import Message

from figleaf.api.problems import RETRY_AFTER, Problem
from figleaf.media.containers import HEAD_BYTES, detect_video_format

DEFAULT_MAX_BYTES = 64 * 2**10  # unless the route raises `BodyReader.max_bytes`
TIMEOUT_SECONDS = 30  # how far a body may fall behind MIN_BYTES_PER_SECOND
MIN_BYTES_PER_SECOND = 1024
STALL_SECONDS = 2  # a body that is this far behind is evicted before any other
MEMORY_BUDGET_BYTES = 40 * 2**20
SPOOL_THRESHOLD_BYTES = 2**19  # a larger upload goes to a temporary file
# Charged to the memory budget for each temporary file, which also bounds the file descriptors.
OPEN_FILE_BYTES = 2**15
# A route keeps its last chunk, outside the budget, while it waits. uvicorn's are up to 320 KiB.
CHUNK_BYTES = 2**16
SMALL_BODY_BYTES = 2**20  # up to this usage, a body never evicts itself


class _SpooledUpload(UploadFile):
    size: int

    def __init__(self, threshold: int) -> None:
        # The default buffer would add 128 KiB to each temporary file.
        spool = tempfile.SpooledTemporaryFile(threshold, buffering=2**13)  # noqa: SIM115
        super().__init__(cast(BinaryIO, spool), size=0)
        self.threshold = threshold
        self._head = b""

    @property
    def may_be_video(self) -> bool:
        return len(self._head) < HEAD_BYTES or detect_video_format(self._head) is not None

    async def write(self, data: bytes) -> None:
        """Write to the page cache directly: chunks that queue for a thread escape the budget."""
        self._head += data[: HEAD_BYTES - len(self._head)]
        self.size += self.file.write(data)

    def discard(self) -> None:
        with suppress(OSError):  # on a full disk, flushing fails again
            self.file.close()


class Budget:
    """Bytes held by request bodies. A body that exceeds it evicts others rather than wait."""

    def __init__(self, get_limit: Callable[[], int]) -> None:
        self._get_limit = get_limit
        self._usage: dict[BodyReader, int] = {}
        self.total_bytes = 0

    def set_usage(self, reader: BodyReader, byte_count: int) -> None:
        self.total_bytes += byte_count - self._usage.pop(reader, 0)
        if byte_count:
            self._usage[reader] = byte_count

    def enforce_limit(self, caller: BodyReader) -> None:
        """Evict incomplete bodies, the stalled and then the largest, until the rest fit."""
        if caller not in self._usage or self.total_bytes <= (limit := self._get_limit()):
            return
        for reader in sorted(self._usage, key=lambda r: (not r.is_stalled(), -self._usage[r])):
            if self.total_bytes <= limit or len(self._usage) == 1:
                return
            is_exempt = reader is caller and self._usage[reader] <= SMALL_BODY_BYTES
            if not (reader.is_complete or is_exempt):
                reader.evict()


class SharedLimits:
    """The budgets and the lock that all request bodies of one application share."""

    def __init__(self) -> None:
        self.memory_budget = Budget(lambda: MEMORY_BUDGET_BYTES)
        # Holding no more than remains free is holding at most half of the available space.
        self.disk_budget = Budget(lambda: shutil.disk_usage(tempfile.gettempdir()).free)
        self.read_lock = asyncio.Lock()


class BodyReader:
    """Wraps a request's `receive`. Starlette's size limit cannot depend on the content type."""

    def __init__(self, request: Request, limits: SharedLimits) -> None:
        self.max_bytes = DEFAULT_MAX_BYTES
        self.max_video_bytes = 0  # replaces a lower `max_bytes` while a file may be a video
        self.is_batch = False
        self.overhead_bytes = 0  # memory that the parsed body takes beyond its received bytes
        self.is_complete = False
        self._receive = request.receive
        self._declared_bytes = int(request.headers.get("content-length", 0))
        self._received_bytes = 0
        self._pending_chunks: deque[bytes] = deque()
        self._has_more_body = True
        self._memory_budget, self._disk_budget = limits.memory_budget, limits.disk_budget
        self._read_lock = limits.read_lock
        self._uploads: list[_SpooledUpload] = []
        self._lag_seconds = 0.0  # behind MIN_BYTES_PER_SECOND; only waiting for the client counts
        self._wait_start = 0.0
        self._timeout: asyncio.Timeout | None = None
        self._is_evicted = False

    def create_upload(self, stack: ExitStack) -> UploadFile:
        """Return a file for part of the body, charged to the budgets and closed with `stack`."""
        is_busy = self._memory_budget.total_bytes > MEMORY_BUDGET_BYTES // 4
        upload = _SpooledUpload(OPEN_FILE_BYTES if is_busy else SPOOL_THRESHOLD_BYTES)
        stack.callback(upload.discard)
        self._uploads.append(upload)
        return upload

    async def receive(self) -> Message:
        if self.is_complete:  # the caller waits for a disconnect
            return await self._receive()
        if not self._pending_chunks:
            self._check_size(self._declared_bytes, may_have_more_files=self.is_batch)
            self._update_usage()
            self._memory_budget.enforce_limit(self)
            self._disk_budget.enforce_limit(self)
            if self._received_bytes > SPOOL_THRESHOLD_BYTES:
                # One large body resumes in each event loop iteration, which keeps iterations short.
                async with self._read_lock:
                    await asyncio.sleep(0)
            message = await self._receive_before_deadline()
            if message["type"] != "http.request":
                return message
            self._check_size(self._received_bytes)
            self._has_more_body = message.get("more_body", False)
            body = message.get("body", b"")
            starts = range(0, len(body) or 1, CHUNK_BYTES)
            self._pending_chunks.extend(body[start : start + CHUNK_BYTES] for start in starts)
        chunk = self._pending_chunks.popleft()
        if not (self._pending_chunks or self._has_more_body):
            self.is_complete = True
            self._update_usage()
        return {"type": "http.request", "body": chunk, "more_body": not self.is_complete}

    def is_stalled(self) -> bool:
        waited_seconds = time.monotonic() - self._wait_start if self._timeout else 0
        return self._lag_seconds + waited_seconds > STALL_SECONDS

    def evict(self) -> None:
        """Make the current or next `receive` raise a 503."""
        self._is_evicted = True
        self.release_budgets()
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(0)

    def release_budgets(self) -> None:
        self._memory_budget.set_usage(self, 0)
        self._disk_budget.set_usage(self, 0)
        self._uploads.clear()
        self._pending_chunks.clear()

    def _check_size(self, byte_count: int, *, may_have_more_files: bool = False) -> None:
        if byte_count <= (limit := self.max_bytes):
            return
        if may_have_more_files or not self._uploads or any(x.may_be_video for x in self._uploads):
            limit = max(limit, self.max_video_bytes)
        if byte_count > limit:
            raise Problem(413, f"the body is larger than {limit} bytes")

    def _update_usage(self) -> None:
        if self._is_evicted:
            return
        sizes = [upload.size for upload in self._uploads if upload.size > upload.threshold]
        memory_bytes = self._received_bytes - sum(sizes) + len(sizes) * OPEN_FILE_BYTES
        self._memory_budget.set_usage(self, memory_bytes + self.overhead_bytes)
        self._disk_budget.set_usage(self, sum(sizes))

    async def _receive_before_deadline(self) -> Message:
        message = None
        self._wait_start = time.monotonic()
        try:
            if not self._is_evicted:
                async with asyncio.timeout(TIMEOUT_SECONDS - self._lag_seconds) as self._timeout:
                    message = await self._receive()
        except TimeoutError:
            pass
        finally:
            self._timeout = None
        if self._is_evicted:
            raise Problem(503, "too many request bodies are being received at once", RETRY_AFTER)
        if message is None:
            rate = f"{MIN_BYTES_PER_SECOND} bytes a second"
            raise Problem(408, f"the body fell {TIMEOUT_SECONDS} s behind the minimum of {rate}")
        byte_count = len(message.get("body", b""))
        self._received_bytes += byte_count
        added_lag = time.monotonic() - self._wait_start - byte_count / MIN_BYTES_PER_SECOND
        self._lag_seconds = max(0, self._lag_seconds + added_lag)
        return message


def get_body_reader(request: Request) -> BodyReader:
    reader: BodyReader = request.state.body_reader
    return reader
