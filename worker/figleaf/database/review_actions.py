"""Each moderator's recent actions: the decisions that can still be undone, and the skips."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, bindparam, delete, exists, func, insert, select, update

from figleaf.database.clock import from_now
from figleaf.database.complaints import has_open_complaint
from figleaf.database.connection import Database
from figleaf.database.records import Record
from figleaf.database.tables import images, previews, review_actions, review_queue

UNDO_SECONDS = 300
SKIP_SECONDS = 12 * 3600

type ActionKind = Literal["allow", "block", "skip"]

_columns = review_actions.c
IS_SKIP_BY_ACTOR = (_columns.actor_id == bindparam("actor_id")) & (_columns.kind == "skip")
_IS_UNDOABLE = _columns.created_at > from_now(-UNDO_SECONDS)
_COUNT_SKIPS = select(func.count()).where(
    IS_SKIP_BY_ACTOR, exists().where(review_queue.c.image_seq == _columns.image_seq)
)
_DELETE_ALLOWED_PREVIEWS = delete(previews).where(
    previews.c.image_seq == bindparam("seq"),
    exists().where(images.c.seq == previews.c.image_seq, images.c.outcome == "allow"),
    ~exists().where(_columns.image_seq == previews.c.image_seq),
    ~has_open_complaint(previews.c.image_seq),
)
_SELECT_UNDOABLE = (
    select(*_columns["seq", "kind", "revision", "was_listed"], *images.c["id", "external_id"])
    .join(images)
    .where(_columns.actor_id == bindparam("actor_id"), _IS_UNDOABLE)
    .order_by(_columns.seq.desc())
    .limit(1)
)


@dataclass(frozen=True)
class ReviewAction:
    seq: int
    kind: ActionKind
    revision: int  # of the image, after the action and any later undo
    was_listed: bool  # whether the image was on the block list before the action
    id: str  # of the image
    external_id: str | None


def add_action(
    connection: Connection,
    record: Record,
    actor_id: str,
    kind: ActionKind,
    was_listed: bool = False,
) -> None:
    """Store an action of `actor_id`. `record` has the revision that results from the action."""
    if kind == "skip":  # a repeated skip replaces the first, so that one undo reverts it
        statement = delete(review_actions).where(_columns.image_seq == record.seq, IS_SKIP_BY_ACTOR)
        connection.execute(statement, {"actor_id": actor_id})
    row = {"image_seq": record.seq, "revision": record.revision, "was_listed": was_listed}
    connection.execute(insert(review_actions), row | {"actor_id": actor_id, "kind": kind})


def find_undoable_action(
    connection: Connection, actor_id: str, record: Record | None = None
) -> ReviewAction | None:
    """Return the last undoable action of `actor_id`, on `record` or else on any image."""
    query = _SELECT_UNDOABLE.where(_columns.image_seq == record.seq) if record else _SELECT_UNDOABLE
    row = connection.execute(query, {"actor_id": actor_id}).first()
    return None if row is None else ReviewAction(*row)


def remove_action(connection: Connection, action: ReviewAction) -> None:
    connection.execute(delete(review_actions).where(_columns.seq == action.seq))


def advance_actions(connection: Connection, record: Record) -> bool:
    """Make the actions on `record` refer to its next revision. Return whether there are any."""
    statement = update(review_actions).where(_columns.image_seq == record.seq)
    return connection.execute(statement.values(revision=record.revision + 1)).rowcount > 0


def clear_actions(connection: Connection, record: Record, actor_id: str | None = None) -> None:
    """Delete the actions on `record`, except the decisions of `actor_id`, which stay undoable."""
    is_superseded = (_columns.actor_id != actor_id) | (_columns.kind == "skip")
    statement = delete(review_actions).where(_columns.image_seq == record.seq)
    connection.execute(statement.where(is_superseded) if actor_id else statement)


def is_skipped(connection: Connection, actor_id: str, record: Record) -> bool:
    query = select(exists().where(_columns.image_seq == record.seq, IS_SKIP_BY_ACTOR))
    return bool(connection.scalar(query, {"actor_id": actor_id}))


def count_skips(connection: Connection, actor_id: str) -> int:
    """Return the number of queued images that `actor_id` has skipped."""
    return connection.scalar(_COUNT_SKIPS, {"actor_id": actor_id}) or 0


def clear_skips(connection: Connection, actor_id: str, limit: int) -> list[str]:
    """Delete the skips of `actor_id`, and return the ids of the first `limit` skipped images."""
    query = select(images.c.id).join(review_actions).where(IS_SKIP_BY_ACTOR).order_by(_columns.seq)
    image_ids = list(connection.scalars(query.limit(limit), {"actor_id": actor_id}))
    connection.execute(delete(review_actions).where(IS_SKIP_BY_ACTOR), {"actor_id": actor_id})
    return image_ids


def expire_actions(database: Database) -> None:
    """Delete expired actions, and the previews that allowed images kept only for an undo."""
    is_active_skip = (_columns.kind == "skip") & (_columns.created_at >= from_now(-SKIP_SECONDS))
    statement = delete(review_actions).where(~_IS_UNDOABLE, ~is_active_skip)
    with database.write() as connection:
        expired = connection.execute(statement.returning(_columns.image_seq, _columns.kind))
        if allowed := [{"seq": seq} for seq, kind in expired if kind == "allow"]:
            connection.execute(_DELETE_ALLOWED_PREVIEWS, allowed)
    if allowed:
        database.purge_log()
