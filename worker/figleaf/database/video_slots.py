"""Keeps one worker process free of videos, so that a photo never waits for one."""

from sqlalchemy import Connection, func, select, text

from figleaf.database.clock import NOW
from figleaf.database.tables import RUNNING, images
from figleaf.database.workers import summarize_workers

_LOCK = text(f"SELECT pg_advisory_xact_lock({0xF161EAF7})")
# The process that holds an expired lease is dead.
_RUNNING_COUNT = select(func.count()).where(
    text(RUNNING), images.c.has_video, images.c.due_at > NOW
)


def has_video_slot(connection: Connection, *, for_claim: bool = False) -> bool:
    """Return whether another video may start. With `for_claim`, this holds until the commit."""
    if for_claim and connection.dialect.name == "postgresql":
        connection.execute(_LOCK)  # SQLite already serializes writers
    slot_count = max(summarize_workers(connection).ready_count - 1, 1)
    return (connection.scalar(_RUNNING_COUNT) or 0) < slot_count
