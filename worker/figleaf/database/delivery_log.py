"""Queries with which an operator lists, counts and resends webhook deliveries."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, func, select, update

from figleaf.core.policy import Outcome
from figleaf.database import audit
from figleaf.database.clock import NOW, get_age_seconds
from figleaf.database.connection import BATCH_SIZE, Database
from figleaf.database.deliveries import DeliveryStatus, format_webhook_id
from figleaf.database.tables import changes, deliveries, images, match_indexed

_delivery, _change = deliveries.c, changes.c


@dataclass(frozen=True)
class Delivery:
    """A delivery's status, and the `result` of its last attempt."""

    change: int
    image_id: str
    revision: int
    outcome: Outcome
    status: DeliveryStatus
    attempts: int
    result: str | None
    tried_at: datetime | None
    due_at: datetime | None
    ordinal: int

    @property
    def id(self) -> str:
        return format_webhook_id(self.image_id, self.revision, self.ordinal)


@dataclass(frozen=True)
class DeliverySummary:
    pending: int
    failed: int
    oldest_age_seconds: float  # of the pending deliveries


def list_deliveries(
    connection: Connection,
    limit: int,
    *,
    status: DeliveryStatus | None = None,
    image_id: str | None = None,
    before: int = 0,
) -> list[Delivery]:
    """Return up to `limit` matching deliveries, newest first, from below the change `before`."""
    query: Select[*tuple[Any, ...]] = select(
        _delivery.change,
        images.c.id,
        _change.revision,
        _change.outcome,
        _delivery.status,
        _delivery.attempts,
        _delivery.result,
        _delivery.tried_at,
        _delivery.due_at,
        _change.ordinal,
    ).select_from(deliveries.join(changes).join(images))
    if status is not None:
        query = query.where(match_indexed(_delivery.status, status))
        query = query.order_by(_delivery.status.desc())
    if image_id is not None:
        query = query.where(images.c.id == image_id)
    if before:
        query = query.where(_delivery.change < before)
    rows = connection.execute(query.order_by(_delivery.change.desc()).limit(limit))
    return [Delivery(*row) for row in rows]


def summarize_deliveries(connection: Connection) -> DeliverySummary:
    pending, failed = (
        connection.execute(select(func.count()).where(_delivery.status == status)).scalar_one()
        for status in ("pending", "failed")
    )
    query = select(NOW, _delivery.queued_at).where(match_indexed(_delivery.status, "pending"))
    oldest = query.order_by(_delivery.status, _delivery.change).limit(1)
    return DeliverySummary(pending, failed, get_age_seconds(connection, oldest))


def resend_delivery(database: Database, delivery_id: str) -> bool:
    """Queue `delivery_id` now, with a new retry window. Return False if it does not exist."""
    match = re.fullmatch(r"([^\W_]+)_([0-9]{1,9})(?:_([0-9]{1,9}))?", delivery_id)
    if match is None:
        return False
    image_changes = select(_change.seq).join(images).where(images.c.id == match[1])
    change = image_changes.where(
        _change.revision == int(match[2]), _change.ordinal == int(match[3] or 0)
    )
    return _requeue_deliveries(database, _delivery.change.in_(change), delivery_id) > 0


def resend_failed_deliveries(database: Database) -> int:
    """Queue all failed deliveries again, one batch per transaction, and return their count."""
    batch = select(_delivery.change).where(_delivery.status == "failed").limit(BATCH_SIZE)
    total = 0
    while row_count := _requeue_deliveries(database, _delivery.change.in_(batch.correlate(None))):
        total += row_count
    return total


def _requeue_deliveries(
    database: Database, condition: ColumnElement[bool], subject: str = ""
) -> int:
    statement = update(deliveries).values(status="pending", attempts=0, due_at=NOW, queued_at=NOW)
    with database.write() as connection:
        if row_count := connection.execute(statement.where(condition)).rowcount:
            audit.add_entry(connection, "webhook.resend", subject, deliveries=row_count)
    return row_count
