"""Trains a classifier on an operator's labelled images, with one score for each category."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN, Reason, Thresholds
from figleaf.core.manifest import SCORE_NAME_PATTERN
from figleaf.core.verdict import RESERVED_CODES
from figleaf.detectors.models import Model
from figleaf.detectors.skin.colour import UNNATURAL, find_abstention
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import Floats, Rgb
from figleaf.runtime.terminal import print_stderr
from figleaf.training import measures, model_directory
from figleaf.training.classifier.augmentation import augment_image
from figleaf.training.classifier.cards import ScoreMetrics, floor_threshold, render_classifier_card
from figleaf.training.classifier.fitting import Examples, Observations, TrainingConfig, fit_ensemble
from figleaf.training.classifier.learners import Labels, Weights
from figleaf.training.classifier.loading import check_class_sizes, load_images
from figleaf.training.labels import NEGATIVE_LABEL, LabelledImage, list_categories

TARGET_SIZE, MAX_AUGMENTATIONS = 4000, 6  # a smaller set is padded with augmented copies
SINGLE_SPLIT_CLASS_SIZE = 1000  # from this many images per class, one split is as good as four
MAX_IMAGES, MAX_CATEGORIES = 100_000, 32
MAX_FALSE_BLOCK_RATE = 0.005  # of negatives, with 95% confidence
OTHER_CATEGORIES_WEIGHT = 0.25  # as negatives, relative to the images of no category


def train_classifier(
    images: Sequence[LabelledImage], directory: Path, name: str, skin: Model, config: TrainingConfig
) -> tuple[Model, list[ScoreMetrics]]:
    """Fit an ensemble for each category of `images`, and write the model to `directory`."""
    model_directory.validate_destination(directory, name)
    score_names = _assign_score_names(list_categories(images))
    if len(images) > MAX_IMAGES:
        raise FigleafError(f"{len(images):,} images are too many; the limit is {MAX_IMAGES:,}")
    check_class_sizes(Counter(image.category or NEGATIVE_LABEL for image in images))
    skin_model = SkinModel.load(skin.directory)
    for member_name, member in config.members.items():
        if member.reads_parts and not skin_model.network:
            raise FigleafError(
                f"the member {member_name} needs the segmenter of the bundled skin model, but "
                f"{skin.id} is active; leave it out of --members"
            )

    stride = 1 + min(TARGET_SIZE // len(images), MAX_AUGMENTATIONS)  # examples per image
    observe = partial(_observe_image, skin_model, config, stride - 1)
    loaded = load_images(images, observe, config.seed, config.jobs)
    is_negative, groups, folds = loaded.is_negative, loaded.groups, loaded.folds.repeat(stride)
    observations = [example for examples in loaded.features for example in examples]
    is_large = len(groups) > TARGET_SIZE and loaded.min_class_size >= SINGLE_SPLIT_CLASS_SIZE

    arrays: dict[str, Floats] = {}
    metrics = []
    for category, score in score_names.items():
        is_positive = loaded.categories[category]
        weights = _compute_weights(is_positive, is_negative, groups).repeat(stride)
        examples = Examples(observations, is_positive.repeat(stride), weights, folds)
        fit = fit_ensemble(examples, config, single_split=is_large)
        arrays |= fit.ensemble.to_arrays(score)
        # Measure one unaugmented image per group: copies would make the intervals too narrow.
        positives, negatives = (
            _select_distinct(mask & fit.member_logits.is_held_out[::stride], groups) * stride
            for mask in (is_positive, is_negative)
        )
        member_aucs = {
            member: measures.estimate_auc(values[positives], values[negatives])
            for member, values in fit.member_logits.values.items()
        }
        logits = fit.logits[positives], fit.logits[negatives]
        thresholds = choose_thresholds(score, *map(sigmoid, logits))
        metrics.append(ScoreMetrics(score, thresholds, *logits, member_aucs))

    summary = f"{len(images):,} given, {len(set(groups)):,} usable and not near duplicates"
    model = model_directory.write_model(
        directory,
        kind="classifier",
        name=name,
        weights=arrays,
        card=render_classifier_card(name, skin, config, metrics, summary),
        thresholds={result.score: result.thresholds for result in metrics},
        details=config.get_manifest_fields(skin),
    )
    return model, metrics


def _assign_score_names(categories: Collection[str]) -> dict[str, str]:
    """Map `categories` to score names. A reserved name gets the prefix "own_"."""
    if (count := len(categories)) > MAX_CATEGORIES:
        raise FigleafError(f"{count} categories are too many; the limit is {MAX_CATEGORIES}")
    score_names = {}
    for name in categories:
        if not re.fullmatch(SCORE_NAME_PATTERN, name):
            raise FigleafError(
                f"the category {name} is not a valid score name: rename it with up to 64 "
                "letters from a to z, digits and underscores, starting with a letter"
            )
        score_names[name] = score = f"own_{name}" if name in RESERVED_CODES else name
        if score != name:
            cause = f"{name} is reserved for a network's score or a reason code"
            if score in categories:
                raise FigleafError(f"{cause}; rename that category")
            print_stderr(f"The name {cause}, so this one is {score}.")
    return score_names


def _observe_image(
    skin: SkinModel, config: TrainingConfig, copy_count: int, pixels: Rgb, index: int
) -> list[Observations] | Reason:
    """Return observations of `pixels` and `copy_count` augmented copies, or an abstention."""
    if (reason := find_abstention(pixels)) and reason is not UNNATURAL:
        return reason
    rng = np.random.default_rng([config.seed, index])
    images = [pixels, *(augment_image(pixels, rng) for _ in range(copy_count))]
    features = map(skin.compute_features, images)
    return list(map(config.observe_members, features))


def _compute_weights(is_positive: Labels, is_negative: Labels, groups: NDArray[np.intp]) -> Weights:
    """Return sample weights, such that each of `groups` of near duplicates counts as one image."""
    weights = 1 / np.bincount(groups)[groups]
    if (is_other := ~is_positive & ~is_negative).any():
        other_total = OTHER_CATEGORIES_WEIGHT * weights[is_negative].sum()
        weights[is_other] *= other_total / weights[is_other].sum()
    return weights


def _select_distinct(mask: Labels, groups: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the index of the first image in `mask` of each of `groups`."""
    return np.flatnonzero(mask)[np.unique(groups[mask], return_index=True)[1]]


def choose_thresholds(score_name: str, positives: Floats, negatives: Floats) -> Thresholds:
    """Return default thresholds for the held-out scores `positives` and `negatives`.

    Review has 95% recall, and strict 99%. A block threshold is set only if its false positive rate
    is shown to be within `MAX_FALSE_BLOCK_RATE`, and it still has 25% recall.
    """
    review = min(floor_threshold(measures.find_recall_threshold(positives, 0.95)), 0.5)
    strict = min(floor_threshold(measures.find_recall_threshold(positives, 0.99)), review / 2)
    block = max(round(measures.find_budget_threshold(negatives, 0.001) + 0.001, 3), 0.9)
    is_safe = measures.estimate_flag_rate(negatives, block).high <= MAX_FALSE_BLOCK_RATE
    is_useful = measures.estimate_flag_rate(positives, block).value >= 0.25
    can_block = is_safe and is_useful and score_name != BARE_SKIN
    return Thresholds(review, strict, block if can_block else None)
