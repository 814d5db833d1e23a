"""Loads an operator's images in parallel, and retains only the features of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.findings import Reason
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.media.pixels import Floats, Rgb
from figleaf.media.stream import decode_first_view
from figleaf.runtime import parallel, terminal
from figleaf.runtime.paths import read_regular_file
from figleaf.training import duplicates
from figleaf.training.classifier.learners import Labels
from figleaf.training.labels import NEGATIVE_LABEL, LabelledImage, list_categories

MIN_CLASS_SIZE = 8  # distinct images: two in each fold
TIMEOUT_SECONDS = 120  # for one image

# Takes an image's pixels and index. Returns its features, or the reason to skip it.
type Extractor[T] = Callable[[Rgb, int], T | Reason]


@dataclass(frozen=True)
class LoadedImages[T]:
    """The images that were not skipped. Each list and array has one entry per image."""

    features: list[T]
    is_negative: Labels
    categories: dict[str, Labels]
    groups: NDArray[np.intp]  # near duplicates have the same group id
    folds: NDArray[np.intp]
    min_class_size: int  # in distinct images


def load_images[T](
    images: Sequence[LabelledImage], extract: Extractor[T], seed: int, jobs: int | None
) -> LoadedImages[T]:
    """Apply `extract` to each file of `images`, and assign folds. Skipped files go to stderr."""
    names = {image.path: image.name for image in images}
    categories_by_path = {path: set[str]() for path in names}
    for image in images:
        if image.category:
            categories_by_path[image.path].add(image.category)

    load = partial(_load_image, extract)
    results = parallel.map_in_processes(
        load, enumerate(names), jobs, on_crash=_handle_worker_crash, timeout=TIMEOUT_SECONDS
    )
    progress = terminal.track_progress(results, "Reading", len(names))
    features, fingerprints, label_sets = [], [], []
    for path, result in zip(names, progress, strict=True):
        if isinstance(result, Reason):
            terminal.print_stderr(f"Skipped {names[path]}: {result.detail}")
        else:
            features.append(result[0])
            fingerprints.append(result[1])
            label_sets.append(categories_by_path[path])

    is_negative = np.array([not labels for labels in label_sets], bool)
    masks = {
        category: np.array([category in labels for labels in label_sets], bool)
        for category in list_categories(images)
    }
    groups = duplicates.group_duplicates(np.array(fingerprints))
    classes = {NEGATIVE_LABEL: is_negative, **masks}
    sizes = {label: len(set(groups[mask])) for label, mask in classes.items()}
    check_class_sizes(sizes)
    strata = [min(labels, default="") for labels in label_sets]
    folds = duplicates.assign_folds(groups, strata, seed)
    return LoadedImages(features, is_negative, masks, groups, folds, min(sizes.values()))


def check_class_sizes(sizes: dict[str, int]) -> None:
    """Raise `FigleafError` if a label in `sizes` has fewer than `MIN_CLASS_SIZE` images."""
    for label, count in sizes.items():
        if count < MIN_CLASS_SIZE:
            raise FigleafError(
                f"too few examples of {label}: {count}, where at least {MIN_CLASS_SIZE} are needed "
                "and hundreds are better. Skipped images and near duplicates do not count"
            )


def _load_image[T](extract: Extractor[T], task: tuple[int, Path]) -> tuple[T, Floats] | Reason:
    """Return the features and the fingerprint of the file in `task`, or the reason to skip it."""
    index, path = task
    try:
        pixels = decode_first_view(read_regular_file(path, DEFAULT_LIMITS.max_bytes))
    except ModerationError as error:
        return error.reason
    if isinstance(features := extract(pixels, index), Reason):
        return features
    return features, duplicates.compute_fingerprint(pixels)


def _handle_worker_crash(_: object, cause: str) -> Reason:
    return Reason("crashed", f"the process that read it {cause}")
