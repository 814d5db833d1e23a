"""Compares every frame of a video track, and selects those that the detectors must score."""

import re
from collections import deque

import av
import numpy as np

from figleaf.core.views import MAX_FLASH_SECONDS
from figleaf.media.video.signatures import (
    GRID_SIDE,
    Signature,
    compute_cell_means,
    has_duplicate,
    measure_change,
)

# These are fractions of a signature's cells.
MIN_CHANGE = 0.01  # a frame that is closer to a selected one is a duplicate
MAX_DRIFT = 0.3  # unexplained change since the last selected frame
MAX_NOVELTY = 0.2  # unexplained change since the previous frame, however busy the video is
# A cut changes this much more than twice the recent frames did: in all, or beyond motion.
CUT_CHANGE, CUT_NOVELTY = 0.2, 0.015
HISTORY_LENGTH = 12  # frames
MAX_INTERVAL_FRAMES = 120  # applies if the timestamps do not advance

_PLANAR_FORMAT = re.compile(r"yuv[aj]?4\d\dp(?:(10|12)le)?")


class FrameSelector:
    """Selects each abrupt change, and one frame a second, or two while the image drifts fast.

    Fixed timestamps make a re-encoded copy select the same frames, so that their hashes match.
    """

    def __init__(self) -> None:
        self.shot_index = 1
        self._selected = np.empty((16, 4, GRID_SIDE, GRID_SIDE), np.uint8)
        self._selected_count = 0
        self._previous = self._reference = self._selected[0]
        self._history = deque[tuple[float, float]](
            [(1.0, 0.0)], HISTORY_LENGTH
        )  # a video may start in motion
        self._half_second = self._skipped_count = 0
        self._flash_deadline = 0.0

    def accept(self, frame: av.VideoFrame, timestamp: float) -> bool:
        """Return whether `frame` must be scored. Call this for every frame, in order."""
        signature = compute_signature(frame)
        previous, self._previous = self._previous, signature
        change, novelty = measure_change(previous, signature) if self._selected_count else (0, 1)
        is_cut = self._selected_count > 0 and self._detect_cut(change, novelty)
        before, self._half_second = self._half_second, int(2 * (timestamp + 1e-3))
        self.shot_index += is_cut
        self._skipped_count += 1
        if not (
            is_cut
            or novelty > MAX_NOVELTY
            or self._half_second // 2 > before // 2
            or self._skipped_count > MAX_INTERVAL_FRAMES
            or (
                self._half_second > before
                and measure_change(self._reference, signature)[1] > MAX_DRIFT
            )
        ):
            return False
        self._reference, self._skipped_count = signature, 0
        is_new = self.add_if_new(signature)
        # The frame after a flash is scored even as a duplicate: it gives the flash its duration.
        ends_flash = is_cut and timestamp < self._flash_deadline
        if is_cut:
            self._flash_deadline = timestamp + MAX_FLASH_SECONDS if is_new else 0
        return is_new or ends_flash

    def accept_last(self) -> bool:
        """Return whether the last frame, which `accept` rejected, must be scored after all."""
        return self.add_if_new(self._previous)

    def add_if_new(self, signature: Signature) -> bool:
        if has_duplicate(self._selected[: self._selected_count], signature, MIN_CHANGE):
            return False
        if self._selected_count == len(self._selected):
            self._selected = np.concatenate([self._selected, self._selected])
        self._selected[self._selected_count] = signature
        self._selected_count += 1
        return True

    def _detect_cut(self, change: float, novelty: float) -> bool:
        """Return whether `change` or `novelty` stands out from that of the recent frames."""
        # The upper quartile, since repeated frames lower the median and one cut raises the maximum.
        rank = 3 * len(self._history) // 4 if len(self._history) > 4 else len(self._history) // 2
        usual_change, usual_novelty = (sorted(x)[rank] for x in zip(*self._history, strict=True))
        self._history.append((change, novelty))
        return bool(
            change > 2 * usual_change + CUT_CHANGE or novelty > 2 * usual_novelty + CUT_NOVELTY
        )


def compute_signature(frame: av.VideoFrame) -> Signature:
    """Return the signature of `frame`, read from its planes without a conversion to RGB."""
    if not (match := _PLANAR_FORMAT.fullmatch(frame.format.name)):
        return compute_signature(frame.reformat(format="yuv420p", threads=1))
    bit_depth = int(match[1] or 8)
    signature = np.zeros((4, GRID_SIDE, GRID_SIDE), np.uint8)
    for plane, cells in zip(frame.planes, signature, strict=False):
        levels = np.frombuffer(plane, np.uint8 if bit_depth == 8 else np.uint16)
        levels.flags.writeable = False  # numba would compile a second version for a writable one
        compute_cell_means(levels.reshape(plane.height, -1), plane.width, bit_depth - 8, cells)
    return signature
