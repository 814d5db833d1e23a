"""Counters of the changes to models, policies and lists, so that one query detects any change."""

from collections import Counter
from typing import Literal

from sqlalchemy import Connection, select

from figleaf.database.connection import build_upsert
from figleaf.database.tables import version_counters

# "lists" counts added list entries and changed holds; "removals" counts deleted list entries.
type Subject = Literal["models", "policies", "lists", "removals"]

_SELECT_VERSIONS = select(version_counters)


def get_versions(connection: Connection) -> Counter[Subject]:
    return Counter({row.subject: row.number for row in connection.execute(_SELECT_VERSIONS)})


def increment_version(connection: Connection, subject: Subject) -> None:
    """Increment the version of `subject`.

    Call it before the change: its row lock blocks other changes of `subject` until the commit.
    """
    statement = build_upsert(connection, version_counters).values(subject=subject, number=1)
    increment = {"number": version_counters.c.number + 1}
    connection.execute(statement.on_conflict_do_update(index_elements=["subject"], set_=increment))
