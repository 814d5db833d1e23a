"""The interface of a member (a weak classifier), and the inputs that several members share.

Each member is a module in `members/` that defines `MEMBER`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.errors import FigleafError
from figleaf.detectors.skin import members
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import Layers
from figleaf.media.pixels import Floats

type Learner = Literal["logistic", "svm", "mlp", "naive_bayes"]

AREA_OFFSET = 0.02  # added to the patches' total weight, so that very little skin says little
EDGE_MARGIN = 3  # pixels that a member may read around an edge point
MAX_EDGE_POINTS = 64  # per image, evenly spaced; their weights account for the omitted points


@dataclass(frozen=True)
class PatchStage:
    """A member's first stage, which scores each patch before the learner scores the image.

    An MLP, an encoder or a set of clusters is fitted with the member; a parts model is fitted
    beforehand. An MLP learns each patch's image's label, and an encoder that of its pooled output.
    """

    kind: Literal["mlp", "encoder", "clusters", "parts"]
    pool: Callable[[Floats, Floats], Floats]  # reduces patch weights and outputs to one vector


@dataclass(frozen=True)
class Member:
    """A weak classifier: a feature extractor and the kind of learner that is fitted on its output.

    `observe` returns a float32 vector or, with a `patch_stage`, one row per patch that starts with
    the patch's weight. A member that `reads_colour` skips silhouettes, with a neutral logit.
    One that `reads_parts` needs a skin model with a segmenter.
    """

    observe: Callable[[SkinFeatures], Floats]
    learner: Learner
    reads_colour: bool = False
    patch_stage: PatchStage | None = None
    reads_parts: bool = False

    def can_observe(self, features: SkinFeatures) -> bool:
        if self.reads_parts:
            return features.segmentation is not None
        return features.pixels is not None or not self.reads_colour

    def build_inputs(self, observation: Floats, patch_model: Layers | None) -> Floats:
        """Return the learner's input: `observation`, or the pooled output of `patch_model`."""
        if self.patch_stage and patch_model:
            return self.patch_stage.pool(observation[:, 0], patch_model(observation[:, 1:]))
        return observation


def list_member_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(members.__path__))


def load_member(name: str) -> Member:
    """Import the member `name`. Imports are lazy, so a model loads only the members it uses."""
    if name not in (names := list_member_names()):
        raise FigleafError(f"there is no member {name!r}; choose from {', '.join(names)}")
    member: Member = importlib.import_module(f"{members.__name__}.{name}").MEMBER
    return member


def compute_skin_cells(features: SkinFeatures, side: int) -> Floats:
    """Return a (side, side) grid: 1 where regions cover at least half of the cell, else 0.

    The square grid hides the image's size and aspect ratio from a member.
    """
    mask = features.mask.astype(np.float32)
    coverage = cv2.resize(mask, (side, side), interpolation=cv2.INTER_AREA)
    return (coverage >= 0.5).astype(np.float32)


def _find_edges(grey: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Run OpenCV's own Canny. IPP's, in 5.1, overruns the heap if most pixels are edges."""
    uses_ipp = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)  # for this thread
    try:
        return np.asarray(cv2.Canny(grey, 50, 120), np.uint8)
    finally:
        cv2.ipp.setUseIPP(uses_ipp)


def sample_edge_points(
    features: SkinFeatures,
) -> tuple[NDArray[np.uint8], NDArray[np.intp], NDArray[np.intp], Floats]:
    """Return the Canny edge image, and the rows, columns and weights of edge points inside skin.

    The weights sum to the total edge length, in hundreds of pixels.
    """
    edges = _find_edges(features.grey)
    inside = cv2.erode(features.mask.view(np.uint8), np.ones((3, 3), np.uint8))
    candidates = np.logical_and(edges, inside)[EDGE_MARGIN:-EDGE_MARGIN, EDGE_MARGIN:-EDGE_MARGIN]
    points = np.flatnonzero(candidates)
    sampled = points[:: len(points) // MAX_EDGE_POINTS + 1]
    rows, columns = np.divmod(sampled, max(candidates.shape[1], 1))
    weights = np.full(len(sampled), len(points) / max(len(sampled), 1) / 100, np.float32)
    return edges, rows + EDGE_MARGIN, columns + EDGE_MARGIN, weights
