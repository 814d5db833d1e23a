"""Groups the views of a video track by their position in a shot, for the multi-view discount."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from figleaf.core.views import MAX_FLASH_SECONDS, ViewLocation

# A flash is the first frame of a very short shot, and an opening that of any other shot.
type FrameKind = Literal["flash", "opening", "continuation"]

# A clip inserted into a shot makes three openings, and must keep its score.
FREE_OPENINGS = 2
MAX_FADE_SECONDS = 1.05  # one interval between the frames that are selected by time
BIN_LEVELS = 16  # of each channel in a table of colours
MIN_SHARED_FRACTION = 0.75  # of a view's cells


def classify_frames(locations: Sequence[ViewLocation]) -> list[FrameKind]:
    """Return the kind of the frame of each of `locations`, which are in one track and in order."""
    openings: dict[tuple[str, int], ViewLocation] = {}
    for location in locations:
        openings.setdefault(location.shot, location)
    kinds: list[FrameKind] = []
    for location in locations:
        track, shot_index = location.shot
        following = openings.get((track, shot_index + 1))
        if location.frame_index != openings[location.shot].frame_index:
            kinds.append("continuation")
        elif following and _get_interval(location, following) < MAX_FLASH_SECONDS:
            kinds.append("flash")
        else:
            kinds.append("opening")
    return kinds


def find_transitions(
    locations: Sequence[ViewLocation], abstained: Sequence[int], scored: Sequence[int]
) -> set[int]:
    """Return the indices in `abstained` that are just before or after a scored view of their shot.

    A fade through black loses its colour briefly, and shows nothing new meanwhile.
    """
    scored_by_shot: dict[tuple[str, int], list[ViewLocation]] = {}
    for location in (locations[index] for index in scored):
        scored_by_shot.setdefault(location.shot, []).append(location)

    def is_transition(location: ViewLocation) -> bool:
        return any(
            (other.box is None) == (location.box is None)
            and 0 < _get_interval(location, other) <= MAX_FADE_SECONDS
            for other in scored_by_shot.get(location.shot, ())
        )

    return {index for index in abstained if is_transition(locations[index])}


def find_scene_tints(
    locations: Sequence[ViewLocation],
    colours: Sequence[NDArray[np.uint8]],
    tinted: Sequence[int],
    scored: Sequence[int],
) -> set[int]:
    """Return the indices in `tinted` whose cell `colours` also occur in scored views of their shot.

    Such a view shows a lawn or a wall of a scene whose light is normal. A tinted image that fades
    in brings colours of its own.
    """
    found = set()
    for shot in {locations[index].shot for index in tinted}:
        is_known = np.zeros((256 // BIN_LEVELS,) * 3, np.bool_)
        for index in (index for index in scored if locations[index].shot == shot):
            is_known[*(colours[index] // BIN_LEVELS).T] = True
        for axis in range(3):  # a colour also matches the adjacent bins
            bins = np.moveaxis(is_known, axis, 0)
            bins[1:] |= bins[:-1].copy()
            bins[:-1] |= bins[1:].copy()
        for index in (index for index in tinted if locations[index].shot == shot):
            if is_known[*(colours[index] // BIN_LEVELS).T].mean() >= MIN_SHARED_FRACTION:
                found.add(index)
    return found


def _get_interval(first: ViewLocation, second: ViewLocation) -> float:
    return abs(second.timestamp_seconds - first.timestamp_seconds)
