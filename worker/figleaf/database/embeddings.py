"""The stored embeddings of images. They are deleted with their record."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, select

from figleaf.database import bulk
from figleaf.database.connection import Database
from figleaf.database.jobs import LockedResult
from figleaf.database.search import iter_newest_first
from figleaf.database.tables import embeddings, images


def insert_embeddings(connection: Connection, results: Sequence[LockedResult]) -> None:
    """Insert the embeddings of those of `results` that have any."""
    rows = [
        {"image_seq": result.job.seq, **vars(analysis.embeddings)}
        for result in results
        if (analysis := result.verdict.analysis) and analysis.embeddings
    ]
    bulk.insert_rows(connection, embeddings, rows)


def iter_recent(
    database: Database, model: str, limit: int, *conditions: ColumnElement[bool]
) -> Iterator[Row[*tuple[Any, ...]]]:
    """Yield the newest `limit` images that `model` embedded and that match `conditions`.

    Held images are omitted, since nothing but an admin's review may use them.
    """
    columns = images.c["seq", "id", "external_id", "outcome", "sha256"]
    query = select(*columns, embeddings.c.content).join(embeddings)
    query = query.where(embeddings.c.model == model, ~images.c.held, *conditions)
    return islice(iter_newest_first(database, query), limit)


def get_contents(connection: Connection, model: str, ids: Iterable[str]) -> dict[str, bytes]:
    """Return the embeddings by `model` of the images `ids`, by id, omitting held images."""
    query = select(images.c.id, embeddings.c.content).join(embeddings)
    query = query.where(embeddings.c.model == model, ~images.c.held, images.c.id.in_(list(ids)))
    return dict(connection.execute(query).all())
