"""Pending updates of other records after a decision, and the queries for those records."""

from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, delete, func, insert, or_, select, text, update

from figleaf.database.tables import REASONS_TEXT, changes, copy_updates, images, match_indexed

PAGE_SIZE = 500  # records for each transaction, so that a flood of copies never blocks verdicts

# Each kind names the records to update. The comment gives the update's `subject`.
type UpdateKind = Literal[
    "identical",  # their SHA-256
    "delisted",  # the removed hashes that blocked them, separated by spaces
    "relisted",  # the feed position of the allow that was undone
    "hold_identical",  # the id of the escalated record
    "hold_similar",  # likewise
    "release",  # empty
]

_image, _columns = images.c, copy_updates.c
_SELECT_UPDATES = select(copy_updates).order_by(_columns.seq)


@dataclass(frozen=True)
class CopyUpdate:
    seq: int
    kind: UpdateKind
    subject: str
    actor: str | None
    before_seq: int  # the records from this `seq` on are done, or newer than the update


def add_update(
    connection: Connection, kind: UpdateKind, subject: str, actor: str | None
) -> CopyUpdate:
    """Store and return an update that covers the records which exist now."""
    before_seq = select(func.coalesce(func.max(_image.seq), 0) + 1).scalar_subquery()
    values = {"kind": kind, "subject": subject, "actor": actor, "before_seq": before_seq}
    statement = insert(copy_updates).values(values).returning(copy_updates)
    return CopyUpdate(**connection.execute(statement).one()._asdict())


def list_updates(connection: Connection) -> list[CopyUpdate]:
    return [CopyUpdate(*row) for row in connection.execute(_SELECT_UPDATES)]


def advance_update(connection: Connection, pending: CopyUpdate, before_seq: int | None) -> None:
    """Store the progress of `pending`, or delete it if `before_seq` is None."""
    statement = update(copy_updates).values(before_seq=before_seq)
    statement_or_delete = statement if before_seq else delete(copy_updates)
    connection.execute(statement_or_delete.where(_columns.seq == pending.seq))


def list_candidates(connection: Connection, pending: CopyUpdate) -> list[tuple[int, bytes | None]]:
    """Return (`seq`, `pdq`) of the next page of records that `pending` may change, newest first."""
    query = select(_image.seq, _image.pdq).where(_image.seq < pending.before_seq)
    match pending.kind:
        case "identical" | "hold_identical":
            sha256: object = pending.subject
            if pending.kind == "hold_identical":
                sha256 = connection.scalar(select(_image.sha256).where(_image.id == sha256))
            query = query.where(match_indexed(_image.sha256, sha256)).order_by(_image.sha256.desc())
        case "delisted":  # the reason of a block names the hash that matched
            names_hash = or_(*map(REASONS_TEXT.contains, pending.subject.split()))
            query = query.where(_image.outcome == "block", names_hash)
        case "relisted":  # those that an update has changed since then
            is_later = changes.c.seq > int(pending.subject or 0)
            changed = select(changes.c.image_seq).where(is_later, changes.c.kind == "copy")
            query = query.where(_image.seq.in_(changed), _image.outcome != "block")
        case "release":
            query = query.where(text("held"), _image.held_as_copy)
    rows = connection.execute(query.order_by(_image.seq.desc()).limit(PAGE_SIZE))
    return [(seq, pdq) for seq, pdq in rows]
