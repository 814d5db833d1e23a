"""An image and the lists: the hashes that represent it, and the entries that match it."""

from collections.abc import Sequence

from sqlalchemy import Connection

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import (
    Hash,
    ListName,
)
from figleaf.core.policy import FLAGGED
from figleaf.core.views import ViewLocation
from figleaf.database import (
    holds,
    list_entries,
    standing_decisions,
)
from figleaf.database.block_entries import BlockEntry, EntryMatcher
from figleaf.database.connection import Database
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.services.review import copies
from figleaf.services.review.access import AdminRequiredError, check_hold_access
from figleaf.services.review.revisions import ConflictError


class NotListableError(FigleafError):
    """The list does not accept this hash or image."""


def get_image_hashes(connection: Connection, name: ListName, record: Record) -> list[Hash]:
    """Return the hashes that represent `record` on the list `name`. Raises `NotListableError`."""
    if record.sha256 is None or (name == "block" and record.status != "done"):
        raise NotListableError(f"image {record.id} has no hashes, or not yet")
    sha256 = Hash.from_hex("sha256", record.sha256)
    if name == "allow" or record.findings is None:
        return [sha256]
    reasons = record.reasons if record.outcome in FLAGGED else ()
    flagged = [view for reason in reasons for view in reason.views]
    if record.outcome in FLAGGED:  # a reason from schema 0001 names no view
        flagged.insert(0, record.findings.view)
    labels = _select_view_labels(record.findings.views, flagged)
    return [sha256, *holds.get_fingerprint(connection, record).build_entries(labels)]


def get_all_image_hashes(connection: Connection, record: Record) -> list[Hash]:
    """Return every hash that `get_image_hashes` may have returned for `record` in any state."""
    sha256 = [Hash.from_hex("sha256", record.sha256)] if record.sha256 else []
    return sha256 + holds.get_fingerprint(connection, record).get_upright_hashes()


def _select_view_labels(
    views: Sequence[ViewLocation], flagged: Sequence[ViewLocation]
) -> list[str]:
    """Return the labels of those `views` of a file that go on the block list.

    They are the `flagged` views and their whole frames, or every whole frame if none is flagged.
    Other frames are omitted, because an uploader may put anybody's photo before the flagged one.
    """
    if not flagged:
        return [view.label for view in views if view.box is None]
    frames = [ViewLocation(x.frame_index, x.timestamp_seconds, track=x.track) for x in flagged]
    # A re-encoded video may score other frames of a flagged shot, but shares its whole seconds.
    shots = {view.shot for view in flagged} & {view.shot for view in views if view.shot_index}
    shot_frames = (view for view in views if view.shot in shots and view.box is None)
    listed = *frames, *(view.whole_frame for view in flagged), *flagged, *shot_frames
    return list(dict.fromkeys(view.label for view in listed))


def block_image(connection: Connection, record: Record, actor: str) -> None:
    """Add `record` to the block list. The lock order requires this before the revision."""
    hashes = get_image_hashes(connection, "block", record)
    list_entries.add_hashes(connection, "block", hashes, source=record.id, actor=actor)


def find_matching_entries(connection: Connection, record: Record) -> list[BlockEntry]:
    """Return the block list's entries that match `record` now, oldest first."""
    fingerprint = holds.get_fingerprint(connection, record)
    entries = EntryMatcher(connection).find_entries(record.sha256, fingerprint)
    return [entry for entry in entries if entry.applies_to(record.policy_name)]


def remove_entry(database: Database, record: Record, entry_seq: int, key: ApiKey) -> None:
    """Remove the entry `entry_seq` that matches `record`, with the other hashes of its source.

    Images that only those blocked return to the queue. Raises `ConflictError` or
    `AdminRequiredError`.
    """
    with database.write() as connection:
        standing_decisions.lock_decisions(connection)
        check_hold_access(connection, record, key)
        entries = {entry.seq: entry for entry in find_matching_entries(connection, record)}
        if (entry := entries.get(entry_seq)) is None:
            raise ConflictError("that entry is no longer on the block list")
        if entry.requires_admin and not key.has_scope("admin"):
            raise AdminRequiredError("only an admin can remove an imported or escalated entry")
        hashes = [entry.listed]
        if entry.source:
            hashes = list_entries.get_source_hashes(connection, entry.source)
        list_entries.remove_source(connection, entry.source, *hashes)
        updates = copies.schedule_requeue(connection, hashes, key.name)
    copies.run_updates(database, updates)
