"""Queries for `figleaf reevaluate`: the records that it reads, and its checkpoint."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, Text, cast, delete, exists, func, insert, null, select

from figleaf.database.connection import Database
from figleaf.database.search import iter_newest_first
from figleaf.database.tables import embeddings, images, reevaluations, standing_decisions

type Candidate = Row[*tuple[Any, ...]]

_image = images.c
_COLUMNS = (
    *_image["seq", "id", "sha256", "outcome", "pdq", "policy", "policy_id"],
    *_image["caption", "uploader_id", "created_at"],
    cast(_image.findings, Text).label("findings_json"),
    exists().where(standing_decisions.c.sha256 == _image.sha256).label("has_decided_copy"),
)


def iter_candidates(
    database: Database, embedding_name: str | None, since: datetime | None, before_seq: int
) -> Iterator[Candidate]:
    """Yield the records with an automatic outcome that were created from `since` on, newest first.

    Each has the `embeddings` by the model `embedding_name`, or None.
    """
    is_own = (embeddings.c.image_seq == _image.seq) & (embeddings.c.model == embedding_name)
    content = select(embeddings.c.content).where(is_own).scalar_subquery()
    query = select(*_COLUMNS, (content if embedding_name else null()).label("embeddings"))
    query = query.where(_image.status == "done", ~_image.held, ~_image.by_moderator)
    if since:
        # With this bound, the last page does not scan all older records.
        with database.read() as connection:
            first_seq = connection.scalar(
                select(func.min(_image.seq)).where(_image.created_at >= since)
            )
        if first_seq is None:
            return
        query = query.where(_image.seq >= first_seq, _image.created_at >= since)
    yield from iter_newest_first(database, query, before_seq)


def get_checkpoint(connection: Connection, inputs: str) -> int:
    """Return the `before_seq` of the interrupted run with the same `inputs`, or else 0."""
    return connection.scalar(select(reevaluations.c.before_seq).filter_by(inputs=inputs)) or 0


def set_checkpoint(connection: Connection, inputs: str, before_seq: int | None) -> None:
    """Replace every checkpoint with `before_seq`, or with none after a complete run."""
    connection.execute(delete(reevaluations))
    if before_seq:
        connection.execute(insert(reevaluations), {"inputs": inputs, "before_seq": before_seq})
