"""Queries for the images whose file came with a complaint, and waits to be turned into previews."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, exists, insert, select, update

from figleaf.database.clock import NOW, from_now
from figleaf.database.complaints import has_open_complaint
from figleaf.database.connection import build_upsert
from figleaf.database.records import Record
from figleaf.database.tables import images, preview_jobs, previews

_columns = preview_jobs.c
_DUE = select(_columns.image_seq, _columns.attempts).where(_columns.due_at <= NOW)
_HAS_DUE = select(_DUE.exists())


def is_pending(connection: Connection, seq: int) -> bool:
    return bool(connection.scalar(select(exists().where(_columns.image_seq == seq))))


def needs_file(connection: Connection, seq: int) -> bool:
    """Return whether the image `seq` has neither previews nor a job that makes them."""
    has_previews = connection.scalar(select(exists().where(previews.c.image_seq == seq)))
    return not (has_previews or is_pending(connection, seq))


def add_job(connection: Connection, seq: int) -> None:
    statement = build_upsert(connection, preview_jobs).values(image_seq=seq)
    connection.execute(statement.on_conflict_do_nothing())


def has_due_job(connection: Connection) -> bool:
    return bool(connection.scalar(_HAS_DUE))


def claim_job(connection: Connection, seconds: float) -> tuple[Record, int] | None:
    """Hide the oldest due job for `seconds`. Return its record and its earlier attempts."""
    query = _DUE.order_by(_columns.due_at).limit(1).with_for_update(skip_locked=True)
    if (job := connection.execute(query).first()) is None:
        return None
    statement = update(preview_jobs).filter_by(image_seq=job.image_seq)
    connection.execute(statement.values(attempts=job.attempts + 1, due_at=from_now(seconds)))
    row = connection.execute(select(images).filter_by(seq=job.image_seq)).one()
    return Record.from_row(row), job.attempts


def finish_job(connection: Connection, seq: int, jpegs: Mapping[str, bytes]) -> None:
    """Delete the job of the image `seq`, and store `jpegs`, by view label, if it keeps previews."""
    query = select(images.c.outcome, images.c.held, has_open_complaint(images.c.seq))
    row = connection.execute(query.where(images.c.seq == seq).with_for_update()).first()
    connection.execute(delete(preview_jobs).filter_by(image_seq=seq))
    if row is None or not jpegs or not needs_file(connection, seq):
        return
    outcome, is_held, has_case = row
    if has_case or outcome != "allow":
        finalized_at = None if has_case or is_held or outcome == "review" else NOW
        statement = insert(previews).values(image_seq=seq, finalized_at=finalized_at)
        connection.execute(statement, [{"view": x, "content": jpegs[x]} for x in jpegs])
