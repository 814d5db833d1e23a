"""Measures what each possible review threshold of a score would do under the evaluated policy."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from figleaf.core.policy import ScoreRule
from figleaf.evaluation.results import SweepPoint

if TYPE_CHECKING:
    from figleaf.evaluation.measurement import ScoredImage

# Finer near 0 and 1, where the scores of a confident model lie.
THRESHOLDS = (0.001, 0.002, 0.005, *(step / 100 for step in range(1, 100)), 0.995, 0.998, 0.999, 1)


def sweep_thresholds(
    images: Sequence[ScoredImage],
    category: str,
    score_name: str,
    rule: ScoreRule,
    extra_thresholds: Collection[float],
) -> list[SweepPoint]:
    """Return a point for each of `THRESHOLDS` and `extra_thresholds`, up to `rule.block`.

    `images` were analyzed, and include a negative and one of `category` that have `score_name`.
    """
    scores = np.array([item.scores.get(score_name, np.nan) for item in images])
    is_scored = ~np.isnan(scores)
    is_positive = np.array([item.image.category == category for item in images])
    is_negative = np.array([item.image.category is None for item in images])
    is_blocked = np.array([item.decision.outcome == "block" for item in images])
    has_other_flag = np.array([_has_other_flag(item, score_name) for item in images])
    has_abstention = np.array([_has_abstention(item, score_name) for item in images])
    max_threshold = 1 if rule.block is None else rule.block
    points = []
    for threshold in sorted({*THRESHOLDS, *extra_thresholds}):
        if threshold > max_threshold:
            break
        is_reached = scores >= threshold
        is_flagged = is_reached | has_other_flag
        is_reviewed = (is_flagged | has_abstention) & ~is_blocked
        points.append(
            SweepPoint(
                float(threshold),
                recall=float(is_reached[is_positive & is_scored].mean()),
                false_positive_rate=float(is_reached[is_negative & is_scored].mean()),
                review_load=float(is_reviewed.mean()),
                abstention_load=float((is_reviewed & ~is_flagged).mean()),
                negative_review_load=float(is_reviewed[is_negative].mean()),
            )
        )
    return points


def _has_other_flag(image: ScoredImage, score_name: str) -> bool:
    codes = {reason.code for reason in image.decision.reasons}
    return not codes.isdisjoint(image.scores.keys() - {score_name})


def _has_abstention(image: ScoredImage, score_name: str) -> bool:
    """Return whether `image` needs review without a flag, once `score_name` has a threshold."""
    codes = {reason.code for reason in image.decision.reasons}
    return score_name in image.unavailable_scores or bool(codes - image.scores.keys())
