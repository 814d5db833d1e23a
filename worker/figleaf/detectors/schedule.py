"""Selects the frames of a video that a costly detector scores, within a budget."""

from typing import cast

import cv2
import numpy as np

from figleaf.core.findings import Detection, Reason
from figleaf.core.views import ViewLocation
from figleaf.media.video.signatures import GRID_SIDE, Signature, measure_change
from figleaf.media.views import View

MAX_COSTLY_VIEWS = 600
MAX_INTERVAL_SECONDS = 3
MAX_DRIFT = 0.5  # the fraction of a frame that may be new since the last scored one
MAX_SCREENING_RISE = 0.25

REDUNDANT = Detection(coverage="not_applicable")  # a similar frame has the score
OVER_BUDGET = Detection(
    coverage="unavailable",
    abstention=Reason(
        "too_many_views", f"the video needs over {MAX_COSTLY_VIEWS} views from one network"
    ),
)


class FrameSchedule:
    """The state of one detector in one file. Stills and animations are always scored."""

    def __init__(self) -> None:
        self._view_count = 0
        self._last: View | None = None  # the first scored view of the last scored frame
        self._screening_score = 0.0  # the maximum in that frame

    def check_view(self, view: View, screening_score: float | None) -> Detection | None:
        """Return None if the detector must score `view`, or else the detection that replaces it."""
        score, last = screening_score or 0, self._last
        is_same_frame = last and _get_frame_key(last.location) == _get_frame_key(view.location)
        if view.location.shot_index:
            if not (is_same_frame or self._has_changed(view, score)):
                return REDUNDANT
            if self._view_count == MAX_COSTLY_VIEWS:
                return OVER_BUDGET
            self._view_count += 1
        self._last = last if is_same_frame else view
        self._screening_score = max(score, self._screening_score if is_same_frame else 0)
        return None

    def _has_changed(self, view: View, screening_score: float) -> bool:
        if self._last is None or screening_score > self._screening_score + MAX_SCREENING_RISE:
            return True
        before, now = self._last.location, view.location
        if before.shot != now.shot:
            return True
        if now.timestamp_seconds - before.timestamp_seconds >= MAX_INTERVAL_SECONDS:
            return True
        if (before.box is None) != (now.box is None):  # a panel and a frame are not comparable
            return False
        return (
            measure_change(_compute_signature(self._last), _compute_signature(view))[1] > MAX_DRIFT
        )


def _get_frame_key(location: ViewLocation) -> tuple[str, int]:
    return location.track, location.frame_index


def _compute_signature(view: View) -> Signature:
    cells = cv2.resize(view.pixels, (GRID_SIDE, GRID_SIDE), interpolation=cv2.INTER_AREA)
    planes = cv2.cvtColor(cells, cv2.COLOR_RGB2YCrCb).transpose(2, 0, 1)
    return cast(Signature, np.ascontiguousarray(planes))
