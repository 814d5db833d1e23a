"""Moderators' decisions, which also apply to other uploads of the same bytes and policy."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

from sqlalchemy import Connection, Select, bindparam, delete, exists, func, insert, select, text

from figleaf.database.records import Record
from figleaf.database.tables import images, standing_decisions

_columns = standing_decisions.c
_LOCK_KEY = 0xF161EAF2
_LOCK = text(f"SELECT pg_advisory_xact_lock({_LOCK_KEY})")
_LOCK_SHARED = text(f"SELECT pg_advisory_xact_lock_shared({_LOCK_KEY})")
_SELECT_BY_SHA256 = (
    select(*_columns["sha256", "policy", "outcome", "last_entry_seq", "overrides_hold"])
    .add_columns(*_columns["rule", "actor_id", "is_for_caption"], images.c.caption)
    .outerjoin_from(standing_decisions, images)
    .where(_columns.sha256.in_(bindparam("digests", expanding=True)))
    .order_by(_columns.seq)
)


@dataclass(frozen=True)
class StandingDecision:
    outcome: Literal["allow", "block"]
    last_entry_seq: int = 0  # an allow overrides the block list's entries up to this `seq`
    overrides_hold: bool = False  # an admin allowed the bytes while they matched a hold
    rule: str | None = None
    actor_id: str | None = None
    is_for_caption: bool = False  # a block that spares the same bytes with another caption


@dataclass
class FileDecisions:
    """The latest decisions on one file under one policy."""

    on_file: StandingDecision | None = None
    by_caption: dict[str, StandingDecision] = field(default_factory=dict)

    def get_decision(self, caption: str | None) -> StandingDecision | None:
        """Return the decision that applies to an upload of the file with `caption`."""
        decision = self.by_caption.get(caption or "")
        return decision if decision and decision.is_for_caption else self.on_file

    def is_caption_allowed(self, caption: str | None) -> bool:
        decision = self.by_caption.get(caption or "")
        return decision is not None and decision.outcome == "allow"


def lock_decisions(connection: Connection, *, shared: bool = False) -> None:
    """Take the lock that orders decisions, until the commit. SQLite already serializes writers.

    A decision takes it exclusively, before any row lock. A verdict takes it `shared`, so it either
    sees a decision or is seen by it.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(_LOCK_SHARED if shared else _LOCK)


def add_decision(connection: Connection, record: Record, decision: StandingDecision) -> None:
    """Make `decision` the latest one for the bytes and the requested policy of `record`."""
    policy_name = select(images.c.policy).where(images.c.seq == record.seq).scalar_subquery()
    values = {"image_seq": record.seq, "sha256": record.sha256, "policy": policy_name}
    connection.execute(insert(standing_decisions).values(values | vars(decision)))


def remove_last_decision(connection: Connection, record: Record) -> None:
    """Delete the latest decision that was made on `record`, so that an earlier one applies."""
    last_seq = select(func.max(_columns.seq)).where(_columns.image_seq == record.seq)
    is_last = _columns.seq == last_seq.correlate(None).scalar_subquery()
    connection.execute(delete(standing_decisions).where(is_last))


def find_blocker_id(connection: Connection, record: Record) -> str | None:
    """Return the id of the key that last blocked `record` itself, or else the same bytes."""
    is_same_file = (_columns.sha256 == images.c.sha256) & (_columns.policy == images.c.policy)
    query: Select[str] = select(_columns.actor_id).join(images, is_same_file)
    query = query.where(images.c.seq == record.seq, _columns.outcome == "block")
    is_own = _columns.image_seq.is_not_distinct_from(record.seq)
    return connection.scalar(query.order_by(is_own.desc(), _columns.seq.desc()).limit(1))


def get_decisions(
    connection: Connection, digests: Collection[str]
) -> defaultdict[tuple[str | None, str], FileDecisions]:
    """Return the latest decisions on `digests`, by (SHA-256, policy name), in one query."""
    rows = connection.execute(_SELECT_BY_SHA256, {"digests": list(digests)})
    files = defaultdict[tuple[str | None, str], FileDecisions](FileDecisions)
    for sha256, policy, *values, caption in rows:
        decision = StandingDecision(*values)
        if caption:
            files[sha256, policy].by_caption[caption] = decision
        if not decision.is_for_caption:
            files[sha256, policy].on_file = decision
    return files


def delete_orphaned_decisions(connection: Connection) -> None:
    """Delete the decisions on bytes of which no record is left."""
    has_record = exists().where(images.c.sha256 == _columns.sha256)
    connection.execute(delete(standing_decisions).where(_columns.image_seq.is_(None), ~has_record))
