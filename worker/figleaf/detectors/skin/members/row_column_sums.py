"""Habis and Krsmanovic's third classifier: skin cells per row and column of a 25×25 grid."""

import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member, compute_skin_cells
from figleaf.media.pixels import Floats


def observe_image(features: SkinFeatures) -> Floats:
    """Return the row sums and then the column sums, from 0 to 25, shape (50,)."""
    cells = compute_skin_cells(features, 25)
    return np.concatenate([cells.sum(axis=1), cells.sum(axis=0)])


MEMBER = Member(observe_image, "svm")
