"""Fine views: whole frames at high resolution, including those that differ in one word only."""

from collections import deque
from typing import override

import cv2
from cv2.typing import MatLike

from figleaf.media.frame import Frame
from figleaf.media.pixels import Rgb, halve_image
from figleaf.media.views import DuplicateFilter, find_factor

MIN_SHORT_SIDE = 1024  # a phone's screenshot stays at its full resolution
MAX_PIXELS = 24_000_000
CHANGED_LEVELS = 20  # of grey; dithering and a colour profile change a reduced image by less
CHANGED_COLOUR_LEVELS = 64  # of one channel at half the size, for text as light as its background
MIN_CHANGED_PIXELS = 3
HISTORY_LENGTH = 16  # views


class FineFilter(DuplicateFilter):
    """Rejects only a frame in which nothing visible differs from a recent one."""

    accepts_panels = False

    def __init__(self) -> None:
        self._history = deque[tuple[MatLike, Rgb]](maxlen=HISTORY_LENGTH)

    @override
    def choose_factor(self, frame: Frame, min_side: int) -> int:
        ratio = max(min(frame.size) // MIN_SHORT_SIDE, 1)
        return max(1 << (ratio.bit_length() - 1), find_factor(frame, MAX_PIXELS))

    @override
    def accept(self, pixels: Rgb) -> bool:
        grey, colours = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), halve_image(pixels)
        if any(
            is_same_image(grey, other_grey)
            and is_same_image(colours, other_colours, CHANGED_COLOUR_LEVELS)
            for other_grey, other_colours in self._history
        ):
            return False
        self._history.appendleft((grey, colours))
        return True


def is_same_image(first: MatLike, second: MatLike, levels: int = CHANGED_LEVELS) -> bool:
    """Return whether `first` and `second` differ by at most `levels`, nearly everywhere."""
    if first.shape != second.shape:
        return False
    return bool((cv2.absdiff(first, second) > levels).sum() < MIN_CHANGED_PIXELS)
