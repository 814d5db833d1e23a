"""The location of a view within a file."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

MAX_FLASH_SECONDS = 0.5  # a shorter shot of a video counts as an inserted frame


class Box(NamedTuple):
    """A rectangle of pixels. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def intersects(self, other: Box) -> bool:
        in_rows = self.top < other.bottom and other.top < self.bottom
        return in_rows and self.left < other.right and other.left < self.right

    def transpose(self) -> Box:
        return Box(self.left, self.right, self.top, self.bottom)

    def scale(self, factor: float) -> Box:
        return Box(*(int(side * factor) for side in self))

    def translate(self, dy: int, dx: int) -> Box:
        return Box(self.top + dy, self.bottom + dy, self.left + dx, self.right + dx)

    def expand(self, margin: int) -> Box:
        """Return the box grown by `margin` on each side, with coordinates clamped at 0."""
        offsets = (-margin, margin) * 2
        return Box(*(max(side + offset, 0) for side, offset in zip(self, offsets, strict=True)))


@dataclass(frozen=True)
class ViewLocation:
    """Identifies one view of a file. The default is the whole first frame."""

    frame_index: int = 0
    timestamp_seconds: float = 0  # when an animation shows the frame
    background: Literal["light", "dark"] = "light"  # behind transparent pixels
    box: Box | None = None  # in pixels of the upright frame; None for the whole frame
    track: str = ""  # names a video track or a cover image; empty for the file's main content
    shot_index: int = 0  # counts a video's cuts from 1; 0 for a still and for a file's first frame
    rendering: str = ""  # how some viewers differ from a browser, such as "without transparency"
    # The width and height of the frame that contains `box`. The pages of a file may differ in size.
    frame_size: tuple[int, int] | None = field(default=None, compare=False)

    @property
    def whole_frame(self) -> ViewLocation:
        """The view of the frame that contains this one."""
        return replace(self, box=None, frame_size=None)

    @property
    def shot(self) -> tuple[str, int]:
        """The key that the frames of a video share from one cut to the next."""
        return self.track, max(self.shot_index, 1)

    @property
    def label(self) -> str:
        """The public name, which is unique in a file and is the key of hashes and previews."""
        parts = [f"frame {self.frame_index + 1}"] if self.frame_index else []
        if self.rendering:
            parts.append(self.rendering)
        if self.track:
            parts.insert(0, self.track)
        if self.background == "dark":
            parts.append("on a dark page")
        if box := self.box:
            parts.append(f"{box.width}×{box.height} panel at {box.left},{box.top}")
        return ", ".join(parts) or "whole"


WHOLE = ViewLocation()
