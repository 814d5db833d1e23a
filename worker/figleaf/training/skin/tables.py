"""Estimates the TFOM's colour and pair tables from histograms of labelled pixels."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from figleaf.detectors.skin import tfom
from figleaf.detectors.skin.model import COLOUR_RANGE, PAIR_RANGE
from figleaf.detectors.skin.tfom import BINS
from figleaf.media.pixels import Floats
from figleaf.training.skin.dataset import LabelledImage

SMOOTHING = 0.7  # the Gaussian's standard deviation, in bins
PRIOR = 0.05  # the prior odds of skin, independent of its frequency in the dataset
ALPHA = 0.3  # tempers the gradient's evidence, which neighbouring edges count repeatedly
BETA = 0.35  # tempers the coupling of neighbouring labels, which loops count repeatedly

type Counts = NDArray[np.int64]
COLOUR_SHAPE = (2, BINS, BINS, BINS)  # by label
PAIR_SHAPE = (2, 2, BINS, BINS, BINS)  # by the labels of a pixel and its neighbour


def count_colours(image: LabelledImage) -> Counts:
    """Return the colour histogram of `image` for each label, in COLOUR_SHAPE."""
    bins = np.empty(image.skin.size, np.uint16)
    tfom.compute_colour_bins(image.pixels.flatten(), bins)
    return _build_histogram(image.skin.ravel() * BINS**3 + bins, COLOUR_SHAPE)


def count_pairs(image: LabelledImage) -> Counts:
    """Return the gradient histogram of `image` for each pair of labels, in PAIR_SHAPE.

    Each pixel is paired with its right and its lower neighbour.
    """
    height, width = image.skin.shape
    channels, labels = image.pixels.flatten(), image.skin.ravel().astype(np.intp)
    indices = []
    for axis, stride in enumerate((1, width)):
        bins = np.empty(height * width - stride, np.uint16)
        tfom.compute_gradient_bins(channels, stride, bins)
        index = (2 * labels[:-stride] + labels[stride:]) * BINS**3 + bins
        indices.append(index if axis else np.delete(index, np.s_[width - 1 :: width]))
    return _build_histogram(np.concatenate(indices), PAIR_SHAPE)


def fit_colour_table(counts: Counts) -> Floats:
    """Return the odds of skin by colour, (BINS³,). A colour absent from `counts` is non-skin."""
    non_skin, skin = estimate_densities(counts)
    return np.asarray(np.clip(PRIOR * (skin + 1e-9) / (non_skin + 1e-6), *COLOUR_RANGE), np.float32)


def fit_pair_table(counts: Counts) -> Floats:
    """Return the pair term ψ by gradient, divided by ψ(0, 0), shape (BINS³, 3).

    ψ(s, t) = (q(Δ | s, t) / q(Δ | 0, 0))^ALPHA · (q(s, t) / (q(s) q(t)))^BETA
    """
    symmetric = counts.copy()
    symmetric[..., 1:, 1:, 1:] += counts.swapaxes(0, 1)[..., :0:-1, :0:-1, :0:-1]
    joint = symmetric.sum(axis=(2, 3, 4)) + 1
    affinity = (joint / np.outer(joint.sum(axis=1), joint.sum(axis=0))).reshape(4, 1)
    gradients = estimate_densities(symmetric.reshape(4, BINS, BINS, BINS)) + 1e-7
    psi = gradients**ALPHA * affinity**BETA
    table = np.clip(psi[1:] / psi[0], *PAIR_RANGE).T.astype(np.float32, order="C")
    table[tfom.NO_EDGE] = 1
    return np.asarray(table)


def _build_histogram(indices: NDArray[np.integer], shape: tuple[int, ...]) -> Counts:
    return np.bincount(indices, minlength=int(np.prod(shape))).reshape(shape)


def estimate_densities(counts: Counts) -> NDArray[np.float64]:
    """Smooth each histogram of `counts` and normalise it to a sum of 1: (classes, BINS³)."""
    smoothed = gaussian_filter(counts.astype(np.float64), SMOOTHING, axes=(1, 2, 3))
    flat = smoothed.reshape(len(counts), -1)
    return np.asarray(flat / flat.sum(axis=1, keepdims=True).clip(1))
