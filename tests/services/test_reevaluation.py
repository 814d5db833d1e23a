"""`figleaf reevaluate`, a repeated backfill, and the `verdicts` view."""

import io
import json
from contextlib import closing

import pytest
from sqlalchemy import text
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.findings import SKIPPED
from figleaf.core.hashes import Hash
from figleaf.core.policy import Policy
from figleaf.database import history, policies, tables
from figleaf.services import hash_lists, reevaluation, remoderation
from figleaf.services.intake import BacklogFullError
from figleaf.services.reevaluation import Reevaluation
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.api.clients import sqlite_only
from tests.categories.commands import run_categories
from tests.database import rows
from tests.database.reviews import Moderator, build_upload, create_moderated_image, store_result
from tests.hashing import create_skinless_image, encode_file
from tests.registry.embeddings import install_embedding


def store_policy(database, **fields):
    with database.write() as connection:
        return policies.store_policy(connection, Policy("default", **fields))[0]


def run_reevaluate(*options):
    """Return the previous and the new outcome of each listed record, by `external_id`."""
    result = CliRunner().invoke(app, ["reevaluate", "--json", *options], catch_exceptions=False)
    lines = map(json.loads, result.stdout.splitlines())
    return {line["external_id"]: (line["previous_outcome"], line["outcome"]) for line in lines}


def test_policy_and_lists_revise_only_automatic_outcomes(database):
    scores = {"low": 0.1, "listed": 0.1, "raised": 0.45, "queued": 0.6, "decided": 0.6, "held": 0.6}
    records = {
        name: create_moderated_image(database, name, bare_skin=0, gore=x)
        for name, x in scores.items()
    }
    records["cleared"] = create_moderated_image(database, "cleared", bare_skin=0.5)
    create_moderated_image(database, "other policy", policy="strict", bare_skin=0, gore=0.1)
    moderator = Moderator(database, "ada")
    moderator.decide(records["decided"], "allow")
    moderator.decide(records["held"], "escalate")
    hash_lists.import_hashes(database, "block", [Hash.from_hex("sha256", records["listed"].sha256)])
    allowed = [Hash.from_hex("sha256", records[name].sha256) for name in ("cleared", "held")]
    hash_lists.import_hashes(database, "allow", allowed)
    policy = store_policy(database, scores={"gore": {"review": 0.4, "block": 0.55}})
    expected = {
        "listed": ("allow", "block"),
        "raised": ("allow", "review"),
        "queued": ("review", "block"),
        "cleared": ("review", "allow"),
    }
    change_count = rows.count_rows(database, tables.changes)
    assert run_reevaluate("--dry-run") == expected
    assert run_reevaluate("--since", "2999-01-01") == {}
    assert rows.count_rows(database, tables.changes) == change_count
    assert run_reevaluate("--since", "2020-01-01") == expected
    assert run_reevaluate() == {}
    with database.read() as connection:
        events = [entry.event for entry in history.list_events_after(connection, 0, 99)]
    assert [(x.revision, x.decided_by) for x in events[change_count:]] == [(2, None)] * 4
    assert rows.read_record(database, records["queued"].id).policy == policy.id
    assert moderator.claim() == ["raised"]
    store_policy(database)
    assert run_reevaluate() == {"raised": ("review", "allow"), "queued": ("block", "review")}


@sqlite_only
def test_record_that_lacks_a_needed_score_is_never_allowed(database):
    skipping = store_policy(database, skip_network_below=0.2)
    store_result(
        database, build_upload("skipped"), {"bare_skin": 0.1, "gore": SKIPPED}, policy=skipping
    )
    create_moderated_image(database, "unscored", bare_skin=0.1)
    create_moderated_image(database, "blocked", bare_skin=0, gore=0.99)
    assert run_reevaluate() == {}
    store_policy(database, scores={"gore": {"review": 1, "block": "never"}})
    reviewed = dict.fromkeys(("skipped", "unscored"), ("allow", "review"))
    assert run_reevaluate("--dry-run") == reviewed | {"blocked": ("block", "allow")}
    install_embedding()  # its categories would flag a new upload, and these have no embedding
    assert run_reevaluate() == reviewed
    assert run_reevaluate() == {}


@sqlite_only
@pytest.mark.parametrize("should_resume", [True, False])
def test_interrupted_run_resumes_unless_its_inputs_changed(database, monkeypatch, should_resume):
    monkeypatch.setattr(reevaluation, "PAGE_SIZE", 2)
    for _ in range(5):
        create_moderated_image(database, bare_skin=0.3)
    store_policy(database, strict=True)
    interrupted = Reevaluation(load_settings(), database, None, dry_run=False).run()
    ids = [next(interrupted).record.id for _ in range(4)]
    if not should_resume:
        store_policy(database, scores={"bare_skin": {"review": 0.25}})
    second = Reevaluation(load_settings(), database, None, dry_run=False)
    ids += [revision.record.id for revision in second.run()]
    assert (len(ids), len(set(ids)), second.record_count) == (5, 5, 3 if should_resume else 5)
    assert rows.count_rows(database, tables.reevaluations) == 0


@sqlite_only
def test_decision_after_the_screening_is_not_overridden(database, monkeypatch):
    monkeypatch.setattr(reevaluation, "TRANSACTION_SIZE", 1)
    older, _ = (create_moderated_image(database, bare_skin=0.3) for _ in range(2))
    store_policy(database, strict=True)
    revisions = Reevaluation(load_settings(), database, None, dry_run=False).run()
    next(revisions)
    Moderator(database, "ada").decide(older, "allow")
    assert list(revisions) == []


def test_backfill_and_categories_reach_the_same_records(database, intake, notifier):
    def submit_images(lane="backfill"):
        submissions = [
            Submission(io.BytesIO(encode_file(create_skinless_image(seed))), str(seed), str(seed))
            for seed in (1, 2)
        ]
        accepted = intake.accept(submissions, lane)
        worker.drain()
        return [rows.read_record(database, record.id) for record in accepted]

    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        first, other = submit_images()
        decided = Moderator(database, "ada").decide(other, "block")
        assert submit_images() == [first, decided]
        install_embedding()
        assert submit_images("live") == [first, decided]
        second, other = submit_images()
        assert (second.id, second.revision, other) == (first.id, 2, decided)
        assert "firearms" in second.findings.scores
        assert submit_images() == [second, decided]
        run_categories("add", "dogs", "a dog")
        store_policy(database, scores={"dogs": {"review": 0, "block": 0}})
        assert run_reevaluate() == {"1": (second.outcome, "block")}
        rescored, (moderated, _) = rows.read_record(database, first.id), submit_images()
    assert rescored.reasons[0].code == "dogs"
    assert (rescored.revision, moderated.revision) == (3, 4)
    assert rescored.findings.scores == pytest.approx(moderated.findings.scores, abs=1e-3)
    assert rescored.findings.models == moderated.findings.models


@sqlite_only
def test_repeated_backfill_leaves_few_records_without_an_outcome(database, intake, monkeypatch):
    def submit_image(key):
        return intake.accept([Submission(io.BytesIO(b"bytes"), idempotency_key=key)], "backfill")[0]

    monkeypatch.setattr(remoderation, "MAX_BACKLOG", 1)
    monkeypatch.setattr("figleaf.services.intake.RECOUNT_SECONDS", -1)
    _, second = map(submit_image, "ab")
    rows.finish_batch(database, rows.claim_batch(database))  # by a model that is not active
    assert submit_image("a").status == "queued"
    with pytest.raises(BacklogFullError):
        submit_image("b")
    assert rows.read_record(database, second.id).outcome == "allow"
    assert submit_image("new").status == "queued"
    rows.finish_batch(database, rows.claim_batch(database))
    assert submit_image("b").status == "queued"


def test_view_has_the_uploader_the_policy_the_reasons_and_the_decider(database, intake):
    upload = build_upload("decided") | {"uploader_id": "7", "metadata": {"a": ["é"]}}
    Moderator(database, "ada").decide(store_result(database, upload, {"bare_skin": 0.6}), "block")
    create_moderated_image(database, "automatic", bare_skin=0.1)
    intake.accept([Submission(io.BytesIO(b"bytes"), "queued", policy="strict")], "live")
    query = """
        SELECT uploader_id, policy, decided_by, CAST(metadata AS TEXT), CAST(reason_codes AS TEXT)
        FROM verdicts ORDER BY external_id"""
    with database.read() as connection:
        actual = [
            (*row[:3], json.loads(row[3] or "null"), json.loads(row[4]))
            for row in connection.execute(text(query))
        ]
    assert actual == [
        (None, "default@1", None, None, []),
        ("7", "default@1", "ada", {"a": ["é"]}, ["moderator_blocked", "bare_skin"]),
        (None, "strict", None, None, []),
    ]


@sqlite_only
def test_undo_on_a_copy_does_not_allow_a_record_that_lacks_a_score(database, ada):
    skipping, scores = (
        store_policy(database, skip_network_below=0.2),
        {"bare_skin": 0.1, "gore": SKIPPED},
    )
    record = store_result(database, build_upload("skipped"), scores, policy=skipping)
    store_policy(database)
    assert run_reevaluate() == {"skipped": ("allow", "review")}
    copy = create_moderated_image(database, sha256=record.sha256)
    ada.decide(ada.decide(copy, "block"), "undo")
    reverted = rows.read_record(database, record.id)
    assert (reverted.revision, reverted.outcome) == (4, "review")
    assert [reason.code for reason in reverted.reasons] == ["score_unavailable"]
