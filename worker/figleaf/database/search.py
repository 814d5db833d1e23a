"""Pages of records, newest first. Each filter scans an index, so a query reads only its page."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Row,
    Select,
    exists,
    select,
    text,
    union_all,
)

from figleaf.core.policy import OUTCOMES, Outcome
from figleaf.database.clock import NOW
from figleaf.database.connection import Database
from figleaf.database.history import match_decision
from figleaf.database.records import Record
from figleaf.database.tables import (
    LANES,
    QUEUED_STATES,
    RUNNING,
    Status,
    changes,
    images,
    match_indexed,
)

PAGE_SIZE = 1_000

_image = images.c


@dataclass(frozen=True)
class Filters:
    status: Status | None = None
    outcomes: tuple[Outcome, ...] = ()  # any of them
    external_id: str | None = None
    sha256: str | None = None
    since: datetime | None = None  # created at or after
    until: datetime | None = None  # created before
    retriable: bool = False  # errors whose upload is kept; not for use with other filters
    uploader_id: str | None = None
    decider_id: str | None = None  # of a key that has decided the record, now or earlier


@dataclass(frozen=True)
class Cursor:
    """A record's position in the listing. It stays valid when that record is erased."""

    seq: int
    created_at: datetime


def find_records(
    connection: Connection, filters: Filters, limit: int, after: Cursor | None = None
) -> list[Record]:
    """Return the first `limit` records that match `filters`, starting past the cursor `after`."""
    # A time range leads unless another filter is more selective. Its order may differ from `seq`'s.
    has_identifier = any((filters.external_id, filters.sha256, filters.uploader_id))
    is_selective = has_identifier or filters.status in ("queued", "running")
    is_by_time = bool(filters.since or filters.until) and not (is_selective or filters.decider_id)
    order = (_image.created_at.desc(), _image.seq.desc()) if is_by_time else (_image.seq.desc(),)
    bounds = _build_bounds(filters, after, is_by_time)
    scans = _build_scans(filters)
    if filters.decider_id and is_selective:
        is_of_image = changes.c.image_seq == _image.seq
        bounds.append(exists().where(is_of_image, match_decision(filters.decider_id)))
    elif filters.decider_id:
        scans = [_scan_by_decider(filters.decider_id, filters, after)]
    scans = [scan.where(*bounds).order_by(*order).limit(limit) for scan in scans]
    if not scans:
        return []
    seqs = union_all(*(select(scan.subquery()) for scan in scans))
    query = select(images).where(_image.seq.in_(seqs)).order_by(*order).limit(limit)
    return [Record.from_row(row) for row in connection.execute(query)]


def iter_newest_first(
    database: Database, query: Select[*tuple[Any, ...]], before_seq: int = 0
) -> Iterator[Row[*tuple[Any, ...]]]:
    """Yield the rows of `query`, which must select `seq`, below `before_seq` unless that is 0.

    They are read in pages, so memory use is constant and no transaction stays open.
    """
    query = query.order_by(_image.seq.desc()).limit(PAGE_SIZE)
    while True:
        page_query = query.where(_image.seq < before_seq) if before_seq else query
        with database.read() as connection:
            rows = connection.execute(page_query).all()
        yield from rows
        if len(rows) < PAGE_SIZE:
            return
        before_seq = rows[-1].seq


def _build_bounds(
    filters: Filters, after: Cursor | None, is_by_time: bool
) -> list[ColumnElement[bool]]:
    """Return the conditions for the time range of `filters` and the cursor `after`."""
    bounds = [_image.created_at >= filters.since] if filters.since else []
    if after and is_by_time and not (filters.until and filters.until <= after.created_at):
        # These replace `until`: SQLite seeks to one upper bound, and may choose the looser.
        is_earlier = (_image.created_at < after.created_at) | (_image.seq < after.seq)
        return [*bounds, _image.created_at <= after.created_at, is_earlier]
    if filters.until:
        bounds.append(_image.created_at < filters.until)
    if after and not is_by_time:
        bounds.append(_image.seq < after.seq)
    return bounds


def _build_scans(filters: Filters) -> list[Select[Any]]:
    """Return queries whose union matches `filters`. One index yields each one's rows in order."""
    if filters.retriable:
        return [_scan_index(_image.outcome, "error").where(_image.retry_until > NOW)]
    if filters.external_id or filters.sha256:
        return [_scan_by_identifier(filters)]
    if filters.outcomes and filters.status in ("queued", "running"):
        return []
    if filters.uploader_id:
        return _scan_by_uploader(filters)
    if filters.status == "running":
        return [select(_image.seq).where(text(RUNNING))]
    if filters.status == "queued":
        scans = [_scan_index(_image.lane, lane) for lane in LANES]
        return [scan.where(text(state)) for state in QUEUED_STATES for scan in scans]
    if filters.outcomes or filters.status:
        outcomes = sorted(set(filters.outcomes or OUTCOMES))
        return [_scan_index(_image.outcome, outcome) for outcome in outcomes]
    return [select(_image.seq)]


def _scan_by_identifier(filters: Filters) -> Select[Any]:
    # Few records share an identifier, so the other filters need no index. Concatenating '' to a
    # column prevents the planner from preferring that column's index.
    conditions = []
    if filters.status:
        conditions.append(_image.status + "" == filters.status)
    if filters.outcomes:
        conditions.append((_image.outcome + "").in_(filters.outcomes))
    if filters.uploader_id:
        conditions.append(_image.uploader_id + "" == filters.uploader_id)
    if not filters.external_id:
        return _scan_index(_image.sha256, filters.sha256).where(*conditions)
    if filters.sha256:
        conditions.append(_image.sha256 + "" == filters.sha256)
    return _scan_index(_image.external_id, filters.external_id).where(*conditions)


def _scan_by_uploader(filters: Filters) -> list[Select[Any]]:
    scan = _scan_index(_image.uploader_id, filters.uploader_id)
    if filters.status in ("queued", "running"):
        return [scan.where(_image.outcome.is_(None), _image.status + "" == filters.status)]
    if filters.outcomes or filters.status:
        return [scan.where(_image.outcome == x) for x in sorted(set(filters.outcomes or OUTCOMES))]
    return [scan]


def _scan_by_decider(decider_id: str, filters: Filters, after: Cursor | None) -> Select[Any]:
    """Return a query that follows the index of a key's decisions, with one row for each image."""
    other = changes.alias()
    is_later = (other.c.image_seq == changes.c.image_seq) & (other.c.seq > changes.c.seq)
    scan = select(_image.seq).join(changes).where(match_decision(decider_id))
    scan = scan.where(~exists().where(is_later, match_decision(decider_id, other)))
    if after:
        scan = scan.where(changes.c.image_seq < after.seq)
    if filters.outcomes or filters.status:  # the status is "done"
        scan = scan.where((_image.outcome + "").in_(filters.outcomes or OUTCOMES))
    return scan.order_by(changes.c.actor_id.desc(), changes.c.image_seq.desc())


def _scan_index(column: Column[Any], value: object) -> Select[Any]:
    """Return a query for `column = value` that uses an index whose first column is `column`."""
    return select(_image.seq).where(match_indexed(column, value)).order_by(column.desc())
