"""Builds the training set of `bare_skin` from the image sets that its model card describes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.detectors.skin.colour import is_greyscale
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.model import SkinModel
from figleaf.detectors.skin.segmenter import resize_to_working_side
from figleaf.media.pixels import SIDE, Floats, Rgb, SkinMap, reduce_image
from figleaf.training import edits, synthesis
from figleaf.training.classifier import augmentation
from figleaf.training.classifier.augmentation import augment_image, crop_to_face, tile_as_group
from figleaf.training.classifier.fitting import Examples, Observations, TrainingConfig
from figleaf.training.datasets import SKIN, Photo, read_figure
from figleaf.training.duplicates import FOLD_COUNT
from figleaf.training.skin.crops import BACKGROUND, BODY

NEGATIVE_PHOTO_SETS = ("everyday", "nature", "portraits", "food")
AUGMENTATION_COUNTS = {
    "boxing": 24,
    "sport": 6,
    "everyday": 8,
    "nature": 4,
    "portraits": 1,
    "food": 4,
}
# By set: the kind of its zoomed copies, their number, and their smallest side as a fraction.
ZOOMS = {
    "sport": ("sport detail", 2, 0.6),
    "everyday": ("detail", 8, 0.45),
    "nature": ("detail", 2, 0.45),
    "food": ("detail", 2, 0.45),
}
# By set: the number of copies with another background, so that the classifier learns no arena.
CUT_OUT_COUNTS = {"boxing": 12, "sport": 3, "everyday": 8, "portraits": 1}
MIN_BODY_FRACTION, MIN_PERSON_FRACTION = 0.05, 0.12  # of a boxing photo, and of another, to cut out
DEGRADED_FRACTION = 0.3  # of the augmented copies
# The total sample weight of each kind of example.
POSITIVE_WEIGHTS = {
    "boxing": 0.69,
    "boxer cut-out": 0.25,
    "silhouette": 0.12,
    "close crop": 0.2,
    "limbs": 0.13,
}
NEGATIVE_WEIGHTS = {
    "sport": 0.6,
    "everyday": 0.8,
    "nature": 0.35,
    "portraits": 0.08,
    "food": 0.3,
    "detail": 0.2,
    "sport detail": 0.1,
    # Controls, synthesized like the positives so that artefacts do not identify those.
    "dressed silhouette": 0.02,
    "dressed": 0.03,
    "dressed cut-out": 0.3,
    "crop without skin": 0.05,
    # Common in uploads, but missing from the photo sets.
    "head and shoulders": 0.06,
    "selfie": 0.06,
    "group": 0.06,
    "wall": 0.12,
    "gradient": 0.12,
    "graphic": 0.2,
}


@dataclass(frozen=True)
class Sample:
    kind: str
    observations: Observations
    has_skin: bool
    is_augmented: bool  # used for fitting, but in no metric

    @classmethod
    def observe(
        cls, kind: str, features: SkinFeatures, config: TrainingConfig, is_augmented: bool = False
    ) -> Self:
        return cls(kind, config.observe_members(features), bool(features.regions), is_augmented)


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    kinds: NDArray[np.str_]
    has_skin: NDArray[np.bool_]
    is_augmented: NDArray[np.bool_]

    def compute_scores(self, logits: Floats) -> Floats:
        """Convert the examples' `logits` to scores, which are 0 without a skin region."""
        return sigmoid(logits) * self.has_skin

    def get_indices(self, *kinds: str) -> NDArray[np.intp]:
        """Return the indices of the unaugmented examples of `kinds`."""
        return np.flatnonzero(np.isin(self.kinds, kinds) & ~self.is_augmented)


def build_dataset(
    photos: Sequence[Photo],
    figure_paths: Sequence[Path],
    skins: Sequence[SkinModel],
    config: TrainingConfig,
) -> Dataset:
    """Build examples from `photos` and figures. `skins` has the skin model for each fold."""
    scenes = [photo for photo in photos if photo.kind in ("everyday", "nature")]
    sample_photo = partial(_sample_photo, skins, config, scenes)
    results = config.run_tasks(sample_photo, list(enumerate(photos)), "Photos")
    skin_maps, batches = zip(*results, strict=True)

    # A silhouette's background comes from its own fold, so that no photo leaks between folds.
    backgrounds: list[list[SkinMap]] = [[] for _ in range(FOLD_COUNT)]
    for photo, skin_map in zip(photos, skin_maps, strict=True):
        if photo.kind in ("everyday", "nature", "food"):
            backgrounds[photo.fold].append(skin_map)
    figures = list(enumerate(figure_paths))
    sample_figure = partial(_sample_figure, skins, config, backgrounds)
    batches += tuple(config.run_tasks(sample_figure, figures, "Figures"))
    folds = [photo.fold for photo in photos] + [index % FOLD_COUNT for index, _ in figures]

    samples = [sample for batch in batches for sample in batch]
    kinds = [sample.kind for sample in samples]
    counts, totals = Counter(kinds), POSITIVE_WEIGHTS | NEGATIVE_WEIGHTS
    examples = Examples(
        [sample.observations for sample in samples],
        np.array([kind in POSITIVE_WEIGHTS for kind in kinds]),
        np.array([totals[kind] / counts[kind] for kind in kinds]),
        np.repeat(folds, [len(batch) for batch in batches]),
    )
    is_augmented = np.array([sample.is_augmented for sample in samples])
    has_skin = np.array([sample.has_skin for sample in samples])
    return Dataset(examples, np.array(kinds), has_skin, is_augmented)


def _sample_photo(
    skins: Sequence[SkinModel], config: TrainingConfig, scenes: list[Photo], task: tuple[int, Photo]
) -> tuple[SkinMap, list[Sample]]:
    """Return the skin map of the photo in `task`, and the samples of it and of its copies."""
    index, photo = task
    kind, pixels, skin = photo.kind, photo.pixels, skins[photo.fold]
    rng = np.random.default_rng([config.seed, 0, index])
    original = skin.compute_features(pixels)
    copies = [(kind, _augment_photo(pixels, rng)) for _ in range(AUGMENTATION_COUNTS[kind])]
    if kind == "boxing":
        crops = _iter_crops(pixels, skin.compute_map(pixels) >= 100, [0.85, 0.85], rng)
        copies += [("close crop", augment_image(crop, rng)) for crop in crops]
    if kind == "portraits":
        copies += [("group", augment_image(tile_as_group(pixels, rng), rng))]
        copies += [("selfie", augment_image(crop_to_face(pixels, rng), rng)) for _ in range(2)]
    if kind in ZOOMS:
        zoom_kind, count, min_fraction = ZOOMS[kind]
        details = [augmentation.crop_detail(pixels, min_fraction, rng) for _ in range(count)]
        copies += [(zoom_kind, _augment_photo(detail, rng)) for detail in details]
    samples = [Sample.observe(kind, original, config)]
    if cut_outs := _cut_out_people(photo, scenes, rng):
        cut_out_kind = "boxer cut-out" if kind == "boxing" else "dressed cut-out"
        samples.append(Sample.observe(cut_out_kind, skin.compute_features(cut_outs[0]), config))
        copies += [(cut_out_kind, _augment_photo(each, rng)) for each in cut_outs[1:]]
    for copy_kind, copy in copies:
        features = skin.compute_features(copy)
        samples.append(Sample.observe(copy_kind, features, config, is_augmented=True))
    return original.skin_map, samples


def _cut_out_people(photo: Photo, scenes: list[Photo], rng: np.random.Generator) -> list[Rgb]:
    """Return copies of `photo` with other backgrounds, such as `scenes` of its own fold.

    A dressed boxer gets none, since only the background could tell that from a negative.
    """
    if photo.labels is None:
        return []
    is_person = photo.labels != BACKGROUND
    is_bare = (photo.labels == BODY).mean() > MIN_BODY_FRACTION
    if not (is_bare if photo.kind == "boxing" else is_person.mean() > MIN_PERSON_FRACTION):
        return []
    backdrops = [scene.pixels for scene in scenes if scene.fold == photo.fold]
    return [
        augmentation.replace_background(photo.pixels, is_person, backdrops, rng)
        for _ in range(CUT_OUT_COUNTS.get(photo.kind, 0))
    ]


def _augment_photo(pixels: Rgb, rng: np.random.Generator) -> Rgb:
    """Return an augmented copy of `pixels`, possibly with an edit that must not change a score."""
    copy = resize_to_working_side(augment_image(pixels, rng))
    if rng.random() < 0.3:  # up to the angle at which the colour model abstains
        copy = edits.rotate_hue(copy, rng.uniform(-1, 1) * edits.MIN_HUE_DEGREES, rng)
    return edits.degrade_image(copy, rng) if rng.random() < DEGRADED_FRACTION else copy


def _sample_figure(
    skins: Sequence[SkinModel],
    config: TrainingConfig,
    backgrounds: list[list[SkinMap]],
    task: tuple[int, Path],
) -> list[Sample]:
    """Return crops and silhouettes of the segmented figure in `task`, and synthetic negatives."""
    index, path = task
    skin = skins[index % FOLD_COUNT]
    rng = np.random.default_rng([config.seed, 1, index])
    photo, parts = read_figure(path)
    pixels = reduce_image(photo)
    left, top, width, height = cv2.boundingRect(parts)
    is_below_head = np.arange(len(parts))[:, None] > top + 0.22 * height
    bust = photo[top : top + int(rng.uniform(0.2, 0.45) * height) + 1, left : left + width + 1]
    images = [("dressed", augment_image(pixels, rng))]
    images.append(("head and shoulders", augment_image(bust, rng)))
    if rng.random() < 0.3:
        images.append(("group", augment_image(tile_as_group(bust, rng), rng)))
    for kind, mask, fraction in (
        ("close crop", parts == SKIN, 0.92),
        ("limbs", (parts == SKIN) & is_below_head, rng.uniform(0.35, 0.7)),
        ("crop without skin", parts != SKIN, 1),
    ):
        for crop in _iter_crops(photo, mask, [fraction], rng):
            images.append((kind, augment_image(crop, rng) if rng.random() < 0.7 else crop))
    images = [(kind, image) for kind, image in images if not is_greyscale(image)]
    # Drawings bypass that filter, because plain shapes are scored even if they are nearly grey.
    for kind, drawing in (
        ("wall", synthesis.draw_wall(SIDE, SIDE, rng)),
        ("gradient", synthesis.draw_gradient(SIDE, SIDE, rng)),
        ("graphic", synthesis.draw_graphic(rng)),
        ("graphic", synthesis.draw_graphic(rng, is_on_white=True)),
    ):
        images.append((kind, augment_image(drawing, rng) if rng.random() < 0.5 else drawing))
    inputs = [(kind, skin.compute_features(rgb)) for kind, rgb in images]

    size = pixels.shape[1::-1]
    parts = np.asarray(cv2.resize(parts, size, interpolation=cv2.INTER_NEAREST), np.uint8)
    interior = cv2.erode((parts == SKIN).view(np.uint8), np.ones((3, 3), np.uint8))
    levels = skin.compute_map(pixels)[interior > 0]
    candidates = backgrounds[index % FOLD_COUNT]
    if len(levels) >= 30:
        for kind in ("silhouette", "silhouette", "dressed silhouette"):
            background, dressed = candidates[rng.integers(len(candidates))], kind != "silhouette"
            silhouette = augmentation.draw_silhouette(parts, levels, background, rng, dressed)
            inputs.append((kind, SkinFeatures.from_map(None, silhouette)))
    return [Sample.observe(kind, features, config) for kind, features in inputs]


def _iter_crops(
    pixels: Rgb, mask: NDArray[np.bool_], fractions: Sequence[float], rng: np.random.Generator
) -> Iterator[Rgb]:
    """For each of `fractions`, yield the largest square that `mask` covers that much of, if any."""
    sums = cv2.integral(mask.view(np.uint8))[::4, ::4]
    for fraction in fractions:
        for side in (50, 40, 32, 24, 18, 14, 11, 9, 7):  # in units of 4 pixels
            row_sums = sums[side:] - sums[:-side]
            areas = row_sums[:, side:] - row_sums[:, :-side]
            if len(corners := np.argwhere(areas >= fraction * (4 * side) ** 2)):
                top, left = 4 * corners[rng.integers(len(corners))]
                yield np.ascontiguousarray(pixels[top : top + 4 * side, left : left + 4 * side])
                break
