"""The views of a video: those of each track's selected frames, and of its cover images."""

import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import IO

import av

from figleaf.core.errors import ModerationError
from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.core.views import WHOLE, ViewLocation
from figleaf.media.decoders.video import TRUNCATED, UNREAD_TRACK, Track, VideoFile
from figleaf.media.fine import FineFilter
from figleaf.media.memory_limiter import acquire_memory
from figleaf.media.video.fine_selection import FineSelector
from figleaf.media.video.rendering import FrameRenderer
from figleaf.media.video.selection import FrameSelector
from figleaf.media.views import DuplicateFilter, View, iter_frame_views

MAX_VIDEO_VIEWS = 3_000
MAX_EMBEDDED_VIDEOS = 4
MIN_PANEL_SIDE = 48  # within a shot, where motion makes small false panels come and go
BYTES_PER_PIXEL = 32  # a decoder holds up to 16 reference frames

TOO_MANY_VIEWS = Reason(
    "too_many_views", f"The video needs over {MAX_VIDEO_VIEWS:,} views; the rest was not analyzed."
)

type StillDecoder = Callable[[bytes], Iterable[View]]


class VideoSource:
    """Yields the views of the videos in one file, within one budget, and appends to `gaps`."""

    def __init__(
        self,
        limits: Limits,
        min_side: int,
        gaps: list[Reason],
        decode_still: StillDecoder,
        is_fine: bool = False,
    ) -> None:
        self._limits, self._min_side, self._gaps = limits, min_side, gaps
        self._decode_still, self._is_fine = decode_still, is_fine
        self._view_count = self._track_count = self._cover_count = 0
        self.size = 0, 0  # of the first frame, as displayed
        self.duration_seconds: float | None = None

    def iter_video_views(self, file: IO[bytes]) -> Iterator[View]:
        """Yield the views of the video `file`. Raises if its main track has no decodable frame."""
        video = VideoFile(file, self._limits, self._gaps)
        video.require_tracks()
        views = self._iter_views(video, "track")
        if (first := next(views, None)) is None or first.location != WHOLE:
            raise ValueError("no frame could be decoded")
        yield first
        yield from views

    def iter_embedded_views(self, data: bytes, offsets: list[int]) -> Iterator[View]:
        """Yield the views of the videos at `offsets` in the image `data`. Damage is a gap."""
        if len(offsets) > MAX_EMBEDDED_VIDEOS:
            self._gaps.append(UNREAD_TRACK)
        for offset in offsets[:MAX_EMBEDDED_VIDEOS]:
            try:
                video = VideoFile(io.BytesIO(data[offset:]), self._limits, self._gaps)
                if not (video.tracks or video.has_sound):
                    self._gaps.append(UNREAD_TRACK)
                yield from self._iter_views(video, "video track")
            except av.FFmpegError as error:
                if isinstance(error, MemoryError):
                    raise
                self._gaps.append(TRUNCATED)

    def _iter_views(self, video: VideoFile, track_name: str) -> Iterator[View]:
        for view in self._iter_all_views(video, track_name):
            if self._view_count == MAX_VIDEO_VIEWS:
                self._gaps.append(TOO_MANY_VIEWS)
                break
            self._view_count += 1
            yield view
        if seconds := max(video.duration_seconds, self.duration_seconds or 0):
            self.duration_seconds = round(seconds, 3)

    def _iter_all_views(self, video: VideoFile, track_name: str) -> Iterator[View]:
        for track in video.tracks:
            self._track_count += 1
            name = f"{track_name} {self._track_count}"
            with acquire_memory(track.pixel_count * BYTES_PER_PIXEL):
                yield from self._iter_track_views(video, track, "" if name == "track 1" else name)
        for cover in video.covers:
            self._cover_count += 1
            name = f"cover image {self._cover_count}"
            try:
                for view in self._decode_still(cover):
                    yield replace(view, location=replace(view.location, track=name))
            except ModerationError as error:
                if error.is_retryable:
                    raise
                self._gaps.append(UNREAD_TRACK)

    def _iter_track_views(self, video: VideoFile, track: Track, name: str) -> Iterator[View]:
        selector = FineSelector() if self._is_fine else FrameSelector()
        renderer = FrameRenderer(track.pixel_aspect)
        opened_shots: set[int] = set()

        def iter_views(decoded: av.VideoFrame, index: int, timestamp: float) -> Iterator[View]:
            frame = renderer.build_frame(decoded)
            shot_index = selector.shot_index if index or name else 0
            location = ViewLocation(index, round(timestamp, 3), track=name, shot_index=shot_index)
            if location == WHOLE:
                self.size = frame.size
            is_opening = selector.shot_index not in opened_shots
            opened_shots.add(selector.shot_index)
            duplicates = FineFilter() if self._is_fine else DuplicateFilter()
            for view in iter_frame_views(frame, location, self._min_side, duplicates):
                box = view.location.box
                if is_opening or box is None or min(box.width, box.height) >= MIN_PANEL_SIDE:
                    yield view

        rejected = None
        for index, (frame, timestamp) in enumerate(video.iter_frames(track)):
            rejected = None
            if selector.accept(frame, timestamp):
                yield from iter_views(frame, index, timestamp)
            else:
                rejected = frame, index, timestamp
        if rejected and selector.accept_last():
            yield from iter_views(*rejected)
