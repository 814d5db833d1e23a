"""Habis and Krsmanovic's fourth classifier: a greyscale sliding-window detector over the skin.

It detects the parts that `figleaf train parts` was trained on. The bundled model detects faces.
"""

import math

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.member import Member, PatchStage
from figleaf.media.pixels import Floats

WINDOW_SIDE, STRIDE = 16, 3  # in pixels of the image resized to the window's scale
_WINDOW = WINDOW_SIDE, WINDOW_SIDE
SCALES = (0.2, 0.28, 0.4, 0.56, 0.8)  # a window's side over the image's shorter side
MIN_SKIN_FRACTION = 0.4  # of a window
MAX_WINDOW_COUNT = 40  # per scale; the windows with the most skin are kept


def describe_windows(windows: NDArray[np.uint8]) -> Floats:
    """Return one row of contrast-normalised grey levels and absolute gradients per window.

    `windows` has the shape (n, WINDOW_SIDE, WINDOW_SIDE), with levels from 0 to 255.
    """
    grey = windows.astype(np.float32)
    grey -= grey.mean(axis=(1, 2), keepdims=True)
    grey /= grey.std(axis=(1, 2), keepdims=True) + 8
    planes = grey, abs(np.diff(grey, axis=1)), abs(np.diff(grey, axis=2))
    return np.hstack([plane.reshape(len(grey), math.prod(plane.shape[1:])) for plane in planes])


def observe_image(features: SkinFeatures) -> Floats:
    """Return one row per window: the fraction of the image's skin in it, then its descriptor."""
    mask = features.mask.view(np.uint8) * np.uint8(255)
    shape = np.array(mask.shape)
    shape = np.maximum(shape, shape.max() / 4)  # bounds the resized size of a very thin image
    selected, weights = [], []
    for scale in SCALES:
        size = np.rint(shape[::-1] * WINDOW_SIDE / (scale * shape.min())).astype(int).tolist()
        grey = cv2.resize(features.grey, size, interpolation=cv2.INTER_AREA)
        skin = cv2.resize(mask, size, interpolation=cv2.INTER_AREA)
        windows = sliding_window_view(grey, _WINDOW)[::STRIDE, ::STRIDE]
        skin_sums = cv2.boxFilter(skin, cv2.CV_32F, _WINDOW, anchor=(0, 0), normalize=False)
        skin_sums = skin_sums[: 1 - WINDOW_SIDE : STRIDE, : 1 - WINDOW_SIDE : STRIDE].ravel()
        best = np.argsort(-skin_sums, kind="stable")[:MAX_WINDOW_COUNT]
        best = best[skin_sums[best] >= MIN_SKIN_FRACTION * 255 * WINDOW_SIDE**2]
        selected.append(windows[np.divmod(best, windows.shape[1])])
        weights.append(skin_sums[best] / max(skin.sum(), 1))
    rows = np.column_stack([np.concatenate(weights), describe_windows(np.concatenate(selected))])
    return rows.astype(np.float32)


def reduce_patches(weights: Floats, log_odds: Floats) -> Floats:
    """Return each part's maximum logit, its probability, and the part's fraction of the skin."""
    best = log_odds.max(axis=0, initial=-10)
    fraction = (weights[:, None] * sigmoid(log_odds)).max(axis=0, initial=0)
    return np.concatenate([best, sigmoid(best), fraction]).astype(np.float32)


PATCH_STAGE = PatchStage("parts", reduce_patches)
MEMBER = Member(observe_image, "svm", reads_colour=True, patch_stage=PATCH_STAGE)
