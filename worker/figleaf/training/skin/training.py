"""Trains a skin model, evaluates it on a held-out split, and writes it with its model card."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import Model
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import Floats
from figleaf.runtime import terminal
from figleaf.training import duplicates
from figleaf.training.datasets import SkippedImage
from figleaf.training.model_directory import validate_destination, write_model
from figleaf.training.skin import evaluation, fitting
from figleaf.training.skin.dataset import TONES, Example, LoadedExample, classify_tone, map_examples
from figleaf.training.skin.evaluation import FALSE_POSITIVE_RATE, SkinEvaluation

DEFAULT_DEPTH = 2
MIN_IMAGE_COUNT = 8  # of distinct images with both skin and non-skin pixels
MIN_CLASS_FRACTION = 0.001  # of all pixels; with less of either class, the masks are presumed wrong


@dataclass(frozen=True)
class TrainingPlan:
    training: list[Example]
    held_out: list[Example]
    settings: fitting.FitSettings


@dataclass(frozen=True)
class TrainingResult:
    model: Model
    training_image_count: int
    held_out: SkinEvaluation


@dataclass(frozen=True)
class _Summary:
    """The properties of an example that determine its split."""

    example: Example
    fingerprint: Floats
    tone: int | None
    pixel_counts: list[int]  # non-skin and skin


def train_skin_model(
    examples: Sequence[Example],
    output: Path,
    name: str,
    *,
    depth: int = DEFAULT_DEPTH,
    seed: int = 0,
    jobs: int | None = None,
) -> TrainingResult:
    """Train a skin model called `name` on `examples`, and write it to the directory `output`."""
    validate_destination(output, name)
    plan = plan_training(examples, jobs, depth, seed)
    skin_model = fitting.fit_skin_model(plan.training, plan.settings, jobs)
    return write_skin_model(skin_model, plan, output, name, jobs)


def plan_training(
    examples: Sequence[Example], jobs: int | None, depth: int = DEFAULT_DEPTH, seed: int = 0
) -> TrainingPlan:
    """Split the readable `examples`, and weight the skin tones of the training split."""
    summaries = map_examples(_summarize_example, examples, "Checking images", jobs, _report_skipped)
    training, held_out = _split_examples(list(summaries), seed)
    tone_counts = Counter(summary.tone for summary in training)
    weights = fitting.compute_tone_weights([tone_counts[tone] for tone in range(len(TONES))])
    settings = fitting.FitSettings(depth, seed, weights)
    return TrainingPlan([summary.example for summary in training], held_out, settings)


def write_skin_model(
    skin_model: SkinModel,
    plan: TrainingPlan,
    output: Path,
    name: str,
    jobs: int | None,
    sources: str = "",
) -> TrainingResult:
    """Evaluate `skin_model` on `plan.held_out`, and write it to the directory `output`.

    `sources` is Markdown that is appended to the model card.
    """
    results = evaluation.evaluate_skin_model(skin_model, plan.held_out, jobs)
    card = _render_card(name, plan.settings, len(plan.training), results) + sources
    model = write_model(output, kind="skin", name=name, weights=skin_model.to_arrays(), card=card)
    return TrainingResult(model, len(plan.training), results)


def _report_skipped(image: SkippedImage) -> None:
    terminal.print_stderr(f"Skipped {image.name}: {image.cause}")


def _summarize_example(loaded: LoadedExample) -> _Summary:
    fingerprint = duplicates.compute_fingerprint(loaded.whole.pixels)
    pixel_counts = np.bincount(loaded.whole.skin.ravel(), minlength=2).tolist()
    return _Summary(loaded.example, fingerprint, classify_tone(loaded.whole), pixel_counts)


def _split_examples(summaries: list[_Summary], seed: int) -> tuple[list[_Summary], list[Example]]:
    """Return the training split, and a held-out quarter of each tone's images with a mask.

    Near-duplicates stay in the same split.
    """
    labelled = [summary for summary in summaries if summary.example.mask]
    unlabelled = [summary for summary in summaries if not summary.example.mask]
    if not labelled:
        raise FigleafError("no image in images/ can be read")
    counts = np.sum([summary.pixel_counts for summary in labelled], axis=0)
    evaluation.require_both_classes(*counts)
    if counts.min() < MIN_CLASS_FRACTION * counts.sum():
        fraction = counts[1] / counts.sum()
        raise FigleafError(f"the masks mark {fraction:.2%} of the pixels as skin: too imbalanced")

    # Images with both classes come first, since a group takes the stratum of its first image.
    labelled.sort(key=lambda summary: not all(summary.pixel_counts))
    strata = np.array([summary.tone if all(summary.pixel_counts) else -1 for summary in labelled])
    groups = duplicates.group_duplicates(np.array([summary.fingerprint for summary in labelled]))
    if (distinct_count := len(set(groups[strata >= 0]))) < MIN_IMAGE_COUNT:
        raise FigleafError(
            f"too few examples: {distinct_count} distinct images have both skin and non-skin "
            f"pixels; at least {MIN_IMAGE_COUNT} are needed, and hundreds for a good model"
        )
    folds = duplicates.assign_folds(groups, strata, seed)
    held_out = [summary.example for summary, fold in zip(labelled, folds, strict=True) if not fold]
    training = [summary for summary, fold in zip(labelled, folds, strict=True) if fold]
    return training + unlabelled, held_out


def summarize_evaluation(results: SkinEvaluation) -> list[tuple[str, str]]:
    """Return (label, recall) rows for the model, its per-pixel baseline and each skin tone."""
    rows = [
        ("All images", results.model.found),
        ("All images, by colour alone (depth 0)", results.per_pixel.found),
        *((f"Tone: {tone.name} ({tone.pictures:,})", tone.found) for tone in results.tones),
    ]
    return [(label, f"{recall:.1%}") for label, recall in rows]


def _render_card(
    name: str, settings: fitting.FitSettings, image_count: int, results: SkinEvaluation
) -> str:
    """Return the Markdown card of a model that was trained on `image_count` images."""
    template = files(__package__).joinpath("card.md").read_text(encoding="utf-8")
    rows = "\n".join(f"| {label} | {value} |" for label, value in summarize_evaluation(results))
    fields = {"name": name, "settings": settings, "image_count": image_count, "results": results}
    return template.format(**fields, rows=rows, false_positive_rate=FALSE_POSITIVE_RATE)
