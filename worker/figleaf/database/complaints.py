"""Queries for complaints: reports and appeals. An image's open complaints form its case."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Executable,
    bindparam,
    exists,
    func,
    insert,
    select,
    update,
)

from figleaf.core.cases import CaseKind, Resolution
from figleaf.database import audit
from figleaf.database.clock import NOW, from_now, get_age_seconds
from figleaf.database.tables import complaints, images


@dataclass(frozen=True)
class Complaint:
    seq: int
    id: str
    kind: CaseKind
    text: str | None  # None once it has been redacted
    reporter_id: str | None
    created_at: datetime
    resolution: Resolution | None  # None while it is open
    resolved_revision: int | None
    resolved_at: datetime | None


_columns = complaints.c
_FIELDS = [_columns[field.name] for field in fields(Complaint)]
IS_OPEN = _columns.resolved_revision.is_(None)
_HAS_COMPLAINTS = select(exists().where(_columns.image_seq == bindparam("seq")))
_IS_HELD = exists().where(images.c.seq == _columns.image_seq, images.c.held)
_REDACT = update(complaints).where(~_IS_HELD).values(text=None, reporter_id=None)


def has_open_complaint(image_seq: ColumnElement[int], *kinds: CaseKind) -> ColumnElement[bool]:
    """Return the condition that `image_seq` has an open complaint, of `kinds` if any are given."""
    condition = exists().where(_columns.image_seq == image_seq, IS_OPEN)
    return condition.where(_columns.kind.in_(kinds)) if kinds else condition


def select_decider_id(image_seq: ColumnElement[int]) -> ColumnElement[str]:
    """Return the subquery for the key whose block the open appeal of `image_seq` contests."""
    query = select(_columns.decider_id).filter_by(image_seq=image_seq, kind="appeal")
    return query.where(IS_OPEN).limit(1).scalar_subquery()


def has_complaints(connection: Connection, image_seq: int) -> bool:
    return bool(connection.scalar(_HAS_COMPLAINTS, {"seq": image_seq}))


def has_appeal(connection: Connection, image_seq: int) -> bool:
    """Return whether the image `image_seq` has an open appeal."""
    return "appeal" in count_open(connection, [image_seq]).get(image_seq, {})


def insert_complaint(connection: Connection, image_seq: int, **values: Any) -> Complaint:
    statement = insert(complaints).values(image_seq=image_seq, id=secrets.token_hex(16), **values)
    return Complaint(*connection.execute(statement.returning(*_FIELDS)).one())


def list_complaints(
    connection: Connection,
    image_seq: int,
    kind: CaseKind,
    limit: int,
    before: int = 0,
    **values: Any,
) -> list[Complaint]:
    """Return up to `limit` complaints whose columns equal `values`, newest first.

    `before` is the `seq` at which the previous page ended.
    """
    query = select(*_FIELDS).filter_by(image_seq=image_seq, kind=kind, **values)
    query = query.where(_columns.seq < before) if before else query
    return _fetch_complaints(connection, query.order_by(_columns.seq.desc()).limit(limit))[::-1]


def count_open(connection: Connection, seqs: Sequence[int]) -> dict[int, dict[CaseKind, int]]:
    """Return the number of open complaints by kind, for each image in `seqs` that has any."""
    group = _columns.image_seq, _columns.kind
    query = select(*group, func.count()).where(_columns.image_seq.in_(seqs), IS_OPEN)
    counts: dict[int, dict[CaseKind, int]] = {}
    for image_seq, kind, count in connection.execute(query.group_by(*group)):
        counts.setdefault(image_seq, {})[kind] = count
    return counts


def summarize_open(connection: Connection, kind: CaseKind) -> tuple[int, float]:
    """Return the number of open complaints of `kind`, and the age of the oldest in seconds."""
    query = select(NOW, _columns.created_at).where(_columns.kind == kind, IS_OPEN)
    count = connection.scalar(select(func.count()).select_from(query.subquery())) or 0
    return count, get_age_seconds(connection, query.order_by(_columns.created_at).limit(1))


def resolve_complaints(
    connection: Connection, image_seq: int, kind: CaseKind, revision: int, resolution: Resolution
) -> list[Complaint]:
    """Mark the open complaints of `kind` as resolved by `revision`, and return them."""
    statement = update(complaints).filter_by(image_seq=image_seq, kind=kind).where(IS_OPEN)
    statement = statement.values(resolution=resolution, resolved_revision=revision, resolved_at=NOW)
    return _fetch_complaints(connection, statement.returning(*_FIELDS))


def reopen_complaints(
    connection: Connection, image_seq: int, kind: CaseKind, revision: int
) -> list[Complaint]:
    """Reopen the complaints of `kind` that `revision` resolved, and return them as they were."""
    values = {"image_seq": image_seq, "kind": kind, "resolved_revision": revision}
    if resolved := _fetch_complaints(connection, select(*_FIELDS).filter_by(**values)):
        statement = update(complaints).filter_by(**values)
        connection.execute(
            statement.values(resolution=None, resolved_revision=None, resolved_at=None)
        )
    return resolved


def list_reversals(
    connection: Connection, seqs: Sequence[int], max_age_seconds: float
) -> list[tuple[int, int]]:
    """Return (`image_seq`, `resolved_revision`) of the recently reversed appeals of `seqs`."""
    query = select(_columns.image_seq, _columns.resolved_revision).filter_by(resolution="reversed")
    is_recent = _columns.resolved_at > from_now(-max_age_seconds)
    rows = connection.execute(query.where(_columns.image_seq.in_(seqs), is_recent))
    return [(seq, revision) for seq, revision in rows]


def redact_resolved(connection: Connection, min_age_seconds: float) -> int:
    """Erase the text and reporter of complaints resolved that long ago, and return their count."""
    is_expired = _columns.resolved_at < from_now(-min_age_seconds)
    return connection.execute(_REDACT.where(_columns.text.is_not(None), is_expired)).rowcount


def redact_reporter(connection: Connection, reporter_id: str) -> list[str]:
    """Erase `reporter_id` and the text from that user's reports. Open ones stay open.

    Return the ids of the held images, whose reports are kept.
    """
    is_own = _columns.reporter_id == reporter_id
    if row_count := connection.execute(_REDACT.where(is_own)).rowcount:
        audit.add_entry(connection, "uploader.erase", redacted_reports=row_count)
    return list(connection.scalars(select(images.c.id).join(complaints).where(is_own).distinct()))


def _fetch_complaints(connection: Connection, statement: Executable) -> list[Complaint]:
    """Return the complaints that `statement` yields, oldest first."""
    return [Complaint(*row) for row in sorted(connection.execute(statement))]
