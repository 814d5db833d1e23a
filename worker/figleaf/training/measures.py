"""Measures of how well scores separate positives from negatives.

A score at or above a threshold is flagged.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binomtest
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_curve

Z = 1.959964  # the standard normal quantile of a two-sided 95% interval

type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """A value from 0 to 1, with its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        spec = spec or ".3f"
        return f"{self.value:{spec}} ({self.low:{spec}}–{self.high:{spec}})"


@dataclass(frozen=True)
class Curve:
    """The ROC and precision-recall curves, with one point per threshold in descending order."""

    recall: Floats
    false_positive_rate: Floats
    precision: Floats
    average_precision: float


def estimate_proportion(count: int, total: int) -> Estimate:
    """Return `count / total` with Wilson's interval, which is also valid at 0% and 100%."""
    low, high = binomtest(count, total).proportion_ci(method="wilson")
    return Estimate(count / total, float(low), float(high))


def estimate_flag_rate(scores: ArrayLike, threshold: float) -> Estimate:
    """Return the fraction of `scores` at or above `threshold`."""
    values = _sort_scores(scores)
    return estimate_proportion(int((values >= threshold).sum()), len(values))


def estimate_auc(positives: ArrayLike, negatives: ArrayLike) -> Estimate:
    """Return the area under the ROC curve, with DeLong's interval on the logit scale.

    Neither SciPy nor scikit-learn has that interval. Its placement values also give the area.
    """
    classes = _sort_scores(positives), _sort_scores(negatives)
    placements = _compute_placements(*classes), _compute_placements(*reversed(classes))
    area, min_count = float(placements[0].mean()), min(map(len, classes))
    variance = sum(side.var(ddof=1) / len(side) for side in placements) if min_count > 1 else 0
    if variance < 1e-20:
        # Perfect separation has zero variance, which would give a zero-width interval. Use
        # Wilson's interval for the size of the smaller class instead.
        bounds = estimate_proportion(round(area * min_count), min_count)
        return Estimate(area, min(bounds.low, area), max(bounds.high, area))
    odds = area / (1 - area)
    factor = math.exp(Z * math.sqrt(variance) / (area * (1 - area)))
    return Estimate(area, odds / (odds + factor), odds / (odds + 1 / factor))


def compute_curve(positives: ArrayLike, negatives: ArrayLike) -> Curve:
    """Return the curves of the scores `positives` and `negatives`, starting at a recall of 0."""
    positives, negatives = _sort_scores(positives), _sort_scores(negatives)
    scores = np.concatenate([positives, negatives])
    labels = np.arange(len(scores)) < len(positives)
    false_positive_rate, recall, _ = roc_curve(labels, scores, drop_intermediate=False)
    precision = precision_recall_curve(labels, scores)[0][::-1]
    precision[0] = precision[1]  # scikit-learn uses 1 where nothing is flagged
    return Curve(recall, false_positive_rate, precision, average_precision_score(labels, scores))


def find_recall_threshold(positives: ArrayLike, recall: float) -> float:
    """Return the highest threshold that flags at least the fraction `recall` of `positives`."""
    scores = _sort_scores(positives)
    return float(scores[-max(math.ceil(recall * len(scores) - 1e-9), 1)])


def find_budget_threshold(negatives: ArrayLike, budget: float) -> float:
    """Return the lowest threshold that flags at most the fraction `budget` of `negatives`."""
    scores = _sort_scores(negatives)
    max_count = math.floor(budget * len(scores) + 1e-9)
    return float(np.nextafter(scores[-max_count - 1], np.inf)) if max_count < len(scores) else 0.0


def _sort_scores(scores: ArrayLike) -> Floats:
    values = np.sort(np.asarray(scores, dtype=np.float64), axis=None)
    if not len(values):
        raise ValueError("there are no scores to measure")
    return values


def _compute_placements(scores: Floats, others: Floats) -> Floats:
    """Return the fraction of the sorted `others` below each of `scores`. A tie counts half."""
    ranks = np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")
    return ranks / (2 * len(others))
