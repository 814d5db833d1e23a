"""Selects the frames of a video track in which a small detail, such as text, may be new."""

from collections import deque

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from cv2.typing import MatLike

from figleaf.media.fine import HISTORY_LENGTH, is_same_image
from figleaf.media.video.selection import MAX_INTERVAL_FRAMES

LONG_SIDE, CELL_SIDE = 384, 8  # pixels at which frames are compared
NOVEL_LEVELS = 32  # beyond the range of a pixel's neighbours in the previous frame
# A cell changes abruptly if its fraction of novel pixels is this much above twice the recent ones.
ABRUPT_FRACTION = 0.08
MIN_ABRUPT_CELLS = 3
MOTION_FRAMES = 2
# Erratic motion looks abrupt too, so each such frame takes a token from a bucket.
MAX_TOKENS, TOKENS_PER_SECOND = 8, 2

_NEIGHBOURS = np.ones((3, 3), np.uint8)
_NEARBY_CELLS = np.ones((5, 5), np.uint8)


class FineSelector:
    """Selects one frame a second, and each one that changes abruptly where there was no motion.

    It has the interface of `FrameSelector`.
    """

    shot_index = 1

    def __init__(self) -> None:
        self._reformatter = VideoReformatter()
        self._selected = deque[MatLike](maxlen=HISTORY_LENGTH)
        self._motion = deque[MatLike](maxlen=MOTION_FRAMES)
        self._previous: MatLike = np.empty(0, np.uint8)
        self._second = self._skipped_count = 0
        self._token_count = MAX_TOKENS

    def accept(self, frame: av.VideoFrame, timestamp: float) -> bool:
        """Return whether `frame` must be read. Call this for every frame, in order."""
        scale = min(LONG_SIDE / max(frame.width, frame.height), 1) / CELL_SIDE
        width, height = (max(round(x * scale), 1) * CELL_SIDE for x in (frame.width, frame.height))
        reduced = self._reformatter.reformat(
            frame, width, height, "gray", interpolation="AREA", threads=1
        )
        previous, self._previous = self._previous, reduced.to_ndarray().copy()
        before, self._second = self._second, int(timestamp + 1e-3)
        self._skipped_count += 1
        is_due = self._second != before or self._skipped_count > MAX_INTERVAL_FRAMES
        is_abrupt = self._detect_abrupt_change(previous, self._previous)
        if is_due:
            self._skipped_count = 0
            self._token_count = min(self._token_count + TOKENS_PER_SECOND, MAX_TOKENS)
            return self.accept_last()
        is_selected = is_abrupt and self._token_count > 0 and self.accept_last()
        self._token_count -= is_selected
        return is_selected

    def accept_last(self) -> bool:
        """Return whether the latest frame differs from the selected ones, and if so select it."""
        if any(is_same_image(self._previous, other) for other in self._selected):
            return False
        self._selected.appendleft(self._previous)
        return True

    def _detect_abrupt_change(self, previous: MatLike, current: MatLike) -> bool:
        if previous.shape != current.shape:
            self._motion.clear()
            return True
        above = cv2.subtract(current, cv2.dilate(previous, _NEIGHBOURS))
        below = cv2.subtract(cv2.erode(previous, _NEIGHBOURS), current)
        is_novel = (cv2.max(above, below) > NOVEL_LEVELS).astype(np.float32)
        scale = 1 / CELL_SIDE
        fractions = cv2.resize(is_novel, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        # The minimum, so that one abrupt change does not mask another in the next frame.
        usual = np.minimum.reduce(self._motion) if len(self._motion) == MOTION_FRAMES else 0
        self._motion.append(cv2.dilate(fractions, _NEARBY_CELLS))
        return bool((fractions > 2 * usual + ABRUPT_FRACTION).sum() >= MIN_ABRUPT_CELLS)
