"""A decision's effect on other records with the same bytes, or with a similar PDQ hash."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from sqlalchemy import event, select

from figleaf.core.errors import ModerationError
from figleaf.core.hashes import TEST_IMAGE_HASHES, Fingerprint, Hash
from figleaf.database import block_entries, copy_updates, jobs, list_entries, tables
from figleaf.database.jobs import JobResult
from figleaf.evaluation.decisions import iter_reviewed_images
from figleaf.services import hash_lists, remoderation, retention, verdicts
from figleaf.services.policy_cache import PolicyCache
from figleaf.services.review import copies, decisions, listing
from figleaf.services.review.access import AdminRequiredError
from figleaf.services.review.revisions import ConflictError
from figleaf.settings import Settings
from tests.api.clients import sqlite_only
from tests.database.reviews import build_result, build_upload, store_result
from tests.database.rows import backdate_column, claim_batch, count_rows, read_record
from tests.servers import HANG_TIMEOUT

SHA256, OTHER_SHA256 = "ab" * 32, "cd" * 32
HASHES = random.Random(2).randbytes(8 * 32)
LOW, HIGH = 0.1, 0.6  # `bare_skin` scores that give "allow" and "review"


def build_pdq(flipped_bits=0):
    return Hash("pdq", (int.from_bytes(HASHES[:32]) ^ (2**flipped_bits - 1)).to_bytes(32))


def match_lists(database, sha256, fingerprint):
    cache = PolicyCache()
    cache.refresh(database)
    return cache.lists.match(sha256, fingerprint)


def upload_image(database, score=HIGH, sha256=SHA256, policy="default", flipped_bits=0):
    fingerprint = Fingerprint({"whole": build_pdq(flipped_bits).value + HASHES[32:]})
    options = {"pdq": fingerprint.to_bytes(), "matches": match_lists(database, sha256, fingerprint)}
    upload = build_upload(None, sha256, policy)
    return store_result(database, upload, {"bare_skin": score}, **options)


def read_states(database, *images):
    """Return the current outcome of each of `images`, with the code of its first reason."""
    records = (read_record(database, image.id) for image in images)
    return [(each.outcome, *(reason.code for reason in each.reasons[:1])) for each in records]


def import_hashes(database, *hashes):
    hash_lists.import_hashes(database, "block", hashes)


def claim_uploads(database, count=1):
    with database.write() as connection:
        jobs.enqueue_jobs(connection, [build_upload(sha256=SHA256) for _ in range(count)])
    return claim_batch(database, count)


def finish_uploads(database, lease, score=HIGH, **options):
    results = [build_result(job, {"bare_skin": score}, **options) for job in lease.jobs]
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, results)
    return lease.jobs


def fail_upload(database):
    lease, error = claim_uploads(database), ModerationError("model_failed", "", is_retryable=True)
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
    return lease.jobs[0]


def test_block_applies_to_the_same_bytes_under_the_same_policy_only(database, ada):
    earlier = upload_image(database, LOW)
    ada.decide(upload_image(database, LOW), "block")
    later = upload_image(database, LOW)
    unrelated = upload_image(database, LOW, policy="strict"), upload_image(database, LOW, "1" * 64)
    assert read_states(database, later) == [("block", "copy_of_blocked")]
    assert read_states(database, earlier, *unrelated) == [("allow",)] * 3


@pytest.mark.parametrize("action", ["allow", "block"])
def test_undo_reverts_the_queued_and_the_later_copies(database, ada, action):
    image, queued = upload_image(database), upload_image(database)
    other_policy = upload_image(database, policy="strict")
    decided = ada.decide(image, action)
    later = upload_image(database)
    assert [state[0] for state in read_states(database, queued, later)] == [action] * 2
    assert read_record(database, other_policy.id).revision == 1
    assert count_rows(database, tables.review_queue) == 1
    assert [row.id for row in iter_reviewed_images(database)] == [image.id]

    ada.decide(decided, "undo")
    assert (
        read_states(database, queued, later, upload_image(database))
        == [("review", "bare_skin")] * 3
    )
    with database.read() as connection:
        assert connection.scalars(select(tables.previews.c.finalized_at)).all() == [None] * 5
    assert count_rows(database, tables.review_queue) == 5


def test_latest_decision_applies_and_undo_restores_the_earlier_one(database, ada, admin):
    first = ada.decide(upload_image(database), "block")
    second, third = upload_image(database), upload_image(database)
    appealed = admin.decide(second, "allow")
    assert read_states(database, first, third) == [
        ("block", "moderator_blocked"),
        ("allow", "copy_of_allowed"),
    ]
    admin.decide(appealed, "undo")
    states = read_states(database, second, third, upload_image(database))
    assert [state[0] for state in states] == ["block"] * 3


def test_won_appeal_overrides_only_the_entries_of_its_time(database, ada):
    ada.decide(upload_image(database), "block", block_list=True)
    ada.decide(upload_image(database), "allow")
    similar = upload_image(database, sha256=OTHER_SHA256, flipped_bits=5)
    assert (upload_image(database).outcome, similar.outcome) == ("allow", "block")
    import_hashes(database, build_pdq(30))  # more distant than the overridden entries
    assert read_states(database, upload_image(database)) == [("block", "block_list")]


def test_allow_against_any_imported_entry_requires_an_admin(database, ada, admin, monkeypatch):
    monkeypatch.setattr(block_entries, "MAX_UNCACHED_BYTES", 0)
    monkeypatch.setattr(block_entries, "MAX_SEGMENTS", 1)
    ada.decide(upload_image(database), "block", block_list=True)
    import_hashes(database, build_pdq(30))
    blocked = upload_image(database)
    with pytest.raises(AdminRequiredError, match="only an admin can allow"):
        ada.decide(blocked, "allow")
    with database.read() as connection:
        imported = listing.find_matching_entries(connection, blocked)[-1]
    with pytest.raises(AdminRequiredError, match="only an admin can remove"):
        listing.remove_entry(database, blocked, imported.seq, ada.key)
    admin.decide(blocked, "allow")
    assert upload_image(database).outcome == "allow"


def test_escalated_entry_requires_an_admin_after_release_and_undo(database, ada, admin):
    released = admin.decide(ada.decide(upload_image(database), "escalate"), "release")
    restored = admin.decide(admin.decide(released, "allow"), "undo")
    with pytest.raises(AdminRequiredError):
        ada.decide(restored, "allow")
    with database.read() as connection:
        assert {each.actor for each in listing.find_matching_entries(connection, restored)} == {
            "ada"
        }


def test_test_image_stays_blocked_after_an_allow(database, ada):
    sha256 = TEST_IMAGE_HASHES[0].value.hex()
    ada.decide(upload_image(database, sha256=sha256), "allow")
    assert upload_image(database, sha256=sha256).outcome == "block"


def test_copy_is_requeued_when_its_last_entry_is_removed(database):
    import_hashes(database, build_pdq(3), build_pdq(9))
    image = upload_image(database, LOW)
    hash_lists.remove_hashes(database, "block", [build_pdq(3)])
    assert read_states(database, image) == [("block", "block_list")]
    hash_lists.remove_hashes(database, "block", [build_pdq(9)])
    assert read_states(database, image) == [("review", "list_entry_removed")]


def test_backfill_leaves_requeued_copies_to_the_moderators(database, ada, admin):
    held = ada.decide(upload_image(database, sha256="c" * 64), "escalate")
    with database.write() as connection:
        list_entries.remove_source(connection, held.id)
    copy = upload_image(database, LOW, OTHER_SHA256, flipped_bits=5)
    admin.decide(held, "release")
    import_hashes(database, build_pdq(3))
    delisted = upload_image(database, LOW)
    hash_lists.remove_hashes(database, "block", [build_pdq(3)])
    with database.write() as connection:
        remoderation.requeue_records(connection, {delisted.id: None, copy.id: None})
    expected = [("review", "list_entry_removed"), ("review", "copy_of_held")]
    assert read_states(database, delisted, copy) == expected


def test_undo_of_an_appeal_blocks_the_requeued_copies_again(database, ada):
    listed = ada.decide(upload_image(database), "block", block_list=True)
    similar = upload_image(database, LOW, OTHER_SHA256, flipped_bits=5)
    allowed = ada.decide(listed, "allow")
    assert read_states(database, similar) == [("review", "list_entry_removed")]
    ada.decide(allowed, "undo")
    assert read_states(database, similar) == [("block", "block_list")]


def test_undo_of_an_appeal_blocks_the_copies_that_it_allowed(database, ada):
    def upload_similar(sha256):
        return upload_image(database, sha256=sha256, flipped_bits=5)

    ada.decide(upload_similar(OTHER_SHA256), "allow")
    hash_lists.import_hashes(database, "allow", [Hash.from_hex("sha256", "1" * 64)])
    listed = ada.decide(upload_image(database), "block", block_list=True)
    similar = upload_similar(OTHER_SHA256), upload_similar("1" * 64)
    allowed = ada.decide(listed, "allow")
    assert read_states(database, *similar) == [
        ("allow", "copy_of_allowed"),
        ("allow", "allow_list"),
    ]
    ada.decide(allowed, "undo")
    assert read_states(database, *similar) == [("block", "block_list")] * 2


def test_escalation_outranks_an_earlier_allow_against_the_same_entry(database, ada, admin):
    def upload_similar():
        return upload_image(database, sha256=OTHER_SHA256, flipped_bits=5)

    listed = ada.decide(upload_image(database), "block", block_list=True)
    appealed = ada.decide(upload_similar(), "allow")
    admin.decide(ada.decide(listed, "escalate"), "release")
    assert read_states(database, appealed, upload_similar()) == [
        ("block", "released"),
        ("block", "block_list"),
    ]


@sqlite_only
def test_failed_release_leaves_the_hold_in_the_cache(database, ada, admin, monkeypatch):
    held = ada.decide(upload_image(database), "escalate")
    copy, records = upload_image(database), Mock()
    records.get_record.side_effect = OSError("disk full")  # the transaction's last statement
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(decisions, "records", records)
        admin.decide(held, "release")
    import_hashes(database, build_pdq(99))  # reuses the version that was rolled back
    with pytest.raises(AdminRequiredError):
        ada.decide(copy, "block")


@pytest.mark.parametrize("action", ["allow", "block"])
def test_block_of_a_requeued_copy_states_its_current_reasons(database, ada, action):
    decided = ada.decide(upload_image(database), action)
    copy = upload_image(database)
    ada.decide(decided, "undo")
    blocked = ada.decide(read_record(database, copy.id), "block")
    assert [reason.code for reason in blocked.reasons] == ["moderator_blocked", "bare_skin"]
    assert blocked.to_public_dict()["automated_detection"]


def test_block_does_not_cite_a_removed_entry(database, ada):
    import_hashes(database, build_pdq())
    image = upload_image(database, LOW)
    hash_lists.remove_hashes(database, "block", [build_pdq()])
    blocked = ada.decide(read_record(database, image.id), "block")
    assert [reason.code for reason in blocked.reasons] == ["moderator_blocked"]


def test_copy_stays_held_until_every_matching_hold_is_released(database, ada, admin):
    copy = ada.decide(upload_image(database, LOW, "1" * 64, flipped_bits=20), "allow")
    first = upload_image(database)
    second = upload_image(database, sha256=OTHER_SHA256, flipped_bits=40)
    first, second = ada.decide(first, "escalate"), ada.decide(second, "escalate")
    admin.decide(first, "release")
    assert read_record(database, copy.id).held
    admin.decide(second, "release")
    assert read_states(database, copy) == [("block", "released")]
    assert not read_record(database, copy.id).held


def test_verdict_in_flight_sees_a_decision_and_a_removal(database, ada):
    listed = ada.decide(upload_image(database), "block", block_list=True)
    lease, stale_matches = claim_uploads(database), match_lists(database, SHA256, None)
    requeued = ada.decide(listed, "undo")
    (job,) = finish_uploads(database, lease, matches=stale_matches)
    assert read_states(database, job) == [("review", "bare_skin")]

    lease = claim_uploads(database)
    ada.decide(requeued, "block")
    assert read_states(database, *finish_uploads(database, lease, LOW)) == [
        ("block", "copy_of_blocked")
    ]


@pytest.mark.parametrize(("action", "expected"), [("allow", "error"), ("block", "block")])
def test_failed_analysis_can_be_blocked_but_not_allowed(database, ada, action, expected):
    ada.decide(upload_image(database), action)
    assert read_record(database, fail_upload(database).id).outcome == expected


def test_failed_copy_hides_no_pdq_match_of_the_same_bytes(database, ada):
    import_hashes(database, build_pdq(3))
    image, copy = upload_image(database), upload_image(database)
    fail_upload(database)  # it has no PDQ hashes
    ada.decide(ada.decide(image, "block"), "undo")
    assert [state[0] for state in read_states(database, image, copy)] == ["block"] * 2


def test_earlier_error_follows_a_block_and_each_undo(database, ada):
    failed, image, outcomes = fail_upload(database), upload_image(database), []
    for action in ("block", "allow", "undo", "undo"):
        image = ada.decide(image, action)
        outcomes.append(read_record(database, failed.id).outcome)
    assert outcomes == ["block", "error", "block", "error"]


def test_concurrent_decisions_and_verdicts_leave_one_outcome(database, ada, admin):
    first, second = upload_image(database), upload_image(database)
    leases = [claim_uploads(database) for _ in range(6)]
    with ThreadPoolExecutor(8) as pool:
        decisions = (
            pool.submit(ada.decide, first, "allow"),
            pool.submit(admin.decide, second, "block"),
        )
        uploads = [job for (job,) in pool.map(lambda x: finish_uploads(database, x), leases)]
    (error,) = filter(None, (future.exception() for future in decisions))
    assert isinstance(error, ConflictError)
    assert len({state[0] for state in read_states(database, first, second, *uploads)}) == 1


def test_sweeper_finishes_a_flood_in_pages(database, ada, monkeypatch):
    monkeypatch.setattr(copy_updates, "PAGE_SIZE", 10)
    monkeypatch.setattr(copies, "REQUEST_SECONDS", 0)
    image = upload_image(database)
    finish_uploads(database, claim_uploads(database, 35))
    assert len(ada.claim()) == 1  # an identical file is not preloaded
    ada.decide(image, "block")
    assert count_rows(database, tables.review_queue) == 25
    copies.resume_updates(database)
    assert count_rows(database, tables.review_queue) == 0
    assert count_rows(database, tables.copy_updates) == 0


def test_batch_reads_the_decisions_in_one_query(database, ada):
    ada.decide(upload_image(database), "block")
    lease, statements = claim_uploads(database, 20), []
    event.listen(database.engine, "before_cursor_execute", lambda *args: statements.append(args[2]))
    finish_uploads(database, lease)
    assert sum("standing_decisions" in each or "list_entries" in each for each in statements) == 1


def test_decision_lasts_as_long_as_any_record_of_its_bytes(database, blobs, ada):
    blocked = ada.decide(upload_image(database, LOW), "block")
    upload_image(database, LOW)
    retention.erase_image(database, blobs, blocked.id)
    assert upload_image(database, LOW).outcome == "block"
    backdate_column(database, tables.images.c.created_at, 999 * 86400)
    retention.erase_expired(database, Settings())
    assert count_rows(database, tables.standing_decisions) == 0

    retention.erase_image(database, blobs, ada.decide(upload_image(database), "block").id)
    assert count_rows(database, tables.standing_decisions) == 0


@sqlite_only
def test_copy_of_a_released_image_is_never_allowed_automatically(database, ada, admin):
    held = ada.decide(upload_image(database), "escalate")
    with database.write() as connection:
        list_entries.remove_source(connection, held.id)
    first, second = (upload_image(database, LOW, OTHER_SHA256, flipped_bits=5) for _ in range(2))
    admin.decide(held, "release")
    assert read_states(database, first) == [("review", "copy_of_held")]
    ada.decide(ada.decide(second, "block"), "undo")
    assert read_record(database, first.id).outcome == "review"


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_decision_does_not_wait_for_a_verdict_that_is_being_stored(database, ada):
    lease = claim_uploads(database)
    record, results = (
        read_record(database, lease.jobs[0].id),
        [build_result(lease.jobs[0], {"bare_skin": HIGH})],
    )
    with ThreadPoolExecutor(1) as pool, database.write() as connection:
        # A worker takes these row locks before the lock of decisions, so a wait would deadlock.
        jobs.lock_results(connection, lease, results)
        with pytest.raises(ConflictError, match="no verdict yet"):
            pool.submit(ada.decide, record, "block").result(HANG_TIMEOUT)
