"""Claims the jobs that have a URL and downloads each in its own thread, with a limit per host."""

import logging
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import tenacity
from sqlalchemy import Connection

from figleaf.broker.notifier import WorkerNotifier
from figleaf.core.errors import ModerationError, UnavailableError
from figleaf.database import jobs
from figleaf.database.connection import Database, StatementGroup
from figleaf.database.jobs import FetchedJob, Job, JobResult, Lease
from figleaf.media.containers import contains_video
from figleaf.runtime.threads import run_periodically
from figleaf.services.fetching.downloader import Downloader
from figleaf.services.fetching.http_client import FetchError
from figleaf.services.verdicts import finish_jobs
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, get_upload_key

MAX_FETCHES = 128
MAX_FETCHES_PER_HOST = 16
MAX_CONCURRENT_PUTS = 8  # each reads its whole file into memory on the way to S3
MAX_MEMORY_BYTES = 2**20  # a larger download is spooled to a temporary file
POLL_SECONDS = 0.1
DEBOUNCE_SECONDS = 0.01  # fetches that finish within this interval are replaced in one claim
# Downloads are queued for moderation in groups, since a worker's batch of one costs twice as much.
QUEUE_INTERVAL_SECONDS = 0.1
RETRY_DELAYS = (2, 10, 30, 120)  # seconds, after each transient failure of the source
UNAVAILABLE_RETRY_SECONDS = 1  # after a failure of the database, the storage or the disk

type Change = Callable[[Connection], Any]

log = logging.getLogger(__name__)


class Fetcher:
    """Downloads queued URLs into `blobs` in background threads, until it is closed.

    An outage of the database or the storage is retried indefinitely: it must not become a verdict.
    """

    def __init__(
        self, settings: Settings, database: Database, blobs: BlobStore, notifier: WorkerNotifier
    ) -> None:
        self._database = database
        self._blobs = blobs
        self._notifier = notifier
        self._downloader = Downloader(settings)
        self._changes = StatementGroup(database.write, _apply_changes)
        self._lease_checks = StatementGroup(database.read, jobs.check_fresh_leases)
        self._queueing = StatementGroup(database.write, jobs.mark_fetched, QUEUE_INTERVAL_SECONDS)
        self._put_slots = threading.Semaphore(MAX_CONCURRENT_PUTS)
        # Each running job has the prefix of its host, or None once it no longer counts for that.
        self._running: dict[tuple[Lease, Job], str | None] = {}
        self._has_busy_host = False  # whether MAX_FETCHES_PER_HOST may be delaying due jobs
        self._fetch_finished = threading.Event()
        self._stop = threading.Event()
        self._poll_at = 0.0
        # Returns None if the fetcher is closed before the call succeeds.
        self._retry_outage = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(UnavailableError),
            wait=tenacity.wait_fixed(UNAVAILABLE_RETRY_SECONDS),
            sleep=tenacity.sleep_using_event(self._stop),
            stop=tenacity.stop_when_event_set(self._stop),
            after=_log_first_failure,
            retry_error_callback=lambda _: None,
        )
        self._threads = [
            run_periodically(DEBOUNCE_SECONDS, self._poll_jobs, self._stop),
            run_periodically(jobs.LEASE_SECONDS / 4, self._renew_leases, self._stop),
        ]

    def close(self) -> None:
        """Cancel the running downloads, and release their jobs without counting an attempt."""
        self._stop.set()
        self._fetch_finished.set()
        for thread in self._threads:
            thread.join()
        with suppress(UnavailableError), self._database.write() as connection:
            for lease, job in self._running.copy():
                jobs.release_jobs(connection, lease, [job])
        self._downloader.close()

    def _poll_jobs(self) -> None:
        """Start due jobs at each poll, and when a fetch that they may be waiting for finishes."""
        if self._fetch_finished.wait(self._poll_at - time.monotonic()) and not self._stop.is_set():
            self._fetch_finished.clear()
            self._start_jobs(self._get_due_urls())
        if (started_at := time.monotonic()) >= self._poll_at:
            self._poll_at = started_at + POLL_SECONDS
            counts = self._count_fetches_by_host()
            busy_hosts = [host for host, count in counts.items() if count >= MAX_FETCHES_PER_HOST]
            due_urls = self._get_due_urls(busy_hosts)
            # Skipping a busy host scans all its rows, so that query gets a tenth of the time.
            self._poll_at += min(10 * (time.monotonic() - started_at), 10)
            self._start_jobs(due_urls)
            self._has_busy_host |= bool(busy_hosts)

    def _count_fetches_by_host(self) -> Counter[str]:
        return Counter(filter(None, self._running.copy().values()))

    def _get_due_urls(self, busy_hosts: Collection[str] = ()) -> dict[int, str]:
        with self._database.read() as connection:
            return jobs.get_due_urls(connection, MAX_FETCHES - len(self._running), busy_hosts)

    def _start_jobs(self, due_urls: dict[int, str]) -> None:
        """Claim and start the jobs of `due_urls` that fit within MAX_FETCHES_PER_HOST."""
        counts, seqs = self._count_fetches_by_host(), []
        for seq, url in due_urls.items():
            counts[host := _get_host_prefix(url)] += 1
            if counts[host] <= MAX_FETCHES_PER_HOST:
                seqs.append(seq)
        self._has_busy_host = len(seqs) < len(due_urls)
        if not seqs:
            return
        for lease in self._changes.submit(lambda connection: _claim_leases(connection, seqs)):
            for job in lease.jobs:
                self._running[lease, job] = _get_host_prefix(job.url or "")
                threading.Thread(target=self._run_job, args=(lease, job), daemon=True).start()

    def _renew_leases(self) -> None:
        def renew_all(connection: Connection) -> None:
            for lease in {lease for lease, _ in self._running.copy()}:
                jobs.renew_lease(connection, lease)

        if self._running:
            self._changes.submit(renew_all)

    def _run_job(self, lease: Lease, job: Job) -> None:
        try:
            self._fetch_job(lease, job)
        finally:
            del self._running[lease, job]
            self._request_poll()

    def _request_poll(self) -> None:
        # Far below both limits, new jobs wait for the poll, which claims them together.
        if self._has_busy_host or len(self._running) > MAX_FETCHES // 2:
            self._fetch_finished.set()

    def _fetch_job(self, lease: Lease, job: Job) -> None:
        """Download `job.url`, then queue `job` for moderation, defer it, fail it or release it."""
        try:
            with SpooledTemporaryFile(MAX_MEMORY_BYTES) as file:
                sha256 = self._downloader.download(job.url or "", file)
                if job.sha256 not in (None, sha256):  # the record's history is of other bytes
                    raise FetchError("the URL now serves another file; submit it as a new upload")
                fetched = FetchedJob(lease, job, sha256, contains_video(file))
                if self._retry_outage(self._store_upload, fetched, file):
                    return self._mark_fetched(fetched)
        except ModerationError as error:
            return self._handle_failure(lease, job, error)
        except UnavailableError as error:
            log.warning("fetch postponed: %s", error, extra={"picture": job.id})
            self._stop.wait(UNAVAILABLE_RETRY_SECONDS)
        except Exception as error:  # its message may include the URL, so only its type is reported
            failure = FetchError(f"the download failed with {type(error).__name__}")
            return self._handle_failure(lease, job, failure)
        self._commit(lambda connection: jobs.release_jobs(connection, lease, [job]))

    def _store_upload(self, fetched: FetchedJob, file: IO[bytes]) -> bool:
        """Store `file` as the upload of `fetched` and return True, unless its lease is expiring."""
        with self._put_slots:
            # If another host has claimed the job, the key may already hold that host's bytes.
            if has_lease := self._lease_checks.submit(fetched):
                self._blobs.put(get_upload_key(fetched.job.id), file)
        return has_lease

    def _mark_fetched(self, fetched: FetchedJob) -> None:
        self._running[fetched.lease, fetched.job] = None
        self._request_poll()
        if self._retry_outage(self._queueing.submit, fetched):
            self._notifier.notify_workers()
        else:
            self._retry_outage(self._delete_orphaned_upload, fetched.job)

    def _delete_orphaned_upload(self, job: Job) -> None:
        with self._database.read() as connection:
            is_needed = jobs.needs_upload(connection, job)
        if not is_needed:
            self._blobs.delete([get_upload_key(job.id)])

    def _handle_failure(self, lease: Lease, job: Job, error: ModerationError) -> None:
        """Defer `job` if `error` is transient and retries remain. Otherwise record the error."""
        if self._stop.is_set():
            return  # `close` cancelled the download, and releases the job
        retry_after = error.retry_after if isinstance(error, FetchError) else None
        if retry_after is not None and job.faults < len(RETRY_DELAYS):
            delay = max(retry_after, RETRY_DELAYS[job.faults])
            self._commit(lambda connection: jobs.defer_job(connection, lease, job, delay))
            log.info("retrying the fetch in %d s: %s", delay, error, extra={"picture": job.id})
            return
        result = JobResult.from_error(job, error)
        if self._commit(lambda connection: finish_jobs(connection, lease, [result])):
            log.info("fetch failed: %s", error, extra={"picture": job.id, "outcome": "error"})

    def _commit(self, change: Change) -> object:
        return self._retry_outage(self._changes.submit, change)


def _apply_changes(connection: Connection, changes: Sequence[Change]) -> list[Any]:
    return [change(connection) for change in changes]


def _log_first_failure(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        log.warning("fetch paused: %s", state.outcome.exception())


def _claim_leases(connection: Connection, seqs: list[int]) -> list[Lease]:
    """Claim the jobs in `seqs`. They share one lease, except those that a dead worker held."""
    leases = []
    while lease := jobs.claim_jobs(connection, len(seqs), to_fetch=True, seqs=seqs):
        leases.append(lease)
    return leases


def _get_host_prefix(url: str) -> str:
    """Return `url` through the delimiter after its host or bucket, so no other host matches."""
    match = re.match(r"[^/]*//[^/?#]*.?", url)
    return match[0] if match else url
