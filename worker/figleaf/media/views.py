"""The views of one frame: on a light and a dark background, and each panel that it contains."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache, partial
from typing import cast

import cv2
import numpy as np
from PIL import Image

from figleaf.core.views import Box, ViewLocation
from figleaf.media import layout
from figleaf.media.frame import DARK, LIGHT, Frame, Pixels
from figleaf.media.pixels import (
    Plane,
    Rgb,
    choose_scale_factor,
    halve_image,
    is_blank,
    reduce_image,
)

MIN_PANEL_SIDE = 32  # a smaller panel has no recognisable content
MIN_REDUCED_SIDE = 5  # the same, in a reduced image
# Enough to distinguish a seam from a horizon, and few enough to suppress noise.
LAYOUT_PIXELS = 700_000
CROP_PIXELS = 20_000_000  # the maximum resolution at which a frame is decoded to crop panels

THUMBNAIL_SIDE = 32
CHANGED_LEVELS = 16  # in any channel; dithering and compression change a pixel by less
CHANGED_FRACTION = 0.02  # of a thumbnail's pixels


class Role(Enum):
    IMAGE = auto()  # a frame with content of its own
    PAGE = auto()  # a frame with only margins, bars and text outside its panels
    BORDER = auto()  # a frame with one panel and nothing else at all
    PANEL = auto()  # a part of a frame


@dataclass(frozen=True)
class View:
    """A region of a frame that the detectors score."""

    location: ViewLocation
    pixels: Rgb  # the long side is at most SIDE
    detail_pixels: Rgb  # the same region, at the resolution that `min_side` requested
    role: Role = Role.IMAGE

    @property
    def detail(self) -> Image.Image:
        return Image.fromarray(self.detail_pixels)

    def measure_long_side(self, frame_size: tuple[int, int]) -> int:
        """Return the region's long side at full resolution, in a frame of `frame_size`."""
        box = self.location.box
        return max((box.width, box.height) if box else frame_size)


def iter_frame_views(
    frame: Frame, location: ViewLocation, min_side: int, duplicates: DuplicateFilter
) -> Iterator[View]:
    """Yield the views of `frame`, which is at `location`, that `duplicates` accepts.

    Each view's `detail` has a short side of at least `min_side`, if the frame has that resolution.
    """
    decoded: dict[int, Pixels] = {}
    # Panels are usually cropped at the scale at which they were found.
    last_rendered: dict[tuple[int, int], Rgb] = {}

    def render_frame(factor: int, background: int) -> Rgb:
        if factor not in decoded:
            decoded[factor] = frame.read(factor)
        if (factor, background) not in last_rendered:
            last_rendered.clear()
            last_rendered[factor, background] = frame.render(decoded[factor], background)
        return last_rendered[factor, background]

    base_factor = duplicates.choose_factor(frame, min_side)
    is_elongated = layout.is_long(*frame.size) or layout.is_screen(*frame.size)
    for background in (LIGHT, DARK):
        location = replace(location, background="dark") if background == DARK else location
        detailed = render_frame(base_factor, background)
        pixels = reduce_image(detailed)
        if duplicates.accept(pixels):
            boxes = []
            # A fast check of the reduced image rules out panels in an ordinary photo.
            if duplicates.accepts_panels and (
                is_elongated or layout.find_panels(pixels, MIN_REDUCED_SIDE)
            ):
                factor = find_factor(frame, LAYOUT_PIXELS)
                page = render_frame(factor, background)
                side = max(MIN_PANEL_SIDE // factor, MIN_REDUCED_SIDE)
                boxes = [box.scale(factor) for box in layout.find_panels(page, side)]
            yield View(location, pixels, detailed, _classify_frame(pixels, boxes, max(frame.size)))
            if boxes:
                factor = min(choose_scale_factor(box.width, box.height, min_side) for box in boxes)
                factor = max(factor, find_factor(frame, CROP_PIXELS))
                page = render_frame(factor, background)
                parent = replace(location, frame_size=frame.size)
                panels = (_crop_panel(page, factor, box, parent, min_side) for box in boxes)
                yield from (panel for panel in panels if duplicates.accept(panel.pixels))
        if decoded[base_factor].shape[2] == 3 or decoded[base_factor][..., 3].min() == 255:
            return


def enlarge_frame_views(frame: Frame, views: Sequence[View], side: int) -> Iterator[View]:
    """Yield `views` of `frame`, each with a `detail` whose long side is at least `side`.

    It is smaller if the frame lacks that resolution, or would exceed `CROP_PIXELS` at it.
    """
    shortest = min(view.measure_long_side(frame.size) for view in views)
    factor = max(1 << max((shortest // side).bit_length() - 1, 0), find_factor(frame, CROP_PIXELS))
    render_frame = cache(partial(frame.render, frame.read(factor)))
    for view in views:
        page = render_frame(DARK if view.location.background == "dark" else LIGHT)
        box = view.location.box
        yield replace(view, detail_pixels=_crop_box(page, factor, box) if box else page)


def find_factor(frame: Frame, max_pixels: int) -> int:
    """Return the smallest power of 2 that downscales `frame` to at most `max_pixels`."""
    width, height = frame.size
    factor = 1
    while width * height > max_pixels * factor**2:
        factor *= 2
    return factor


def _crop_box(page: Rgb, factor: int, box: Box) -> Rgb:
    """Return the pixels of `box` in `page`, which is its frame downscaled by `factor`."""
    return page[box.scale(1 / factor).slices].copy()


def _crop_panel(page: Rgb, factor: int, box: Box, frame: ViewLocation, min_side: int) -> View:
    detailed = _crop_box(page, factor, box)
    while choose_scale_factor(detailed.shape[1], detailed.shape[0], min_side) > 1:
        detailed = halve_image(detailed)
    location = replace(frame, box=Box(*map(int, box)))
    return View(location, reduce_image(detailed), detailed, Role.PANEL)


def _classify_frame(pixels: Rgb, boxes: list[Box], longest: int) -> Role:
    """Return the role of the frame `pixels`, based on what remains outside the panels `boxes`."""
    if not boxes:
        return Role.IMAGE
    scale = max(pixels.shape[:2]) / longest
    remainder = layout.fill_boxes(pixels, [box.scale(scale) for box in boxes])
    if remainder is None:
        return Role.PAGE
    if len(boxes) == 1 and is_blank(remainder):
        return Role.BORDER
    grey = cast(Plane, cv2.cvtColor(remainder, cv2.COLOR_RGB2GRAY))
    return Role.IMAGE if layout.is_photo(grey) else Role.PAGE


class DuplicateFilter:
    """Rejects frames, pages and panels that are near-duplicates of those already accepted."""

    accepts_panels = True

    def __init__(self) -> None:
        self._first: Rgb | None = None
        self._thumbnails: list[Rgb] = []

    def choose_factor(self, frame: Frame, min_side: int) -> int:
        """Return the power of 2 by which `frame` is downscaled for its whole view."""
        return choose_scale_factor(*frame.size, min_side)

    def accept(self, pixels: Rgb) -> bool:
        """Return whether `pixels` is the first image, or is neither blank nor a duplicate."""
        if self._first is None:
            self._first = pixels  # most files have one view, so its thumbnail is deferred
            return True
        if is_blank(pixels):
            return False
        self._thumbnails = self._thumbnails or [_make_thumbnail(self._first)]
        thumbnail = _make_thumbnail(pixels)
        if any(_is_duplicate(thumbnail, other) for other in reversed(self._thumbnails)):
            return False
        self._thumbnails.append(thumbnail)
        return True


def _make_thumbnail(pixels: Rgb) -> Rgb:
    while max(pixels.shape[:2]) > THUMBNAIL_SIDE:
        pixels = halve_image(pixels)
    return pixels


def _is_duplicate(first: Rgb, other: Rgb) -> bool:
    if first.shape != other.shape:
        return False
    same = cv2.inRange(cv2.absdiff(first, other), np.zeros(3), np.full(3, float(CHANGED_LEVELS)))
    return cv2.countNonZero(same) > (1 - CHANGED_FRACTION) * same.size
