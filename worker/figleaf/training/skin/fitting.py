"""Fits a skin model in three passes over the images: tables, calibration and coarse scale."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from figleaf.detectors.skin import context
from figleaf.detectors.skin.layers import Layers
from figleaf.detectors.skin.model import MAX_DEPTH, SkinModel, as_kernel_input
from figleaf.media.pixels import Floats
from figleaf.runtime import terminal
from figleaf.training.classifier.learners import fold_standardization, rescale_output
from figleaf.training.skin import dataset, tables
from figleaf.training.skin.augmentation import add_backdrop, augment_photometry, crop_close_up
from figleaf.training.skin.dataset import Example, LabelledImage, LoadedExample, map_examples

CALIBRATION_IMAGE_COUNT = 200
CALIBRATION_PIXELS_PER_IMAGE = 200  # per augmented image
COARSE_PIXEL_COUNT = 800_000  # in total, which bounds memory and time
COARSE_PIXELS_PER_IMAGE = 150  # at most, per augmented image
HIDDEN_LAYER_SIZES = (32, 16)
BATCH_SIZES = (512,) * 4 + (2048,) * 4 + (8192,) * 4  # per epoch; large ones aid convergence
L2_PENALTY = 0.05  # of the coarse network
SHRINKAGE = 0.7  # scales the coarse shift, since other cameras and subjects differ from the dataset
SKIN_WEIGHT = 2.5  # of a skin pixel, which is rare in most images; a non-skin pixel has 1
UNLABELLED_WEIGHT = 0.7  # of a pixel in an image without a mask, which may still contain some skin
BACKDROP_PROBABILITY = 0.6  # that a labelled image is also augmented with a plain backdrop


@dataclass(frozen=True)
class FitSettings:
    depth: int
    seed: int
    tone_weights: tuple[float, ...]  # of skin pixels, by tone index


class PixelSample(NamedTuple):
    """Sampled pixels: their inputs, shape (pixels, features), labels and weights."""

    inputs: Floats
    skin: NDArray[np.bool_]
    weights: Floats


def compute_tone_weights(image_counts: Sequence[int]) -> tuple[float, ...]:
    """Return weights of at most 3 that balance the tones, given their `image_counts`."""
    counts = np.array(image_counts, float)
    return tuple((counts[counts > 0].mean() / counts.clip(1)).clip(max=3).tolist())


def fit_skin_model(
    examples: Sequence[Example], settings: FitSettings, jobs: int | None
) -> SkinModel:
    """Fit a skin model on `examples` in `jobs` processes, skipping unreadable ones."""
    model = fit_tfom(examples, settings, jobs)
    if not settings.depth:
        return model
    with threadpool_limits(1):
        task = partial(_sample_errors, model, settings, max(COARSE_PIXEL_COUNT // len(examples), 1))
        sample = _merge_samples(map_examples(task, examples, "Sampling errors", jobs))
        return replace(model, coarse=_fit_coarse_scale(sample, settings.seed))


def fit_tfom(examples: Sequence[Example], settings: FitSettings, jobs: int | None) -> SkinModel:
    """Fit the tables and the calibration on `examples`: a skin model without a coarse scale."""
    # Images without skin are excluded from the tables: they would outweigh tanned and dark skin.
    labelled = [example for example in examples if example.mask]
    colours = np.zeros(tables.COLOUR_SHAPE, np.int64)
    pairs = np.zeros(tables.PAIR_SHAPE, np.int64)
    for counts in map_examples(partial(_count_bins, settings), labelled, "Counting colours", jobs):
        colours += counts[0]
        pairs += counts[1]
    fitted_tables = tables.fit_colour_table(colours), tables.fit_pair_table(pairs)
    identity = np.tile(np.array([1, 0], np.float32), (MAX_DEPTH + 1, 1))
    model = SkinModel(*fitted_tables, identity, settings.depth)

    with threadpool_limits(1):  # makes the model independent of the number of cores
        subset = labelled[:: math.ceil(len(labelled) / CALIBRATION_IMAGE_COUNT)]
        task = partial(_sample_beliefs, model, settings)
        sample = _merge_samples(map_examples(task, subset, "Calibrating", jobs))
        return replace(model, calibration=_fit_calibration(sample))


def _create_rng(loaded: LoadedExample, seed: int) -> Generator:
    """Seed a generator from the pixels, so that file name, order and process have no effect."""
    return np.random.default_rng([seed, zlib.crc32(loaded.whole.pixels.tobytes())])


def _augment_example(
    loaded: LoadedExample, settings: FitSettings, rng: Generator
) -> tuple[list[LabelledImage], tuple[float, float]]:
    """Return `loaded.whole` and its augmentations, and the weights of non-skin and skin pixels."""
    whole, tone = loaded.whole, dataset.classify_tone(loaded.whole)
    non_skin = 1.0 if loaded.example.mask else UNLABELLED_WEIGHT
    skin = SKIN_WEIGHT * (1.0 if tone is None else settings.tone_weights[tone])
    crops = [whole, *(crop_close_up(loaded.detail, rng) for _ in range(3))]
    if loaded.example.mask and rng.random() < BACKDROP_PROBABILITY:
        crops.append(add_backdrop(crops[-1], rng))
    return [whole, *(augment_photometry(crop, rng) for crop in crops)], (non_skin, skin)


def _count_bins(settings: FitSettings, loaded: LoadedExample) -> tuple[tables.Counts, ...]:
    """Return the colour and the pair histograms of `loaded` and its augmentations."""
    rng, whole = _create_rng(loaded, settings.seed), loaded.whole
    styles = whole, augment_photometry(whole, rng), augment_photometry(whole, rng)
    scales = whole, crop_close_up(loaded.detail, rng)
    colours = np.sum([tables.count_colours(image) for image in styles], axis=0)
    return colours, np.sum([tables.count_pairs(image) for image in scales], axis=0)


def _sample_beliefs(model: SkinModel, settings: FitSettings, loaded: LoadedExample) -> PixelSample:
    """Sample pixels of `loaded` by class weight, with their log odds at every depth as inputs."""
    rng, samples = _create_rng(loaded, settings.seed), []
    models = [replace(model, depth=depth) for depth in range(MAX_DEPTH + 1)]
    images, class_weights = _augment_example(loaded, settings, rng)
    for image in images:
        pixel_weights = np.take(class_weights, image.skin)
        indices, weights = _draw_indices(pixel_weights, CALIBRATION_PIXELS_PER_IMAGE, rng)
        log_odds = [variant.compute_log_odds(image.pixels).take(indices) for variant in models]
        samples.append(PixelSample(np.transpose(log_odds), image.skin.take(indices), weights))
    return _merge_samples(samples)


def _fit_calibration(sample: PixelSample) -> Floats:
    """Return the slope and offset of a logistic regression per depth: (MAX_DEPTH + 1, 2)."""
    weights = sample.weights / sample.weights.mean()
    fits = [LogisticRegression().fit(x[:, None], sample.skin, weights) for x in sample.inputs.T]
    return np.array([(fit.coef_[0, 0], fit.intercept_[0]) for fit in fits], np.float32)


def _sample_errors(
    model: SkinModel, settings: FitSettings, pixel_budget: int, loaded: LoadedExample
) -> PixelSample:
    """Sample pixels of `loaded` in proportion to the TFOM's error, with their coarse features.

    This is local case-control sampling: the log odds of a classifier fitted on the sample are the
    correction to add to the TFOM's.
    """
    rng, samples = _create_rng(loaded, settings.seed), []
    images, class_weights = _augment_example(loaded, settings, rng)
    count = min(math.ceil(pixel_budget / len(images)), COARSE_PIXELS_PER_IMAGE)
    for image in images:
        pixels, skin = image.pixels, image.skin
        log_odds = model.compute_log_odds(pixels)
        error = expit(np.where(skin, -log_odds, log_odds).astype(np.float64))
        indices, weights = _draw_indices(error * np.take(class_weights, skin), count, rng)
        rows, columns = np.array(np.unravel_index(indices, skin.shape)) // context.CELL_SIDE
        features = context.compute_features(as_kernel_input(pixels), log_odds)[:, rows, columns].T
        samples.append(PixelSample(features, skin.take(indices), weights))
    return _merge_samples(samples)


def _fit_coarse_scale(sample: PixelSample, seed: int) -> Layers:
    """Fit the MLP that maps a cell's features to a shift of its log odds."""
    centre, scale = sample.inputs.mean(axis=0), sample.inputs.std(axis=0) + np.float32(1e-3)
    inputs, weights = (sample.inputs - centre) / scale, sample.weights / sample.weights.mean()
    rng = np.random.RandomState(seed)  # an integer seed would repeat one shuffle in every epoch
    network = MLPClassifier(
        HIDDEN_LAYER_SIZES, "tanh", alpha=L2_PENALTY, learning_rate_init=0.003, random_state=rng
    )
    for batch_size in terminal.track_progress(BATCH_SIZES, "Fitting the coarse scale"):
        network.batch_size = min(batch_size, len(inputs))
        network.partial_fit(inputs, sample.skin, weights, classes=[False, True])
    layers = Layers(tuple(network.coefs_), tuple(network.intercepts_))
    return rescale_output(fold_standardization(layers, centre, scale), SHRINKAGE, 0)


def _draw_indices(
    weights: NDArray[np.float64], count: int, rng: Generator
) -> tuple[NDArray[np.intp], Floats]:
    """Return `count` flat indices drawn in proportion to `weights`, and each draw's weight."""
    cumulative = weights.cumsum()  # `rng.choice` also validates the weights, at 3 times the cost
    indices = cumulative.searchsorted(rng.random(count) * cumulative[-1])
    return indices, np.full(count, cumulative[-1] / count, np.float32)


def _merge_samples(samples: Iterable[PixelSample]) -> PixelSample:
    return PixelSample(*map(np.concatenate, zip(*samples, strict=True)))
