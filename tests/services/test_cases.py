"""Reports, appeals and rules in every state of a record."""

import hashlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from sqlalchemy import update

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.database import (
    complaints,
    deliveries,
    history,
    holds,
    jobs,
    keys,
    review_actions,
    tables,
)
from figleaf.database.jobs import JobResult
from figleaf.services import previews, retention, verdicts, webhooks
from figleaf.services.review import complaints as service
from figleaf.services.review.access import OwnDecisionError
from figleaf.services.review.revisions import ConflictError
from figleaf.settings import Settings
from figleaf.storage.blobs import get_upload_key
from tests import shapes
from tests.api.clients import sqlite_only
from tests.api.pages.uploads import create_cell, store_frames
from tests.database import rows
from tests.database.complaints import RULES_POLICY, file_complaint, store_rules
from tests.database.reviews import (
    Moderator,
    build_result,
    build_upload,
    create_moderated_image,
    create_secret,
    store_result,
)

PNG = shapes.create_png(shapes.BLUE)
DAY = 86400


def create_allowed(database, name=None):
    sha256 = hashlib.sha256(PNG).hexdigest()
    return create_moderated_image(database, name, sha256=sha256, bare_skin=0.1)


def list_resolutions(database, record, kind):
    with database.read() as connection:
        return [x.resolution for x in complaints.list_complaints(connection, record.seq, kind, 99)]


def get_statement(record):
    public = record.to_public_dict()
    return public["rule"], public["automated_detection"], public["automated_decision"]


def run_retention(database, days):
    """Apply retention as if `days` had passed since every decision."""
    actions, thumbnails = tables.review_actions.c, tables.previews.c
    for column in (actions.created_at, thumbnails.finalized_at, tables.complaints.c.resolved_at):
        rows.backdate_column(database, column, days * DAY)
    retention.erase_expired(database, Settings(appeal_days=30))


def test_reports_join_one_case_raise_its_priority_and_change_no_record(database, ada):
    flagged = create_moderated_image(database, "flagged", bare_skin=0.9)
    once, twice = (create_moderated_image(database, x, bare_skin=0.1) for x in ("once", "twice"))
    for record in (once, twice, twice):
        file_complaint(database, record)
    assert rows.read_record(database, twice.id) == twice
    assert ada.claim() == ada.claim(order="riskiest") == ["twice", "once"]
    assert ada.claim(case="appeal") == []
    for _ in range(3):
        file_complaint(database, flagged)
    assert ada.claim(case="report") == ["flagged", "twice"]
    assert ada.claim(reason="bare_skin") == ["flagged"]

    kept = ada.decide(twice, "allow")  # with the revision from before the reports
    assert (kept.outcome, kept.revision) == ("allow", 2)
    assert list_resolutions(database, twice, "report") == ["dismissed"] * 2
    assert ada.claim() == ["flagged", "once"]


def test_concurrent_retries_count_once_and_a_flood_is_bounded(database, monkeypatch):
    monkeypatch.setattr(service, "MAX_OPEN_REPORTS", 3)
    record = create_allowed(database)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: file_complaint(database, record, idempotency_key="k"), "1234")
    assert sorted(is_new for _, is_new in results) == [False, False, False, True]
    assert file_complaint(database, record, reporter_id="u")[1]
    assert not file_complaint(database, record, reporter_id="u", text="again")[1]
    file_complaint(database, record)
    with pytest.raises(service.TooManyReportsError, match="limit of 3"):
        file_complaint(database, record)
    assert not file_complaint(database, record, idempotency_key="k")[1]
    assert rows.count_rows(database, tables.complaints) == 3


def test_an_appeal_goes_to_another_key_even_of_the_same_name(database, ada):
    blocked = ada.decide(create_moderated_image(database, "a"), "block")
    copy = create_moderated_image(database, "copy", sha256=blocked.sha256)
    for record in (blocked, copy):
        file_complaint(database, record, "appeal")
    create_secret(database, "platform", "admin")
    assert ada.claim(case="appeal") == ["a"]  # the only moderator

    bob = Moderator(database, "bob")
    assert ada.claim(keep=[blocked]) == []
    for action in ("allow", "block"):
        with pytest.raises(OwnDecisionError):
            ada.decide(blocked, action)
    with database.write() as connection:
        keys.revoke_key(connection, "ada")
    new_ada = Moderator(database, "ada")
    assert new_ada.claim(keep=[copy]) == ["copy"]

    assert bob.decide(blocked, "allow").outcome == "allow"
    assert [list_resolutions(database, x, "appeal") for x in (blocked, copy)] == [["reversed"]] * 2
    assert rows.count_rows(database, tables.review_queue) == 0


@pytest.mark.parametrize(("age_seconds", "resolution"), [(0, None), (DAY, "reversed")])
def test_reverting_an_allow_in_the_undo_period_reopens_the_appeal_of_a_copy(
    database, ada, admin, age_seconds, resolution
):
    blocked = ada.decide(create_moderated_image(database, "a"), "block")
    copy = create_moderated_image(database, "copy", sha256=blocked.sha256)
    file_complaint(database, copy, "appeal")
    allowed = admin.decide(blocked, "allow")
    rows.backdate_column(database, tables.complaints.c.resolved_at, age_seconds)
    admin.decide(allowed, "block" if age_seconds else "undo")
    assert rows.read_record(database, copy.id).outcome == "block"
    assert list_resolutions(database, copy, "appeal") == [resolution]
    assert admin.claim(case="appeal") == ([] if resolution else ["copy"])
    assert ada.claim() == []


def test_undoing_a_block_does_not_let_its_author_resolve_the_appeal(database, ada):
    bob, record = Moderator(database, "bob"), ada.decide(create_moderated_image(database), "block")
    file_complaint(database, record, "appeal")
    record = ada.decide(record, "undo")
    with pytest.raises(OwnDecisionError):
        ada.decide(record, "block")
    bob.decide(bob.decide(bob.decide(record, "block"), "undo"), "allow")
    assert list_resolutions(database, record, "appeal") == ["reversed"]


@sqlite_only
def test_a_block_is_appealed_once_and_nothing_else_is(database, ada):
    for record in (create_allowed(database), create_moderated_image(database)):
        with pytest.raises(ConflictError, match="only a block"):
            file_complaint(database, record, "appeal")
    record = create_moderated_image(database, gore=0.99)
    first, _ = file_complaint(database, record, "appeal", text="why?")
    assert file_complaint(database, record, "appeal", text="why?") == (first, False)
    with pytest.raises(ConflictError, match="open appeal"):
        file_complaint(database, record, "appeal", text="another")
    record = ada.decide(record, "block")
    with pytest.raises(ConflictError, match="upheld"):
        file_complaint(database, record, "appeal")
    record = ada.decide(ada.decide(record, "allow"), "block")  # a new block
    file_complaint(database, record, "appeal")
    assert list_resolutions(database, record, "appeal") == [None, "upheld"]


def test_an_appeal_that_an_undo_reopened_is_the_only_open_one(database, ada):
    record = create_moderated_image(database, gore=0.99)
    first, _ = file_complaint(database, record, "appeal", text="first")
    record = ada.decide(ada.decide(record, "allow"), "block")
    file_complaint(database, record, "appeal", text="second")
    record = ada.decide(ada.decide(record, "undo"), "undo")
    assert file_complaint(database, record, "appeal", text="first") == (first, False)


def test_each_step_has_a_webhook_with_the_record_and_an_undo_reopens_the_case(database, ada):
    with database.write() as connection:
        deliveries.initialize_cursor(connection)
    record = create_allowed(database, "a")
    first, _ = file_complaint(database, record, text="secret", reporter_id="secret")
    blocked = ada.decide(record, "block", note="secret")
    file_complaint(database, blocked)
    assert ada.decide(blocked, "undo").outcome == "allow"
    assert list_resolutions(database, record, "report") == [None, None]
    assert ada.claim(case="report") == ["a"]

    with database.write() as connection:
        deliveries.create_deliveries(connection, 99)
        messages = deliveries.claim_deliveries(connection, 99, 1)
        feed = history.list_events_after(connection, 0, 99)
    payloads = list(map(webhooks.build_payload, messages))
    assert [(x["type"], x["data"]["revision"], x["data"]["outcome"]) for x in payloads] == [
        ("image.verdict", 1, "allow"),
        ("report.received", 1, "allow"),
        ("image.verdict", 2, "block"),
        ("report.resolved", 2, "block"),
        ("report.received", 2, "block"),
        ("image.verdict", 3, "allow"),
        ("report.reopened", 3, "allow"),
    ]
    assert payloads[3]["case"] == {"ids": (first.id,), "resolution": "actioned"}
    assert "secret" not in str(payloads)
    assert len({message.id for message in messages}) == len(messages)
    assert [entry.event.revision for entry in feed] == [1, 2, 3]


@sqlite_only
def test_the_case_of_a_held_image_waits_for_its_release(database, ada, admin):
    record = create_moderated_image(database, "a")
    file_complaint(database, record)
    held = ada.decide(record, "escalate")
    assert list_resolutions(database, record, "report") == ["actioned"]
    file_complaint(database, held, "appeal")
    assert admin.claim() == []
    with database.read() as connection:
        assert [image.has_appeal for image in holds.list_held_images(connection, 9)] == [True]
    admin.decide(held, "release")
    assert (ada.claim(), admin.claim(case="appeal")) == ([], ["a"])


@sqlite_only
def test_a_report_needs_a_verdict_and_survives_the_retry_of_an_error(database, intake, ada):
    (image_id,) = rows.enqueue_images(intake)
    with pytest.raises(ConflictError, match="no verdict yet"):
        file_complaint(database, rows.read_record(database, image_id))
    lease, error = rows.claim_batch(database), ModerationError("time_limit", "", is_retryable=True)
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
    file_complaint(database, rows.read_record(database, image_id))
    assert len(ada.claim()) == 1
    with database.write() as connection:
        jobs.retry_jobs(connection)
    assert ada.claim() == []
    lease = rows.claim_batch(database)
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, [build_result(lease.jobs[0], {"gore": 0.6})])
    assert len(ada.claim(case="report")) == len(ada.claim(reason="gore")) == 1


@sqlite_only
def test_a_decision_on_a_copy_leaves_a_report_open_with_its_preview(database, ada):
    reported = create_moderated_image(database, "reported")
    file_complaint(database, reported)
    ada.decide(create_moderated_image(database, sha256=reported.sha256), "allow")
    run_retention(database, 1)
    assert rows.read_record(database, reported.id).outcome == "allow"
    assert ada.claim() == ["reported"]
    assert rows.count_rows(database, tables.previews) == 1


def test_an_open_case_keeps_previews_and_texts_which_expire_after_it(database, blobs, ada):
    record = create_moderated_image(database, gore=0.99)
    file_complaint(database, record, "appeal", text="mine")
    run_retention(database, 31)
    assert rows.count_rows(database, tables.previews) == 1
    ada.decide(record, "block")
    for days, text in ((29, "mine"), (31, None)):
        run_retention(database, days)
        with database.read() as connection:
            (appeal,) = complaints.list_complaints(connection, record.seq, "appeal", 9)
        assert (appeal.text, rows.count_rows(database, tables.previews)) == (text, bool(text))

    file_complaint(database, record)
    assert retention.erase_image(database, blobs, record.id)
    assert rows.count_rows(database, tables.complaints) == 0
    assert rows.count_rows(database, tables.review_queue) == 0
    with pytest.raises(ConflictError, match="erased"):
        file_complaint(database, record)


@sqlite_only
def test_erasing_an_account_redacts_its_reports_of_other_images(database, blobs):
    record = create_allowed(database)
    for name in ("kept", "erased"):
        file_complaint(database, record, text=name, reporter_id=name)
    retention.erase_uploader(database, blobs, "erased")
    with database.read() as connection:
        reports = complaints.list_complaints(connection, record.seq, "report", 9)
    assert [(each.text, each.reporter_id) for each in reports] == [(None, None), ("kept", "kept")]


def test_a_hold_keeps_the_texts_of_reports_until_its_release(database, blobs, ada, admin):
    record = create_allowed(database)
    file_complaint(database, record, text="evidence", reporter_id="user")
    record = ada.decide(record, "escalate")
    run_retention(database, 31)
    for expected in (([record.id], "evidence"), ([], None)):
        _, held_ids = retention.erase_uploader(database, blobs, "user")
        with database.read() as connection:
            (report,) = complaints.list_complaints(connection, record.seq, "report", 9)
        assert (held_ids, report.text) == expected
        if held_ids:
            admin.decide(record, "release")


def test_a_reports_file_becomes_previews_and_is_deleted(database, blobs, ada):
    record = create_allowed(database)
    with pytest.raises(FigleafError, match="SHA-256"):
        file_complaint(database, record, source=io.BytesIO(shapes.create_png(shapes.GREY)))
    assert rows.count_rows(database, tables.complaints) == 0
    file_complaint(database, record, source=io.BytesIO(PNG))
    retention.erase_orphans(database, blobs)
    assert previews.run_next_job(Settings(), database, blobs)
    assert not previews.run_next_job(Settings(), database, blobs)
    assert blobs.get(get_upload_key(record.id)) is None
    with database.read() as connection:
        (row,) = connection.execute(tables.previews.select())
    assert Image.open(io.BytesIO(row.content)).size == (320, 240)

    ada.decide(ada.decide(record, "allow"), "undo")
    run_retention(database, 31)
    assert rows.count_rows(database, tables.previews) == 1
    ada.decide(rows.read_record(database, record.id), "allow")
    rows.backdate_column(database, tables.review_actions.c.created_at, DAY)
    review_actions.expire_actions(database)
    assert rows.count_rows(database, tables.previews) == 0


@sqlite_only
def test_a_reported_animation_gets_a_preview_of_each_frame(database, blobs):
    first, *others = (create_cell(seed) for seed in range(3))
    record, file = store_frames(database, "a", first, *others), io.BytesIO()
    first.save(file, "PNG", save_all=True, append_images=others, duration=500)
    assert record.outcome == "allow"
    file_complaint(database, record, source=file)
    previews.run_next_job(Settings(), database, blobs)
    assert rows.count_rows(database, tables.previews) == 3


@sqlite_only
@pytest.mark.parametrize("cause", ["dismissed first", "crashes"])
def test_a_file_that_is_not_needed_or_kills_its_process_is_dropped(cause, database, blobs, ada):
    record = create_allowed(database)
    file_complaint(database, record, source=io.BytesIO(PNG))
    if cause == "crashes":
        with database.write() as connection:
            connection.execute(update(tables.preview_jobs).values(attempts=previews.MAX_ATTEMPTS))
    else:
        ada.decide(record, "allow")
    previews.run_next_job(Settings(), database, blobs)
    assert blobs.get(get_upload_key(record.id)) is None
    assert [rows.count_rows(database, x) for x in (tables.previews, tables.preview_jobs)] == [0, 0]


@sqlite_only
def test_a_record_states_its_rule_and_what_was_automatic(database, ada):
    waiting = create_moderated_image(database)  # under a version without rules
    store_rules(database)
    automatic = store_result(database, build_upload(), {"gore": 0.99}, policy=RULES_POLICY)
    assert get_statement(automatic) == ("violence", True, True)
    assert get_statement(create_moderated_image(database, gore=0.99)) == ("gore", True, True)
    upheld = ada.decide(automatic, "block")
    assert get_statement(upheld) == ("violence", True, False)
    assert get_statement(ada.decide(upheld, "undo")) == ("violence", True, True)

    blocked = ada.decide(waiting, "block", rule="nudity")
    assert get_statement(blocked) == ("nudity", True, False)
    copy = create_moderated_image(database, sha256=blocked.sha256)
    assert get_statement(copy) == ("nudity", True, True)
    reported = ada.decide(create_allowed(database), "block", rule="counterfeit")
    assert get_statement(reported) == ("counterfeit", False, False)
    allowed = ada.decide(reported, "allow")
    assert get_statement(allowed) == (None, False, False)
    assert get_statement(ada.decide(allowed, "undo")) == ("counterfeit", False, False)
