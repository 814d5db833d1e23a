"""`figleaf categories retrain`, and how it reads moderators' decisions."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest

from figleaf.core.findings import Thresholds
from figleaf.core.manifest import CategorySpec
from figleaf.database import keys
from figleaf.detectors.categories.heads import Head
from figleaf.evaluation import retraining
from figleaf.evaluation.decisions import ReviewedImage
from figleaf.evaluation.retraining import Figures, derive_labels
from figleaf.registry import catalog, categories
from figleaf.services.categories import DEFAULT_THRESHOLDS
from figleaf.services.review import decisions
from figleaf.settings import load_settings
from tests.api.clients import sqlite_only
from tests.categories.commands import BLUE, GREEN, create_noise, list_names, run_categories
from tests.registry.embeddings import WIDTH


@pytest.fixture
def decide_uploads(database, moderate_upload):
    """A function that has a moderator decide uploads, which the category `blue` all flags."""
    for name in list_names():  # with random weights, they would outscore it on some images
        categories.remove_category(load_settings(), name)
    head = Head.from_example_term(np.append(np.zeros(WIDTH), 1))
    category = categories.Category(CategorySpec(), DEFAULT_THRESHOLDS, head)
    categories.add_category(load_settings(), "blue", category)
    with database.write() as connection:
        secret = keys.create_key(connection, "ana", ["review"])
    key = keys.find_key(database, load_settings(), keys.hash_secret(secret))

    def decide_uploads(choose_action):
        for colour in (BLUE, GREEN):
            for seed in range(18):
                record = moderate_upload(create_noise(colour, seed))
                action = choose_action(colour, int(record.sha256, 16) % 3 == 0)
                decisions.apply_decision(database, record.id, record.revision, action, key)

    return decide_uploads


def test_better_head_is_activated_once(database, decide_uploads, moderate_upload):
    assert "too few decisions (0 blocked, 0 allowed)" in run_categories("retrain", "blue").stdout
    decide_uploads(lambda colour, _: "block" if colour == BLUE else "allow")
    original_ids = catalog.get_active_ids(database)
    assert "without --dry-run" in run_categories("retrain", "blue", "--dry-run").stdout
    assert catalog.get_active_ids(database) == original_ids

    output = " ".join(run_categories("retrain", "blue").stdout.split())
    assert "Held-out AUC 0.500 1.000" in output
    assert "Held-out allowed, flagged 100.0% 0.0%" in output
    blue, green = (moderate_upload(create_noise(colour, 99)) for colour in (BLUE, GREEN))
    assert green.findings.scores["blue"] < 0.5 < blue.findings.scores["blue"]
    assert output.endswith(f"Activated: {blue.findings.models[-1]}")
    assert "is no better" in run_categories("retrain", "blue").stdout


@sqlite_only
def test_head_that_is_worse_on_held_out_decisions_is_not_activated(database, decide_uploads):
    decide_uploads(lambda colour, held_out: "block" if (colour == BLUE) != held_out else "allow")
    original_ids = catalog.get_active_ids(database)
    assert "Not activated: the new head has a lower AUC" in run_categories("retrain", "blue").stdout
    assert catalog.get_active_ids(database) == original_ids


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"false_positive_rate": 0.1}, None),
        ({"false_positive_rate": 0.1, "recall": 0.8}, "misses more"),
        ({"auc": 0.95, "false_positive_rate": 0.6}, "makes more errors"),
        ({"auc": 0.95, "upload_flag_rate": 0.02}, "flags more of the allowed uploads"),
    ],
)
def test_gain_in_one_figure_does_not_excuse_a_loss_in_another(change, expected):
    before = Figures(auc=0.9, recall=0.9, false_positive_rate=0.5, upload_flag_rate=0)
    assert replace(before, **change).find_objection(before) == expected


@pytest.mark.parametrize(
    ("reasons", "outcome", "score", "escalated", "expected"),
    [
        (("dogs",), "block", 0.9, False, True),
        (("dogs",), "allow", 0.9, False, False),
        (("dogs",), "block", 0.9, True, None),
        (("cats", "dogs"), "block", 0.005, False, None),
        (("cats", "dogs"), "allow", 0.005, False, False),
        (("cats",), "block", 0.4, False, None),
        (("cats",), "allow", 0.4, False, None),
        ((), "block", 0.4, False, True),
        ((), "block", 0.03, False, None),
    ],
)
def test_decision_counts_only_for_the_category_that_it_concerns(
    reasons, outcome, score, escalated, expected
):
    row = build_decision(reasons, outcome, score, escalated)
    thresholds = dict.fromkeys(row.scores, Thresholds(0.5, 0.3))
    assert derive_labels(row, thresholds).get("dogs") == expected


def test_decisions_are_read_only_until_each_category_has_its_labels(monkeypatch):
    monkeypatch.setattr(retraining, "MAX_LABELS", 2)
    allowed, blocked = (build_decision(("dogs",), outcome) for outcome in ("allow", "block"))
    rows = iter([allowed, blocked, replace(blocked, sha256="b"), allowed, allowed])
    labels = retraining.collect_labels(rows, ["dogs"], {})
    assert labels == {"dogs": {"a": ("id", False), "b": ("id", True)}}
    assert len(list(rows)) == 2


def build_decision(reasons, outcome, score=0.9, escalated=False):
    automatic, scores = "review" if reasons else "allow", {"dogs": score, "cats": 0.01}
    identity = "id", None, "a", "default@1", ()
    return ReviewedImage(
        *identity, automatic, reasons, outcome, escalated, "ana", datetime.now(UTC), scores
    )
