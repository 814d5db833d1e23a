"""Queries on webhook deliveries: one row for each event of an image, with its sending status.

Changes are written with their verdicts. A stored cursor turns them into deliveries afterwards,
so webhooks add no cost to moderation, and a host without the webhook setting loses none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import Connection, bindparam, select, update

from figleaf.core.cases import CaseEvent, CaseEventKind
from figleaf.database.clock import NOW, from_now
from figleaf.database.connection import build_upsert
from figleaf.database.records import Record
from figleaf.database.tables import (
    DECISION_COLUMNS,
    EventKind,
    changes,
    deliveries,
    delivery_cursor,
    images,
)

DeliveryStatus = Literal["pending", "delivered", "failed"]

RETENTION_SECONDS = 30 * 86400
EXPIRED = deliveries.c.queued_at < from_now(-RETENTION_SECONDS)

_delivery, _change = deliveries.c, changes.c
_IN_SEQS = _delivery.change.in_(bindparam("seqs", expanding=True))
_LAST_CHANGE = select(sa.func.coalesce(sa.func.max(_change.seq), 0)).scalar_subquery()
_DUE = select(_delivery.change).where(_delivery.due_at <= NOW)
_OLDEST_DUE = _DUE.order_by(_delivery.due_at, _delivery.change)
_HAS_WORK = select((delivery_cursor.c.change < _LAST_CHANGE) | _DUE.exists())

_UPDATE_PENDING = update(deliveries).where(_delivery.due_at.is_not(None))
_RECORD_ATTEMPT = _UPDATE_PENDING.where(_delivery.change == bindparam("seq")).values(
    attempts=_delivery.attempts + 1, tried_at=NOW
)
_RECORD_SUCCESS = _RECORD_ATTEMPT.values(status="delivered", due_at=None)
_CAN_RETRY = _delivery.queued_at > from_now(-bindparam("window", type_=sa.Integer))
_RECORD_FAILURE = _RECORD_ATTEMPT.values(
    status=sa.case((_CAN_RETRY, "pending"), else_="failed"),
    due_at=sa.case((_CAN_RETRY, from_now(bindparam("delay", type_=sa.Integer)))),
)


@dataclass(frozen=True)
class Message:
    """A claimed delivery, with the record to send."""

    change: int
    attempts: int  # before this one
    record: Record  # as of `change`
    created_at: datetime  # of the event, like the other fields
    kind: EventKind | CaseEventKind
    ordinal: int
    case_event: CaseEvent | None

    @property
    def id(self) -> str:
        return format_webhook_id(self.record.id, self.record.revision, self.ordinal)


@dataclass(frozen=True)
class Attempt:
    """The result of sending `message` once."""

    message: Message
    result: str
    retry_delay: float | None = None  # in seconds; None if the receiver accepted the message
    is_outage: bool = False  # the receiver is unavailable, as opposed to rejecting this record


def format_webhook_id(image_id: str, revision: int, ordinal: int) -> str:
    return f"{image_id}_{revision}_{ordinal}".removesuffix("_0")


def initialize_cursor(connection: Connection) -> None:
    """Create the cursor after the existing changes, unless an earlier run has created it."""
    statement = build_upsert(connection, delivery_cursor).values(one=1, change=_LAST_CHANGE)
    connection.execute(statement.on_conflict_do_nothing())


def has_work(connection: Connection) -> bool:
    """Return whether a delivery is due, or a change lies beyond the cursor."""
    return bool(connection.scalar(_HAS_WORK))


def create_deliveries(connection: Connection, limit: int) -> int:
    """Advance the cursor by up to `limit` changes, queueing their deliveries. Return that count."""
    cursor = connection.execute(select(delivery_cursor.c.change).with_for_update()).scalar_one()
    next_changes = select(_change.seq).where(_change.seq > cursor).order_by(_change.seq)
    if seqs := connection.scalars(next_changes.limit(limit)).all():
        # Older changes date from a period without a webhook. The lock skips one being erased.
        rows = (
            select(_change.seq, sa.literal("pending"), NOW)
            .where(_change.seq.between(seqs[0], seqs[-1]))
            .where(_change.created_at > from_now(-RETENTION_SECONDS))
            .with_for_update(read=True, key_share=True)
        )
        connection.execute(deliveries.insert().from_select(["change", "status", "due_at"], rows))
        connection.execute(update(delivery_cursor).values(change=seqs[-1]))
    return len(seqs)


def select_newest(max_age_seconds: int) -> sa.Select[Any]:
    """Return a query for the due deliveries queued within `max_age_seconds`, newest first."""
    query = _DUE.where(_delivery.queued_at > from_now(-max_age_seconds))
    return query.order_by(_delivery.queued_at.desc(), _delivery.change.desc())


def select_unattempted(max_age_seconds: int) -> sa.Select[Any]:
    """Return a query for the first attempts queued within `max_age_seconds`, oldest first."""
    query = _DUE.where(_delivery.queued_at > from_now(-max_age_seconds), _delivery.attempts == 0)
    return query.order_by(_delivery.queued_at, _delivery.change)


def claim_deliveries(
    connection: Connection, limit: int, seconds: float, query: sa.Select[Any] = _OLDEST_DUE
) -> list[Message]:
    """Return up to `limit` deliveries of `query`, and hide them from other claims for `seconds`."""
    if limit <= 0:
        return []
    seqs = connection.scalars(query.limit(limit).with_for_update(skip_locked=True)).all()
    if not seqs:
        return []
    postpone = update(deliveries).where(_IN_SEQS).values(due_at=from_now(seconds))
    connection.execute(postpone, {"seqs": seqs})
    change_columns = _change[*DECISION_COLUMNS, "revision", "created_at"]
    messages = select(
        images,
        _delivery.change,
        _delivery.attempts.label("delivery_attempts"),
        *_change["kind", "ordinal", "case_event"],
        *(column.label(f"change_{column.name}") for column in change_columns),
    ).select_from(deliveries.join(changes).join(images))
    rows = connection.execute(messages.where(_IN_SEQS).order_by(_delivery.change), {"seqs": seqs})
    return [
        Message(
            row.change,
            row.delivery_attempts,
            _build_record(row),
            row.change_created_at,
            row.kind,
            row.ordinal,
            row.case_event,
        )
        for row in rows
    ]


def _build_record(row: sa.Row[Any]) -> Record:
    """Return the record in `row` as of its change, which later revisions may have superseded."""
    current = Record.from_row(row)
    if current.status == "done" and current.revision == row.change_revision:
        return current
    return replace(
        current,
        status="done",
        revision=row.change_revision,
        **{name: getattr(row, f"change_{name}") for name in DECISION_COLUMNS},
        # An error has no findings; the current ones come from a later retry.
        findings=None if row.change_outcome == "error" else current.findings,
        updated_at=row.change_created_at,
    )


def record_attempts(
    connection: Connection,
    claimed: Sequence[Message],
    attempts: Sequence[Attempt],
    retry_window: int,
) -> None:
    """Store `attempts`, and release the messages in `claimed` that were not attempted.

    A failure is final if its delivery was queued more than `retry_window` seconds ago.
    """
    successes, failures = [], []
    for attempt in attempts:
        values = {"seq": attempt.message.change, "result": attempt.result}
        if attempt.retry_delay is None:
            successes.append(values)
        else:
            failures.append(values | {"delay": round(attempt.retry_delay), "window": retry_window})
    for statement, rows in ((_RECORD_SUCCESS, successes), (_RECORD_FAILURE, failures)):
        if rows:
            connection.execute(statement, rows)
    attempted_seqs = {attempt.message.change for attempt in attempts}
    if seqs := [message.change for message in claimed if message.change not in attempted_seqs]:
        # `queued_at` preserves their order. It lies in the future if the clock was set back.
        due_at = sa.case((_delivery.queued_at < NOW, _delivery.queued_at), else_=NOW)
        connection.execute(_UPDATE_PENDING.where(_IN_SEQS).values(due_at=due_at), {"seqs": seqs})
