"""A moderator's action on an image: allowing, blocking, escalating, releasing or undoing."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Literal

from sqlalchemy import Connection

from figleaf.core.decision import ESCALATED, Decision
from figleaf.core.findings import Reason
from figleaf.core.hashes import Hash
from figleaf.core.policy import FLAGGED, ContentRule, Policy
from figleaf.core.upload_options import InvalidOptionError, check_text
from figleaf.database import (
    block_entries,
    complaints,
    copy_updates,
    history,
    holds,
    jobs,
    list_entries,
    policies,
    records,
    review_actions,
    review_queue,
    standing_decisions,
)
from figleaf.database.clock import NOW, Timestamp, from_now
from figleaf.database.connection import Database
from figleaf.database.copy_updates import CopyUpdate
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.database.standing_decisions import StandingDecision
from figleaf.services.review import access, copies, listing, revisions
from figleaf.services.review.access import AdminRequiredError, OwnDecisionError
from figleaf.services.review.revisions import ConflictError

MAX_NOTE_LENGTH = 2000

Action = Literal["allow", "block", "escalate", "release", "undo"]
ACTIONS_WITH_RULE = "block", "escalate"

_REASONS = {
    "allow": Reason("moderator_allowed", "a moderator allowed it"),
    "block": Reason("moderator_blocked", "a moderator blocked it"),
    "list": Reason("moderator_blocked", "a moderator blocked it, and put it on the block list"),
    "escalate": Reason(ESCALATED, "a moderator escalated it, and it is held for an admin"),
    "release": Reason("released", "an admin released the hold, and it stays blocked"),
    "undo": Reason("undone", "a moderator undid their decision"),
}
_UNDO_DEADLINE = from_now(review_actions.UNDO_SECONDS)


@dataclass(frozen=True)
class _Request:
    """A moderator's action, with the options of `apply_decision`."""

    key: ApiKey
    action: Action
    block_list: bool
    rule: str | None
    note: str | None
    expects_no_appeal: bool


def list_rules(versions: Iterable[Policy], record: Record) -> list[ContentRule]:
    """Return the rules that a decision on `record` can name: its policy's, in the last version."""
    name = record.policy_name
    matching = (policy for policy in versions if policy.name == name)
    return max(matching, key=lambda policy: policy.version, default=Policy(name)).rules


def apply_decision(
    database: Database,
    image_id: str,
    revision: int,
    action: Action,
    key: ApiKey,
    *,
    block_list: bool = False,
    rule: str | None = None,
    note: str | None = None,
    expects_no_appeal: bool = False,
) -> Record:
    """Apply `action` to the image `image_id` on behalf of `key`, and return the updated record.

    `revision` is the one that the moderator saw. With `block_list`, "block" also lists the image.
    `rule` is the ground of a block or an escalation, and `note` is for other moderators. The action
    resolves the image's case, and carries over to its copies. Raises a `FigleafError`.
    With `expects_no_appeal`, it is rejected if it would uphold an appeal.
    """
    request = _Request(key, action, block_list, rule, note or None, expects_no_appeal)
    with database.read() as connection:
        block_entries.refresh_cache(connection)
    with database.write() as connection:
        standing_decisions.lock_decisions(connection)
        record = revisions.lock_revision(connection, image_id, revision)
        _check_request(connection, record, request)
        # A block that is confirmed keeps its rule, unless the moderator names another.
        request = replace(request, rule=rule or record.rule)
        listed_before = {*list_entries.get_source_hashes(connection, record.id)}
        updates = []
        if action == "undo":
            updates = _undo_action(connection, record, request)
        elif action in ("allow", "block"):
            _set_outcome(connection, record, request, action)
        else:
            _set_hold(connection, record, request)
        updates += _update_copies(connection, record, key.name, action, listed_before)
        record = records.get_record(connection, image_id) or record
    copies.run_updates(database, updates)
    return record


def _check_request(connection: Connection, record: Record, request: _Request) -> None:
    """Raise a `FigleafError` unless the key of `request` may take its action on `record` now."""
    key, action = request.key, request.action
    _check_options(connection, record, request)
    if action == "release" and not key.has_scope("admin"):
        raise AdminRequiredError("only an admin can release an image")
    access.check_hold_access(connection, record, key)
    if record.held != (action == "release"):
        raise ConflictError("it is held; release it first" if record.held else "it is not held")
    if action in ("allow", "block") and access.is_own_appeal(connection, record, key):
        raise OwnDecisionError("the appeal is against your decision, so it needs another moderator")
    must_check_appeal = request.expects_no_appeal and action == "block"
    if must_check_appeal and complaints.has_appeal(connection, record.seq):
        raise ConflictError("the uploader has appealed meanwhile; read the appeal first")


def _check_options(connection: Connection, record: Record, request: _Request) -> None:
    """Raise `InvalidOptionError` unless `request` can have its `block_list`, `note` and `rule`."""
    if request.block_list and request.action != "block":
        raise InvalidOptionError("`block_list` requires the action `block`")
    check_text("note", request.note, MAX_NOTE_LENGTH)
    if request.rule is None:
        return
    if request.action not in ACTIONS_WITH_RULE:
        raise InvalidOptionError("`rule` requires the action `block` or `escalate`")
    rules = list_rules(policies.get_policies_by_id(connection).values(), record)
    if request.rule not in (names := [rule["name"] for rule in rules]):
        raise InvalidOptionError(
            f"the policy has no rule {request.rule!r}; it lists {', '.join(names) or 'none'}"
        )


def _set_outcome(
    connection: Connection, record: Record, request: _Request, action: Literal["allow", "block"]
) -> None:
    """Allow or block `record`, and store the action so that its actor can undo it."""
    key, was_listed = request.key, list_entries.is_listed(connection, record)
    standing = _build_standing_block(request)
    if action == "allow":
        if record.sha256 is None:
            raise ConflictError("Figleaf never received this image, so it cannot be allowed")
        standing = _authorize_allow(connection, record, key)
        list_entries.remove_source(connection, record.id)
        decision = Decision("allow", (_REASONS["allow"],), by_moderator=True)
    else:
        if request.block_list:
            listing.block_image(connection, record, key.name)
        reason = _REASONS["list" if request.block_list else "block"]
        decision = _build_block(connection, record, reason, request.rule)
        is_for_caption = any(each.is_in_caption for each in (*decision.reasons, *record.reasons))
        standing = replace(standing, is_for_caption=is_for_caption)
    if record.sha256:
        standing_decisions.add_decision(connection, record, standing)
    review_actions.clear_actions(connection, record, key.id)
    revised = replace(record, revision=record.revision + 1)
    review_actions.add_action(connection, revised, key.id, action, was_listed)
    # The thumbnails outlive the undo period, however short the appeal period is.
    _store_revision(connection, record, request, decision, _UNDO_DEADLINE)


def _authorize_allow(connection: Connection, record: Record, key: ApiKey) -> StandingDecision:
    """Return an allow that overrides what matches `record` now. Raises `AdminRequiredError`."""
    last_entry_seq = block_entries.get_last_seq(connection)  # first, since an import may be running
    entries = [] if key.has_scope("admin") else listing.find_matching_entries(connection, record)
    if any(entry.requires_admin for entry in entries):
        raise AdminRequiredError(
            "it matches an imported or escalated entry of the block list, "
            "so only an admin can allow it"
        )
    matches_hold = holds.HoldMatcher(connection).matches_record(record)
    return StandingDecision("allow", last_entry_seq, overrides_hold=matches_hold)


def _set_hold(connection: Connection, record: Record, request: _Request) -> None:
    """Escalate or release `record`. Neither can be undone: only an admin's release ends a hold."""
    held = request.action == "escalate"
    if held and record.sha256:
        listing.block_image(connection, record, request.key.name)
        list_entries.mark_escalated(connection, record)
        standing_decisions.add_decision(connection, record, _build_standing_block(request))
    if not held:
        review_queue.restore_withheld(connection)
    holds.set_held(connection, record, held=held)
    review_actions.clear_actions(connection, record)
    decision = _build_block(connection, record, _REASONS[request.action], request.rule)
    _store_revision(connection, record, request, decision, NOW)


def _build_block(
    connection: Connection, record: Record, reason: Reason, rule: str | None
) -> Decision:
    """Return a block for `reason`, followed by the reasons of a flagged automatic verdict."""
    automatic_reasons = history.get_history(connection, record.seq).flagging_reasons
    return Decision("block", (reason, *automatic_reasons), rule=rule, by_moderator=True)


def _build_standing_block(request: _Request) -> StandingDecision:
    return StandingDecision("block", rule=request.rule, actor_id=request.key.id)


def _undo_action(connection: Connection, record: Record, request: _Request) -> list[CopyUpdate]:
    """Revert the key's last action on `record`, with its changes to the block list and the case.

    Return the update that blocks similar images again, if entries were restored.
    """
    if (action := review_actions.find_undoable_action(connection, request.key.id, record)) is None:
        minutes = review_actions.UNDO_SECONDS // 60
        raise ConflictError(f"you can undo only your own decision, and only for {minutes} minutes")
    review_actions.remove_action(connection, action)
    if action.kind == "skip":
        return []
    standing_decisions.remove_last_decision(connection, record)
    *earlier_events, undone = history.get_history(connection, record.seq).effective_events
    updates = []
    if not action.was_listed:
        list_entries.remove_source(connection, record.id)
    elif action.kind == "allow":
        _restore_entries(connection, record, earlier_events)
        allow_seq = str(history.get_change_seq(connection, record.seq, undone.revision))
        updates.append(copy_updates.add_update(connection, "relisted", allow_seq, request.key.name))
    previous = earlier_events[-1]
    can_undo_again = review_actions.advance_actions(connection, record)
    reasons = _REASONS["undo"], *previous.reasons
    decision = Decision(
        previous.outcome, reasons, rule=previous.rule, by_moderator=previous.by_moderator
    )
    _store_revision(connection, record, request, decision, previous.changed_at, undone.revision)
    if previous.outcome not in FLAGGED and not can_undo_again:
        records.delete_previews(connection, [record.seq])
    return updates


def _restore_entries(
    connection: Connection, record: Record, events: Sequence[history.Event]
) -> None:
    """Put `record` back on the block list, on behalf of whoever last listed it in `events`."""
    listings = [
        (before, event)
        for before, event in pairwise(events)
        if event.kind == "escalate" or _REASONS["list"] in event.reasons
    ]
    # The state before the listing determined which views were listed.
    before, last_listing = listings[-1] if listings else (events[-1], events[-1])
    listed_record = replace(record, outcome=before.outcome, reasons=before.reasons)
    listing.block_image(connection, listed_record, last_listing.decided_by or "")
    if any(event.kind == "escalate" for _, event in listings):
        list_entries.mark_escalated(connection, record)


def _store_revision(
    connection: Connection,
    record: Record,
    request: _Request,
    decision: Decision,
    finalized_at: Timestamp,
    undone_revision: int | None = None,
) -> None:
    """Store `decision` as the next revision of `record`. See `revisions.store_revisions`."""
    # A decided error keeps its upload for an undo, which restores the rest of its retry window.
    keep_until: Timestamp = _UNDO_DEADLINE
    if decision.outcome == "error" and isinstance(finalized_at, datetime):
        keep_until = finalized_at + jobs.RETRY_WINDOW
    key, revision = request.key, record.revision + 1
    change = history.Change(
        record.seq, revision, decision, key.name, request.action, key.id, request.note
    )
    revisions.store_revisions(
        connection,
        [change],
        finalized_at=finalized_at,
        keep_until=keep_until,
        undone_revision=undone_revision,
    )


def _update_copies(
    connection: Connection, record: Record, actor: str, action: Action, listed_before: set[Hash]
) -> list[CopyUpdate]:
    """Start the updates that follow `action` on `record`, and return the unfinished ones.

    `listed_before` has the hashes that `record` had on the block list before the action.
    """
    if record.sha256 is None:
        return []
    if action == "release":
        # Not in this transaction: the held hashes that it caches would outlive a rollback.
        return [copy_updates.add_update(connection, "release", "", actor)]
    if action == "escalate":
        similar = copy_updates.add_update(connection, "hold_similar", record.id, actor)
        return [*copies.start_update(connection, "hold_identical", record.id, actor), similar]
    listed = {*list_entries.get_source_hashes(connection, record.id)}
    updates = copies.start_update(connection, "identical", record.sha256, actor)
    return updates + copies.schedule_requeue(connection, listed_before - listed, actor)
