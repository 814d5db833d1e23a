"""Queries on the installed models."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from sqlalchemy import Connection, delete, select, text, update

from figleaf.core.manifest import ModelEntry
from figleaf.database import version_counters
from figleaf.database.connection import Database
from figleaf.database.tables import models

_ALL = select(*models.c["manifest", "files", "active"]).order_by(models.c.added_at, models.c.id)
_ACTIVE = _ALL.where(models.c.active)


def list_models(connection: Connection, *, active_only: bool = False) -> list[ModelEntry]:
    """Return the installed models, oldest first."""
    rows = connection.execute(_ACTIVE if active_only else _ALL)
    return [ModelEntry(**x.manifest | {"files": x.files, "is_active": x.active}) for x in rows]


@contextmanager
def lock_models(database: Database) -> Iterator[Connection]:
    """Open a transaction that excludes other writers of the models table, but not readers."""
    with database.write() as connection:
        if not database.is_sqlite:
            connection.execute(text("LOCK TABLE models IN EXCLUSIVE MODE"))
        yield connection


def insert_model(connection: Connection, entry: ModelEntry) -> None:
    """Store `entry` as the newest model, inactive, replacing any row with the same id."""
    delete_model(connection, entry.id)
    row = {"id": entry.id, "kind": entry.kind, "name": entry.name, "files": entry.files}
    manifest = entry.model_dump(exclude_unset=True)
    connection.execute(models.insert().values(**row, manifest=manifest, active=False))


def set_active_models(connection: Connection, ids: Collection[str]) -> None:
    """Activate the models in `ids`, and deactivate all others."""
    version_counters.increment_version(connection, "models")
    connection.execute(update(models).values(active=models.c.id.in_(ids)))


def delete_model(connection: Connection, model_id: str) -> None:
    connection.execute(delete(models).where(models.c.id == model_id))
