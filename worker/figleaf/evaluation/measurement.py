"""Measures one score on one category."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from figleaf.core.decision import Decision
from figleaf.core.policy import ScoreRule
from figleaf.evaluation import results
from figleaf.evaluation.results import Measurement, Misclassified, OperatingPoint, RankingMetrics
from figleaf.evaluation.sweep import sweep_thresholds
from figleaf.scanning.scanner import MemberScores
from figleaf.training import measures
from figleaf.training.labels import NEGATIVE_LABEL, LabelledImage
from figleaf.training.measures import estimate_auc, estimate_flag_rate

MAX_LISTED = 12  # false negatives listed, and false positives
MAX_DIRECTORIES = 200  # for one label
CURVE_RESOLUTION = 250  # grid cells along each axis of a simplified curve


@dataclass(frozen=True)
class Targets:
    """The operating points for which thresholds are suggested."""

    recall: float = 0.9
    budget: float = 0.05  # the acceptable false positive rate


@dataclass(frozen=True, slots=True)
class ScoredImage:
    """The parts of an image's scan result that the metrics need."""

    image: LabelledImage
    decision: Decision
    sha256: str | None
    scores: dict[str, float]
    members: MemberScores
    unavailable_scores: frozenset[str] = frozenset()  # in at least one view


def measure_score(
    images: Sequence[ScoredImage], category: str, score: str, rule: ScoreRule, targets: Targets
) -> Measurement | None:
    """Measure how well `score` separates the `images` of `category` from the negatives.

    Returns None if either class has no image with `score`. `rule` must have a review threshold.
    """
    analyzed = [item for item in images if item.decision.outcome != "error"]
    classes = [[item for item in analyzed if item.image.category == c] for c in (category, None)]
    positives, negatives = ([item for item in items if score in item.scores] for items in classes)
    if not positives or not negatives:
        return None
    scores = _get_scores(positives, score), _get_scores(negatives, score)

    members = []
    for name in positives[0].members.get(score, {}):
        values = ([item.members[score][name] for item in items] for items in (positives, negatives))
        members.append(_measure_ranking(name, *values))
    for_recall = _trim_digits(measures.find_recall_threshold(scores[0], targets.recall), *scores)
    for_budget = _trim_digits(measures.find_budget_threshold(scores[1], targets.budget), *scores)
    points = [
        *((kind, f"{kind.title()} threshold", level) for kind, level in rule.thresholds.items()),
        ("recall", f"For {targets.recall * 100:g}% recall", for_recall),
        ("budget", f"For a {targets.budget * 100:g}% budget", for_budget),
    ]
    directories = []
    for label, items in ((category, positives), (NEGATIVE_LABEL, negatives)):
        for directory, group in group_by_directory(items).items():
            subset = _get_scores(group, score)
            pair = (subset, scores[1]) if items is positives else (scores[0], subset)
            rate, auc = estimate_flag_rate(subset, rule.thresholds["review"]), estimate_auc(*pair)
            directories.append(results.DirectoryMetrics(label, directory, len(subset), rate, auc))
    false_negatives = (item for item in positives if rule.classify(item.scores[score]) == "allow")
    false_positives = (item for item in negatives if rule.classify(item.scores[score]) != "allow")
    return Measurement(
        category,
        score,
        positives=len(positives),
        negatives=len(negatives),
        unscored_positives=len(classes[0]) - len(positives),
        unscored_negatives=len(classes[1]) - len(negatives),
        whole=_measure_ranking(score, *scores),
        members=sorted(members, key=lambda member: -member.auc.value),
        points=[_measure_point(*point, *scores) for point in points],
        sweep=sweep_thresholds(analyzed, category, score, rule, [point[2] for point in points]),
        folders=directories,
        misses=_select_worst(false_negatives, score, descending=False),
        false_alarms=_select_worst(false_positives, score, descending=True),
    )


def group_by_directory(images: Sequence[ScoredImage]) -> dict[str, list[ScoredImage]]:
    """Group `images` by directory, sorted by name.

    If there are more than `MAX_DIRECTORIES`, as with one directory per upload, the deepest are
    merged into their parents.
    """
    paths = [item.image.directory.split("/") for item in images]
    depth = max(map(len, paths))
    while len({tuple(path[:depth]) for path in paths}) > MAX_DIRECTORIES:
        depth -= 1
    groups = defaultdict(list)
    for item, path in zip(images, paths, strict=True):
        groups["/".join(path[:depth]) or "."].append(item)
    return dict(sorted(groups.items()))


def simplify_curve(xs: ArrayLike, ys: ArrayLike) -> results.Points:
    """Return the curve's endpoints, and one point for each grid cell that it enters."""
    points = np.column_stack([xs, ys])
    steps = np.diff(np.floor(points * CURVE_RESOLUTION), axis=0)
    mask = np.r_[True, steps[:-1].any(axis=1), True]
    return [(x, y) for x, y in points[mask].round(5).tolist()]


def _get_scores(images: Iterable[ScoredImage], score_name: str) -> list[float]:
    return [item.scores[score_name] for item in images]


def _measure_ranking(name: str, positives: list[float], negatives: list[float]) -> RankingMetrics:
    curve, auc = measures.compute_curve(positives, negatives), estimate_auc(positives, negatives)
    roc = simplify_curve(curve.false_positive_rate, curve.recall)
    precision_recall = simplify_curve(curve.recall, curve.precision)
    return RankingMetrics(name, auc, curve.average_precision, roc, precision_recall)


def _measure_point(
    kind: str, title: str, threshold: float, positives: list[float], negatives: list[float]
) -> OperatingPoint:
    recall = estimate_flag_rate(positives, threshold)
    false_positive_rate = estimate_flag_rate(negatives, threshold)
    true_positive_count = recall.value * len(positives)
    flagged_count = true_positive_count + false_positive_rate.value * len(negatives)
    precision = true_positive_count / flagged_count if flagged_count else None
    return OperatingPoint(kind, title, threshold, recall, false_positive_rate, precision)


def _trim_digits(threshold: float, positives: list[float], negatives: list[float]) -> float:
    """Return the number with the fewest digits that flags the same scores as `threshold`.

    The operator copies it into a policy.
    """
    scores = np.sort(positives + negatives)
    index = int(np.searchsorted(scores, threshold))
    max_allowed = scores[index - 1] if index else -1.0
    min_flagged = scores[index] if index < len(scores) else max_allowed + 0.01
    candidates = (math.floor(min_flagged * 10**digits) / 10**digits for digits in range(2, 17))
    return next((value for value in candidates if max_allowed < value <= min_flagged), threshold)


def _select_worst(
    images: Iterable[ScoredImage], score_name: str, *, descending: bool
) -> list[Misclassified]:
    """Return the first `MAX_LISTED` of `images`, sorted by the score `score_name`."""
    entries = (Misclassified(item.image.name, item.scores[score_name]) for item in images)
    return sorted(entries, key=lambda entry: entry.score, reverse=descending)[:MAX_LISTED]
