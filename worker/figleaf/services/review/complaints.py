"""Accepts complaints: a user's report of an image, or its uploader's appeal against a block."""

from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from tempfile import TemporaryFile
from typing import IO, Any

from sqlalchemy import Connection

from figleaf.core.cases import CaseKind
from figleaf.core.decision import Decision
from figleaf.core.errors import FigleafError, ModerationError, UnavailableError
from figleaf.core.upload_options import check_name, check_text
from figleaf.database import (
    complaints,
    history,
    preview_jobs,
    records,
    review_queue,
    standing_decisions,
)
from figleaf.database.complaints import Complaint
from figleaf.database.connection import Database
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.media.content import compute_sha256
from figleaf.services import retention
from figleaf.services.review import cases
from figleaf.services.review.revisions import ConflictError, lock_record
from figleaf.services.submissions import KeyReusedError, RejectedError, Source, decode_data_url
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, get_upload_key

MAX_TEXT_LENGTH = 4000
MAX_OPEN_REPORTS = 1000  # of one image; bounds its rows, its webhooks and the cost of a report


class TooManyReportsError(FigleafError):
    """The image has `MAX_OPEN_REPORTS` open reports. It takes more once it has been decided."""


@dataclass(frozen=True)
class ComplaintRequest:
    kind: CaseKind
    text: str = field(default="", repr=False)
    reporter_id: str | None = field(default=None, repr=False)
    idempotency_key: str | None = None
    source: Source | None = field(default=None, repr=False)  # of the image's own bytes


def accept_complaint(
    settings: Settings,
    database: Database,
    blobs: BlobStore,
    record: Record,
    request: ComplaintRequest,
    key: ApiKey,
) -> tuple[Complaint, bool]:
    """Add `request` to the case of `record`. Return the complaint, and whether it is new.

    A rejected request raises a `FigleafError`, and stores nothing.
    """
    check_text("text", request.text, MAX_TEXT_LENGTH)
    check_name("reporter_id", request.reporter_id)
    check_name("the idempotency key", request.idempotency_key)
    with database.read() as connection:  # first, so that a rejection costs no download
        earlier = _check_request(connection, record, request)
    if earlier and earlier.resolution:
        return earlier, False
    has_upload = _store_file(settings, database, blobs, record, request.source)
    try:
        with database.write() as connection:
            standing_decisions.lock_decisions(connection, shared=True)
            current = lock_record(connection, record.id)
            earlier = _check_request(connection, current, request)
            complaint = earlier or _open_complaint(connection, current, request, key)
            if has_upload:
                preview_jobs.add_job(connection, record.seq)
    except FigleafError:
        if has_upload:
            with suppress(UnavailableError):  # the sweeper deletes an orphan
                retention.delete_unneeded_upload(database, blobs, record)
        raise
    return complaint, earlier is None


def _check_request(
    connection: Connection, record: Record, request: ComplaintRequest
) -> Complaint | None:
    """Return the complaint that `request` repeats, if any. Raise if `record` cannot take it."""

    def find_complaint(**values: Any) -> Complaint | None:
        found = complaints.list_complaints(connection, record.seq, request.kind, 1, **values)
        return next(iter(found), None)

    if (key := request.idempotency_key) and (earlier := find_complaint(idempotency_key=key)):
        is_same = (earlier.text, earlier.reporter_id) == (request.text, request.reporter_id)
        if not is_same and earlier.text is not None:  # a redacted one cannot be compared
            raise KeyReusedError("this idempotency key was used for another request")
        return earlier
    if record.status != "done":
        raise ConflictError("the image has no verdict yet; send the request again once it has one")
    if request.kind == "appeal":
        # An undo may have reopened an appeal that is not the latest.
        last = find_complaint(resolved_revision=None) or find_complaint()
        return _check_appeal(connection, record, request, last)
    if request.reporter_id and (
        earlier := find_complaint(reporter_id=request.reporter_id, resolved_revision=None)
    ):
        return earlier
    counts = complaints.count_open(connection, [record.seq]).get(record.seq, {})
    if counts.get("report", 0) >= MAX_OPEN_REPORTS:
        raise TooManyReportsError(
            f"the image has reached its limit of {MAX_OPEN_REPORTS} open reports"
        )
    return None


def _check_appeal(
    connection: Connection, record: Record, request: ComplaintRequest, last: Complaint | None
) -> Complaint | None:
    """Return `last`, the current appeal, if `request` repeats it. Raises `ConflictError`."""
    if last and last.resolution is None:
        if last.text != request.text:
            raise ConflictError("the image already has an open appeal")
        return last
    if record.outcome != "block":
        raise ConflictError(f"only a block can be appealed, and the outcome is {record.outcome}")
    if last and last.resolution == "upheld":
        events = history.get_history(connection, record.seq).effective_events
        later = (event for event in events if event.revision > (last.resolved_revision or 0))
        if all(event.outcome == "block" for event in later):
            raise ConflictError("this block was already appealed, and upheld")
    return None


def _open_complaint(
    connection: Connection, record: Record, request: ComplaintRequest, key: ApiKey
) -> Complaint:
    """Store `request` with its event, and queue the case of `record`."""
    values = {name: value for name, value in vars(request).items() if name != "source"}
    if request.kind == "appeal":
        values["decider_id"] = _find_decider_id(connection, record)
    if not complaints.count_open(connection, [record.seq]):  # it may search many copies
        records.copy_previews(connection, [record.seq])
    complaint = complaints.insert_complaint(connection, record.seq, **values)
    review_queue.enqueue_cases(connection, [record.seq])
    assert record.outcome
    state = Decision(
        record.outcome, record.reasons, rule=record.rule, by_moderator=record.by_moderator
    )
    change = history.Change(record.seq, record.revision, state, key.name, actor_id=key.id)
    cases.record_case_event(connection, change, "case_received", [complaint])
    return complaint


def _find_decider_id(connection: Connection, record: Record) -> str | None:
    """Return the id of the key that blocked `record`, or None if its block is automatic."""
    if blocker_id := standing_decisions.find_blocker_id(connection, record):
        return blocker_id
    decision = history.get_history(connection, record.seq).last_decision
    return decision.actor_id if decision else None  # an unfetched URL has no standing decision


def _store_file(
    settings: Settings, database: Database, blobs: BlobStore, record: Record, source: Source | None
) -> bool:
    """Check that `source` has the bytes of `record`, and store it if `record` lacks previews.

    Return whether it was stored. Raises `RejectedError`.
    """
    if source is None:
        return False
    if record.sha256 is None:
        raise RejectedError("Figleaf never received this image, so it cannot check a file for it")
    with ExitStack() as stack:
        file = decode_data_url(source)
        if isinstance(file, str):
            file = _download_file(settings, file, stack.enter_context(TemporaryFile()))
        if compute_sha256(file) != record.sha256:
            raise RejectedError(f"the file's SHA-256 is not the image's, which is {record.sha256}")
        with database.read() as connection:
            is_needed = record.findings and preview_jobs.needs_file(connection, record.seq)
        if is_needed:
            blobs.put(get_upload_key(record.id), file)
    return bool(is_needed)


def _download_file(settings: Settings, url: str, file: IO[bytes]) -> IO[bytes]:
    """Download `url` to `file` and return `file`. Raises `RejectedError`."""
    from figleaf.services.fetching.downloader import Downloader  # slow to import

    with closing(Downloader(settings)) as downloader:
        try:
            downloader.download(url, file)
        except ModerationError as error:
            raise RejectedError(f"the URL was not fetched: {error}") from None
    return file
