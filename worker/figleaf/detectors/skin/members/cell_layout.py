"""Habis and Krsmanovic's second classifier: the skin cells of a 10×10 grid."""

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import Member, compute_skin_cells
from figleaf.media.pixels import Floats


def observe_image(features: SkinFeatures) -> Floats:
    """Return 1 for each skin cell and 0 for the others, shape (100,)."""
    return compute_skin_cells(features, 10).ravel()


MEMBER = Member(observe_image, "svm")
