"""Trains the bundled skin model: the TFOM, and the segmenter as its coarse scale."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from figleaf.detectors.models import Model
from figleaf.detectors.skin.model import SkinModel
from figleaf.runtime import parallel, terminal
from figleaf.training import datasets
from figleaf.training.datasets import Photo
from figleaf.training.duplicates import FOLD_COUNT
from figleaf.training.skin import crops, fitting, teacher
from figleaf.training.skin.crops import Source
from figleaf.training.skin.dataset import TONES, LabelledImage, classify_tone, find_examples
from figleaf.training.skin.segmenter import fit_segmenter
from figleaf.training.skin.training import plan_training, write_skin_model

HEAD_FRACTION = 0.145  # of a standing figure's height
# The weight of one photo of each set. A street photo has 1.3, or twice that for the rarest tones.
SHARED_WEIGHTS = {"nature": 0.4, "food": 0.45, "portraits": 0.2}  # in every fit
FOLD_WEIGHTS = {"boxing": 2.3, "sport": 0.6, "everyday": 1.5}  # left out of their own fold's fit
SHARED_STEP_COUNT, FOLD_STEP_COUNT = 10_000, 12_000


@dataclass(frozen=True)
class BundledSkin:
    model: Model
    # For each fold, a model that has not seen its photos. A classifier that is fitted on the maps
    # of seen photos would trust them too much, and its cross-validation would be optimistic.
    fold_models: list[SkinModel]
    photos: list[Photo]  # with the teacher's labels


def train_bundled_skin(
    data: Path, photos: Sequence[Photo], output: Path, jobs: int | None
) -> BundledSkin:
    """Train the skin model on the figures in `data` and on `photos`, and write it to `output`."""
    plan = plan_training(find_examples(data / "skin" / "ccp-train"), jobs)
    # Before any fit, so that a missing parts image is reported at once.
    figures = [_load_figure(example.image) for example in plan.training]
    tfom = fitting.fit_tfom(plan.training, plan.settings, jobs)
    pairs = list(zip(photos, teacher.label_photos(figures, photos, tfom, jobs), strict=True))
    *fold_models, skin_model = _fit_segmenters(tfom, figures, pairs, plan.settings.seed, jobs)
    sources = files(__package__).joinpath("sources.md").read_text(encoding="utf-8")
    result = write_skin_model(skin_model, plan, output, "skin", jobs, sources)
    labelled = [replace(photo, labels=source.labels) for photo, source in pairs]
    return BundledSkin(result.model, fold_models, labelled)


def _fit_segmenters(
    tfom: SkinModel,
    figures: list[Source],
    photos: list[tuple[Photo, Source]],
    seed: int,
    jobs: int | None,
) -> list[SkinModel]:
    """Return a model without each fold of `photos`, then one with all of them."""
    shared = figures.copy()
    by_fold: list[tuple[int, Source]] = []
    for photo, source in photos:
        if photo.kind in SHARED_WEIGHTS:
            shared.append(replace(source, weight=SHARED_WEIGHTS[photo.kind]))
        else:
            by_fold.append((photo.fold, replace(source, weight=FOLD_WEIGHTS[photo.kind])))
    terminal.print_stderr("Fitting the segmenter")
    start = fit_segmenter(tfom, shared, SHARED_STEP_COUNT, seed)
    fit = partial(_fit_without_fold, start, shared, by_fold, seed)
    models = parallel.map_in_processes(fit, range(FOLD_COUNT + 1), jobs)
    return list(terminal.track_progress(models, "Fitting it for each fold", FOLD_COUNT + 1))


def _fit_without_fold(
    start: SkinModel, shared: list[Source], by_fold: list[tuple[int, Source]], seed: int, fold: int
) -> SkinModel:
    sources = shared + [source for other, source in by_fold if other != fold]
    return fit_segmenter(start, sources, FOLD_STEP_COUNT, seed)


def _load_figure(path: Path) -> Source:
    """Load the street photo at `path`. Skin at the height of the head is labelled as face."""
    pixels, parts = datasets.read_figure(path)
    table = np.full(256, crops.BACKGROUND, np.uint8)
    table[datasets.CLOTHES], table[datasets.HAIR] = crops.CLOTHES, crops.HAIR
    table[datasets.SKIN] = crops.BODY
    labels = table[parts]
    _, top, _, height = cv2.boundingRect(parts)
    head = labels[: top + round(HEAD_FRACTION * height)]
    head[head == crops.BODY] = crops.FACE
    tone = classify_tone(LabelledImage(pixels, parts == datasets.SKIN))
    is_extreme = tone in (0, len(TONES) - 1)
    return Source(pixels, labels, max_zoom=12, weight=2.6 if is_extreme else 1.3)
