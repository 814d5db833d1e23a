"""The single entry point for submissions: HTTP uploads, batches, URLs and the Celery task."""

import math
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import IO, Any

from sqlalchemy import Row, bindparam, select

from figleaf.broker.notifier import WorkerNotifier
from figleaf.core.errors import FigleafError
from figleaf.database import backlog, jobs
from figleaf.database.clock import from_now
from figleaf.database.connection import Database
from figleaf.database.records import Record
from figleaf.database.tables import Lane, images
from figleaf.services import remoderation
from figleaf.services.submissions import (
    KeyReusedError,
    RejectedError,
    Request,
    Submission,
    SubmissionValidator,
    is_same_request,
)
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, get_upload_key

RECOUNT_SECONDS = 1
RETRY_SECONDS = 60  # how long after its verdict a record is returned to a retry without a key
MAX_CONCURRENT_PUTS = 8  # for one batch

type RowIndex = dict[str, Row[Any]]  # rows of `images`, by id or by idempotency key

_SELECT_BY_KEY = select(images).where(images.c.idempotency_key.in_(bindparam("keys")))


class BacklogFullError(FigleafError):
    """Nothing was accepted. The same call succeeds once the workers have reduced the backlog."""


class Intake:
    """Validates submissions, stores their files, and enqueues their jobs."""

    def __init__(
        self, settings: Settings, database: Database, blobs: BlobStore, notifier: WorkerNotifier
    ) -> None:
        self.validator = SubmissionValidator(settings, database)
        self._settings = settings
        self._database = database
        self._blobs = blobs
        self._notifier = notifier
        # For each lane: the time of the last count, and that count plus the jobs accepted since.
        self._backlogs: dict[Lane, tuple[float, int]] = {}
        self._backlog_lock = threading.Lock()

    def accept(
        self, submissions: Sequence[Submission], lane: Lane, *, is_retry: bool = False
    ) -> list[Record | RejectedError]:
        """Return a record or a rejection for each of `submissions`, and enqueue new ones in `lane`.

        A record means that its file and its row are durable. `BacklogFullError` and
        `UnavailableError` are raised for the whole batch. With `is_retry`, a file without an
        idempotency key gets the record of an identical recent request, if there is one.
        """
        results: list[Request | Record | RejectedError]
        results = [self.validator.build_request(submission, lane) for submission in submissions]
        if is_retry:
            results = [(isinstance(x, dict) and self._find_recent(x)) or x for x in results]
        requests = [result for result in results if isinstance(result, dict)]
        # Repeated requests are looked up first, so that they store nothing and pass a full backlog.
        by_key = self._find_by_keys(requests)
        if by_key and lane == "backfill":
            by_key |= self._find_by_keys(self._requeue_outdated(requests, by_key))
        new = [request for request in requests if request["idempotency_key"] not in by_key]
        by_id = self._store_requests(new, lane) if new else {}
        # A concurrent request may have used an idempotency key since that lookup.
        duplicates = [request for request in new if request["id"] not in by_id]
        by_key |= self._find_by_keys(duplicates)
        self._blobs.delete([get_upload_key(request["id"]) for request in duplicates])
        by_key |= self._find_by_keys(self._replace_urls(requests, by_key))
        return [
            _get_response(result, by_id, by_key) if isinstance(result, dict) else result
            for result in results
        ]

    def _find_by_keys(self, requests: Iterable[Request]) -> RowIndex:
        """Return the stored rows that have the idempotency keys of `requests`, by key."""
        if not (keys := [key for request in requests if (key := request["idempotency_key"])]):
            return {}
        with self._database.read() as connection:
            rows = connection.execute(_SELECT_BY_KEY, {"keys": keys})
            return {row.idempotency_key: row for row in rows}

    def _find_recent(self, request: Request) -> Record | None:
        """Return the newest record with the file and options of `request`, if it is recent.

        A URL never matches, since it may now serve other bytes than those that were moderated.
        """
        if request["idempotency_key"] or request["url"]:
            return None
        is_recent = (images.c.status != "done") | (images.c.updated_at > from_now(-RETRY_SECONDS))
        query = select(images).filter_by(
            sha256=request["sha256"], request_hash=request["request_hash"]
        )
        with self._database.read() as connection:
            rows = connection.execute(query.where(is_recent).order_by(images.c.seq.desc()).limit(1))
            return next(map(Record.from_row, rows.all()), None)

    def _replace_urls(self, requests: Sequence[Request], by_key: RowIndex) -> list[Request]:
        """Store the re-signed URLs of images that are not fetched yet, and return their `requests`.

        The stored signature may have expired, so a download that has failed is requeued.
        """
        replaced = []
        for request in requests:
            row = by_key.get(request["idempotency_key"])
            if row and row.url not in (None, request["url"]) and is_same_request(request, row):
                with self._database.write() as connection:
                    jobs.replace_url(connection, row.id, request["url"])
                replaced.append(request)
        return replaced

    def _requeue_outdated(self, requests: Sequence[Request], by_key: RowIndex) -> list[Request]:
        """Requeue the records from earlier models or policies, and return their `requests`."""
        pairs = [(request, by_key.get(request["idempotency_key"])) for request in requests]
        repeats = [
            (request, row) for request, row in pairs if row and is_same_request(request, row)
        ]
        ids = remoderation.find_outdated(self._database, [row for _, row in repeats])
        if outdated := {row.id: request for request, row in repeats if row.id in ids}:
            self._acquire_capacity("backfill", len(outdated), remoderation.MAX_BACKLOG)
            self._put_files({image_id: x["source"] for image_id, x in outdated.items()})
            urls = {image_id: request["url"] for image_id, request in outdated.items()}
            with self._database.write() as connection:
                remoderation.requeue_records(connection, urls)
            self._notifier.notify_workers()
        return list(outdated.values())

    def _store_requests(self, requests: Sequence[Request], lane: Lane) -> RowIndex:
        """Store the files and rows of `requests`, and return the inserted rows by id."""
        self._acquire_capacity(lane, len(requests))
        # The fetcher notifies the workers of a URL, once it is downloaded.
        has_file = any(request["url"] is None for request in requests)
        with self._notifier.announce_jobs() if has_file else nullcontext():
            # The source is the only value of a request that is not a column.
            self._put_files({request["id"]: request.pop("source") for request in requests})
            # A commit that raises may still have succeeded, so the files are not deleted here. The
            # sweeper deletes those that no row needs.
            rows = self._database.write_statement(partial(jobs.enqueue_jobs, rows=requests))
        return {row.id: row for row in rows}

    def _put_files(self, sources: dict[str, IO[bytes] | str]) -> None:
        """Store those of `sources` that are files, as the uploads of their image ids."""
        files = {get_upload_key(key): x for key, x in sources.items() if not isinstance(x, str)}
        if len(files) == 1:
            self._blobs.put(*files.popitem())
        elif files:
            with ThreadPoolExecutor(MAX_CONCURRENT_PUTS) as executor:  # overlaps the I/O waits
                list(executor.map(self._blobs.put, files, files.values()))

    def _acquire_capacity(self, lane: Lane, job_count: int, max_size: float = math.inf) -> None:
        """Add `job_count` to the cached backlog size of `lane`, or raise `BacklogFullError`.

        The limit is that of the settings, or `max_size` if that is lower.
        """
        settings = self._settings
        limit = min(max_size, settings.max_backlog if lane == "live" else settings.max_backfill)
        with self._backlog_lock:
            counted_at, size = self._backlogs.get(lane, (-math.inf, 0))
            if time.monotonic() - counted_at > RECOUNT_SECONDS:
                with self._database.read() as connection:
                    counted_at, size = time.monotonic(), backlog.count_backlog(connection, lane)
            self._backlogs[lane] = (counted_at, size if size >= limit else size + job_count)
        if size >= limit:
            raise BacklogFullError(f"the {lane} backlog has reached its limit of {limit} images")


def _get_response(request: Request, by_id: RowIndex, by_key: RowIndex) -> Record | RejectedError:
    row = by_id.get(request["id"]) or by_key.get(request["idempotency_key"])
    if row is None or not is_same_request(request, row):
        return KeyReusedError("this idempotency key was used for another request")
    return Record.from_row(row)
