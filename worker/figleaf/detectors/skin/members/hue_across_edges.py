"""Habis and Krsmanovic's fifth classifier: hue on both sides of the edges inside skin.

Where one limb crosses another, both sides are skin. The patch stage scores each edge point from
its two sides, and the member counts the accepted points.
"""

import cv2
import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.member import EDGE_MARGIN, Member, PatchStage, sample_edge_points
from figleaf.media.pixels import Floats


def observe_image(features: SkinFeatures) -> Floats:
    """Return each edge point's weight, both sides' HSV and their difference: (points, 10)."""
    _, y, x, weights = sample_edge_points(features)
    if not len(weights):
        return np.zeros((0, 10), np.float32)
    grey = features.grey.astype(np.float32)
    angle = np.arctan2(grey[y + 1, x] - grey[y - 1, x], grey[y, x + 1] - grey[y, x - 1])
    dy, dx = np.rint((EDGE_MARGIN - 1) * np.array([np.sin(angle), np.cos(angle)])).astype(np.intp)
    sides = np.stack([features.colours[y + dy, x + dx], features.colours[y - dy, x - dx]])
    hsv = cv2.cvtColor(sides / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = ((hsv[..., 0] + 180) % 360 - 180).clip(-60, 60) / 60  # centres red on 0
    bright, dark = hsv
    return np.column_stack([weights, bright, dark, abs(bright - dark)]).astype(np.float32)


def reduce_patches(weights: Floats, log_odds: Floats) -> Floats:
    """Return the log of the total and of the accepted edge length, and their ratio: (3,)."""
    length, accepted = weights.sum(), weights @ sigmoid(log_odds[:, 0])
    return np.array([np.log1p(length), np.log1p(accepted), accepted / (length + 0.1)], np.float32)


PATCH_STAGE = PatchStage("mlp", reduce_patches)
MEMBER = Member(observe_image, "logistic", reads_colour=True, patch_stage=PATCH_STAGE)
