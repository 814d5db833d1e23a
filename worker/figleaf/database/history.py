"""The history of each image: its automatic verdicts and moderators' decisions, as typed events.

The `changes` table is the change feed, and the source of webhooks. It also has
the events of cases, which change no outcome, and which a `History` and the feed omit.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from sqlalchemy import (
    ColumnElement,
    Connection,
    FromClause,
    Row,
    bindparam,
    exists,
    func,
    select,
    text,
)

from figleaf.core.cases import CaseEvent, CaseEventKind
from figleaf.core.decision import LIST_ENTRY_REMOVED, Decision
from figleaf.core.findings import Reason
from figleaf.core.policy import FLAGGED, Outcome
from figleaf.core.verdict import ACTION_CODES
from figleaf.database import bulk, event_counts
from figleaf.database.tables import IS_REVISION, EventKind, changes, images, match_indexed

AUTOMATIC_KINDS = "verdict", "copy"

_LOCK_CHANGES = text(f"SELECT pg_advisory_xact_lock({0xF161EAF1})")
_SELECT_HISTORIES = (
    select(changes)
    .where(changes.c.image_seq.in_(bindparam("seqs", expanding=True)), IS_REVISION)
    .order_by(changes.c.image_seq, changes.c.revision)
)
_FEED_PAGE = (
    select(changes)
    .where(changes.c.seq > bindparam("after"), IS_REVISION)
    .order_by(changes.c.seq)
    .limit(bindparam("limit"))
    .subquery()
)
_SELECT_FEED = (
    select(_FEED_PAGE, *images.c["id", "external_id", "sha256"])
    .join(images, images.c.seq == _FEED_PAGE.c.image_seq)
    .order_by(_FEED_PAGE.c.seq)
)


@dataclass(frozen=True)
class Change:
    """An event to be recorded."""

    image_seq: int
    revision: int
    decision: Decision
    actor: str | None = None
    kind: EventKind | CaseEventKind = "verdict"
    actor_id: str | None = None
    note: str | None = None
    ordinal: int = 0  # these two are for a `CaseEventKind`
    case_event: CaseEvent | None = None


@dataclass(frozen=True)
class Event:
    """A recorded change of an image's outcome."""

    revision: int
    outcome: Outcome
    reasons: tuple[Reason, ...]
    decided_by: str | None  # the name of the actor's key; None for an automatic verdict
    changed_at: datetime
    kind: EventKind
    rule: str | None = None
    by_moderator: bool = False
    actor_id: str | None = None
    note: str | None = None

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        values = row.revision, row.outcome, row.reasons, row.actor, row.created_at, row.kind
        return cls(*values, row.rule, row.by_moderator, row.actor_id, row.note)


@dataclass(frozen=True)
class FeedEntry:
    """An event, with its position in the feed and the identifiers of its image."""

    seq: int
    id: str
    external_id: str | None
    sha256: str | None
    event: Event


@dataclass(frozen=True)
class History:
    events: tuple[Event, ...] = ()  # oldest first

    @property
    def last_verdict(self) -> Event | None:
        """The latest automatic verdict. An error that was retried has several."""
        return next((event for event in reversed(self.events) if event.kind == "verdict"), None)

    @property
    def last_automatic(self) -> Event | None:
        """`last_verdict`, or a later one from the update of a copy. A hold or release is none."""
        for event in reversed(self.events):
            is_hold = any(reason.code in ACTION_CODES for reason in event.reasons)
            if event.kind in AUTOMATIC_KINDS and not is_hold:
                return event
        return None

    @property
    def flagging_reasons(self) -> tuple[Reason, ...]:
        """The grounds of `last_automatic`, if it is flagged, for a notice to the uploader."""
        event = self.last_automatic
        reasons = event.reasons if event and event.outcome in FLAGGED else ()
        return tuple(reason for reason in reasons if reason.code != LIST_ENTRY_REMOVED)

    @property
    def last_decision(self) -> Event | None:
        """The event in effect, if it is a moderator's action on this very record."""
        events = self.effective_events
        return events[-1] if events and events[-1].kind not in AUTOMATIC_KINDS else None

    @property
    def effective_events(self) -> list[Event]:
        """The events without each undo and the event that it reverted."""
        stack: list[Event] = []
        for event in self.events:
            if event.kind == "undo":
                stack.pop()
            else:
                stack.append(event)
        return stack


def record_changes(connection: Connection, new_changes: Sequence[Change]) -> None:
    """Insert `new_changes`. Call it late in a transaction: other writers block until the commit."""
    if connection.dialect.name == "postgresql":
        # The lock assigns `seq` in commit order, so a reader's cursor never passes an uncommitted
        # change. SQLite already serializes writers.
        connection.execute(_LOCK_CHANGES)
    rows = [
        {
            "image_seq": change.image_seq,
            "revision": change.revision,
            "kind": change.kind,
            "actor": change.actor,
            "outcome": change.decision.outcome,
            "reasons": change.decision.reasons,
            "rule": change.decision.rule,
            "by_moderator": change.decision.by_moderator,
            "actor_id": change.actor_id,
            "note": change.note,
            "ordinal": change.ordinal,
            "case_event": change.case_event,
        }
        for change in new_changes
    ]
    bulk.insert_rows(connection, changes, rows)
    # A first verdict is counted with its batch's metrics, which saves two statements.
    later = (each for each in new_changes if each.revision > 1 or each.ordinal)
    if positions := {(each.image_seq, each.revision, each.ordinal) for each in later}:
        event_counts.count_stored_events(connection, positions)


def get_change_seq(connection: Connection, seq: int, revision: int) -> int:
    """Return the feed position of the event that made `revision` of the image `seq`."""
    query = select(changes.c.seq).filter_by(image_seq=seq, revision=revision).where(IS_REVISION)
    change_seq: int = connection.execute(query).scalar_one()
    return change_seq


def get_last_ordinal(connection: Connection, seq: int, revision: int) -> int:
    query = select(func.max(changes.c.ordinal)).filter_by(image_seq=seq, revision=revision)
    return connection.scalar(query) or 0


def get_histories(connection: Connection, seqs: Sequence[int]) -> dict[int, History]:
    """Return the history of each image in `seqs`, by its `seq`."""
    events = defaultdict(list)
    for row in connection.execute(_SELECT_HISTORIES, {"seqs": seqs}):
        events[row.image_seq].append(Event.from_row(row))
    return {seq: History(tuple(events[seq])) for seq in seqs}


def match_decision(actor_id: str, events: FromClause = changes) -> ColumnElement[bool]:
    """Return the condition that a row of `events` is a decision of the key `actor_id`."""
    is_decision = events.c.kind.in_(("allow", "block", "escalate", "release"))
    return match_indexed(events.c.actor_id, actor_id) & is_decision


def has_decided(connection: Connection, actor_id: str, seq: int | None = None) -> bool:
    """Return whether the key `actor_id` has decided the image `seq`, or else any image."""
    decisions = exists().where(match_decision(actor_id))
    if seq is not None:
        decisions = decisions.where(changes.c.image_seq == seq)
    return bool(connection.scalar(select(decisions)))


def get_history(connection: Connection, seq: int) -> History:
    return get_histories(connection, [seq])[seq]


def list_events_after(connection: Connection, seq: int, limit: int) -> list[FeedEntry]:
    """Return up to `limit` feed entries after `seq`, in commit order.

    No entry can appear later with a lower `seq`: see `record_changes`.
    """
    rows = connection.execute(_SELECT_FEED, {"after": seq, "limit": limit})
    return [
        FeedEntry(row.seq, row.id, row.external_id, row.sha256, Event.from_row(row)) for row in rows
    ]
