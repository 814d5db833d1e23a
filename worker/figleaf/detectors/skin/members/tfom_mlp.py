"""The MLP of Zheng, Daoudi and Jedynak, on their nine features."""

import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member
from figleaf.media.pixels import Floats


def observe_image(features: SkinFeatures) -> Floats:
    """Return the square roots of the nine features, shape (9,)."""
    values = np.array(list(features.features.values()), np.float32)
    return np.sqrt(np.maximum(values, 0))  # most values are concentrated near zero


MEMBER = Member(observe_image, "mlp")
