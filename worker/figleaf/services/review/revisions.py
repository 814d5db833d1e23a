"""Locks records, decides them again from their findings, and stores their next revisions."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, delete, select

from figleaf.core import decision as codes
from figleaf.core.decision import Decision, decide_outcome
from figleaf.core.errors import FigleafError
from figleaf.core.findings import Findings, Reason
from figleaf.core.hashes import Fingerprint, HashMatches
from figleaf.core.policy import DEFAULT_POLICY, Outcome, Policy
from figleaf.database import (
    history,
    jobs,
    list_entries,
    policies,
    records,
    review_queue,
    uploaders,
)
from figleaf.database.block_entries import EntryMatcher
from figleaf.database.clock import NOW, Timestamp
from figleaf.database.records import Record
from figleaf.database.tables import EventKind, images, review_actions
from figleaf.services.matching import MatchQuery, resolve_matches
from figleaf.services.review import cases

# A record that once had one of these reasons is never allowed by its scores alone.
_LISTED_CODES = codes.BLOCK_LIST, codes.ESCALATED, codes.COPY_OF_HELD


class ConflictError(FigleafError):
    """The image is not in the state that the action requires. Nothing was changed."""


@dataclass(frozen=True)
class StoredImage:
    """A record, with all else that deciding it again needs."""

    record: Record
    policy_name: str
    fingerprint: Fingerprint
    history: history.History

    @property
    def match_key(self) -> tuple[str | None, tuple[tuple[str, bytes], ...]]:
        """The hashes that determine its matches. An error lacks the PDQ hashes of its copies."""
        return self.record.sha256, tuple(self.fingerprint.views.items())

    def get_findings(self, policy: Policy) -> Findings | Reason:
        """Return the findings as `policy` sees them, or why the file could not be analyzed."""
        verdict, findings = self.history.last_verdict, self.record.findings
        assert verdict
        if findings is None:
            return verdict.reasons[-1]
        # A re-evaluation may have applied a policy that needs the skipped views. If it did not,
        # they stay skipped: a record from schema 0001 lacks the scores that justified that.
        return policy.mark_unscored_views(findings) if verdict.reasons else findings


def lock_record(connection: Connection, image_id: str) -> Record:
    """Lock and return the record `image_id`. Raises `ConflictError` unless it has a verdict.

    The image's row is locked before any other, which is also the lock order of an erasure.
    """
    # A worker locks a running row before `lock_decisions`, so waiting for one would deadlock.
    query = select(images).filter_by(id=image_id, status="done").with_for_update()
    if row := connection.execute(query).first():
        return Record.from_row(row)
    if records.get_record(connection, image_id):
        raise ConflictError("the image has no verdict yet")
    raise ConflictError("the image has been erased")


def lock_revision(connection: Connection, image_id: str, revision: int) -> Record:
    """Lock and return the record `image_id`. Raises `ConflictError` unless it is at `revision`."""
    record = lock_record(connection, image_id)
    if record.revision != revision:
        event = history.get_history(connection, record.seq).events[-1]
        raise ConflictError(
            f"{event.decided_by or 'an automatic verdict'} set it to {event.outcome} "
            f"at {event.changed_at:%Y-%m-%d %H:%M} UTC, in revision {event.revision}"
        )
    return record


def load_images(
    connection: Connection, seqs: Sequence[int], *, lock: bool = True
) -> list[StoredImage]:
    """Return those of the records `seqs` that still exist and have a verdict, and `lock` them."""
    if not seqs:
        return []
    query = select(images).where(images.c.seq.in_(seqs), images.c.status == "done")
    query = query.order_by(images.c.seq)
    rows = connection.execute(query.with_for_update() if lock else query).all()
    histories = history.get_histories(connection, seqs)
    return [
        StoredImage(
            Record.from_row(row), row.policy, Fingerprint.from_bytes(row.pdq), histories[row.seq]
        )
        for row in rows
    ]


def decide_images(connection: Connection, stored_images: Sequence[StoredImage]) -> list[Decision]:
    """Decide each of `stored_images` from its findings, its policy and current matches."""
    if not stored_images:
        return []
    matcher, policies_by_id = EntryMatcher(connection), policies.get_policies_by_id(connection)
    distinct = {image.match_key: image for image in stored_images}
    candidates = {
        key: matcher.find_candidates(x.record.sha256, x.fingerprint) for key, x in distinct.items()
    }
    allow_list = list_entries.find_allowed(connection, {sha256 for sha256, _ in distinct if sha256})
    pairs = [(x, policies_by_id.get(x.record.policy, DEFAULT_POLICY)) for x in stored_images]
    block_counts = uploaders.count_earlier_blocks(connection, ((x.record, y) for x, y in pairs))
    queries = []
    for image in stored_images:
        sha256, events = image.record.sha256, image.history.effective_events
        past_codes = {reason.code for event in events for reason in event.reasons}
        blocked = candidates[image.match_key]
        matches = HashMatches(
            blocked=next(iter(blocked), None),
            allowed=allow_list.bind_upload(image.policy_name).match(sha256).allowed,
            all_blocked=blocked,
            was_listed=not past_codes.isdisjoint(_LISTED_CODES),
            uploader_block_count=block_counts[image.record.seq],
        )
        queries.append(
            MatchQuery(sha256, image.policy_name, image.fingerprint, matches, image.record.caption)
        )
    return [
        decide_outcome(image.get_findings(policy), policy, matches, image.record.caption)
        for (image, policy), matches in zip(
            pairs, resolve_matches(connection, queries), strict=True
        )
    ]


def store_automatic_revisions(
    connection: Connection,
    revisions: Sequence[tuple[Record, Decision]],
    actor: str | None,
    kind: EventKind = "copy",
) -> list[history.Change]:
    """Store decisions that no moderator made on these very records, and return their changes.

    None of them can be undone.
    """
    if not revisions:
        return []
    changes = [
        history.Change(record.seq, record.revision + 1, decision, actor, kind)
        for record, decision in revisions
    ]
    seqs = [change.image_seq for change in changes]
    connection.execute(delete(review_actions).where(review_actions.c.image_seq.in_(seqs)))
    records.delete_previews(connection, _filter_seqs(changes, "allow"))
    records.copy_previews(connection, _filter_seqs(changes, "review"))
    store_revisions(connection, changes)
    return changes


def store_revisions(
    connection: Connection,
    changes: Sequence[history.Change],
    *,
    finalized_at: Timestamp = NOW,
    keep_until: Timestamp | None = None,
    undone_revision: int | None = None,
) -> None:
    """Store `changes` as the next revisions of their locked records, with queue entries and cases.

    The retention period of their thumbnails starts at `finalized_at`. An upload that was kept for
    a retry now stays until `keep_until`, if given. An undo is a single change, and reopens the
    complaints that `undone_revision` resolved.
    """
    seqs = [change.image_seq for change in changes]
    review_queue.dequeue_images(connection, seqs)
    jobs.revise_verdicts(connection, changes, keep_until)
    records.finalize_thumbnails(connection, seqs, finalized_at)
    review_queue.enqueue_images(connection, _filter_seqs(changes, "review"))
    if undone_revision:
        cases.reopen_cases(connection, changes[0], undone_revision)
    cases.update_cases(connection, changes)


def _filter_seqs(changes: Sequence[history.Change], outcome: Outcome) -> list[int]:
    return [change.image_seq for change in changes if change.decision.outcome == outcome]
