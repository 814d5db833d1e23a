"""Habis and Krsmanovic's first classifier: the fraction of the image that is skin."""

import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member
from figleaf.media.pixels import Floats


def observe_image(features: SkinFeatures) -> Floats:
    """Return the square root of the regions' area fraction, from 0 to 1, shape (1,)."""
    fraction = features.regions.moments[:, 0].sum() / features.skin_map.size
    return np.sqrt([fraction], dtype=np.float32)  # the root spreads the many small values


MEMBER = Member(observe_image, "logistic")
