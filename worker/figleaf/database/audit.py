"""The audit trail of erasures and administrative changes.

The function that makes a change calls `add_entry` in the same transaction. The actor is a context
variable, which the API sets when it authenticates a request, so no way in can omit it. An entry
outlives every erasure, so it must hold no secret and no text from a platform or its users.
"""

import os
import pwd
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

from pydantic import JsonValue
from sqlalchemy import Connection, insert, select, update

from figleaf.core.errors import FigleafError
from figleaf.database.clock import NOW
from figleaf.database.connection import BATCH_SIZE, Database
from figleaf.database.tables import audit_entries
from figleaf.runtime.terminal import escape_text

Action = Literal[
    "record.erase",
    "record.expire",
    "uploader.erase",
    "hold.start",
    "hold.release",
    "key.create",
    "key.revoke",
    "policy.apply",
    "policy.remove",
    "model.install",
    "model.activate",
    "model.remove",
    "category.add",
    "category.retrain",
    "category.remove",
    "list.add",
    "list.remove",
    "webhook.resend",
]
ACTIONS: tuple[Action, ...] = get_args(Action)
ACTION_GROUPS = tuple(dict.fromkeys(action.partition(".")[0] for action in ACTIONS))

_columns = audit_entries.c


@dataclass(frozen=True)
class Actor:
    """Who makes a change. A `name` may be reused, and an `id` is not."""

    id: str
    name: str


@dataclass(frozen=True)
class AuditEntry:
    seq: int
    created_at: datetime
    action: Action
    subject: str
    actor: str
    actor_id: str
    details: dict[str, JsonValue]

    def format_details(self) -> str:
        """Return `details` as one line of printable text."""
        values = {
            name: ", ".join(map(str, value)) if isinstance(value, list) else value
            for name, value in self.details.items()
        }
        return escape_text("; ".join(f"{name}: {value}" for name, value in values.items()))


@dataclass(frozen=True)
class AuditFilters:
    action: str | None = None  # one of `ACTIONS` or `ACTION_GROUPS`
    actor: str | None = None  # an actor's id, or a name for all who have had it
    subject: str | None = None
    since: datetime | None = None  # at or after
    until: datetime | None = None  # before


SWEEPER = Actor("system", "sweeper")
_current_actor = ContextVar[Actor | None]("actor", default=None)


@contextmanager
def act_as(actor: Actor) -> Iterator[None]:
    """Attribute the changes that this context makes within the block to `actor`."""
    token = _current_actor.set(actor)
    try:
        yield
    finally:
        _current_actor.reset(token)


def get_actor() -> Actor:
    """Return the actor of `act_as`, or else the operating-system user of this process."""
    if actor := _current_actor.get():
        return actor
    user_id = os.getuid()
    try:
        name = pwd.getpwuid(user_id).pw_name  # unlike $USER, the caller cannot choose it
    except KeyError:  # a container may run under an id that has no account
        name = str(user_id)
    return Actor(escape_text(f"user:{user_id}@{socket.gethostname()}"), escape_text(name))


def add_entry(
    connection: Connection, action: Action, subject: str = "", **details: JsonValue
) -> None:
    """Record `action` on `subject` by the current actor, in the transaction of `connection`."""
    add_entries(connection, action, [subject], **details)


def add_entries(
    connection: Connection, action: Action, subjects: Sequence[str], **details: JsonValue
) -> None:
    """Call `add_entry` for each of `subjects`, in one statement."""
    actor = get_actor()
    row = {"action": action, "actor": actor.name, "actor_id": actor.id, "details": details}
    connection.execute(insert(audit_entries), [row | {"subject": each} for each in subjects])


def count_expired_records(connection: Connection, record_count: int) -> None:
    """Add `record_count` to today's "record.expire" entry. Retention runs every minute."""
    query = select(NOW, *_columns["seq", "created_at", "details"])
    query = query.where(_columns.action == "record.expire").order_by(_columns.seq.desc())
    row = connection.execute(query.limit(1).with_for_update()).first()
    if row and row.created_at.date() == row[0].date():
        details = {"records": row.details["records"] + record_count}
        connection.execute(
            update(audit_entries).where(_columns.seq == row.seq), {"details": details}
        )
    else:
        with act_as(SWEEPER):
            add_entry(connection, "record.expire", records=record_count)


def list_entries(
    connection: Connection, filters: AuditFilters, limit: int, before_seq: int = 0
) -> list[AuditEntry]:
    """Return up to `limit` entries that match `filters`, newest first, from below `before_seq`."""
    query = select(audit_entries).order_by(_columns.seq.desc()).limit(limit)
    if filters.action:
        query = query.where(_columns.action.in_(expand_action(filters.action)))
    if filters.actor:
        query = query.where(
            (_columns.actor_id == filters.actor) | (_columns.actor == filters.actor)
        )
    if filters.subject:
        query = query.where(_columns.subject == filters.subject)
    if filters.since:
        query = query.where(_columns.created_at >= filters.since)
    if filters.until:
        query = query.where(_columns.created_at < filters.until)
    if before_seq:
        query = query.where(_columns.seq < before_seq)
    return [AuditEntry(**row._asdict()) for row in connection.execute(query)]


def iter_entries(
    database: Database, filters: AuditFilters, before_seq: int = 0
) -> Iterator[AuditEntry]:
    """Yield all that `list_entries` would return, in pages, so that memory use is constant."""
    while True:
        with database.read() as connection:
            entries = list_entries(connection, filters, BATCH_SIZE, before_seq)
        yield from entries
        if len(entries) < BATCH_SIZE:
            return
        before_seq = entries[-1].seq


def expand_action(name: str) -> list[Action]:
    """Return the action or the group of actions `name`. Raises `FigleafError` if it is neither."""
    if actions := [action for action in ACTIONS if name in (action, action.partition(".")[0])]:
        return actions
    raise FigleafError(f"there is no action {name[:80]!r}; there are {', '.join(ACTIONS)}")
