"""The limits on the size of a file and on the work of decoding it."""

from collections.abc import Sequence
from dataclasses import dataclass

from figleaf.core.errors import ModerationError

MAX_SIDE = 1_000_000  # decoders keep one pointer per row, which `max_pixels` does not bound
MAX_VIDEO_FRAME_PIXELS = 36_000_000  # admits 8K
MAX_VIDEO_FRAMES = 100_000  # each frame has a fixed cost, which its pixel count does not bound


@dataclass(frozen=True)
class Limits:
    max_bytes: int = 128 * 2**20
    max_pixels: int = 260_000_000  # of one frame; admits a 200 MP phone photo
    max_frames: int = 2_000
    max_total_pixels: int = 1_000_000_000  # decoded over all frames; 480 frames of full HD
    max_video_bytes: int = 2**30  # five minutes at 28 Mbit/s
    max_video_seconds: float = 600
    max_video_pixels: int = 40_000_000_000  # over all frames; five minutes of 1080p at 60 Hz

    def check_file_size(self, byte_count: int, *, is_video: bool = False) -> None:
        """Raise `ModerationError` if `byte_count` exceeds `max_bytes`, or `max_video_bytes`."""
        limit = self.get_max_bytes(is_video=is_video)
        _check_limit("too_large", "The file has {:,} bytes", byte_count, limit)

    def check_frames(self, sizes: Sequence[tuple[int, int]]) -> None:
        """Raise `ModerationError` if frames with the widths and heights `sizes` exceed a limit."""
        areas, side = [width * height for width, height in sizes], max(map(max, sizes))
        _check_limit("too_many_pixels", "The image has {:,} pixels", max(areas), self.max_pixels)
        _check_limit("too_many_pixels", "The image has a side of {:,} pixels", side, MAX_SIDE)
        # Decoders stop counting frames once past the limit, so the message gives no count.
        _check_limit("too_many_frames", "The file has too many frames", len(sizes), self.max_frames)
        message = "The file's frames have {:,} pixels in all"
        _check_limit("too_much_work", message, sum(areas), self.max_total_pixels)

    def get_max_bytes(self, *, is_video: bool) -> int:
        return self.max_video_bytes if is_video else self.max_bytes

    def check_video_frame(self, pixel_count: int) -> None:
        """Raise `ModerationError` if a video frame of `pixel_count` pixels is too large."""
        limit = min(self.max_pixels, MAX_VIDEO_FRAME_PIXELS)
        _check_limit("too_many_pixels", "A video frame has {:,} pixels", pixel_count, limit)

    def check_video(self, seconds: float, frame_count: int, pixel_count: int) -> None:
        """Raise `ModerationError` if a video's duration or one of its totals exceeds a limit."""
        message = "The video lasts at least {:,.1f} seconds"
        _check_limit("too_long", message, seconds, self.max_video_seconds)
        message = "The video has at least {:,} frames"
        _check_limit("too_many_frames", message, frame_count, MAX_VIDEO_FRAMES)
        message = "The video's frames have at least {:,} pixels in all"
        _check_limit("too_much_work", message, pixel_count, self.max_video_pixels)


def _check_limit(code: str, template: str, value: float, limit: float) -> None:
    if value > limit:
        raise ModerationError(code, f"{template.format(value)}; the limit is {limit:,}.")


DEFAULT_LIMITS = Limits()
