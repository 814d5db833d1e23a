"""Trains a part detector on cropped images: one linear SVM for each part."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from zipfile import BadZipFile

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import WEIGHTS, Model
from figleaf.detectors.skin.layers import Layers
from figleaf.detectors.skin.members.parts import WINDOW_SIDE, describe_windows
from figleaf.media.pixels import Floats, Rgb
from figleaf.training import model_directory
from figleaf.training.classifier import learners
from figleaf.training.classifier.cards import format_table
from figleaf.training.classifier.learners import Labels, fit_learner
from figleaf.training.classifier.loading import load_images
from figleaf.training.duplicates import FOLD_COUNT
from figleaf.training.labels import LabelledImage
from figleaf.training.measures import Estimate, estimate_auc


def train_part_detector(
    images: Sequence[LabelledImage], directory: Path, name: str, seed: int, jobs: int | None
) -> tuple[Model, dict[str, Estimate]]:
    """Fit a detector of the categories of `images`, and write it to `directory`."""
    model_directory.validate_destination(directory, name)
    loaded = load_images(images, to_window, seed, jobs)
    windows = np.array(loaded.features)
    provenance = f"Trained by `figleaf train parts` on {len(windows):,} crops, with seed {seed}."
    return fit_parts_model(windows, loaded.categories, loaded.folds, directory, name, provenance)


def to_window(crop: Rgb, _index: int = 0) -> NDArray[np.uint8]:
    """Convert `crop` to the detector's input: a grey square of `WINDOW_SIDE` pixels.

    `_index` is unused; it makes this function an `Extractor` for `load_images`.
    """
    grey, size = cv2.cvtColor(crop, cv2.COLOR_RGB2GRAY), (WINDOW_SIDE, WINDOW_SIDE)
    return np.asarray(cv2.resize(grey, size, interpolation=cv2.INTER_AREA), np.uint8)


def fit_parts_model(
    windows: NDArray[np.uint8],
    parts: Mapping[str, Labels],
    folds: NDArray[np.intp],
    directory: Path,
    name: str,
    provenance: str,
) -> tuple[Model, dict[str, Estimate]]:
    """Fit an SVM for each of `parts` on `windows` and their mirror images, and write the model.

    `provenance` is a paragraph for its card. Also returns each part's cross-validated AUC.
    """
    rows = describe_windows(np.concatenate([windows, windows[:, :, ::-1]]))
    svms, aucs = [], {}
    for part, labels in parts.items():
        svm, margins = _fit_svm(rows, np.tile(labels, 2), np.tile(folds, 2))
        svms.append(svm)
        aucs[part] = estimate_auc(margins[: len(labels)][labels], margins[: len(labels)][~labels])
    weights = np.hstack([svm.weights[0] for svm in svms])
    biases = np.hstack([svm.biases[0] for svm in svms])
    results = [(part, f"{parts[part].sum():,}", f"{auc}") for part, auc in aucs.items()]
    card = f"""\
# {name}

A part detector for greyscale crops. It produces no score of its own: pass this directory to
`figleaf train classifier --parts`.

{provenance}

{format_table(("Part", "Crops", "AUC by four-fold cross-validation (95% interval)"), results)}
"""
    arrays, details = Layers((weights,), (biases,)).to_arrays("parts"), {"parts": list(parts)}
    model = model_directory.write_model(
        directory, kind="parts", name=name, weights=arrays, card=card, details=details
    )
    return model, aucs


def load_part_detector(directory: Path) -> Layers:
    """Load the part detector in `directory`. Raises `FigleafError` if it contains anything else."""
    try:
        if (kind := Model.read(directory).kind) != "parts":
            raise ValueError(f"it is a {kind} model")
        with np.load(directory / WEIGHTS) as arrays:
            return Layers.from_arrays(arrays, "parts")
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise FigleafError(f"{directory} is not from `figleaf train parts`: {error}") from error


def _fit_svm(rows: Floats, labels: Labels, folds: NDArray[np.intp]) -> tuple[Layers, Floats]:
    """Return a calibrated SVM fitted on all `rows`, and each row's out-of-fold margin."""
    weights, margins = np.ones(len(rows)), np.empty(len(rows), np.float32)
    for fold in range(FOLD_COUNT):
        is_train = folds != fold
        svm = fit_learner("svm", rows[is_train], labels[is_train], weights[is_train], seed=0)
        margins[~is_train] = svm(rows[~is_train])[:, 0]
    svm = fit_learner("svm", rows, labels, weights, seed=0)
    return learners.rescale_output(
        svm, *learners.fit_calibration(margins, labels, weights)
    ), margins
