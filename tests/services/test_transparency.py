"""The daily totals, and the report in each of its forms."""

import csv
import io
import json

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.decision import Decision
from figleaf.core.errors import FigleafError
from figleaf.core.periods import parse_period
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.database import complaints, counters, history, tables
from figleaf.database.clock import from_now
from figleaf.services import retention
from figleaf.services.metrics import ServiceCollector
from figleaf.services.review import cases
from figleaf.services.transparency.report import build_report
from figleaf.settings import Settings
from tests.api.clients import open_client, parse_problem, sqlite_only
from tests.database.reviews import Moderator, create_moderated_image
from tests.database.rows import backdate_column, count_rows

FORMULA = "=<b>SUM(1)</b>"


def read_report(database, since="yesterday", until="2999"):
    with database.read() as connection:
        return build_report(connection, parse_period(since, until)).model_dump()


def read_metric(database, name):
    samples = (
        sample for family in ServiceCollector(database).collect() for sample in family.samples
    )
    return {
        "".join(sample.labels.values()): sample.value for sample in samples if sample.name == name
    }


def compact_counters(database):
    with database.write() as connection:
        counters.compact_counters(connection)


def add_complaint(database, record, kind, age_seconds=0):
    state = Decision(record.outcome, record.reasons, rule=record.rule)
    with database.write() as connection:
        values = {"kind": kind, "text": "text", "created_at": from_now(-age_seconds)}
        complaint = complaints.insert_complaint(connection, record.seq, **values)
        change = history.Change(record.seq, record.revision, state)
        cases.record_case_event(connection, change, "case_received", [complaint])


def run_report(*options):
    arguments = ["transparency-report", "--since", "yesterday", *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_totals_follow_the_events_and_outlive_erasure_and_retention(database, blobs):
    alice, bob = Moderator(database, "alice"), Moderator(database, "bob")
    reported, dismissed = (create_moderated_image(database, bare_skin=0.1) for _ in range(2))
    reviewed, automatic = create_moderated_image(database), create_moderated_image(database, gore=1)
    for record, age_seconds in ((reported, 60), (reported, 600), (dismissed, 86400)):
        add_complaint(database, record, "report", age_seconds)
    compact_counters(database)
    reported = alice.decide(reported, "block")
    alice.decide(dismissed, "allow")
    reviewed = alice.decide(reviewed, "block")
    for record in (reported, reviewed, automatic):
        add_complaint(database, record, "appeal", 7200)
    assert read_metric(database, "figleaf_open_complaints") == {"report": 0, "appeal": 3}
    assert read_metric(database, "figleaf_complaint_age_seconds")["appeal"] >= 7200
    bob.decide(reported, "allow")
    bob.decide(reviewed, "block")
    bob.decide(automatic, "allow")

    report = read_report(database)
    names = "uploads", "reviews", "reports", "appeals"
    medians = [report[name].pop("median_seconds") for name in names]
    assert medians[0] > 0 and medians[1] > 0
    assert medians[2:] == pytest.approx([600, 7200], rel=0.08)
    assert report["uploads"] == {"total": 4, "allow": 2, "review": 1, "block": 1, "error": 0}
    assert report["actions"] == {"total": 3, "automatic": 1, "human": 2, "automated_detection": 2}
    assert report["decisions"] == {"total": 6, "allow": 3, "block": 3, "escalate": 0, "undone": 0}
    assert report["reviews"] == {"allowed": 0, "blocked": 1}
    assert report["reports"] == {"received": 3, "actioned": 2, "dismissed": 1}
    assert report["appeals"] == {"received": 3, "upheld": 1, "reversed": 2}
    assert report["reversals"] == {"total": 2, "of_automatic": 1, "of_human": 1}
    rules = [tuple(rule.values()) for rule in report["rules"]]
    assert rules == [(None, 2, 0, 2, 1, 2, 2, 1), ("gore", 1, 1, 0, 1, 0, 1, 1)]
    assert sum(day["uploads"] for day in report["days"]) == 4
    assert read_metric(database, "figleaf_blocks_total") == {"automatic": 1, "human": 2}
    assert read_metric(database, "figleaf_reversals_total") == {"automatic": 1, "human": 1}

    before = read_report(database)
    retention.erase_image(database, blobs, reported.id)
    for column in tables.images.c["created_at", "updated_at"]:
        backdate_column(database, column, 400 * 86400)
    retention.erase_expired(database, Settings())
    compact_counters(database)
    assert count_rows(database, tables.images) == 0
    assert count_rows(database, tables.daily_totals) == len(before["days"])
    assert read_report(database) == before


def test_an_undo_takes_back_its_decision_and_its_resolutions(database):
    alice, record = Moderator(database, "alice"), create_moderated_image(database)
    add_complaint(database, record, "report")
    before = read_report(database)
    record = alice.decide(alice.decide(record, "block"), "allow")
    assert read_report(database)["reversals"]["total"] == 1
    alice.decide(alice.decide(record, "undo"), "undo")
    before["decisions"]["undone"] = 2
    assert read_report(database) == before
    assert read_metric(database, "figleaf_decisions_total") == {
        "allow": 1,
        "block": 1,
        "escalate": 0,
    }
    assert read_metric(database, "figleaf_review_queue") == {"": 1}


@sqlite_only
def test_an_undo_takes_back_the_resolution_of_its_own_appeal(database):
    alice, record = Moderator(database, "alice"), create_moderated_image(database, gore=0.99)
    add_complaint(database, record, "appeal", age_seconds=86400)
    record = alice.decide(alice.decide(record, "allow"), "block")
    add_complaint(database, record, "appeal")
    alice.decide(alice.decide(record, "undo"), "undo")  # resolves the second, reopens the first
    appeals = read_report(database)["appeals"]
    assert appeals["reversed"] == 1
    assert appeals["median_seconds"] < 3600


def test_a_copy_is_blocked_automatically_and_a_hold_counts_once(database):
    first, _ = (create_moderated_image(database, sha256="a" * 64) for _ in range(2))
    admin = Moderator(database, "admin", "admin")
    held = admin.decide(first, "escalate")
    assert read_metric(database, "figleaf_held_images") == {"": 2}
    admin.decide(held, "release")
    actions = read_report(database)["actions"]
    assert (actions["automatic"], actions["human"]) == (1, 1)


def test_both_ends_of_the_period_are_included(database):
    counts = counters.Counters()
    for index, day in enumerate(("2026-12-31", "2027-01-01", "2027-01-31", "2027-02-01")):
        counts.daily[day]["uploads|allow"] = 10**index
    for total in (110, 220):  # first only recent counts, and then compacted ones too
        with database.write() as connection:
            counters.add_counters(connection, counts)
        assert read_report(database, "2027-01", "2027-01")["uploads"]["total"] == total
        compact_counters(database)


@sqlite_only
def test_every_form_has_the_totals_and_keeps_a_rule_as_text(database, monkeypatch):
    monkeypatch.setattr(type(DEFAULT_POLICY), "find_rule_name", lambda *_: FORMULA)
    create_moderated_image(database, gore=1)
    report = json.loads(run_report("--json"))
    assert (report["actions"]["total"], report["rules"][0]["rule"]) == (1, FORMULA)
    rows = [tuple(row[2:]) for row in csv.reader(io.StringIO(run_report("--csv")))]
    assert {("uploads.total", "", "1"), ("rules.actions", f"'{FORMULA}", "1")} <= set(rows)
    assert "both included, in UTC" in (text := run_report()) and FORMULA in text
    html = run_report("--html")
    assert "=&lt;b&gt;SUM" in html and "<b>" not in html and "//" not in html
    with pytest.raises(FigleafError, match="at most one"):
        run_report("--csv", "--json")
    with open_client(database) as client:
        url = "/v1/transparency-report?since=yesterday"
        assert client.get(url).json() == report
        assert client.get(f"{url}&format=csv").text.splitlines() == run_report("--csv").splitlines()
        status, detail = parse_problem(client.get(f"{url}&until=01/02/2999"))
        assert status == 422 and "ambiguous" in detail


@pytest.mark.parametrize(("age_days", "is_kept"), [(184, True), (191, False)])
def test_a_late_block_can_be_appealed_for_six_months(database, age_days, is_kept):
    alice = Moderator(database, "alice")
    for action in ("block", "allow"):
        alice.decide(create_moderated_image(database), action)
    backdate_column(database, tables.images.c.created_at, 500 * 86400)
    for column in (tables.images.c.updated_at, tables.previews.c.finalized_at):
        backdate_column(database, column, age_days * 86400)
    retention.erase_expired(database, Settings())
    assert count_rows(database, tables.images) == count_rows(database, tables.previews) == is_kept
    retention.erase_expired(database, Settings(record_days=100))
    assert count_rows(database, tables.images) == 0
