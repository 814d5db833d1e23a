"""The skin stack as a detector: skin map, features, and the classifiers that read them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Self, override

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.findings import BARE_SKIN, Detection
from figleaf.core.views import WHOLE, ViewLocation
from figleaf.detectors.base import Detector, ViewContext
from figleaf.detectors.models import ModelSet
from figleaf.detectors.skin import colour, shots
from figleaf.detectors.skin.classifier import Classifier
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import Rgb, is_blank
from figleaf.media.views import Role, View

# The maximum over n views has n opportunities for a false positive. If a file's prior does not
# depend on n, each view has 1/n of it, so its odds are divided by n to this power. A smaller
# exponent lets a collage raise over 3 times a photo's false positives, and a larger one loses over
# a tenth of the flagged photos in collages (benchmarks/views.py).
DISCOUNT_EXPONENT = 0.6
MAX_LAYOUT_COUNT = 9  # bounds how far padding a file with negative views can lower its score
GRID_SIDE = 12
MIN_CELL_LEVEL = 40  # the mean skin map level above which a cell is skin
MIN_OVERLAP = 0.6  # the intersection over union at which two layouts are the same


@dataclass(frozen=True)
class ViewSummary:
    role: Role
    is_empty: bool
    may_show_body: bool
    skin_cells: NDArray[np.bool_]
    rendering: str = ""
    location: ViewLocation = WHOLE
    colours: NDArray[np.uint8] = field(default_factory=lambda: np.empty((0, 3), np.uint8))


class SkinDetector(Detector[SkinFeatures]):
    name = "skin"
    stage = "classifiers"
    is_costly = False

    def __init__(self, models: ModelSet) -> None:
        self.models = models.skin, *models.classifiers
        self.thresholds = dict(item for model in self.models for item in model.thresholds.items())
        load_skin_model = cache(SkinModel.load)
        self._skin_model = load_skin_model(models.skin.directory)
        self._classifiers = [
            (Classifier.load(x.directory), load_skin_model(models.get_skin_model(x).directory))
            for x in models.classifiers
        ]

    @classmethod
    @override
    def load_all(cls, models: ModelSet) -> list[Self]:
        return [cls(models)]

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, SkinFeatures]:
        pixels = context.view.pixels
        features = self._skin_model.compute_features(pixels)
        context.stopwatch.finish_stage("skin_map")
        if _is_empty(context.view):
            return Detection(dict.fromkeys(self.thresholds, 0.0)), features
        abstention = colour.find_abstention(pixels, features.pixels)
        context.stopwatch.finish_stage("features")
        scores: dict[str, float] = {}
        if abstention in (None, colour.UNNATURAL):
            for classifier, inputs in self.iter_classifiers(pixels, features):
                # An operator's category may be the very thing that has unusual hues.
                if not (abstention and classifier.needs_skin):
                    scores |= classifier.compute_scores(inputs)
        if abstention:
            return Detection(scores, "unavailable", abstention), features
        return Detection(scores, screening_score=scores.get(BARE_SKIN)), features

    def iter_classifiers(
        self, pixels: Rgb, features: SkinFeatures
    ) -> Iterator[tuple[Classifier, SkinFeatures]]:
        """Yield each classifier with the features of `pixels` from its own skin model.

        `features` are those from the active skin model.
        """
        by_model = {self._skin_model: features}
        for classifier, skin_model in self._classifiers:
            if skin_model not in by_model:
                by_model[skin_model] = skin_model.compute_features(pixels)
            yield classifier, by_model[skin_model]

    @override
    def summarize_view(self, context: ViewContext) -> ViewSummary:
        view, skin_map = context.view, context.run(self)[1].skin_map
        may_show_body = view.role is not Role.PAGE and not colour.is_plain(view.pixels)
        cells = cv2.resize(skin_map, (GRID_SIDE, GRID_SIDE), interpolation=cv2.INTER_AREA)
        colours = np.asarray(cv2.resize(view.pixels, (GRID_SIDE, GRID_SIDE)), np.uint8).reshape(
            -1, 3
        )
        skin_cells, rendering = cells > MIN_CELL_LEVEL, view.location.rendering
        return ViewSummary(
            view.role, _is_empty(view), may_show_body, skin_cells, rendering, view.location, colours
        )

    @override
    def combine_views(
        self, detections: list[Detection], summaries: list[ViewSummary]
    ) -> list[Detection]:
        """Combine each track and rendering separately, so that none lowers another's scores."""
        combined: dict[int, Detection] = {}
        keys = [(summary.location.track, summary.rendering) for summary in summaries]
        for group_key in set(keys):
            indices = [index for index, key in enumerate(keys) if key == group_key]
            group = [detections[i] for i in indices], [summaries[i] for i in indices]
            combined.update(zip(indices, self._combine_rendering(*group), strict=True))
        return [combined[index] for index in range(len(detections))]

    def _combine_rendering(
        self, detections: list[Detection], summaries: list[ViewSummary]
    ) -> list[Detection]:
        """Mark the views that are irrelevant to colour as not applicable, and discount the rest."""
        abstained = [index for index, detection in enumerate(detections) if detection.abstention]
        scored = [i for i, view in enumerate(summaries) if not (view.is_empty or i in abstained)]
        if not (abstained or scored):
            return detections
        # Grey text around a photo, or a frame of flat shapes, hides nothing from colour.
        unavailable = [index for index in abstained if summaries[index].may_show_body]
        if not scored and not summaries[0].rendering:
            unavailable = unavailable or abstained[:1]
        # Nor does a coloured bar around a grey photo give the file a score.
        if unavailable and not any(summaries[index].may_show_body for index in scored):
            scored = []
        if summaries[-1].location.shot_index:
            unavailable = _drop_explained_views(detections, summaries, unavailable, scored)
            layout_counts = _count_video_layouts(summaries, scored)
        else:
            layout_counts = dict.fromkeys(scored, _count_view_layouts(summaries, scored))

        combined = []
        for index, detection in enumerate(detections):
            if index not in layout_counts and index not in unavailable:
                detection = Detection({}, "not_applicable", None, detection.screening_score)
            # Appending views to a file must not lower the score of its first frame.
            elif index > 0 or summaries[0].role is not Role.IMAGE:
                items, layout_count = detection.scores.items(), layout_counts.get(index, 1)
                scores = {name: apply_discount(score, layout_count) for name, score in items}
                detection = replace(detection, scores=scores)
            combined.append(detection)
        return combined


def _drop_explained_views(
    detections: list[Detection],
    summaries: list[ViewSummary],
    abstained: list[int],
    scored: list[int],
) -> list[int]:
    """Return the indices in `abstained` that no scored view of the same shot accounts for."""
    locations, colours = [x.location for x in summaries], [x.colours for x in summaries]
    tinted = [i for i in abstained if detections[i].abstention in colour.HUE_REASONS]
    explained = shots.find_transitions(locations, abstained, scored)
    explained |= shots.find_scene_tints(locations, colours, tinted, scored)
    return [index for index in abstained if index not in explained]


def _count_view_layouts(summaries: list[ViewSummary], indices: list[int]) -> int:
    views = (summaries[index] for index in indices)
    return count_layouts([view.skin_cells for view in views if view.role is not Role.PAGE])


def _count_video_layouts(summaries: list[ViewSummary], scored: list[int]) -> dict[int, int]:
    """Return the layout count that discounts each of the `scored` views of a video track.

    A frame after a cut is counted only among its kind, so that no number of other frames hides it.
    """
    kinds = shots.classify_frames([summary.location for summary in summaries])
    counts = dict.fromkeys(scored, _count_view_layouts(summaries, scored))
    for kind, free_count in (("flash", 0), ("opening", shots.FREE_OPENINGS)):
        members = [index for index in scored if kinds[index] == kind]
        frames = [index for index in members if summaries[index].role is Role.IMAGE]
        for indices in (members, frames):  # nor do its own panels discount a whole frame
            count = max(_count_view_layouts(summaries, indices) - free_count, 1)
            counts |= dict.fromkeys(indices, count)
    return counts


def count_layouts(skin_cells: list[NDArray[np.bool_]]) -> int:
    """Return the number of distinct skin layouts, from 1 to `MAX_LAYOUT_COUNT`.

    A view without skin cannot be a false positive, and frames of one scene share one layout.
    """
    layouts: list[NDArray[np.bool_]] = []
    for cells in skin_cells:
        overlaps = ((cells & other).sum() / (cells | other).sum() for other in layouts)
        if cells.any() and max(overlaps, default=0) < MIN_OVERLAP:
            layouts.append(cells)
        if len(layouts) == MAX_LAYOUT_COUNT:
            break
    return max(len(layouts), 1)


def apply_discount(score: float, layout_count: int) -> float:
    """Return `score` with its odds divided by `layout_count ** DISCOUNT_EXPONENT`."""
    return score / (score + (1 - score) * float(layout_count**DISCOUNT_EXPONENT))


def _is_empty(view: View) -> bool:
    # The panel inside a border has its own view, and a beige border is not skin.
    return view.role is Role.BORDER or is_blank(view.pixels)
