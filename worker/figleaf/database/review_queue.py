"""Queries for the images that await a moderator, and for the sessions' claims on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import compress
from typing import Any, Literal

from sqlalchemy import (
    Boolean,
    Connection,
    Executable,
    Select,
    bindparam,
    exists,
    func,
    literal_column,
    select,
    text,
)

from figleaf.core.cases import CASE_KINDS, CaseKind
from figleaf.core.verdict import ACTION_CODES
from figleaf.database import complaints
from figleaf.database.clock import NOW, from_now
from figleaf.database.connection import INSERT_BY_DIALECT
from figleaf.database.keys import ApiKey, Session
from figleaf.database.records import Record
from figleaf.database.review_actions import IS_SKIP_BY_ACTOR
from figleaf.database.tables import (
    images,
    match_indexed,
    review_actions,
    review_queue,
    sessions,
)

CLAIM_SECONDS = 120  # an open page renews its claims

Order = Literal["oldest", "riskiest"]

_columns = review_queue.c
# A claim too far in the future dates from before the clock was set back.
_IS_CLAIM_EXPIRED = ~_columns.claimed_until.between(NOW, from_now(2 * CLAIM_SECONDS))
_HAS_REPORT = _columns.rank < literal_column("0")
_CASE_CONDITIONS: dict[CaseKind, Any] = {"report": _HAS_REPORT, "appeal": text("has_appeal")}
_KEY_SESSIONS = select(sessions.c.digest).where(sessions.c.key_digest == bindparam("key_digest"))
_IS_OWN_CLAIM = (_columns.session == bindparam("digest")) | _columns.session.in_(_KEY_SESSIONS)
_STATUS = select(images.c.status).where(images.c.seq == _columns.image_seq).scalar_subquery()
_SELECT_CLAIMABLE = (
    select(_columns.image_seq)
    .where(_columns.session.is_(None) | _IS_CLAIM_EXPIRED | _IS_OWN_CLAIM)
    .where(_columns.image_seq.not_in(bindparam("excluded_seqs", expanding=True)))
    .where(~exists().where(review_actions.c.image_seq == _columns.image_seq, IS_SKIP_BY_ACTOR))
    .where(~_columns.withheld | bindparam("is_admin", type_=Boolean))
    .where(_columns.decider_id.is_distinct_from(bindparam("excluded_decider_id")))
    .where(_STATUS == "done")  # a reported error may be queued for a retry
    .limit(1)
    .with_for_update(skip_locked=True)
)
_SEQ_BY_ID = select(images.c.seq).where(images.c.id == bindparam("id")).scalar_subquery()
_SELECT_CLAIMABLE_BY_ID = _SELECT_CLAIMABLE.where(_columns.image_seq == _SEQ_BY_ID)
_SELECT_IMAGES = select(images).where(images.c.seq.in_(bindparam("seqs", expanding=True)))
_SELECT_VERDICTS = _SELECT_IMAGES.with_only_columns(
    *images.c["seq", "policy", "reasons", "findings"]
)
_UPDATE_ENTRY = review_queue.update().where(_columns.image_seq == bindparam("seq"))
_CLAIM_ENTRY = _UPDATE_ENTRY.values(claimed_until=from_now(CLAIM_SECONDS))
_UPDATE_OWN_ENTRY = _UPDATE_ENTRY.where(_columns.session.in_(_KEY_SESSIONS))


@dataclass(frozen=True)
class QueueFilter:
    order: Order = "oldest"
    reason: str | None = None
    policy: str | None = None
    case: CaseKind | None = None


@dataclass(frozen=True)
class QueueGroup:
    """The number of queued images that have the same values of the other fields."""

    reason: str
    policy: str
    withheld: bool
    has_report: bool
    has_appeal: bool
    size: int

    @property
    def case_kinds(self) -> list[CaseKind]:
        return list(compress(CASE_KINDS, (self.has_report, self.has_appeal)))


def enqueue_images(connection: Connection, seqs: Sequence[int]) -> None:
    """Queue the images `seqs`, whose outcome has just become "review".

    Each is indexed by its reason with the highest score. A reason without a score, such as a
    partly analyzed file, counts as 0.
    """
    entries = []
    for row in connection.execute(_SELECT_VERDICTS, {"seqs": seqs}) if seqs else ():
        scores = row.findings.scores if row.findings else {}
        codes = [reason.code for reason in row.reasons or () if reason.code not in ACTION_CODES]
        code = max(codes, key=lambda code: scores.get(code, 0), default="other")
        entry = {"image_seq": row.seq, "reason": code, "policy": row.policy}
        entries.append(entry | {"safety": 1 - scores.get(code, 0)})
    _upsert_entries(connection, entries, "reason", "safety")


def enqueue_cases(connection: Connection, seqs: Sequence[int]) -> None:
    """Queue those of the images `seqs` that have open complaints, or update their entries.

    A held image cannot be decided, so its case is queued by its release.
    """
    counts = complaints.count_open(connection, seqs)
    decider_id = complaints.select_decider_id(images.c.seq).label("decider_id")
    query = select(*images.c["seq", "policy", "findings"], decider_id)
    rows = connection.execute(query.where(images.c.seq.in_(counts), ~images.c.held))
    entries = [
        {
            "image_seq": row.seq,
            "reason": "",
            "policy": row.policy,
            "safety": 1 - max(row.findings.scores.values() if row.findings else (), default=0),
            "rank": -counts[row.seq].get("report", 0),
            "has_appeal": "appeal" in counts[row.seq],
            "decider_id": row.decider_id,
        }
        for row in rows
    ]
    _upsert_entries(connection, entries, "rank", "has_appeal", "decider_id")


def _upsert_entries(connection: Connection, entries: list[dict[str, Any]], *names: str) -> None:
    """Insert `entries`. Of an existing entry, update only the columns `names`."""
    if entries:
        connection.execute(_build_entry_upsert(connection.dialect.name, names), entries)


@cache
def _build_entry_upsert(dialect: str, names: tuple[str, ...]) -> Executable:
    statement = INSERT_BY_DIALECT[dialect](review_queue)
    updates = {name: statement.excluded[name] for name in names}
    return statement.on_conflict_do_update(index_elements=["image_seq"], set_=updates)


def get_decider_id(connection: Connection, record: Record) -> str | None:
    """Return the id of the key whose block of `record` is under appeal, if any."""
    query: Select[str] = select(_columns.decider_id).where(_columns.image_seq == record.seq)
    return connection.scalar(query)


def dequeue_images(connection: Connection, seqs: Sequence[int]) -> None:
    connection.execute(review_queue.delete().where(_columns.image_seq.in_(seqs)))


def lock_claimable_image(
    connection: Connection,
    session: Session,
    queue_filter: QueueFilter,
    image_id: str | None,
    excluded: Sequence[Record],
    *,
    should_take_over: bool,
    is_sole_moderator: bool,
) -> Record | None:
    """Lock and return the first image under `queue_filter` that `session` can claim, or None.

    If `image_id` is given, only that image is considered, whatever the filter. With
    `should_take_over`, the claims of the same key's other sessions do not count. Appeals
    against the key's own blocks are omitted, unless it `is_sole_moderator`.
    """
    query = _SELECT_CLAIMABLE_BY_ID if image_id else _build_head_query(queue_filter)
    key = session.key
    parameters = {
        "id": image_id,
        "actor_id": key.id,
        "is_admin": key.has_scope("admin"),
        "digest": session.digest,
        "key_digest": key.digest if should_take_over else "",
        "excluded_decider_id": "" if is_sole_moderator else key.id,
        "excluded_seqs": [record.seq for record in excluded],
    }
    if (seq := connection.scalar(query, parameters)) is None:
        return None
    return Record.from_row(connection.execute(_SELECT_IMAGES, {"seqs": [seq]}).one())


def claim_image(connection: Connection, session: Session, record: Record) -> None:
    connection.execute(_CLAIM_ENTRY, {"seq": record.seq, "session": session.digest})


def release_claim(connection: Connection, key: ApiKey, record: Record) -> None:
    """End the claim on `record`, if a session of `key` has it."""
    parameters = {"seq": record.seq, "key_digest": key.digest, "session": None}
    connection.execute(_UPDATE_OWN_ENTRY, parameters)


def withhold_image(connection: Connection, record: Record) -> None:
    """Make `record` claimable by admins only."""
    connection.execute(_UPDATE_ENTRY, {"seq": record.seq, "withheld": True})


def restore_withheld(connection: Connection) -> None:
    """Clear every `withheld` flag. The next claim sets it again if another hold still applies."""
    connection.execute(review_queue.update().where(_columns.withheld).values(withheld=False))


def count_images(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(review_queue)) or 0


def count_groups(connection: Connection) -> list[QueueGroup]:
    """Return the size of each group. Scans the whole queue."""
    group_columns = *_columns["reason", "policy", "withheld"], _HAS_REPORT, _columns.has_appeal
    query: Select[*tuple[Any, ...]] = select(*group_columns, func.count()).group_by(*group_columns)
    return [QueueGroup(*row) for row in connection.execute(query)]


@lru_cache
def _build_head_query(queue_filter: QueueFilter) -> Select[Any]:
    """Return the query for the first claimable image, ordered so that it reads an index's head."""
    names = [name for name in ("reason", "policy") if getattr(queue_filter, name)]
    conditions = (match_indexed(_columns[name], getattr(queue_filter, name)) for name in names)
    query = _SELECT_CLAIMABLE.where(*conditions)
    if queue_filter.case:
        query = query.where(_CASE_CONDITIONS[queue_filter.case])
    by_risk = ["safety"] if queue_filter.order == "riskiest" else []
    order = [*names[:1], "rank", *by_risk, "image_seq"]
    return query.order_by(*(_columns[name] for name in order))
