import csv
import json
from operator import itemgetter

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError
from figleaf.database.tables import changes
from tests.api.clients import sqlite_only
from tests.database.reviews import Moderator, create_moderated_image
from tests.database.rows import backdate_column


def evaluate_reviews(*options):
    arguments = ["evaluate", "--from-reviews", *map(str, options)]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_only_effective_decisions_are_counted_under_the_flagging_score(database):
    moderator, admin = Moderator(database, "ada"), Moderator(database, "root", "admin")
    moderator.decide(create_moderated_image(database, bare_skin=0.45, gore=0.1), "allow")
    moderator.decide(
        moderator.decide(create_moderated_image(database, bare_skin=0.45), "block"), "undo"
    )
    admin.decide(
        moderator.decide(create_moderated_image(database, bare_skin=0.45), "block"), "allow"
    )
    admin.decide(
        moderator.decide(create_moderated_image(database, bare_skin=1.0), "escalate"), "release"
    )
    moderator.decide(create_moderated_image(database, bare_skin=0.1), "block")
    create_moderated_image(database, bare_skin=0.7)
    results = json.loads(evaluate_reviews("--json"))
    assert (results["decisions"], results["allowed_then_blocked"]) == (4, 1)
    (score,) = results["scores"]
    bands = [
        (band["name"], band["allowed"], band["blocked"], band["overruled"]["value"])
        for band in score["bands"]
    ]
    assert bands == [("0.4–0.5", 2, 0, 1), ("0.9–1.0", 0, 1, 0)]
    assert score["suggestions"] == []
    backdate_column(database, changes.c.created_at, 2 * 86400)
    assert json.loads(evaluate_reviews("--json", "--days", 1))["decisions"] == 0


@sqlite_only
def test_suggestions_state_their_cost_and_never_block_on_bare_skin(database):
    moderator = Moderator(database, "ada")
    decisions = (
        [(0.55, "allow")] * 9 + [(0.6, "block")] + [(0.7, "allow")] * 5 + [(0.9, "block")] * 19
    )
    for score, action in decisions:
        moderator.decide(create_moderated_image(database, bare_skin=score, gore=score), action)
    skin, gore = json.loads(evaluate_reviews("--json", "--budget", 0.2))["scores"]
    costs = list(map(itemgetter("level", "threshold", "allowed", "blocked"), gore["suggestions"]))
    assert costs == [("review", 0.6, 9, 0), ("review", 0.9, 14, 1), ("block", 0.9, 0, 19)]
    assert skin["suggestions"] == gore["suggestions"][:2]
    text = evaluate_reviews()
    assert "review = 0.600  # keeps 100% of the blocks: saves 9 of these reviews" in text
    assert "cannot see what was never flagged" in text


@sqlite_only
def test_export_escapes_spreadsheet_formulas(database, tmp_path):
    names = ["=1+1", " @SUM(A1)", "-2", "'quoted", 'a;=b,"c"', "été"]
    moderator = Moderator(database, "+ada")
    for name in reversed(names):
        moderator.decide(create_moderated_image(database, name), "allow")
    evaluate_reviews("--csv", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["external_id"] for row in rows] == [f"'{name}" for name in names[:4]] + names[4:]
    columns = ("machine_outcome", "outcome", "decided_by", "bare_skin")
    assert [rows[0][name] for name in columns] == ["review", "allow", "'+ada", "0.6"]


@sqlite_only
def test_export_has_the_documented_columns_and_marks_escalations(database, tmp_path):
    moderator, admin = Moderator(database, "ada"), Moderator(database, "root", "admin")
    admin.decide(moderator.decide(create_moderated_image(database), "escalate"), "release")
    evaluate_reviews("--csv", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    assert " ".join(row) == (
        "id external_id sha256 policy models machine_outcome machine_reasons outcome escalated "
        "decided_by decided_at bare_skin"
    )
    assert (row["escalated"], row["decided_by"]) == ("true", "ada")


@sqlite_only
def test_export_overwrites_only_an_earlier_export(database, tmp_path):
    Moderator(database, "ada").decide(create_moderated_image(database), "allow")
    for _ in range(2):
        evaluate_reviews("--csv", tmp_path / "out.csv")
    (tmp_path / "labels.csv").write_text("path,label\n")
    with pytest.raises(FigleafError, match="would replace"):
        evaluate_reviews("--csv", tmp_path / "labels.csv")
    assert (tmp_path / "labels.csv").read_text() == "path,label\n"


@pytest.mark.parametrize("options", [[], ["x", "--csv", "y"], ["x", "--from-reviews"]])
def test_incompatible_options_are_rejected(options):
    with pytest.raises(FigleafError, match="--from-reviews"):
        CliRunner().invoke(app, ["evaluate", *options], catch_exceptions=False)
