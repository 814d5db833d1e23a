"""A batch of leased jobs: how its results are committed, and how its size is chosen."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import call

from tenacity import Retrying, retry_if_exception_type, wait_fixed

from figleaf.core.errors import UnavailableError
from figleaf.database import jobs
from figleaf.database.connection import Database
from figleaf.database.jobs import Job, JobResult, Lease
from figleaf.database.tables import LANES, Lane
from figleaf.runtime.logs import OutageLogger
from figleaf.services import verdicts
from figleaf.storage.blobs import BlobStore, get_upload_key

MAX_RETRY_DELAY_SECONDS = 15  # for a job that was deferred after a transient error
COMMIT_RETRY_SECONDS = 1
MAX_BATCH_SIZE = 256
# A commit costs as much as one or two web photos, and no client waits for a backfill's commit.
BATCH_SECONDS: dict[Lane, float] = {"live": 0.25, "backfill": 1.0}
TARGET_FRACTION = 0.8  # of `BATCH_SECONDS`; below 1, since releasing unprocessed jobs costs too
LIVE_POLL_SECONDS = 0.1  # between a backfill batch's checks for live jobs

log = logging.getLogger(__name__)


@dataclass
class Batch:
    """The jobs under `lease`, and their results so far."""

    database: Database
    blobs: BlobStore
    lease: Lease
    results: list[JobResult] = field(default_factory=list)
    deferred: list[Job] = field(default_factory=list)

    @property
    def processed_count(self) -> int:
        return len(self.results) + len(self.deferred)

    def defer_job(self, job: Job, cause: str) -> None:
        """Log `cause`, and mark `job` to be retried with exponential backoff."""
        log.warning("deferred: %s", cause, extra={"picture": job.id})
        self.deferred.append(job)

    def finalize(self, run_deletion: Callable[[Callable[[], None]], None] = call) -> None:
        """Commit the results, release the jobs that have none, and delete the finished uploads.

        The commit is retried without limit: giving up would cost each job an attempt, and a
        database outage must not become a verdict. `run_deletion` may defer the deletion.
        """
        outage_log = OutageLogger(log)
        recorded = Retrying(
            retry=retry_if_exception_type(UnavailableError),
            wait=wait_fixed(COMMIT_RETRY_SECONDS),
            before_sleep=lambda state: outage_log.warn_once(
                f"retrying the commit: {state.outcome and state.outcome.exception()}"
            ),
        )(self._commit)
        for result in recorded:
            codes = ", ".join(reason.code for reason in result.verdict.decision.reasons)
            extra = {"picture": result.job.id, "outcome": result.verdict.decision.outcome}
            log.info("moderated%s", codes and f" ({codes})", extra=extra)
        finished_ids = [result.job.id for result in recorded if not result.verdict.is_retryable]
        run_deletion(lambda: self._delete_uploads(finished_ids))

    def _delete_uploads(self, image_ids: list[str]) -> None:
        try:
            self.blobs.delete(list(map(get_upload_key, image_ids)))
        except UnavailableError as error:
            log.warning("uploads were not deleted, and the sweeper will retry: %s", error)

    def _commit(self) -> list[JobResult]:
        finished_seqs = {result.job.seq for result in self.results}
        unfinished = [job for job in self.lease.jobs if job.seq not in finished_seqs]
        with self.database.write() as connection:
            for job in self.deferred:
                delay = min(2**job.faults, MAX_RETRY_DELAY_SECONDS)
                jobs.defer_job(connection, self.lease, job, delay)
            jobs.release_jobs(connection, self.lease, unfinished)
            return verdicts.finish_jobs(connection, self.lease, self.results)


class BatchSizer:
    """Decides how many jobs a worker process claims, and when it commits a batch early."""

    def __init__(self, get_next_lane: Callable[[], Lane | None]) -> None:
        self._get_next_lane = get_next_lane
        self._started_at = self._polled_at = 0.0
        self.reset()

    def reset(self) -> None:
        """Return to batches of one, so that jobs after an idle period spread over the processes."""
        self.sizes = dict.fromkeys(LANES, 1)
        self._lane: Lane = "live"  # of the current batch, or the probable lane of the next

    @property
    def size(self) -> int:
        return self.sizes[self._lane]

    def select_next_lane(self) -> bool:
        """Make `size` refer to the lane of the next due job. Return False if no job is due."""
        if lane := self._get_next_lane():
            self._lane = lane
        return lane is not None

    def start_batch(self, lane: Lane) -> None:
        self._lane = lane
        self._started_at = self._polled_at = time.monotonic()

    def should_commit(self) -> bool:
        """Return True if the batch is past `BATCH_SECONDS`, or must yield to a live job."""
        now = time.monotonic()
        if now - self._started_at > BATCH_SECONDS[self._lane]:
            return True
        if self._lane == "live" or now - self._polled_at < LIVE_POLL_SECONDS:
            return False
        self._polled_at = now
        return self._get_next_lane() == "live"

    def finish_batch(self, processed_count: int) -> None:
        """Size the lane's next batch from the time that `processed_count` jobs took."""
        seconds_per_job = (time.monotonic() - self._started_at) / processed_count
        target_size = int(TARGET_FRACTION * BATCH_SECONDS[self._lane] / seconds_per_job)
        self.sizes[self._lane] = max(1, min(2 * processed_count, target_size, MAX_BATCH_SIZE))
