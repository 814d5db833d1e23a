"""Reschedule the retries that were scheduled before the database's clock was set back."""

import logging
from datetime import UTC, datetime, timedelta

from sqlalchemy import func, select, update

from figleaf.database import jobs
from figleaf.database.clock import NOW
from figleaf.database.connection import Database
from figleaf.database.tables import deliveries, images

TOLERANCE = timedelta(seconds=2)

log = logging.getLogger(__name__)

_TIME_COLUMNS = images.c.created_at, deliveries.c.queued_at
_TIMES = select(NOW, *(select(func.max(column)).scalar_subquery() for column in _TIME_COLUMNS))
_RESCHEDULE_DELIVERIES = update(deliveries).where(deliveries.c.due_at > NOW).values(due_at=NOW)


class ClockMonitor:
    """Detects a backward step of the database's clock."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._previous_time = datetime.min.replace(tzinfo=UTC)
        self._handled_time: datetime | None = None

    def check_clock(self) -> None:
        """Make every waiting retry due after a step, since a row does not record its delay."""
        with self._database.read() as connection:
            now, *stored_times = connection.execute(_TIMES).one()
        # A timestamp in the future reveals a step that occurred while no worker ran.
        newest_time = max(filter(None, stored_times), default=now)
        has_future_row = newest_time > now + TOLERANCE and newest_time != self._handled_time
        if has_future_row or self._previous_time > now + TOLERANCE:
            with self._database.write() as connection:
                jobs.reset_deferrals(connection)
                connection.execute(_RESCHEDULE_DELIVERIES)
            self._handled_time = newest_time
            log.warning("the database's clock was set back; waiting retries are due now")
        self._previous_time = now
