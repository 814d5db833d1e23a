"""Refits a category to moderators' decisions, and compares both heads on held-out decisions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from figleaf.core.findings import BARE_SKIN, Thresholds
from figleaf.database import embeddings
from figleaf.database.connection import BATCH_SIZE, Database
from figleaf.detectors.categories.heads import Floats, Head, convert_to_scores, score_files
from figleaf.evaluation.decisions import ReviewedImage
from figleaf.registry.categories import Category
from figleaf.training.categories.background import build_background, read_allowed_uploads
from figleaf.training.categories.fitting import POSITIVE_WEIGHT, fit_decision_term
from figleaf.training.measures import estimate_auc

HELD_OUT_MODULUS = 3  # one file in three is never fitted on
MIN_LABEL_COUNT = 3  # of each label, in each of the two parts
MAX_LABELS = 5000  # for one category, newest first
NEAR_MISS_FRACTION = 0.1  # of a threshold
MAX_RECALL_LOSS = 0.05
MAX_UPLOAD_RATE_INCREASE = 0.005
SCORED_FILES = 100  # at a time, since a video has hundreds of embeddings

type Labels = dict[str | None, tuple[str, bool]]  # a record's id and its label, by SHA-256


@dataclass(frozen=True)
class Figures:
    """A head's results on the held-out decisions, and on recent uploads that were allowed."""

    auc: float
    recall: float
    false_positive_rate: float
    upload_flag_rate: float

    @property
    def cost(self) -> float:
        return POSITIVE_WEIGHT * (1 - self.recall) + self.false_positive_rate

    def find_objection(self, before: Figures) -> str | None:
        """Return why these figures do not justify replacing the head that has `before`."""
        objections = {
            "has a lower AUC": self.auc < before.auc,
            "misses more": self.recall < before.recall - MAX_RECALL_LOSS,
            "flags more of the allowed uploads": (
                self.upload_flag_rate > before.upload_flag_rate + MAX_UPLOAD_RATE_INCREASE
            ),
            "makes more errors": self.cost > before.cost,
            "is no better": (self.cost, self.auc) == (before.cost, before.auc),
        }
        return next((text for text, applies in objections.items() if applies), None)


@dataclass(frozen=True)
class Retraining:
    category: Category  # with the new head
    held_out_counts: tuple[int, int]  # positive and negative
    before: Figures
    after: Figures


class TooFewDecisionsError(Exception):
    """A category has too few decisions to fit a head and to measure it."""


def derive_labels(row: ReviewedImage, thresholds: Mapping[str, Thresholds]) -> dict[str, bool]:
    """Return whether the image shows each score that the decision `row` concerns, by name.

    A decision names no category. An allow counts for every score that flagged the image, and a
    block for the highest of them, or else for the score that was nearest to its threshold.
    """
    if row.escalated:
        return {}
    if row.outcome == "allow":
        return dict.fromkeys(row.machine_reasons, False)
    if row.machine_outcome == "allow":
        values = {
            name: score / max(thresholds[name].nominal, 1e-9)
            for name, score in row.scores.items()
            if name in thresholds
        }
        highest = max([NEAR_MISS_FRACTION, *values.values()])
    else:
        values = {x: row.scores.get(x, 0) for x in row.machine_reasons if x != BARE_SKIN}
        highest = max(values.values(), default=0)
    return {name: True for name, value in values.items() if value >= highest}


def collect_labels(
    rows: Iterable[ReviewedImage], names: Collection[str], thresholds: Mapping[str, Thresholds]
) -> dict[str, Labels]:
    """Return the first `MAX_LABELS` labels of each of `names` in the decisions `rows`, by name."""
    labels_by_name: dict[str, Labels] = {name: {} for name in names}
    incomplete = dict(labels_by_name)
    for row in rows:
        for name, label in derive_labels(row, thresholds).items():
            if name in incomplete:
                incomplete[name].setdefault(row.sha256, (row.id, label))
                if len(incomplete[name]) == MAX_LABELS:
                    del incomplete[name]
        if not incomplete:
            break
    return labels_by_name


def retrain_category(
    database: Database, model: str, category: Category, labelled: Labels
) -> Retraining:
    """Fit `category` to the files `labelled`. Raises `TooFewDecisionsError`.

    A file's SHA-256 determines its part, so no run ever fits on a file that another holds out.
    """
    contents: dict[str, bytes] = {}
    ids = (image_id for image_id, _ in labelled.values())
    for batch in batched(ids, BATCH_SIZE, strict=False):
        with database.read() as connection:
            contents |= embeddings.get_contents(connection, model, batch)
    parts: dict[tuple[bool, bool], list[bytes]] = {
        (is_held_out, label): [] for is_held_out in (False, True) for label in (True, False)
    }
    for sha256, (image_id, label) in labelled.items():
        if image_id in contents:
            is_held_out = int(sha256 or "0", 16) % HELD_OUT_MODULUS == 0
            parts[is_held_out, label].append(contents[image_id])
    if min(map(len, parts.values())) < MIN_LABEL_COUNT:
        blocked, allowed = (len(parts[False, x] + parts[True, x]) for x in (True, False))
        raise TooFewDecisionsError(
            f"too few decisions ({blocked} blocked, {allowed} allowed); it needs about "
            f"{2 * HELD_OUT_MODULUS * MIN_LABEL_COUNT} of each"
        )

    old, threshold = category.head, category.thresholds.nominal
    base = replace(old, decision_term=np.zeros_like(old.decision_term))
    vectors = _select_views(base, parts[False, True] + parts[False, False])
    labels = (np.arange(len(vectors)) < len(parts[False, True])).astype(float)
    uploads = read_allowed_uploads(database, model, old.dimension)
    new = fit_decision_term(base, vectors, labels, threshold, build_background(model, uploads))
    held_out = parts[True, True], parts[True, False]
    before, after = (_measure_head(head, threshold, *held_out, uploads) for head in (old, new))
    spec = category.spec.model_copy(update={"decision_count": len(labels)})
    counts = len(held_out[0]), len(held_out[1])
    return Retraining(Category(spec, category.thresholds, new), counts, before, after)


def _select_views(head: Head, contents: Sequence[bytes]) -> Floats:
    """Return the embedding that `head` scores highest in each file's stored `contents`."""
    batches = batched(contents, SCORED_FILES, strict=False)
    return np.concatenate([score_files(head, batch)[1] for batch in batches])


def _measure_head(
    head: Head, threshold: float, positives: list[bytes], negatives: list[bytes], uploads: Floats
) -> Figures:
    def compute_flag_rate(logits: Floats) -> float:
        return float((convert_to_scores(logits) >= threshold).sum() / max(len(logits), 1))

    # Scores are rounded, so the logits rank the images.
    classes = [head.compute_logits(_select_views(head, part)) for part in (positives, negatives)]
    rates = map(compute_flag_rate, (*classes, head.compute_logits(uploads)))
    return Figures(round(estimate_auc(*classes).value, 9), *rates)
