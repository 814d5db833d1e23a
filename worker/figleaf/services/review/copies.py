"""Carries a decision, an escalation or the removal of a list entry over to the image's copies.

Each update is a row, and advances by one page of records in a transaction. The request that caused
it works on it for `REQUEST_SECONDS`, and the sweeper finishes it. A page is evaluated against the
current state, so updates may overlap, repeat and run in any order.
"""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched

from sqlalchemy import Connection

from figleaf.core import decision as codes
from figleaf.core.decision import Decision
from figleaf.core.findings import Reason
from figleaf.core.hashes import Fingerprint, Hash, HashSet
from figleaf.database import (
    block_entries,
    copy_updates,
    holds,
    list_entries,
    records,
    standing_decisions,
)
from figleaf.database.connection import Database
from figleaf.database.copy_updates import CopyUpdate
from figleaf.database.records import Record
from figleaf.services.review import cases
from figleaf.services.review.revisions import decide_images, load_images, store_automatic_revisions

REQUEST_SECONDS = 2
SWEEP_SECONDS = 1
MAX_HASHES_PER_UPDATE = 100  # each is a condition of one query

_HELD = Reason(codes.ESCALATED, "a moderator escalated a copy of it, and it is held for an admin")
_RELEASED = Reason("released", "an admin released the hold on a copy of it")
# An outcome with one of these reasons follows the lists and the standing decisions.
_DERIVED_CODES = {codes.BLOCK_LIST, codes.COPY_OF_ALLOWED, codes.COPY_OF_BLOCKED}


def start_update(
    connection: Connection, kind: copy_updates.UpdateKind, subject: str, actor: str | None
) -> list[CopyUpdate]:
    """Add an update, run its first page in this transaction, and return it unless it is done."""
    pending = copy_updates.add_update(connection, kind, subject, actor)
    return _apply_page(connection, pending, *_find_page(connection, pending))


def schedule_requeue(
    connection: Connection, hashes: Iterable[Hash], actor: str | None
) -> list[CopyUpdate]:
    """Add and return the updates for the records that the removed `hashes` had blocked."""
    return [
        copy_updates.add_update(connection, "delisted", " ".join(map(str, batch)), actor)
        for batch in batched(hashes, MAX_HASHES_PER_UPDATE, strict=False)
    ]


def resume_updates(database: Database) -> None:
    """Continue the updates that their requests did not finish, for `SWEEP_SECONDS`."""
    with database.read() as connection:
        updates = copy_updates.list_updates(connection)
    run_updates(database, updates, SWEEP_SECONDS)


def run_updates(
    database: Database, updates: Iterable[CopyUpdate], seconds: float | None = None
) -> None:
    """Run pages of `updates` in turns, for at most `seconds`, by default `REQUEST_SECONDS`."""
    deadline = time.monotonic() + (REQUEST_SECONDS if seconds is None else seconds)
    queue = deque(updates)
    while queue and time.monotonic() < deadline:
        pending = queue.popleft()
        with database.read() as connection:  # a search may be long, so it takes no lock
            page = _find_page(connection, pending)
            if page[0]:
                block_entries.refresh_cache(connection)
        with database.write() as connection:
            standing_decisions.lock_decisions(connection)
            queue += _apply_page(connection, pending, *page)


def _find_page(connection: Connection, pending: CopyUpdate) -> tuple[list[int], int | None]:
    """Return the `seq`s of the next records of `pending`, and the next `before_seq` if any."""
    rows = copy_updates.list_candidates(connection, pending)
    before_seq = rows[-1][0] if len(rows) == copy_updates.PAGE_SIZE else None
    if pending.kind == "hold_similar":
        hashes = HashSet(list_entries.get_source_hashes(connection, pending.subject))
        if not hashes.pdq:
            return [], None
        rows = [(seq, pdq) for seq, pdq in rows if hashes.match(None, Fingerprint.from_bytes(pdq))]
    return [seq for seq, _ in rows], before_seq


def _apply_page(
    connection: Connection, pending: CopyUpdate, seqs: list[int], before_seq: int | None
) -> list[CopyUpdate]:
    """Update the records `seqs`, store the progress, and return `pending` unless it is done."""
    if pending.kind in ("hold_identical", "hold_similar"):
        source = records.get_record(connection, pending.subject)
        if source and source.held:
            _hold_copies(connection, seqs, pending.actor)
    elif pending.kind == "release":
        _release_copies(connection, seqs, pending.actor)
    else:
        _reevaluate_copies(connection, seqs, pending)
    copy_updates.advance_update(connection, pending, before_seq)
    return [replace(pending, before_seq=before_seq)] if before_seq else []


def _reevaluate_copies(connection: Connection, seqs: Sequence[int], pending: CopyUpdate) -> None:
    """Decide again those of `seqs` that follow their copies, or whose unblocking was undone.

    A record that a moderator decided, or that is held, keeps its outcome.
    """
    copies = [
        copy
        for copy in load_images(connection, seqs)
        if not (copy.record.held or copy.history.last_decision)
        and (pending.kind == "relisted" or _follows_copies(copy.record))
    ]
    pairs = zip(copies, decide_images(connection, copies), strict=True)
    revisions = [(copy.record, new) for copy, new in pairs if _is_change(copy.record, new)]
    changes = store_automatic_revisions(connection, revisions, pending.actor)
    cases.reopen_appeals(connection, changes)


def _follows_copies(record: Record) -> bool:
    """Return whether `record` is undecided, or was decided by a hash match and not by scores."""
    is_derived = any(reason.code in _DERIVED_CODES for reason in record.reasons)
    return is_derived or record.outcome in ("review", "error")


def _is_change(record: Record, decision: Decision) -> bool:
    """Return whether `decision` warrants a new revision of `record`."""
    if record.outcome == "review" and not decision.reasons:
        return False  # such as a copy of a released image, which no one has looked at yet
    if decision.outcome == record.outcome == "block":
        return decision.reasons[0] not in record.reasons
    return decision.outcome != record.outcome


def _hold_copies(connection: Connection, seqs: Sequence[int], actor: str | None) -> None:
    """Block and hold the records `seqs`, whatever their outcome and whoever decided it."""
    revisions = [
        (copy.record, Decision("block", (_HELD, *copy.history.flagging_reasons), rule=_HELD.code))
        for copy in load_images(connection, seqs)
        if not copy.record.held
    ]
    holds.set_copies_held(connection, [record.seq for record, _ in revisions], held=True)
    store_automatic_revisions(connection, revisions, actor)


def _release_copies(connection: Connection, seqs: Sequence[int], actor: str | None) -> None:
    """Release those of the held copies `seqs` that match no hold. The list still blocks them."""
    held_hashes = holds.get_held_hashes(connection)
    copies = [
        copy
        for copy in load_images(connection, seqs)
        if copy.record.held and not held_hashes.match(copy.record.sha256, copy.fingerprint)
    ]
    revisions = [
        (copy.record, replace(decision, reasons=(_RELEASED, *decision.reasons)))
        for copy, decision in zip(copies, decide_images(connection, copies), strict=True)
    ]
    holds.set_copies_held(connection, [copy.record.seq for copy in copies], held=False)
    store_automatic_revisions(connection, revisions, actor)
