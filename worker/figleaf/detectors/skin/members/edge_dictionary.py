"""Habis and Krsmanovic's sixth classifier: a bag of visual words over edge fragments.

They left it unfinished because they could not determine where an edge ends. Here a fragment is
the square patch around an edge point, and a visual word is a cluster of fragments.
"""

import cv2
import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import EDGE_MARGIN, Member, PatchStage, sample_edge_points
from figleaf.media.pixels import Floats

_DY, _DX = np.mgrid[-EDGE_MARGIN : EDGE_MARGIN + 1, -EDGE_MARGIN : EDGE_MARGIN + 1].reshape(2, -1)


def observe_image(features: SkinFeatures) -> Floats:
    """Return each edge point's weight and 7×7 fragment with values from 0 to 1: (points, 50)."""
    edges, y, x, weights = sample_edge_points(features)
    blurred = cv2.GaussianBlur(edges, (3, 3), 0)  # tolerates an offset of one pixel
    fragments = blurred[y[:, None] + _DY, x[:, None] + _DX] / np.float32(255)
    return np.column_stack([weights, fragments]).astype(np.float32)


def reduce_patches(weights: Floats, similarities: Floats) -> Floats:
    """Return the square root of each word's weighted count, so that no long edge dominates."""
    counts = np.bincount(similarities.argmax(axis=1), weights, similarities.shape[1])
    return np.sqrt(counts).astype(np.float32)


PATCH_STAGE = PatchStage("clusters", reduce_patches)
MEMBER = Member(observe_image, "naive_bayes", reads_colour=True, patch_stage=PATCH_STAGE)
