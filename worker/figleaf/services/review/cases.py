"""How the changes of an image's outcome resolve its reports and its appeal, or reopen them."""

from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Connection

from figleaf.core.cases import CASE_KINDS, CaseEvent, CaseEventKind, CaseKind, Resolution
from figleaf.database import complaints, history, review_queue
from figleaf.database.complaints import Complaint
from figleaf.database.history import Change
from figleaf.database.review_actions import UNDO_SECONDS

# By the kind of an action. An escalation leaves an appeal open, for after the release.
_RESOLUTIONS: dict[str, dict[CaseKind, Resolution]] = {
    "allow": {"report": "dismissed", "appeal": "reversed"},
    "block": {"report": "actioned", "appeal": "upheld"},
    "escalate": {"report": "actioned"},
}


def update_cases(connection: Connection, changes: Sequence[Change]) -> None:
    """Resolve the complaints that the stored `changes` answer, and queue the remaining cases.

    Call it after the changed images have left the review queue, or have been queued for review.
    """
    counts = complaints.count_open(connection, [change.image_seq for change in changes])
    for change in (each for each in changes if each.image_seq in counts):
        # Only a moderator reads complaints, but an appeal is moot once anything allows the image.
        default: dict[CaseKind, Resolution] = {}
        if change.decision.outcome == "allow":
            default = {"appeal": "reversed"}
        for kind, resolution in _RESOLUTIONS.get(change.kind, default).items():
            resolved = complaints.resolve_complaints(
                connection, change.image_seq, kind, change.revision, resolution
            )
            record_case_event(connection, change, "case_resolved", resolved)
    if counts:
        review_queue.enqueue_cases(connection, list(counts))


def reopen_cases(connection: Connection, undo: Change, undone_revision: int) -> None:
    """Reopen the complaints that `undone_revision` resolved, as part of the stored `undo`."""
    for kind in CASE_KINDS:
        reopened = complaints.reopen_complaints(connection, undo.image_seq, kind, undone_revision)
        record_case_event(connection, undo, "case_reopened", reopened)


def reopen_appeals(connection: Connection, changes: Sequence[Change]) -> None:
    """Reopen the appeals that an allow of a copy reversed, where the stored `changes` revert it.

    No moderator has read such an appeal. After the undo period, its resolution is final.
    """
    by_seq = {change.image_seq: change for change in changes}
    reversals = complaints.list_reversals(connection, list(by_seq), UNDO_SECONDS) if changes else []
    reverted = [(seq, rev) for seq, rev in reversals if rev == by_seq[seq].revision - 1]
    for seq, revision in reverted:
        reopen_cases(connection, by_seq[seq], revision)
    if reverted:
        review_queue.enqueue_cases(connection, [seq for seq, _ in reverted])


def record_case_event(
    connection: Connection, change: Change, kind: CaseEventKind, subjects: Sequence[Complaint]
) -> None:
    """Add an event of `kind` about `subjects`, if there are any, at the revision of `change`."""
    if not subjects:
        return
    ids, times = zip(*((each.id, each.created_at) for each in subjects), strict=True)
    details = CaseEvent(subjects[0].kind, ids, times, subjects[0].resolution)
    ordinal = history.get_last_ordinal(connection, change.image_seq, change.revision) + 1
    event = replace(change, kind=kind, note=None, ordinal=ordinal, case_event=details)
    history.record_changes(connection, [event])
