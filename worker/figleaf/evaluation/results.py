"""The results of evaluating on labelled images.

`figleaf evaluate --json` prints these dataclasses field for field, so the field names are public.
"""

from dataclasses import dataclass

from figleaf.training.datasets import SkippedImage
from figleaf.training.measures import Estimate

type Points = list[tuple[float, float]]


@dataclass(frozen=True)
class OutcomeCounts:
    """The policy's outcomes for a group of images. The four counts sum to `pictures`."""

    label: str
    folder: str | None  # None for all images of the label
    pictures: int
    allowed: int
    flagged: int  # by a score
    abstained: int  # sent to review only because a score or a part of the image was unavailable
    errors: int
    flagged_share: Estimate | None  # of the images that were allowed or flagged


@dataclass(frozen=True)
class RankingMetrics:
    """How well a score, or one member of its ensemble, ranks positives above negatives."""

    name: str
    auc: Estimate
    average_precision: float
    roc: Points  # (false positive rate, recall)
    precision_recall: Points  # (recall, precision)


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics of a score at one threshold."""

    kind: str  # "review" or "block" for a current threshold; "recall" or "budget" for a target
    title: str
    threshold: float
    recall: Estimate
    false_alarms: Estimate  # the false positive rate
    precision: float | None  # None if no image is flagged


@dataclass(frozen=True)
class SweepPoint:
    """The effect of one review threshold, with the rest of the policy unchanged."""

    threshold: float
    recall: float
    false_positive_rate: float
    review_load: float  # the fraction of all analyzed images with the outcome `review`
    abstention_load: float  # the part of `review_load` that no score flagged
    negative_review_load: float  # `review_load` among the harmless images


@dataclass(frozen=True)
class DirectoryMetrics:
    """The metrics of a score on the images of one label in one directory."""

    label: str
    folder: str
    scored: int
    flagged: Estimate  # at the review threshold
    auc: Estimate  # against all images of the opposite class


@dataclass(frozen=True)
class Misclassified:
    name: str
    score: float


@dataclass(frozen=True)
class Measurement:
    """The metrics of one score, with one category as positives and harmless images as negatives."""

    category: str
    score: str
    positives: int
    negatives: int
    unscored_positives: int  # analyzed, but without this score; excludes errors
    unscored_negatives: int
    whole: RankingMetrics  # of the score itself
    members: list[RankingMetrics]  # highest AUC first
    points: list[OperatingPoint]  # the review threshold first
    sweep: list[SweepPoint]  # lowest threshold first
    folders: list[DirectoryMetrics]
    misses: list[Misclassified]  # false negatives, lowest score first
    false_alarms: list[Misclassified]  # false positives, highest score first


@dataclass(frozen=True)
class Evaluation:
    source: str
    models: list[str]
    policy: str
    labels: list[OutcomeCounts]
    folders: list[OutcomeCounts]
    measurements: list[Measurement]
    errors: list[SkippedImage]
    notes: list[str]
