"""Moderates a record again, when a backfill repeats its request after a model or policy change."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, select

from figleaf.core.decision import COPY_OF_HELD, LIST_ENTRY_REMOVED
from figleaf.database import jobs, policies, standing_decisions, tables
from figleaf.database.complaints import has_open_complaint
from figleaf.database.connection import Database
from figleaf.database.tables import REASONS_TEXT, images
from figleaf.registry import catalog

# A requeued record has no outcome, and takes no report or decision. So records are requeued only
# while the backfill lane is shorter than this, which bounds their number and their wait.
MAX_BACKLOG = 5_000

# A moderator's decision stands, and an open case is about to get one. So is a record with either
# reason, which a new verdict would lack.
_IS_REPLACEABLE = (
    (images.c.status == "done")
    & ~images.c.by_moderator
    & ~images.c.held
    & ~has_open_complaint(images.c.seq)
    & ~REASONS_TEXT.contains(f'"{COPY_OF_HELD}"')
    & ~REASONS_TEXT.contains(f'"{LIST_ENTRY_REMOVED}"')
)
# The new verdict inserts these again.
_VERDICT_TABLES = (
    tables.review_queue,
    tables.review_actions,
    tables.previews,
    tables.skin_maps,
    tables.embeddings,
)


def find_outdated(database: Database, rows: Sequence[Row[Any]]) -> set[str]:
    """Return the ids of those `rows` that the active models and policies have not analyzed."""
    if not (rows := [row for row in rows if row.findings]):
        return set()
    model_ids = catalog.get_active_ids(database)
    with database.read() as connection:
        latest_ids = {x.id for x in policies.get_latest_policies(connection).values()}
        seqs = [
            row.seq
            for row in rows
            if row.findings.models != model_ids
            or row.policy_id not in latest_ids
            or row.decoder_version is None  # see `jobs.replace_findings`
        ]
        query = select(images.c.id).where(images.c.seq.in_(seqs), _IS_REPLACEABLE)
        return set(connection.scalars(query)) if seqs else set()


def requeue_records(connection: Connection, urls: dict[str, str | None]) -> None:
    """Queue the records in `urls`, by id, as a backfill. One without a URL has its file stored."""
    standing_decisions.lock_decisions(connection, shared=True)
    query = select(images.c.seq, images.c.id).where(images.c.id.in_(urls), _IS_REPLACEABLE)
    ids_by_seq = dict(connection.execute(query.order_by(images.c.seq).with_for_update()).all())
    for table in _VERDICT_TABLES:
        connection.execute(delete(table).where(table.c.image_seq.in_(ids_by_seq)))
    jobs.restart_jobs(connection, {seq: urls[image_id] for seq, image_id in ids_by_seq.items()})
