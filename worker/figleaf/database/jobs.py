"""The job state machine. Every change of a job's state is a function of this module.

    enqueue
      ▼
    queued ──claim──▶ running ──mark_done──▶ done ──revise──▶ done
      ▲                  │                     │
      ├──release, defer──╯                     │
      ╰──────────retry, restart────────────────╯

Each function runs in its caller's transaction. Statements are built once, since building one
costs more than executing it.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Any

from sqlalchemy import (
    BigInteger,
    Connection,
    Integer,
    Row,
    Text,
    bindparam,
    case,
    cast,
    func,
    literal_column,
    select,
    text,
    type_coerce,
    update,
)

from figleaf.core.decision import Decision
from figleaf.core.errors import ModerationError
from figleaf.core.verdict import Verdict
from figleaf.database import bulk, counters, history
from figleaf.database.clock import NOW, Timestamp, UtcDateTime, from_now
from figleaf.database.connection import INSERT_BY_DIALECT
from figleaf.database.records import NEEDS_UPLOAD, RETRIABLE, Record
from figleaf.database.tables import (
    DECISION_COLUMNS,
    RUNNING,
    TO_FETCH,
    TO_MODERATE,
    TO_MODERATE_WITHOUT_VIDEO,
    Lane,
    images,
    version_counters,
)
from figleaf.database.tables import LEASE_SECONDS as LEASE_SECONDS
from figleaf.database.video_slots import has_video_slot

MAX_ATTEMPTS = 4  # the first attempt may be in a batch; later ones have a lease of their own
MAX_PREFETCHED = 1000  # queued uploads, beyond which fetching a backfill only fills the storage
RETRY_WINDOW = timedelta(days=7)  # how long a retryable error keeps its upload or URL


@dataclass(frozen=True)
class Job:
    """The columns of `images` that a worker needs."""

    seq: int
    id: str
    sha256: str | None
    policy: str
    lane: Lane
    attempts: int  # before the current one
    faults: int
    url: str | None = field(repr=False)
    has_video: bool = False
    caption: str | None = field(default=None, repr=False)
    uploader_id: str | None = field(default=None, repr=False)
    metadata: dict[str, Any] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Lease:
    """A worker's exclusive, expiring claim on jobs of one lane."""

    token: str
    jobs: tuple[Job, ...]
    # What a claim reads in passing, to spare its caller two queries.
    total_version: int | None = None  # the sum of the version counters
    may_be_cached: bool = True  # False if no record of any job's bytes has findings

    @property
    def lane(self) -> Lane:
        return self.jobs[0].lane


@dataclass(frozen=True)
class FetchedJob:
    """A job whose URL was downloaded under `lease`, and the properties of its bytes."""

    lease: Lease
    job: Job
    sha256: str
    has_video: bool = False


@dataclass(frozen=True)
class JobResult:
    job: Job
    verdict: Verdict

    @classmethod
    def from_error(cls, job: Job, error: ModerationError) -> JobResult:
        return JobResult(job, Verdict.from_error(error))


@dataclass(frozen=True)
class LockedResult(JobResult):
    """A result whose row is locked and still leased, so that it can be stored."""

    revision: int  # of the new verdict
    accepted_at: datetime
    now: datetime


_image = images.c
_JOB_COLUMNS = [_image[column.name] for column in fields(Job)]
_IN_SEQS = _image.seq.in_(bindparam("seqs", expanding=True))
_IS_LEASED = _IN_SEQS & (_image.lease == bindparam("token"))
_LEASE_END = from_now(LEASE_SECONDS)
# Only a deferred job waits for `due_at`, so that setting the clock back delays no other job.
_IS_DUE = (_image.faults == 0) | (_image.due_at <= NOW)

_DUE_JOBS = select(*_JOB_COLUMNS).where(_IS_DUE).order_by(_image.lane, _image.seq)
_CLAIMABLE = {
    state: _DUE_JOBS.where(text(state)).limit(bindparam("limit")).with_for_update(skip_locked=True)
    for state in (TO_MODERATE, TO_MODERATE_WITHOUT_VIDEO, TO_FETCH)
}
# With a bound limit, PostgreSQL plans every execution anew, which takes longer than running it.
_ONE = literal_column("1", Integer)
_NEXT_JOB = {
    state: _DUE_JOBS.where(text(state)).with_only_columns(_image.lane, _image.has_video).limit(_ONE)
    for state in _CLAIMABLE
}
_DUE_URLS = _DUE_JOBS.where(text(TO_FETCH)).with_only_columns(_image.seq, _image.url)
_EXCESS_PREFETCH = select(_image.seq).where(text(TO_MODERATE)).offset(MAX_PREFETCHED).limit(1)
_LEASES = select(_image.seq, _image.lease).where(_IN_SEQS)
_FRESH_LEASES = _LEASES.where(_image.due_at > from_now(LEASE_SECONDS / 2))
_LOCK_LEASES = _LEASES.add_columns(NOW).order_by(_image.seq).with_for_update()
_LOCK = (
    select(_image.seq, _image.revision + 1, _image.created_at, NOW)
    .where(_IS_LEASED)
    .with_for_update()
)
_ENQUEUE = {
    dialect: insert(images)
    .values(status="queued", due_at=NOW)
    .on_conflict_do_nothing()
    .returning(images)
    for dialect, insert in INSERT_BY_DIALECT.items()
}
_LEASE = (
    update(images)
    .values(status="running", lease=bindparam("token"))
    .values(due_at=_LEASE_END, attempts=_image.attempts + 1)
)
_NEXT_SEQ = _CLAIMABLE[TO_MODERATE].with_only_columns(_image.seq).limit(_ONE).correlate(None)
_TOTAL_VERSION = select(cast(func.coalesce(func.sum(version_counters.c.number), 0), BigInteger))
_cached = images.alias("cached").c
# For SQLite, SQLAlchemy omits the table's name within RETURNING, so it would mean `cached`.
_CLAIMED_SHA256 = literal_column(f"{images.name}.sha256", Text)
_MAY_BE_CACHED = (
    select(_cached.seq)
    .where(_cached.sha256 == _CLAIMED_SHA256, _cached.decoder_version.is_not(None))
    .order_by(_cached.decoder_version)  # so that the index is used, however common one SHA-256 is
    .limit(_ONE)
    .scalar_subquery()
    .is_not(None)
)
_CLAIM = _LEASE.returning(_TOTAL_VERSION.scalar_subquery(), _MAY_BE_CACHED)
_CLAIM_SEQS = _CLAIM.where(_IN_SEQS)
_CLAIM_NEXT = _CLAIM.where(_image.seq == _NEXT_SEQ.scalar_subquery(), ~_image.has_video).returning(
    *_JOB_COLUMNS
)
_CLAIM_NEXT_BY_DIALECT = {
    "sqlite": _CLAIM_NEXT,
    "postgresql": _CLAIM_NEXT.where(text("set_config('synchronous_commit', 'off', true) = 'off'")),
}
_UPDATE_LEASED = update(images).where(_IS_LEASED)
_REQUEUE = _UPDATE_LEASED.values(status="queued", lease=None, due_at=NOW)
_RELEASE = _REQUEUE.values(attempts=_image.attempts - 1)
_RENEW = _UPDATE_LEASED.values(due_at=_LEASE_END)
# A lease from before the clock was set back is only shortened, since its worker may be alive.
_SHORTEN_LEASES = (
    update(images)
    .where(text(RUNNING), _image.due_at > from_now(2 * LEASE_SECONDS))
    .values(due_at=_LEASE_END)
)
_LOCK_EXPIRED = (
    select(_image.lease, *_JOB_COLUMNS)
    .where(text(RUNNING), _image.due_at < NOW)
    .with_for_update(skip_locked=True)
)


def enqueue_jobs(connection: Connection, rows: Sequence[dict[str, Any]]) -> Sequence[Row[Any]]:
    """Insert `rows` and return them, except those whose id or idempotency key already exists."""
    return connection.execute(_ENQUEUE[connection.dialect.name], rows).all()


def get_next_lane(connection: Connection) -> Lane | None:
    """Return the lane of the next job to moderate, or None if no job is due."""
    job = connection.execute(_NEXT_JOB[TO_MODERATE]).first()
    if job and job.has_video and not has_video_slot(connection):
        job = connection.execute(_NEXT_JOB[TO_MODERATE_WITHOUT_VIDEO]).first()
    lane: Lane | None = job.lane if job else None
    return lane


def get_due_urls(
    connection: Connection, limit: int, excluded_prefixes: Collection[str] = ()
) -> dict[int, str]:
    """Return up to `limit` due URLs by job `seq`, except those with one of `excluded_prefixes`."""
    if connection.execute(_NEXT_JOB[TO_FETCH]).first() is None:  # the usual case, and cheap
        return {}
    conditions = [~_image.url.startswith(prefix, autoescape=True) for prefix in excluded_prefixes]
    if connection.scalar(_EXCESS_PREFETCH):
        conditions.append(_image.lane == "live")
    return dict(connection.execute(_DUE_URLS.where(*conditions).limit(limit)).all())


def check_fresh_leases(connection: Connection, fetched: Sequence[FetchedJob]) -> list[bool]:
    """Return for each of `fetched` whether its lease lasts long enough to store its bytes."""
    rows = connection.execute(_FRESH_LEASES, {"seqs": [each.job.seq for each in fetched]})
    tokens = dict(rows.all())
    return [tokens.get(each.job.seq) == each.lease.token for each in fetched]


def needs_upload(connection: Connection, job: Job) -> bool:
    """Return whether the record of `job` exists and needs its upload to stay in the storage."""
    return bool(connection.scalar(select(NEEDS_UPLOAD).where(_image.seq == job.seq)))


def claim_jobs(
    connection: Connection, limit: int, *, to_fetch: bool = False, seqs: Sequence[int] | None = None
) -> Lease | None:
    """Lease up to `limit` of the oldest due jobs of the first lane, and count an attempt on each.

    `to_fetch` selects jobs that need a download, and `seqs` restricts the candidates.
    """

    def lock_jobs(state: str) -> list[Job]:
        query = _CLAIMABLE[state] if seqs is None else _CLAIMABLE[state].where(_image.seq.in_(seqs))
        return [Job(*row) for row in connection.execute(query, {"limit": limit})]

    jobs = lock_jobs(TO_FETCH if to_fetch else TO_MODERATE)
    if jobs and jobs[0].has_video and not has_video_slot(connection, for_claim=True):
        jobs = lock_jobs(TO_MODERATE_WITHOUT_VIDEO)
    if not jobs:
        return None
    # A job that was leased when a worker died runs alone, so that it cannot fail other jobs.
    # So does a video, for which the rest of a batch would wait.
    new_jobs = takewhile(
        lambda job: job.attempts == 0 and job.lane == jobs[0].lane and not job.has_video, jobs
    )
    lease = Lease(secrets.token_hex(8), tuple(new_jobs) or (jobs[0],))
    rows = connection.execute(_CLAIM_SEQS, _bind_lease(lease, lease.jobs)).all()
    return replace(lease, total_version=rows[0][0], may_be_cached=any(row[1] for row in rows))


def claim_next_image(connection: Connection) -> Lease | None:
    """Lease the job that `claim_jobs` would lease first, in one statement, unless it has video.

    The transaction is then not durable, as with `Database.write(durable=False)`.
    """
    token = secrets.token_hex(8)
    statement = _CLAIM_NEXT_BY_DIALECT[connection.dialect.name]
    if row := connection.execute(statement, {"token": token}).one_or_none():
        total_version, may_be_cached, *columns = row
        job = Job(*columns)
        job = replace(job, attempts=job.attempts - 1)  # RETURNING has the updated value
        return Lease(token, (job,), total_version, may_be_cached)
    return None


def renew_lease(connection: Connection, lease: Lease) -> None:
    connection.execute(_RENEW, _bind_lease(lease, lease.jobs))


def release_jobs(connection: Connection, lease: Lease, jobs: Sequence[Job]) -> None:
    """Requeue `jobs`, which were not started, without counting the attempt."""
    if jobs:
        connection.execute(_RELEASE, _bind_lease(lease, jobs))


def requeue_lease(connection: Connection, lease: Lease) -> None:
    """Requeue the jobs of the expired `lease`. The attempt counts."""
    connection.execute(_REQUEUE, _bind_lease(lease, lease.jobs))


def defer_job(connection: Connection, lease: Lease, job: Job, seconds: float) -> None:
    """Requeue `job` after a transient error, due in `seconds`, without counting the attempt."""
    statement = _RELEASE.values(due_at=from_now(seconds), faults=_image.faults + 1)
    row_count = connection.execute(statement, _bind_lease(lease, [job])).rowcount
    counters.count_requeues(connection, "fault", row_count)


def reset_deferrals(connection: Connection) -> None:
    """Make every deferred job due now."""
    for state in (TO_MODERATE, TO_FETCH):
        connection.execute(update(images).where(text(state), ~_IS_DUE).values(due_at=NOW))


def mark_fetched(connection: Connection, fetched: Sequence[FetchedJob]) -> list[bool]:
    """Queue `fetched`, whose bytes are now stored, for moderation. False means a lost lease."""
    locked = connection.execute(_LOCK_LEASES, {"seqs": [each.job.seq for each in fetched]})
    lock_times = {(seq, token): now for seq, token, now in locked}
    due_times = [lock_times.get((each.job.seq, each.lease.token)) for each in fetched]
    rows = [
        {"seq": each.job.seq, "sha256": each.sha256, "has_video": each.has_video, "due_at": due_at}
        | {"status": "queued", "lease": None, "url": None, "attempts": 0, "faults": 0}
        for each, due_at in zip(fetched, due_times, strict=True)
        if due_at
    ]
    bulk.update_rows(connection, images, rows)
    return [due_at is not None for due_at in due_times]


def lock_results(
    connection: Connection, lease: Lease, results: Sequence[JobResult]
) -> list[LockedResult]:
    """Lock and return those of `results` whose jobs `lease` still covers."""
    rows = connection.execute(_LOCK, _bind_lease(lease, [result.job for result in results]))
    columns_by_seq = {row.seq: row[1:] for row in rows}
    return [
        LockedResult(result.job, result.verdict, *columns)
        for result in results
        if (columns := columns_by_seq.get(result.job.seq))
    ]


def mark_done(connection: Connection, results: Sequence[LockedResult]) -> None:
    """Store the verdicts of `results`. Only `services.verdicts.finish_jobs` may call this."""
    bulk.update_rows(connection, images, [_bind_result(result) for result in results])


def lock_expired_leases(connection: Connection) -> list[Lease]:
    """Lock each running job whose lease has expired, and return a lease for each."""
    connection.execute(_SHORTEN_LEASES)
    rows = connection.execute(_LOCK_EXPIRED)
    return [Lease(token, (Job(*columns),)) for token, *columns in rows]


def retry_jobs(connection: Connection, ids: Sequence[str] | None = None) -> list[str]:
    """Requeue the retryable errors among `ids`, or all of them, and return their ids."""
    statement = (
        update(images)
        .where(RETRIABLE, *([] if ids is None else [_image.id.in_(ids)]))
        .values(status="queued", due_at=NOW, attempts=0, faults=0, retry_until=None)
        .values(outcome=None, reasons=None, updated_at=NOW)
    )
    return list(connection.scalars(statement.returning(_image.id)))


def restart_jobs(connection: Connection, urls: Mapping[int, str | None]) -> None:
    """Queue the locked, done jobs in `urls`, by `seq`, as a backfill, without their verdicts."""
    verdict_columns = "outcome", "reasons", "rule", "findings", "policy_id", "decoder_version"
    statement = (
        update(images)
        .where(_image.seq == bindparam("job_seq"))
        .values(status="queued", lane="backfill", due_at=NOW, attempts=0, faults=0, updated_at=NOW)
        .values(dict.fromkeys(verdict_columns))
    )
    if urls:
        connection.execute(statement, [{"job_seq": seq, "url": url} for seq, url in urls.items()])


def replace_url(connection: Connection, image_id: str, url: str) -> None:
    """Set the `url` of `image_id` unless it was fetched, and requeue a failed download."""
    statement = update(images).where(_image.id == image_id, _image.url.is_not(None))
    if connection.execute(statement.values(url=url)).rowcount:
        retry_jobs(connection, [image_id])


def expire_retries(connection: Connection) -> None:
    """Make errors past their `retry_until` final, and erase the URLs that they kept."""
    statement = update(images).where(_image.retry_until < NOW)
    connection.execute(statement.values(retry_until=None, url=None))


def revise_verdicts(
    connection: Connection, changes: Sequence[history.Change], keep_until: Timestamp | None = None
) -> None:
    """Store `changes`, each of which is the next revision of a done record that is locked.

    An upload or a URL that was kept for a retry now stays until `keep_until`, if that is given.
    """
    statement = update(images).where(_image.seq == bindparam("image_seq")).values(updated_at=NOW)
    if keep_until is not None:
        retry_until = case((_image.retry_until.is_not(None), type_coerce(keep_until, UtcDateTime)))
        statement = statement.values(retry_until=retry_until)
    rows = [
        {"image_seq": change.image_seq, "revision": change.revision}
        | _bind_decision(change.decision)
        for change in changes
    ]
    connection.execute(statement, rows)
    history.record_changes(connection, changes)


def replace_findings(connection: Connection, records: Sequence[Record]) -> None:
    """Store the `findings` and the applied `policy` of each of the locked `records` that has any.

    They lose their decoder version, since no run of the pipeline produced them.
    """
    statement = update(images).where(_image.seq == bindparam("image_seq"))
    rows = [
        {"image_seq": record.seq, "findings": record.findings, "policy_id": record.policy}
        for record in records
        if record.findings
    ]
    if rows:
        connection.execute(statement.values(decoder_version=None), rows)


def _bind_lease(lease: Lease, jobs: Sequence[Job]) -> dict[str, Any]:
    return {"token": lease.token, "seqs": [job.seq for job in jobs]}


def _bind_decision(decision: Decision) -> dict[str, Any]:
    return {name: getattr(decision, name) for name in DECISION_COLUMNS}


def _bind_result(result: LockedResult) -> dict[str, Any]:
    verdict, analysis = result.verdict, result.verdict.analysis
    return {
        "seq": result.job.seq,
        "status": "done",
        "lease": None,
        "due_at": None,
        **_bind_decision(verdict.decision),
        "revision": result.revision,
        "policy_id": verdict.policy and verdict.policy.id,
        "findings": verdict.findings,
        "decoder_version": analysis and analysis.decoder_version,
        "pdq": analysis and analysis.fingerprint.to_bytes(),
        "url": result.job.url if verdict.is_retryable else None,
        "retry_until": result.now + RETRY_WINDOW if verdict.is_retryable else None,
        "updated_at": result.now,
    }
