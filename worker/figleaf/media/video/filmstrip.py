"""Samples the scored frames of a video at even intervals, in bounded memory."""

from figleaf.core.views import ViewLocation
from figleaf.media.views import View

MAX_FRAMES = 10


class Filmstrip:
    """Keeps at most one frame for each interval, and doubles the interval to stay in bounds."""

    def __init__(self) -> None:
        self.views: list[View] = []
        self._interval_seconds = 1

    def add(self, view: View) -> None:
        """Consider `view`, unless it is a part of a frame or is not from a video."""
        if not view.location.shot_index or view.location.box:
            return
        self.views = self._sample_views([*self.views, view])
        while len(self.views) > MAX_FRAMES:
            # With more tracks than `MAX_FRAMES`, no interval is long enough.
            if all(each.location.timestamp_seconds < self._interval_seconds for each in self.views):
                self.views.pop()
            self._interval_seconds *= 2
            self.views = self._sample_views(self.views)

    def _sample_views(self, views: list[View]) -> list[View]:
        first_views = {self._get_interval(view.location): view for view in reversed(views)}
        first_views.pop(("", 0), None)  # a file's first frame has a preview anyway
        return sorted(first_views.values(), key=lambda view: self._get_interval(view.location))

    def _get_interval(self, location: ViewLocation) -> tuple[str, int]:
        return location.track, int(location.timestamp_seconds // self._interval_seconds)
