"""The loop of one Celery pool process: claim a batch of jobs, moderate it, and commit it."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from operator import call

import psutil

from figleaf.broker.notifier import LINGER_SECONDS, WorkerNotifier
from figleaf.core.errors import FigleafError, ModerationError, UnavailableError
from figleaf.database import jobs, workers
from figleaf.database.connection import Database
from figleaf.database.jobs import Job, JobResult, Lease
from figleaf.database.tables import Lane
from figleaf.media.content import Content, compute_sha256
from figleaf.runtime.logs import OutageLogger
from figleaf.runtime.threads import run_periodically
from figleaf.settings import Settings
from figleaf.storage.blobs import get_upload_key, open_blob_store
from figleaf.tasks.batch import Batch, BatchSizer
from figleaf.tasks.moderator import JobModerator

TASK_SECONDS = 2  # bounds one task, because a graceful shutdown waits for it
POLL_SECONDS = 0.5  # without a notification for this long, the process queries for due jobs
LINGER_POLL_SECONDS = 0.0005  # between queries for a job that its notification preceded
RETRY_SECONDS = 1  # after a transient error
# A blob store that is starting up may report existing objects as missing.
MISSING_UPLOAD_RETRIES = 6
STORAGE_GRACE_SECONDS = 45  # after an outage, which may have used up those retries
WATCHDOG_SECONDS = 0.05  # between checks of the time and memory limits
ALARM_GRACE_SECONDS = 10  # past the time limit, before SIGALRM kills the process

log = logging.getLogger(__name__)


class WorkerProcess:
    """Processes due jobs when it is notified or polls, and sends heartbeats under `name`."""

    def __init__(self, settings: Settings, name: str, notifier: WorkerNotifier) -> None:
        self._name = name
        self._notifier = notifier
        self._database = Database(settings)
        self._blobs = open_blob_store(settings)
        self._deletion: threading.Thread | None = None
        self._moderator = JobModerator(settings, self._database)
        self._load_error: str | None = None  # why the last refresh failed
        self._outage_log = OutageLogger(log)
        self._batch: Batch | None = None
        self._sizer = BatchSizer(self._get_next_lane)
        self._grace_deadline = self._poll_after = 0.0
        self._drain_lock = threading.Lock()
        self._refresh()
        self._stop = threading.Event()
        self._watchdog = Watchdog(settings, self._stop)
        run_periodically(jobs.LEASE_SECONDS / 4, self._send_heartbeat, self._stop)

    def close(self) -> None:
        self._stop.set()
        with self._drain_lock:  # the polling thread commits its batch first
            self._join_deletion()
            self._database.close()

    def start_polling(self) -> None:
        """Process jobs in a thread whenever the broker delivers no notifications."""
        run_periodically(POLL_SECONDS, self._poll_jobs, self._stop)

    def _poll_jobs(self) -> None:
        while time.monotonic() > self._poll_after:
            with self._drain_lock:
                if self._stop.is_set() or not (self._get_next_lane() and self._process_batches()):
                    return

    def drain(self) -> None:
        """Handle a notification. Polling is suspended until `POLL_SECONDS` after it."""
        self._poll_after = math.inf
        try:
            with self._drain_lock:
                self._process_batches(LINGER_SECONDS)
        finally:
            self._poll_after = time.monotonic() + POLL_SECONDS

    def _process_batches(self, linger_seconds: float = 0) -> bool:
        """Work for at most `TASK_SECONDS`. Return False once the queue is empty.

        An empty queue counts only after the first `linger_seconds`.
        """
        started_at, batch_count = time.monotonic(), 0
        try:
            while (elapsed := time.monotonic() - started_at) < TASK_SECONDS:
                if self._stop.is_set():
                    break
                if self._load_error and not self._refresh():
                    time.sleep(RETRY_SECONDS)
                    break
                has_job = self._sizer.select_next_lane()
                if has_job and (batch_count := batch_count + 1) == 3:
                    self._notifier.notify_workers()  # there is enough work for another process
                has_job = has_job and self._process_batch()
                self._outage_log.reset()
                if not has_job:
                    self._sizer.reset()
                    if elapsed >= linger_seconds:
                        return False
                    time.sleep(LINGER_POLL_SECONDS)
        except FigleafError as error:
            self._outage_log.warn_once(str(error))
            time.sleep(RETRY_SECONDS)
        self._notifier.notify_workers()
        return True

    def _process_batch(self) -> bool:
        """Claim, moderate and commit one batch. Return False if no job is due."""
        if (lease := self._claim_jobs()) is None:
            return False
        self._batch = batch = Batch(self._database, self._blobs, lease)
        try:
            # After the claim, so that each job sees the changes made before it was uploaded.
            if self._refresh(lease.total_version):
                with closing(self._iter_uploads(lease.jobs)) as uploads:
                    self._moderate_batch(batch, uploads)
        finally:
            batch.finalize(self._start_deletion if lease.lane == "backfill" else call)
            self._batch = None
        return True

    def _start_deletion(self, delete: Callable[[], None]) -> None:
        """Run `delete` in a thread, since it waits for the disk or for S3. One runs at a time."""
        self._join_deletion()
        self._deletion = threading.Thread(target=delete)
        self._deletion.start()

    def _join_deletion(self) -> None:
        if self._deletion:
            self._deletion.join()

    def _claim_jobs(self) -> Lease | None:
        """Lease the next batch. If a database crash undoes that, the jobs are queued again."""
        size = self._sizer.size
        if size == 1 and (lease := self._database.write_statement(jobs.claim_next_image)):
            return lease
        with self._database.write(durable=False) as connection:
            return jobs.claim_jobs(connection, size)

    def _iter_uploads(self, batch_jobs: Sequence[Job]) -> Generator[Content | None]:
        """Yield the upload of each of `batch_jobs`. A video is leased alone, and stays on disk."""
        keys = [get_upload_key(job.id) for job in batch_jobs]
        if not batch_jobs[0].has_video:
            yield from self._blobs.get_many(keys)
        elif (file := self._blobs.open(*keys)) is None:
            yield None
        else:
            with file:
                yield file

    def _moderate_batch(self, batch: Batch, uploads: Iterator[Content | None]) -> None:
        """Moderate the jobs of `batch` in order, until the sizer asks for a commit."""
        self._sizer.start_batch(batch.lease.lane)
        self._moderator.prepare_batch(batch.lease)
        for job in batch.lease.jobs:
            try:
                data = next(uploads)
            except UnavailableError:
                self._grace_deadline = time.monotonic() + STORAGE_GRACE_SECONDS
                batch.defer_job(job, "the storage is unavailable")
                raise
            # A verdict applies to `job.sha256`, so any other content counts as missing.
            if data and compute_sha256(data) == job.sha256:
                with self._watchdog.watch_job(batch, job):
                    result = self._moderator.moderate(job, data)
                batch.results.append(result)
            elif job.faults < MISSING_UPLOAD_RETRIES or time.monotonic() < self._grace_deadline:
                batch.defer_job(job, "the upload is missing or damaged")
            else:
                batch.results.append(_build_missing_upload_result(job))
            if batch.processed_count < len(batch.lease.jobs) and self._sizer.should_commit():
                break
        self._sizer.finish_batch(batch.processed_count)

    def _get_next_lane(self) -> Lane | None:
        with self._database.read() as connection:
            return jobs.get_next_lane(connection)

    def _refresh(self, total_version: int | None = None) -> bool:
        """Reload what changed. Return False if the models, policies or lists cannot be loaded."""
        try:
            self._moderator.refresh(total_version)
            message = None
        except Exception as error:  # whatever the cause, this process must claim no jobs
            cause = str(error) or type(error).__name__
            # /readyz shows the message without authentication.
            message = error.public_message if isinstance(error, UnavailableError) else cause
            if message != self._load_error:
                log.error("claiming no jobs: %s", cause)
        self._load_error = message
        return message is None

    def _send_heartbeat(self) -> None:
        with self._database.write() as connection:
            if batch := self._batch:
                jobs.renew_lease(connection, batch.lease)
            workers.record_heartbeat(connection, self._name, self._load_error)


def _build_missing_upload_result(job: Job) -> JobResult:
    detail = "the upload is missing or damaged; do API and workers share FIGLEAF_STORAGE_URL?"
    return JobResult.from_error(job, ModerationError("upload_missing", detail, is_retryable=True))


class Watchdog:
    """Checks the current job from a thread. Past a limit, it commits the batch and exits.

    Native code cannot be interrupted, so exiting is the only way to stop it. Celery then starts a
    replacement process.
    """

    def __init__(self, settings: Settings, stop: threading.Event) -> None:
        self._settings = settings
        self._process = psutil.Process()
        self._watched: tuple[Batch, Job, float] | None = None
        self._lock = threading.Lock()
        run_periodically(WATCHDOG_SECONDS, self._enforce_limits, stop)

    @contextmanager
    def watch_job(self, batch: Batch, job: Job) -> Iterator[None]:
        """Apply the limits to `job`, a member of `batch`, for the duration of the block."""
        self._watched = (batch, job, time.monotonic())
        # Code that hangs while it holds the GIL blocks the watchdog thread, but not SIGALRM.
        signal.setitimer(signal.ITIMER_REAL, self._get_timeout(job) + ALARM_GRACE_SECONDS)
        try:
            yield
        finally:
            with self._lock:  # if a limit was exceeded, this blocks until the process exits
                self._watched = None
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _enforce_limits(self) -> None:
        with self._lock:
            if self._watched is None:
                return
            batch, job, started_at = self._watched
            if error := self._find_exceeded_limit(job, time.monotonic() - started_at):
                batch.results.append(JobResult.from_error(job, error))
                finalizer = threading.Thread(target=batch.finalize)
                finalizer.start()
                finalizer.join(2)  # memory use is still growing; on timeout the lease expires
                os._exit(1)

    def _get_timeout(self, job: Job) -> float:
        settings = self._settings
        return settings.video_timeout_seconds if job.has_video else settings.picture_seconds

    def _find_exceeded_limit(self, job: Job, elapsed: float) -> ModerationError | None:
        # Retryable, so that the upload is kept: the operator may raise the limits and retry.
        seconds, megabytes = self._get_timeout(job), self._settings.picture_megabytes
        if elapsed > seconds:
            detail = f"moderation took longer than {seconds:g} seconds"
            return ModerationError("time_limit", detail, is_retryable=True)
        if elapsed > WATCHDOG_SECONDS and self._process.memory_info().rss > megabytes * 2**20:
            detail = f"moderation needed more than {megabytes} MB of memory"
            return ModerationError("memory_limit", detail, is_retryable=True)
        return None
