"""The colour histogram of the whole image, for categories that are unrelated to skin.

It includes the background, so its training examples must be as varied as the images it will score.
"""

import cv2
import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member
from figleaf.media.pixels import Floats

BINS = 4  # per channel
_FINE_BINS = 16
# Each fine bin is split between its two nearest coarse bins, so there are no hard bin boundaries.
_BIN_WEIGHTS = (1 - abs(np.linspace(0, BINS - 1, _FINE_BINS) - np.arange(BINS)[:, None])).clip(0)


def observe_image(features: SkinFeatures) -> Floats:
    """Return the square root of the normalised RGB histogram, from 0 to 1, shape (BINS³,)."""
    thumbnail = cv2.resize(features.colours, (64, 64))
    counts = cv2.calcHist([thumbnail], [0, 1, 2], None, [_FINE_BINS] * 3, [0, 256] * 3)
    coarse = _BIN_WEIGHTS @ (_BIN_WEIGHTS @ counts @ _BIN_WEIGHTS.T).reshape(_FINE_BINS, -1)
    return np.asarray(np.sqrt(coarse.ravel() / counts.sum()), np.float32)


MEMBER = Member(observe_image, "mlp", reads_colour=True)
