"""Assigns images to folds so that no image is tested on a model trained on its near-duplicate."""

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from figleaf.media.pixels import Floats, Rgb

FOLD_COUNT = 4
MIN_SIMILARITY = 0.88  # the cosine between fingerprints at which images are near-duplicates
BLOCK_SIZE = 256  # images per block of the similarity matrix

_X_FREQUENCY, _Y_FREQUENCY = np.meshgrid(np.arange(8), np.arange(8))
_MIRROR_SIGNS = np.where(_X_FREQUENCY % 2, -1, 1).astype(np.float32).ravel()


def compute_fingerprint(pixels: Rgb) -> Floats:
    """Return the lowest 8×8 DCT coefficients of `pixels` as a unit vector, shape (64,).

    They are robust to resizing, compression and slight cropping.
    """
    grey = cv2.resize(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (128, 128))
    thumbnail = cv2.resize(grey, (32, 32), interpolation=cv2.INTER_AREA).astype(np.float32)
    # Weight by frequency: the lowest frequencies are the strongest, and similar in many images.
    spectrum = (cv2.dct(thumbnail)[:8, :8] * np.hypot(_X_FREQUENCY, _Y_FREQUENCY)).ravel()
    spectrum[0] = 1  # gives a flat image a non-zero norm
    return np.asarray(spectrum / np.linalg.norm(spectrum), np.float32)


def group_duplicates(fingerprints: Floats) -> NDArray[np.intp]:
    """Return a group index for each of `fingerprints`; near-duplicates share one, even mirrored."""
    count = len(fingerprints)
    groups = np.arange(count)
    for start in range(0, count, BLOCK_SIZE):
        block, remaining = fingerprints[start : start + BLOCK_SIZE], fingerprints[start:].T
        similarity = np.maximum(block @ remaining, (block * _MIRROR_SIGNS) @ remaining)
        rows, columns = np.nonzero(similarity >= MIN_SIMILARITY)
        pairs = groups[start + rows], groups[start + columns]
        graph = coo_array((np.ones(len(rows), bool), pairs), shape=(count, count))
        groups = connected_components(graph, directed=False)[1][groups]
    return groups


def assign_folds(groups: NDArray[np.intp], strata: ArrayLike, seed: int) -> NDArray[np.intp]:
    """Return each image's fold index, keeping `groups` together and stratifying by `strata`.

    A group belongs to the stratum of its first image.
    """
    _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first_indices))
    order = np.lexsort((shuffled, np.asarray(strata)[first_indices]))
    return np.asarray(np.argsort(order)[group_indices] % FOLD_COUNT, np.intp)
