from pathlib import Path

import numpy as np
import pytest

from figleaf.core.decision import Decision
from figleaf.core.policy import ScoreRule
from figleaf.evaluation.measurement import (
    ScoredImage,
    Targets,
    group_by_directory,
    measure_score,
    simplify_curve,
)
from figleaf.training import measures
from figleaf.training.labels import LabelledImage


def make_scored_image(name, category, score, outcome="allow"):
    scores = {} if score is None else {"s": score}
    members = {} if score is None else {"s": {"inverted": 1 - score, "identical": score}}
    return ScoredImage(
        LabelledImage(Path(name), category, name), Decision(outcome), None, scores, members
    )


IMAGES = [
    *(make_scored_image(f"x/{n}", "x", n) for n in (0.9, 0.8, 0.43217, 0.2)),
    *(make_scored_image(f"easy/{n}", None, n) for n in (0.05, 0.1, 0.15)),
    *(make_scored_image(f"hard/{n}", None, n) for n in (0.4319, 0.5)),
    make_scored_image("x/grey", "x", None, "review"),
    make_scored_image("x/broken", "x", None, "error"),
    make_scored_image("y/other", "y", 0.99),
]


@pytest.fixture
def result():
    return measure_score(IMAGES, "x", "s", ScoreRule(0.5, 0.95), Targets(0.75, 0.2))


def test_abstentions_errors_and_other_categories_are_excluded(result):
    assert (result.positives, result.negatives, result.unscored_positives) == (4, 5, 1)
    assert result.whole.auc.value == pytest.approx(17 / 20)


def test_members_are_sorted_by_descending_auc(result):
    aucs = [(member.name, round(member.auc.value, 2)) for member in result.members]
    assert aucs == [("identical", 0.85), ("inverted", 0.15)]


def test_thresholds_are_shortened_and_match_their_metrics(result):
    actual = [
        (point.threshold, point.recall.value, point.false_alarms.value, point.precision)
        for point in result.points
    ]
    assert actual == [
        (0.5, 0.5, 0.2, 2 / 3),
        (0.95, 0, 0, None),
        (0.432, 0.75, 0.2, 0.75),
        (0.432, 0.75, 0.2, 0.75),
    ]


def test_each_directory_is_measured_against_the_opposite_class(result):
    actual = {row.folder: (row.flagged.value, row.auc.value) for row in result.folders}
    assert actual == {"x": (0.5, pytest.approx(0.85)), "easy": (0, 1), "hard": (0.5, 5 / 8)}


def test_per_upload_directories_are_merged_into_their_parents():
    groups = group_by_directory(
        [make_scored_image(f"{2026 + n % 2}/{n}/original.jpg", None, 0) for n in range(300)]
    )
    assert {name: len(group) for name, group in groups.items()} == {"2026": 150, "2027": 150}


def test_misclassified_images_are_sorted_worst_first(result):
    assert [image.name for image in result.misses] == ["x/0.2", "x/0.43217"]
    assert [image.name for image in result.false_alarms] == ["hard/0.5"]


def test_simplified_curve_preserves_its_area():
    rng = np.random.default_rng(0)
    positives, negatives = rng.normal(2, 1, 20_000), rng.normal(0, 1, 20_000)
    curve = measures.compute_curve(positives, negatives)
    xs, ys = np.transpose(simplify_curve(curve.false_positive_rate, curve.recall))
    assert len(xs) < 1000
    assert np.trapezoid(ys, xs) == pytest.approx(
        measures.estimate_auc(positives, negatives).value, abs=2e-3
    )
