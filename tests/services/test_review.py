import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select, text

from figleaf.core.errors import ModerationError
from figleaf.core.hashes import Fingerprint
from figleaf.database import history, holds, jobs, keys, records, review_actions, tables
from figleaf.database.jobs import JobResult
from figleaf.database.tables import images, previews, skin_maps
from figleaf.services import retention, verdicts
from figleaf.services.review.access import AdminRequiredError, check_hold_access
from figleaf.services.review.revisions import ConflictError
from figleaf.settings import Settings
from figleaf.storage.blobs import get_upload_key
from tests.api.clients import sqlite_only
from tests.database.reviews import Moderator, build_upload, create_moderated_image
from tests.database.rows import (
    backdate_column,
    claim_batch,
    count_rows,
    enqueue_images,
    read_record,
)
from tests.findings import ABSTAINED

DAY = 86400
HASHES = random.Random(1).randbytes(8 * 32)


def build_fingerprint(flipped_bits=0, rotated=False):
    upright = (int.from_bytes(HASHES[:32]) ^ (2**flipped_bits - 1)).to_bytes(32)
    hashes = HASHES[32:] + upright if rotated else upright + HASHES[32:]
    return Fingerprint({"whole": hashes}).to_bytes()


def advance_time(database, seconds, **settings):
    backdate_column(database, tables.review_actions.c.created_at, seconds)
    backdate_column(database, previews.c.finalized_at, seconds)
    retention.erase_expired(database, Settings(**settings))


def fail_queued_job(database):
    """Finish the queued job with a retryable error, and return its record."""
    lease, error = claim_batch(database), ModerationError("a", "server error", is_retryable=True)
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
    return read_record(database, lease.jobs[0].id)


def retry_errors(database):
    with database.write() as connection:
        retriable_ids = [record.id for record in records.iter_retriable(connection)]
        assert jobs.retry_jobs(connection) == retriable_ids
    return retriable_ids


def test_decision_changes_the_outcome_and_keeps_the_automatic_verdict(database, ada):
    before = create_moderated_image(database)
    after = ada.decide(before, "block")
    assert [reason.code for reason in after.reasons] == ["moderator_blocked", "bare_skin"]
    assert after.findings == before.findings
    with database.read() as connection:
        view = connection.execute(text("SELECT outcome, revision FROM verdicts")).all()
        events = history.get_history(connection, before.seq).events
    assert view == [("block", 2)]
    assert [(event.outcome, event.decided_by) for event in events] == [
        ("review", None),
        ("block", "ada"),
    ]
    assert ada.claim() == []


def test_only_one_concurrent_decision_succeeds(database):
    image = create_moderated_image(database)
    moderators = [Moderator(database, f"moderator {number}") for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(moderator.decide, image, "block", block_list=True)
            for moderator in moderators
        ]
    (winner,) = [
        moderator
        for moderator, future in zip(moderators, futures, strict=True)
        if not future.exception()
    ]
    for error in filter(None, (future.exception() for future in futures)):
        assert isinstance(error, ConflictError)
        assert f"{winner.key.name} set it to block" in str(error)
    assert read_record(database, image.id).revision == 2


def test_image_without_a_verdict_cannot_be_decided(database, intake, ada):
    with pytest.raises(ConflictError, match="no verdict yet"):
        ada.decide(read_record(database, enqueue_images(intake)[0]), "allow")


def test_undo_restores_the_outcome_the_queue_and_the_block_list(database, ada):
    image = create_moderated_image(database, "a", pdq=build_fingerprint())
    blocked = ada.decide(image, "block", block_list=True)
    assert count_rows(database, tables.list_entries) == 2
    requeued = ada.decide(blocked, "undo")
    assert (requeued.outcome, requeued.revision) == ("review", 3)
    assert count_rows(database, tables.list_entries) == 0
    advance_time(database, 99 * DAY)
    assert (ada.claim(reason="bare_skin"), count_rows(database, previews)) == (["a"], 1)

    appealed = ada.decide(ada.decide(requeued, "block", block_list=True), "allow")
    assert count_rows(database, tables.list_entries) == 0
    assert ada.decide(appealed, "undo").outcome == "block"
    assert count_rows(database, tables.list_entries) == 2


def test_undo_is_limited_to_the_actors_recent_decision(database, ada, admin):
    allowed = ada.decide(create_moderated_image(database), "allow")
    overruled = admin.decide(ada.decide(create_moderated_image(database), "allow"), "block")
    for moderator, image in ((admin, allowed), (ada, overruled)):
        with pytest.raises(ConflictError, match="only your own"):
            moderator.decide(image, "undo")
    backdate_column(database, tables.review_actions.c.created_at, review_actions.UNDO_SECONDS + 1)
    with pytest.raises(ConflictError, match="5 minutes"):
        ada.decide(allowed, "undo")


def test_previews_expire_after_the_undo_or_appeal_period(database, ada):
    ada.decide(create_moderated_image(database), "allow")
    ada.decide(create_moderated_image(database), "block")
    retention.erase_expired(database, Settings(appeal_days=0))
    assert count_rows(database, previews) == 2
    for seconds, expected_count in (
        (review_actions.UNDO_SECONDS + 1, 1),
        (189 * DAY, 1),
        (191 * DAY, 0),
    ):
        advance_time(database, seconds)
        assert count_rows(database, previews) == expected_count


def test_undo_to_an_earlier_allow_keeps_the_preview_for_the_undo_period(database, ada):
    ada.decide(ada.decide(ada.decide(create_moderated_image(database), "allow"), "block"), "undo")
    ada.decide(ada.decide(create_moderated_image(database), "allow"), "block")
    assert count_rows(database, previews) == 2
    advance_time(database, review_actions.UNDO_SECONDS + 1)
    assert count_rows(database, previews) == 1


@sqlite_only
def test_a_new_key_with_a_reused_name_inherits_no_undo_and_no_skip(database, ada):
    blocked = ada.decide(create_moderated_image(database), "block")
    ada.skip(create_moderated_image(database, "skipped"))
    with database.write() as connection:
        keys.revoke_key(connection, "ada")
    new_ada = Moderator(database, "ada")
    with pytest.raises(ConflictError, match="only your own"):
        new_ada.decide(blocked, "undo")
    assert new_ada.claim() == ["skipped"]


def test_repeated_undo_reverts_each_decision_on_one_image(database, ada):
    image = ada.decide(
        ada.decide(create_moderated_image(database), "block", block_list=True), "allow"
    )
    for expected in (("block", 1), ("review", 0)):
        with database.read() as connection:
            action = review_actions.find_undoable_action(connection, ada.key.id)
        assert action.revision == image.revision
        image = ada.decide(image, "undo")
        assert (image.outcome, count_rows(database, tables.list_entries)) == expected
    assert count_rows(database, tables.standing_decisions) == 0


def test_escalated_image_is_held_until_an_admin_releases_it(database, blobs, ada, admin):
    held = ada.decide(create_moderated_image(database, gore=0.99), "escalate")
    assert (held.outcome, held.held) == ("block", True)
    assert count_rows(database, tables.list_entries) == 1
    backdate_column(database, images.c.created_at, 999 * DAY)
    advance_time(database, 999 * DAY)
    assert (count_rows(database, previews), count_rows(database, skin_maps)) == (1, 1)
    with pytest.raises(retention.ImageHeldError):
        retention.erase_image(database, blobs, held.id)
    for action in ("undo", "allow", "release"):
        with pytest.raises(AdminRequiredError):
            ada.decide(held, action)
    with pytest.raises(ConflictError, match="release it first"):
        admin.decide(held, "allow")
    released = admin.decide(held, "release")
    assert (released.outcome, released.held) == ("block", False)
    assert retention.erase_image(database, blobs, held.id)


def test_copies_of_a_held_image_are_restricted_to_admins(database, ada, admin):
    original = create_moderated_image(database, "original", pdq=build_fingerprint())
    copies = [
        create_moderated_image(database, "same bytes", sha256=original.sha256),
        create_moderated_image(
            database, "rotated and resized", pdq=build_fingerprint(31, rotated=True)
        ),
    ]
    create_moderated_image(database, "other", pdq=build_fingerprint(32))
    held = ada.decide(original, "escalate")
    assert ada.claim(keep=copies) == ["other"]
    copies = [read_record(database, copy.id) for copy in copies]
    later_copy = create_moderated_image(database, "later", sha256=original.sha256, gore=0.99)
    for copy in (*copies, later_copy):
        with database.read() as connection, pytest.raises(AdminRequiredError):
            check_hold_access(connection, copy, ada.key)
        with pytest.raises(AdminRequiredError):
            ada.decide(copy, "allow")
    create_moderated_image(database, "waiting", pdq=build_fingerprint(31))
    assert (ada.claim(), admin.claim()) == (["other"], ["waiting"])
    backdate_column(database, tables.review_queue.c.claimed_until, 999)
    admin.decide(held, "release")
    assert ada.claim() == ["other", "waiting"]


def test_copy_of_a_held_image_is_not_allowed_without_a_list_match(database, ada, admin):
    """The list may have lost its entry, or the worker may have read it before the escalation."""
    original = create_moderated_image(database, pdq=build_fingerprint())
    assert (
        create_moderated_image(database, pdq=build_fingerprint(), bare_skin=0.1).outcome == "allow"
    )
    held = ada.decide(original, "escalate")
    identical = {"sha256": original.sha256, "policy": "strict"}
    for name, hashes in (("a", identical), ("b", {"pdq": build_fingerprint(31)})):
        copy = create_moderated_image(database, name, bare_skin=0.1, **hashes)
        assert (copy.outcome, copy.reasons[0].code) == ("review", "copy_of_held")
    assert (
        create_moderated_image(database, pdq=build_fingerprint(32), bare_skin=0.1).outcome
        == "allow"
    )
    assert (ada.claim(), admin.claim()) == ([], ["a", "b"])
    admin.decide(held, "release")
    assert (
        create_moderated_image(database, pdq=build_fingerprint(), bare_skin=0.1).outcome == "allow"
    )


def test_held_hashes_are_cached_until_they_change(database, ada, monkeypatch):
    ada.decide(create_moderated_image(database, pdq=build_fingerprint()), "escalate")
    copy = create_moderated_image(database, pdq=build_fingerprint())
    with database.read() as connection:
        assert holds.HoldMatcher(connection).matches_record(copy)
        monkeypatch.setattr(holds, "_SELECT_HELD_HASHES", None)
        assert holds.HoldMatcher(connection).matches_record(copy)


def test_undo_makes_an_error_retriable_again(database, blobs, intake, ada):
    (image,) = enqueue_images(intake)
    blocked = ada.decide(fail_queued_job(database), "block")
    assert retry_errors(database) == []
    retention.erase_orphans(database, blobs)
    ada.decide(blocked, "undo")
    assert (retry_errors(database), blobs.get(get_upload_key(image))) == ([image], b"bytes")


def test_decided_error_keeps_its_upload_for_the_undo_period(database, intake, ada):
    enqueue_images(intake)
    blocked = ada.decide(fail_queued_job(database), "block")
    with database.read() as connection:
        retention_time = connection.scalar(select(images.c.retry_until)) - blocked.updated_at
    assert round(retention_time.total_seconds()) == review_actions.UNDO_SECONDS


def test_image_that_was_never_received_cannot_be_allowed(database, ada):
    with database.write() as connection:
        jobs.enqueue_jobs(connection, [build_upload() | {"sha256": None}])
    image = fail_queued_job(database)
    with pytest.raises(ConflictError, match="never received"):
        ada.decide(image, "allow")
    assert ada.decide(image, "block").outcome == "block"


def test_history_records_the_kind_of_each_event(database, admin):
    image = create_moderated_image(database)
    actions = ["allow", "undo", "block", "escalate", "release"]
    for action in actions:
        image = admin.decide(image, action)
    with database.read() as connection:
        image_history = history.get_history(connection, image.seq)
    assert [event.kind for event in image_history.events] == ["verdict", *actions]
    assert [event.kind for event in image_history.effective_events] == ["verdict", *actions[2:]]


def test_undo_requeues_an_image_under_a_reason_that_has_no_score(database, ada):
    image = create_moderated_image(database, "greyscale", bare_skin=ABSTAINED)
    ada.decide(ada.decide(image, "allow"), "undo")
    assert ada.claim(reason="no_colour") == ["greyscale"]
