"""Rebuilds the bundled models: the skin and colour models, the face detector and `bare_skin`."""

import shutil
from collections import Counter
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN, Thresholds
from figleaf.detectors.models import Model
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import load_member
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import Floats, Rgb
from figleaf.media.stream import decode_first_view
from figleaf.runtime.paths import create_temp_directory
from figleaf.runtime.terminal import track_progress
from figleaf.training import datasets, model_directory
from figleaf.training.classifier import groups
from figleaf.training.classifier.cards import floor_threshold, format_table
from figleaf.training.classifier.dataset import NEGATIVE_PHOTO_SETS, Dataset, build_dataset
from figleaf.training.classifier.fitting import (
    MemberLogits,
    TrainingConfig,
    fit_combiner,
    fit_ensemble,
)
from figleaf.training.classifier.learners import CombinerMethod
from figleaf.training.classifier.parts import fit_parts_model, to_window
from figleaf.training.colour import train_colour_model
from figleaf.training.datasets import HAIR, SKIN, PartLabels
from figleaf.training.duplicates import FOLD_COUNT
from figleaf.training.measures import estimate_auc, estimate_flag_rate, find_recall_threshold
from figleaf.training.skin.bundled import train_bundled_skin

MEMBERS = ("tfom_mlp", "skin_shape", "skin_context")  # those whose accuracy justifies their cost
# One boxer in six is dressed. A recall of 90% must flag many of those, and with them about twice as
# many athletes and ordinary photos.
REVIEW_RECALL, STRICT_RECALL = 0.86, 0.97
AUC_TITLES = "Boxing against sport", "Boxing against ordinary", "Silhouettes against ordinary"
FACES_SOURCES = """\
Rebuilt by `figleaf train bundled DATA`; the `bare_skin` card gives the layout of `DATA` and credits
its sources. Faces are cropped from `photos/portraits` where the skin map finds one, and from
`skin/ccp-train` where skin meets hair. Negatives are squares around other skin-coloured pixels in
`photos/nature`, `photos/food` and `photos/boxing`, and around arms and legs."""

type Square = tuple[float, float, float]  # the centre's x and y, and the side


def train_bundled_models(data: Path, output: Path, jobs: int | None) -> list[Model]:
    """Train the four models on `data`, and write each to a subdirectory of `output`.

    They depend on each other, so no existing model is replaced until all are fitted.
    """
    names = ("skin", "colour", "faces", BARE_SKIN)
    for name in names:
        model_directory.validate_destination(output / name, name)
    with create_temp_directory() as staging:
        photos, greyscale_counts = groups.load_photos(data)
        skin = train_bundled_skin(data, photos, staging / "skin", jobs)
        train_colour_model(data, staging / "colour")
        train_face_detector(data, SkinModel.load(skin.model.directory), staging / "faces")
        config = TrainingConfig({name: load_member(name) for name in MEMBERS}, jobs=jobs)
        dataset = build_dataset(
            skin.photos, datasets.list_figures(data)[::2], skin.fold_models, config
        )
        train_bare_skin(dataset, config, skin.model, greyscale_counts, staging / BARE_SKIN)
        try:
            for name in names:
                shutil.copytree(staging / name, output / name, dirs_exist_ok=True)
        except OSError as error:
            raise FigleafError(f"cannot write the models to {output}: {error}") from error
    return [Model.read(output / name) for name in names]


def train_bare_skin(
    dataset: Dataset,
    config: TrainingConfig,
    skin: Model,
    greyscale_counts: Counter[str],
    directory: Path,
) -> Model:
    """Train `bare_skin` on `dataset`, for the maps of `skin`. Write it to `directory`."""
    fit = fit_ensemble(dataset.examples, config)
    scores = dataset.compute_scores(fit.logits)
    review = choose_threshold(dataset, scores, REVIEW_RECALL)
    thresholds = Thresholds(review, choose_threshold(dataset, scores, STRICT_RECALL))
    template = files(__package__).joinpath("bare_skin_card.md").read_text(encoding="utf-8")
    members = ", ".join(f"`{name}`" for name in MEMBERS)
    results = format_results_table(dataset, scores, thresholds, greyscale_counts)
    ablation = format_ablation_table(dataset, fit.member_logits)
    return model_directory.write_model(
        directory,
        kind="classifier",
        name=BARE_SKIN,
        weights=fit.ensemble.to_arrays(BARE_SKIN),
        card=template.format(skin=skin.id, members=members, results=results, ablation=ablation),
        thresholds={BARE_SKIN: thresholds},
        details=config.get_manifest_fields(skin) | {"needs_skin": True},
    )


def format_ablation_table(dataset: Dataset, member_logits: MemberLogits) -> str:
    """Return a Markdown table that adds each of `member_logits` to `MEMBERS`, or removes it."""
    bundled = set(MEMBERS)
    trials: list[tuple[str, set[str], CombinerMethod]] = [
        ("Bundled", bundled, "boosting"),
        ("Bundled, by vote", bundled, "vote"),
    ]
    for name in member_logits.values:
        trials.append((f"{'−' if name in bundled else '+'} `{name}`", bundled ^ {name}, "boosting"))
    rows = []
    for title, names, method in trials:
        subset = replace(member_logits, values={x: member_logits.values[x] for x in sorted(names)})
        scores = dataset.compute_scores(fit_combiner(dataset.examples, subset, method)[1])
        threshold = choose_threshold(dataset, scores, REVIEW_RECALL)
        rate = estimate_flag_rate(scores[dataset.get_indices(*NEGATIVE_PHOTO_SETS)], threshold)
        rows.append((title, *format_aucs(dataset, scores), f"{rate:.0%}"))
    return format_table(("Members", *AUC_TITLES, "Ordinary photos flagged"), rows)


def format_aucs(dataset: Dataset, values: Floats) -> list[str]:
    """Return the AUCs of `values` that AUC_TITLES names."""
    _, silhouette_auc = _format_kind_aucs(dataset, values, "silhouette")
    return [*_format_kind_aucs(dataset, values, "boxing"), silhouette_auc]


def _format_kind_aucs(dataset: Dataset, values: Floats, kind: str) -> list[str]:
    """Return the AUCs of the `values` of `kind` against sport, and against ordinary photos."""
    positives = values[dataset.get_indices(kind)]
    if np.isnan(positives).any():
        return ["no output"] * 2
    negatives = (values[dataset.get_indices(*kinds)] for kinds in (["sport"], NEGATIVE_PHOTO_SETS))
    return [f"{estimate_auc(positives, each)}" for each in negatives]


def choose_threshold(dataset: Dataset, scores: Floats, recall: float) -> float:
    """Return the highest threshold with `recall` on both the boxing photos and the silhouettes."""
    subsets = (scores[dataset.get_indices(kind)] for kind in ("boxing", "silhouette"))
    return floor_threshold(min(find_recall_threshold(subset, recall) for subset in subsets))


def format_results_table(
    dataset: Dataset, scores: Floats, thresholds: Thresholds, greyscale_counts: Counter[str]
) -> str:
    """Return a Markdown table of the AUC and flag rates of `scores`, by kind of example."""
    negative_kinds = "sport", *NEGATIVE_PHOTO_SETS, "dressed cut-out"
    levels = {"review": thresholds.nominal, "strict": thresholds.strict}
    rows = []
    for kind in ("boxing", "boxer cut-out", "silhouette", "close crop", *negative_kinds):
        if not len(subset := scores[dataset.get_indices(kind)]):
            continue  # there are cut-outs only of photos that the teacher labelled
        aucs = ["", ""] if kind in negative_kinds else _format_kind_aucs(dataset, scores, kind)
        rates = (f"{estimate_flag_rate(subset, level):.0%}" for level in levels.values())
        rows.append((kind, f"{len(subset):,}", str(greyscale_counts[kind]), *aucs, *rates))
    rate_titles = (f"Flagged at {level:g} ({name})" for name, level in levels.items())
    auc_titles = "AUC against sport", "AUC against ordinary photos"
    return format_table(("Set", "Scored", "Greyscale", *auc_titles, *rate_titles), rows)


def train_face_detector(data: Path, skin: SkinModel, directory: Path) -> Model:
    """Train the `faces` part detector on crops from `data`, and write it to `directory`."""
    rng = np.random.default_rng(0)
    samples = []

    def add_sample(index: int, pixels: Rgb, square: Square | None, *, is_face: bool) -> None:
        if square:
            x, y, side = square
            crop = np.asarray(cv2.getRectSubPix(pixels, (int(side),) * 2, (x, y)), np.uint8)
            samples.append((to_window(crop), is_face, index % FOLD_COUNT))

    for kind in ("portraits", "nature", "food", "boxing"):
        for index, path in enumerate(datasets.list_photos(data, kind)):
            pixels = decode_first_view(path.read_bytes())
            features = SkinFeatures.from_map(pixels, skin.compute_map(pixels))
            if kind == "portraits":
                add_sample(index, pixels, _find_portrait_face(features), is_face=True)
            elif len(points := np.argwhere(features.mask)):
                for y, x in rng.choice(points, 8).tolist():
                    add_sample(index, pixels, (x, y, rng.uniform(30, 120)), is_face=False)
    for index, path in enumerate(track_progress(datasets.list_figures(data), "Faces")):
        pixels, parts = datasets.read_figure(path)
        add_sample(index, pixels, _find_face_under_hair(parts), is_face=True)
        if len(points := np.argwhere(parts[len(parts) // 3 :] == SKIN)):
            y, x = points[rng.integers(len(points))].tolist()
            add_sample(index, pixels, (x, y + len(parts) // 3, rng.uniform(30, 90)), is_face=False)
    windows, labels, folds = map(np.array, zip(*samples, strict=True))
    return fit_parts_model(windows, {"face": labels}, folds, directory, "faces", FACES_SOURCES)[0]


def _find_portrait_face(features: SkinFeatures) -> Square | None:
    """Return the face in the largest skin region, or None if that is not shaped like a head.

    The square excludes the lower end of the region, which is the neck.
    """
    head = features.ellipses.get("local")
    if not head or head.semi_minor < 20 or not 1.1 < head.semi_major / head.semi_minor < 1.9:
        return None
    return head.x, head.y - head.semi_major + 1.25 * head.semi_minor, 2.3 * head.semi_minor


def _find_face_under_hair(parts: PartLabels) -> Square | None:
    """Return the square around the skin near the top of the hair, or None if there is too little.

    The search area starts at the top of the hair in `parts`, and is as wide as the head.
    """
    left, top, width, _ = cv2.boundingRect((parts == HAIR).view(np.uint8))
    rows, columns = np.nonzero(parts[top : top + int(1.1 * width), left : left + width] == SKIN)
    if len(rows) < max(0.2 * width**2, 300):
        return None
    return left + columns.mean(), top + rows.mean(), 1.5 * np.sqrt(len(rows))
