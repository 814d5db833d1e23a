"""Decodes a file into the views that a user could see. Every failure becomes a reason code."""

import io
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import IO, TYPE_CHECKING

from PIL import Image

from figleaf.core.errors import ModerationError
from figleaf.core.findings import ImageInfo, Reason
from figleaf.core.limits import DEFAULT_LIMITS, Limits
from figleaf.core.views import WHOLE, ViewLocation
from figleaf.media import containers
from figleaf.media.content import Content
from figleaf.media.cost import FRAME_NANOSECONDS, check_cost
from figleaf.media.decoders.gif import open_gif
from figleaf.media.decoders.jpeg import open_jpeg
from figleaf.media.decoders.pillow import UNREAD_SEQUENCE, open_with_pillow
from figleaf.media.fine import FineFilter
from figleaf.media.formats import detect_format
from figleaf.media.frame import LIGHT, Frame, OpenedFile
from figleaf.media.memory_limiter import acquire_memory
from figleaf.media.pixels import Rgb, choose_scale_factor, reduce_image
from figleaf.media.renderings import iter_rendered_views, iter_renderings
from figleaf.media.views import MIN_PANEL_SIDE, DuplicateFilter, View, enlarge_frame_views

if TYPE_CHECKING:
    from figleaf.media.video.source import VideoSource

MAX_VIEWS = 256
TOO_MANY_VIEWS = Reason(
    "too_many_views", f"The file needs more than {MAX_VIEWS} views; the rest was not analyzed."
)
# `enlarge_views` decodes a file again if its estimated CPU time is at most this, as for a 48 MP
# JPEG or a 24 MP HEIC, and if a view has less than this fraction of the side that it could have.
MAX_ENLARGING_NANOSECONDS = 750_000_000
MIN_SIDE_FRACTION = 0.6  # including web photos of 640 px would cost the workers about 8% more

# Pillow's codecs, libheif and onnxruntime report a failed allocation as a generic exception with
# no code, as does OpenCV for `std::bad_alloc`. Only the message distinguishes it from a damaged
# file, and the distinction matters: after `out_of_memory` the upload is kept for a retry.
_NO_MEMORY = re.compile("out of memory|insufficient memory|memory alloc|bad_alloc", re.IGNORECASE)

# Pillow warns about invalid metadata, which affects no verdict and needs no operator action.
warnings.filterwarnings("ignore", module=r"PIL\.")


class ViewStream:
    """Decodes a file into views, one at a time. Iterating raises `ModerationError`.

    The first view is the whole first frame on a light background. Each view's `detail` has a
    short side of at least `min_side`, if the file has that resolution.
    """

    # Both are set once an iteration has finished.
    image: ImageInfo
    gaps: tuple[Reason, ...]  # content that a viewer could see and no view covers

    def __init__(
        self,
        data: Content,
        limits: Limits = DEFAULT_LIMITS,
        min_side: int = 0,
        is_fine: bool = False,
    ) -> None:
        self._data, self._limits, self._min_side, self._is_fine = data, limits, min_side, is_fine
        self._still_data: bytes | None = None  # the file, if `enlarge_views` may decode it again

    def create_fine_stream(self) -> ViewStream:
        """Return a stream of the same file's fine views, which `fine.py` describes."""
        return ViewStream(self._data, self._limits, self._min_side, is_fine=True)

    def find_views(self, locations: Collection[ViewLocation]) -> list[View]:
        """Decode the file as far as the last of `locations`, and return their views."""
        return list(islice((view for view in self if view.location in locations), len(locations)))

    def enlarge_views(self, views: Iterable[View], side: int) -> list[View]:
        """Decode again those of `views` whose `detail` has a long side well below `side`.

        Return only those, which are in the first frame of a still image that is cheap to decode.
        Call it after a whole iteration. Raises `ModerationError`.
        """
        if self._still_data is None:
            return []
        size = self.image.width, self.image.height
        pending = defaultdict[str, list[View]](list)  # by rendering
        for view in views:
            location, target_side = view.location, min(side, view.measure_long_side(size))
            is_small = max(view.detail_pixels.shape[:2]) < MIN_SIDE_FRACTION * target_side
            if is_small and not (location.frame_index or location.track):
                pending[location.rendering].append(view)
        enlarged: list[View] = []
        if pending:
            with _open_file(self._still_data, self._limits) as (_, file):
                for name, frame in iter_renderings(next(file.frames), self._min_side):
                    if name in pending:
                        enlarged += enlarge_frame_views(frame, pending.pop(name), side)
                    if not pending:  # finding the next rendering takes another decode
                        break
        return enlarged

    def __iter__(self) -> Generator[View]:
        file = io.BytesIO(self._data) if isinstance(self._data, bytes) else self._data
        if format_name := containers.detect_video_format(containers.read_head(file)):
            yield from self._iter_video_views(format_name, file)
            return
        file.seek(0)
        data = (
            self._data if isinstance(self._data, bytes) else file.read(self._limits.max_bytes + 1)
        )
        if containers.is_sequence_only(data):
            yield from self._iter_video_views(detect_format(data), file)
        else:
            yield from self._iter_image_views(data)
            yield from self._iter_embedded_views(data)

    def _iter_video_views(self, format_name: str, file: IO[bytes]) -> Iterator[View]:
        self._limits.check_file_size(file.seek(0, os.SEEK_END), is_video=True)
        gaps: list[Reason] = []
        with _convert_errors(format_name, self._limits):
            source = self._create_video_source(gaps)
            yield from source.iter_video_views(file)
        self.image = ImageInfo(format_name, *source.size, source.duration_seconds)
        self.gaps = tuple(dict.fromkeys(gaps))

    def _iter_embedded_views(self, data: bytes) -> Iterator[View]:
        """Yield the views of a motion photo's video, and of tracks that no still decoder read."""
        is_heif = self.image.format in ("HEIC", "AVIF") and self.image.duration_seconds is None
        has_tracks = is_heif and containers.has_top_level_box(data, b"moov")
        offsets = [0] * has_tracks + [*islice(containers.iter_embedded_videos(data), MAX_VIEWS)]
        if not offsets:
            return
        gaps = [gap for gap in self.gaps if not (has_tracks and gap == UNREAD_SEQUENCE)]
        with _convert_errors(self.image.format, self._limits):
            source = self._create_video_source(gaps)
            yield from source.iter_embedded_views(data, offsets)
        seconds = source.duration_seconds or self.image.duration_seconds
        self.image = replace(self.image, duration_seconds=seconds)
        self.gaps = tuple(dict.fromkeys(gaps))

    def _create_video_source(self, gaps: list[Reason]) -> VideoSource:
        from figleaf.media.video.source import VideoSource  # PyAV is slow to import

        def iter_cover_views(data: bytes) -> Iterator[View]:
            stream = ViewStream(data, self._limits, self._min_side, self._is_fine)
            yield from stream._iter_image_views(data)
            gaps.extend(stream.gaps)

        return VideoSource(self._limits, self._min_side, gaps, iter_cover_views, self._is_fine)

    def _iter_image_views(self, data: bytes) -> Iterator[View]:
        durations: list[float] = []
        with _open_file(data, self._limits) as (format_name, file):
            frames = _record_durations(file.frames, durations)
            first = next(frames)
            duplicates = FineFilter() if self._is_fine else DuplicateFilter()
            views = _iter_views(first, frames, file, self._min_side, duplicates)
            yield from islice(views, MAX_VIEWS)
            if next(views, None):
                file.gaps.append(TOO_MANY_VIEWS)
        seconds = round(sum(durations), 3) if len(durations) > 1 and any(durations) else None
        self.image = ImageInfo(format_name, *first.size, seconds)
        self.gaps = tuple(dict.fromkeys(file.gaps))
        if seconds is None and file.nanoseconds <= MAX_ENLARGING_NANOSECONDS:
            self._still_data = data


def decode_first_view(data: bytes) -> Rgb:
    """Return the pixels of the first view of `data`, without searching for other views."""
    with _open_file(data, DEFAULT_LIMITS) as (_, file):
        first = next(file.frames)
        return reduce_image(first.render(first.read(choose_scale_factor(*first.size)), LIGHT))


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


def build_memory_error() -> ModerationError:
    detail = "There was not enough memory to analyze the image."
    return ModerationError("out_of_memory", detail, is_retryable=True)


def _record_durations(frames: Iterator[Frame], durations: list[float]) -> Iterator[Frame]:
    for frame in frames:
        durations.append(frame.duration_seconds)
        yield frame


def _iter_views(
    first: Frame,
    frames: Iterator[Frame],
    file: OpenedFile,
    min_side: int,
    duplicates: DuplicateFilter,
) -> Iterator[View]:
    """Yield the views of `first` and of the remaining `frames` of `file`, and record its gaps."""
    if any(min(x) >= MIN_PANEL_SIDE and max(x) > MAX_VIEWS * min(x) for x in file.sizes):
        file.gaps.append(TOO_MANY_VIEWS)  # such a strip is too thin to tile once it is downscaled
    yield from iter_rendered_views(first, WHOLE, min_side, duplicates)
    frame_count, timestamp = 1, first.duration_seconds
    try:
        for frame in islice(frames, len(file.sizes) - 1):
            location = ViewLocation(frame_count, round(timestamp, 3))
            yield from iter_rendered_views(frame, location, min_side, duplicates)
            frame_count, timestamp = frame_count + 1, timestamp + frame.duration_seconds
    except Exception as error:  # a browser also shows the frames before the damage
        if is_out_of_memory(error):
            raise
    if frame_count < len(file.sizes):
        detail = f"The file is damaged or truncated; no frame after {frame_count} was analyzed."
        file.gaps.append(Reason("truncated", detail))
    elif next(frames, None):
        file.gaps.append(Reason("unread_frames", "The file has more frames than it declares."))


@contextmanager
def _open_file(data: bytes, limits: Limits) -> Iterator[tuple[str, OpenedFile]]:
    """Check `data` against `limits`, reserve memory, and yield its format name and its frames.

    Any exception inside the block is converted to `ModerationError`.
    """
    limits.check_file_size(len(data))
    name = detect_format(data)
    # Pillow allocates some canvases while opening or seeking, and raises above twice this value.
    # Its AVIF plugin allocates none, but fails to decode a frame above half of this value.
    pillow_limit = 2 * limits.max_pixels if name == "AVIF" else (limits.max_pixels + 1) // 2
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, pillow_limit
    try:
        with _convert_errors(name, limits):
            file = _read_headers(name, data, limits)
            limits.check_frames(file.sizes)
            memory_bytes = max(w * h for w, h in file.sizes) * file.bytes_per_pixel
            nanoseconds = file.nanoseconds + FRAME_NANOSECONDS * len(file.sizes)
            check_cost(len(data), nanoseconds, memory_bytes)
            with acquire_memory(memory_bytes):
                yield name, file
    finally:
        Image.MAX_IMAGE_PIXELS = previous


@contextmanager
def _convert_errors(name: str, limits: Limits) -> Iterator[None]:
    """Convert any exception from decoding a file of the format `name` to `ModerationError`."""
    try:
        yield
    except ModerationError:
        raise
    except Image.DecompressionBombError as error:
        detail = f"The image has too many pixels; the limit is {limits.max_pixels:,}."
        raise ModerationError("too_many_pixels", detail) from error
    except Exception as error:  # parsers raise exceptions of every class on invalid input
        if is_out_of_memory(error):
            raise build_memory_error() from error
        detail = f"The {name} file is damaged, truncated or unsupported: {_sanitize_error(error)}."
        raise ModerationError("damaged", detail) from error


def _read_headers(name: str, data: bytes, limits: Limits) -> OpenedFile:
    """Open `data` with the decoder of the format `name`.

    The HEIC and JPEG XL libraries are slow to import, so they are imported on first use.
    """
    if name == "JPEG":
        return open_jpeg(data, limits)
    if name == "GIF":
        return open_gif(data, limits)
    if name == "HEIC":
        from figleaf.media.decoders.heic import open_heic

        return open_heic(data, limits)
    if name == "JXL":
        from figleaf.media.decoders.jxl import open_jxl

        return open_jxl(data, limits)
    return open_with_pillow(name, data, limits)


def _sanitize_error(error: Exception) -> str:
    """Return the first line of `error` only if it is plain ASCII, since it may quote the file."""
    message = str(error).partition("\n")[0].rstrip(". ")
    is_plain = re.fullmatch(r"[\w ,:;()'./-]{4,160}", message, re.ASCII)
    return message if is_plain else "its structure could not be read"
