"""The views that stay in memory while a file is analyzed."""

from collections.abc import Sequence
from heapq import nlargest
from operator import itemgetter
from typing import Any

from figleaf.core.decision import MAX_REASON_VIEWS
from figleaf.core.findings import Detection
from figleaf.core.views import WHOLE, ViewLocation
from figleaf.detectors.base import Detector, Stopwatch, ViewContext
from figleaf.media.video.filmstrip import Filmstrip
from figleaf.media.views import View

MIN_RETAINED_SCORE = 0.3  # of a video frame; one that a lower threshold flags is decoded again


class EvidenceCandidates:
    """Retains the few views that a decision is likely to name, so that memory stays bounded."""

    def __init__(self) -> None:
        self._best: dict[tuple[str, bool, bool], tuple[float, ViewContext]] = {}
        self._opening = WHOLE  # the first view of a video's current shot
        self.filmstrip = Filmstrip()
        # A reason names many frames of a video, and decoding it again would double its cost.
        self._frame: View | None = None  # the last whole frame
        self._top_frames: list[tuple[float, View, View]] = []  # a score, its view and its frame

    def get_contexts(self, detectors: Sequence[Detector[Any]]) -> dict[ViewLocation, ViewContext]:
        """Return the context of each retained view. New ones can run `detectors`."""
        retained = (view for _, *views in self._top_frames for view in views)
        contexts = {view.location: ViewContext(view, detectors, Stopwatch()) for view in retained}
        return contexts | {context.view.location: context for _, context in self._best.values()}

    def add(self, context: ViewContext, detection: Detection) -> None:
        """Retain `context` if it is the first of its coverage, or has a score's maximum so far."""
        location = context.view.location
        self._opening = self._opening if location.shot == self._opening.shot else location
        is_opening = location.shot_index > 0 and location.frame_index == self._opening.frame_index
        # With a hundred categories, nearly every view has the maximum of some negligible score.
        scores = nlargest(2, detection.scores.items(), key=itemgetter(1))
        self._frame = frame = self._frame if location.box and self._frame else context.view
        if location.shot_index and scores and scores[0][1] >= MIN_RETAINED_SCORE:
            frames = [*self._top_frames, (scores[0][1], context.view, frame)]
            self._top_frames = nlargest(MAX_REASON_VIEWS, frames, key=itemgetter(0))
        for name, score in scores or [(detection.coverage, 0)]:
            key = name, location == WHOLE, is_opening  # each has its own multi-view discount
            if key not in self._best or score > self._best[key][0]:
                self._best[key] = score, context
