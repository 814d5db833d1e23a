"""Evaluates a skin model's 8-bit maps against masks, pooling the pixels of all images.

The dataclasses' field names are the keys of `figleaf evaluate --json`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import FigleafError
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import Rgb, SkinMap
from figleaf.training.datasets import SkippedImage
from figleaf.training.skin import dataset
from figleaf.training.skin.dataset import TONES, Example, LoadedExample, Mask, classify_tone

FALSE_POSITIVE_RATE = 0.05  # the operating point at which recall is reported

type Counts = NDArray[np.int64]  # (..., 2, 256): non-skin, then skin pixels by grey level


@dataclass(frozen=True)
class Roc:
    """A ROC curve with one point per grey level, from threshold 256 down to 0."""

    false_positives: tuple[float, ...]
    recall: tuple[float, ...]
    auc: float
    level: int  # the lowest grey level that is within FALSE_POSITIVE_RATE; 256 if there is none
    found: float  # the recall: the fraction of skin pixels at or above `level`

    @classmethod
    def from_counts(cls, counts: Counts) -> Self:
        """Build the curve from the histograms `counts`, shape (2, 256).

        scikit-learn's `roc_curve` would omit the empty levels, so `level` could not index it.
        """
        cumulative = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
        fpr, tpr = cumulative / cumulative[:, -1:]
        point = int(np.flatnonzero(fpr <= FALSE_POSITIVE_RATE)[-1])
        area = float(np.trapezoid(tpr, fpr))
        curve = tuple(fpr.tolist()), tuple(tpr.tolist())
        return cls(*curve, area, 256 - point, float(tpr[point]))


@dataclass(frozen=True)
class OperatingPoint:
    """The false positive rate and recall of a binary rule, which has no curve."""

    false_positives: float
    found: float


@dataclass(frozen=True)
class ToneRecall:
    """The recall on the images of one skin tone, at the threshold chosen on all images."""

    name: str
    pictures: int
    found: float
    found_per_pixel: float


@dataclass(frozen=True)
class SkinEvaluation:
    """The results of a skin model and of its baselines on one dataset."""

    pictures: int
    skipped: tuple[SkippedImage, ...]
    model: Roc
    tfom: Roc  # the model without its coarse scale
    per_pixel: Roc  # the model at depth 0
    fleck_forsyth: OperatingPoint
    tones: tuple[ToneRecall, ...]  # only the tones that occur, darkest first


def evaluate_skin_model(
    model: SkinModel, examples: Sequence[Example], jobs: int | None
) -> SkinEvaluation:
    """Evaluate `model` and its baselines on `examples`, in `jobs` processes."""
    models = model, replace(model, coarse=None, network=None), replace(model, depth=0)
    # The last group is for images without skin, which have no tone.
    counts = np.zeros((len(TONES) + 1, len(models) + 1, 2, 256), np.int64)
    image_counts = [0] * len(counts)
    skipped: list[SkippedImage] = []
    task = partial(_count_example, models)
    for tone, levels in dataset.map_examples(task, examples, "Measuring", jobs, skipped.append):
        group = -1 if tone is None else tone
        counts[group] += levels
        image_counts[group] += 1
    if not any(image_counts):
        raise FigleafError(f"no image can be read; {skipped[0].name}: {skipped[0].cause}")

    *pooled, rule = counts.sum(axis=0)
    require_both_classes(*rule.sum(axis=1))
    full, tfom, per_pixel = map(Roc.from_counts, pooled)
    tones = tuple(
        ToneRecall(name, count, _get_rate(skin[0], full.level), _get_rate(skin[2], per_pixel.level))
        for name, count, skin in zip(TONES, image_counts, counts[:, :, 1], strict=False)
        if count
    )
    point = OperatingPoint(_get_rate(rule[0], 1), _get_rate(rule[1], 1))
    return SkinEvaluation(sum(image_counts), tuple(skipped), full, tfom, per_pixel, point, tones)


def require_both_classes(non_skin_count: int, skin_count: int) -> None:
    """Raise FigleafError if either pixel count is 0."""
    if not skin_count:
        raise FigleafError(f"no mask marks any skin; {dataset.LAYOUT_HINT}")
    if not non_skin_count:
        raise FigleafError(f"the masks mark every pixel as skin; {dataset.LAYOUT_HINT}")


def _count_example(models: Sequence[SkinModel], loaded: LoadedExample) -> tuple[int | None, Counts]:
    """Return the tone index of `loaded`, and the level counts of `models` and Fleck–Forsyth."""
    image = loaded.whole
    maps = [model.compute_map(image.pixels) for model in models]
    maps.append(apply_fleck_forsyth(image.pixels).view(np.uint8))
    return classify_tone(image), np.array([count_levels(levels, image.skin) for levels in maps])


def count_levels(skin_map: SkinMap, skin: Mask) -> Counts:
    """Return the histograms of `skin_map` outside and inside the mask `skin`, shape (2, 256)."""
    return np.bincount((256 * skin + skin_map).ravel(), minlength=512).reshape(2, 256)


def _get_rate(counts: Counts, level: int) -> float:
    """Return the fraction of the histogram `counts` at or above `level`."""
    return float(counts[level:].sum() / counts.sum())


def apply_fleck_forsyth(pixels: Rgb) -> Mask:
    """Return the skin mask of `pixels` by Fleck and Forsyth's filter, a baseline for skin models.

    It selects smooth areas within two ranges of log-opponent hue and saturation, and dilates them
    within a wider range. The median filters' window sizes suit images of 256 pixels.
    """
    red, green, blue = np.moveaxis(105 * np.log10(pixels - pixels.min() + np.float32(1)), 2, 0)
    red_green = cv2.medianBlur(red - green, 3)
    blue_yellow = cv2.medianBlur(blue - (red + green) / 2, 3)
    hue = np.degrees(np.arctan2(red_green, blue_yellow))
    saturation = np.hypot(red_green, blue_yellow)
    intensity = green.round().astype(np.uint8)
    texture = cv2.medianBlur(cv2.absdiff(intensity, cv2.medianBlur(intensity, 9)), 13)

    def select_range(hues: tuple[int, int], saturations: tuple[int, int]) -> Mask:
        in_hue = (hues[0] <= hue) & (hue <= hues[1])
        return np.asarray(in_hue & (saturations[0] <= saturation) & (saturation <= saturations[1]))

    in_range = select_range((110, 150), (20, 60)) | select_range((130, 170), (30, 130))
    core = in_range & (texture <= 5)
    dilated = cv2.dilate(core.astype(np.uint8), np.ones((5, 5), np.uint8)) > 0
    return dilated & select_range((110, 180), (0, 130))
