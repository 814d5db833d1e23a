"""The renderings of a frame that viewers produce. Each that differs materially gets views.

A browser applies colour metadata and transparency, but a re-encoding may strip both. An HDR display
applies a gain map, and a file manager shows the embedded thumbnail.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import cast

import cv2
import numpy as np

from figleaf.core.views import ViewLocation
from figleaf.media import gain_map, srgb
from figleaf.media.frame import (
    DARK,
    SAMPLE_SIDE,
    UNMANAGED,
    Frame,
    choose_sample_factor,
    downscale_image,
)
from figleaf.media.pixels import Rgb, choose_scale_factor, halve_image
from figleaf.media.views import DuplicateFilter, View, find_factor, iter_frame_views

GAIN_MAP_PIXELS = 2_000_000  # the maximum resolution at which a gain map is applied
# Cameras reduce and sharpen a thumbnail in their own way, so it differs from an area average.
THUMBNAIL_MEAN_LEVELS, THUMBNAIL_LEVELS, THUMBNAIL_FRACTION = 14, 20, 0.01
ICON_SIDE = 32  # up to this, a change of tones reveals no further detail
COMPARISON_SIDE = 24
EXPOSURE_LEVELS = 20  # by which an edit may make a photo lighter or darker than its thumbnail

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def iter_rendered_views(
    frame: Frame, location: ViewLocation, min_side: int, duplicates: DuplicateFilter
) -> Iterator[View]:
    """Yield the views of each rendering of `frame` that `duplicates` accepts, a browser's first."""
    for name, rendered in iter_renderings(frame, min_side):
        named = replace(location, rendering=name) if name else location
        yield from iter_frame_views(rendered, named, min_side, duplicates)


def iter_renderings(frame: Frame, min_side: int) -> Iterator[tuple[str, Frame]]:
    """Yield the name and the frame of each rendering of `frame`. A browser's is named ""."""
    has_sources = frame.read_opaque or frame.variants or frame.thumbnails or frame.gain_maps
    if not (has_sources or frame.other_conversions) and srgb.is_standard(frame.to_srgb):
        yield "", frame  # most photos
        return
    frame = replace(frame, read=cache(frame.read))
    for name, source in _iter_sources(frame, choose_scale_factor(*frame.size, min_side)):
        for colour_name, conversion in _iter_conversions(source):
            yield ", ".join(filter(None, (name, colour_name))), replace(source, to_srgb=conversion)


def _iter_conversions(frame: Frame) -> Iterator[tuple[str, srgb.Conversion | None]]:
    """Yield the name and function of each colour conversion that a viewer may apply to `frame`."""
    yield "", frame.to_srgb
    is_icon = max(frame.size) <= ICON_SIDE
    if not (srgb.is_standard(frame.to_srgb) or (is_icon and srgb.is_mild_curve(frame.to_srgb))):
        yield UNMANAGED, None
    for number, conversion in enumerate(frame.other_conversions, 2):
        if not srgb.is_standard(conversion):
            yield f"with colour metadata {number}", conversion


def _iter_sources(frame: Frame, factor: int) -> Iterator[tuple[str, Frame]]:
    """Yield `frame` and each other set of pixels in it, by name. `factor` is the usual scale."""
    yield "", frame
    pixels = frame.read(factor)
    if frame.read_opaque and pixels.shape[2] == 4 and pixels[..., 3].min() < 255:
        yield "without transparency", replace(frame, read=cache(frame.read_opaque))
    yield from frame.variants.items()
    if not (frame.gain_maps or frame.thumbnails):
        return
    sample = _read_sample(frame, factor)
    for number, thumbnail in enumerate(frame.thumbnails, 1):
        reduced = _read_sample(thumbnail)
        # An editor stores the thumbnail of a wide-gamut photo in sRGB.
        if not any(_is_reduced_copy(reduced, x) for x in _iter_converted(sample, frame.to_srgb)):
            yield _add_number("embedded thumbnail", number), thumbnail
    for number, gains in enumerate(frame.gain_maps, 1):
        levels = _read_sample(gains.frame)
        for display, apply in gain_map.list_display_renderers(gains.parameters).items():
            if gain_map.has_new_content(sample, apply(sample, levels)):
                base = _read_stored(frame, find_factor(frame, GAIN_MAP_PIXELS))
                detail = _read_stored(gains.frame, find_factor(gains.frame, GAIN_MAP_PIXELS))
                read = partial(downscale_image, apply(base, detail))
                size = base.shape[1], base.shape[0]
                name = f"{_add_number('with gain map', number)} on {display}"
                yield name, replace(frame, stored_size=size, read=read)


def _iter_converted(pixels: Rgb, conversion: srgb.Conversion | None) -> Iterator[Rgb]:
    yield pixels
    if conversion:
        yield conversion(pixels)


def _add_number(name: str, number: int) -> str:
    return name if number == 1 else f"{name} {number}"


def _read_stored(frame: Frame, factor: int) -> Rgb:
    """Return `frame` downscaled by `factor`, in its stored orientation and colour space."""
    return Frame(frame.stored_size, frame.read).render(frame.read(factor), DARK)


def _read_sample(frame: Frame, factor: int = 0) -> Rgb:
    """Return `frame` reduced to `SAMPLE_SIDE`, from the scale `factor` or the cheapest one."""
    pixels = _read_stored(frame, factor or choose_sample_factor(frame.stored_size))
    while max(pixels.shape[:2]) > SAMPLE_SIDE:
        pixels = halve_image(pixels)
    return pixels


def _is_reduced_copy(thumbnail: Rgb, image: Rgb) -> bool:
    """Return whether `thumbnail` shows only `image`: stretched or between bars, and maybe turned.

    Editors rotate a photo and keep its thumbnail.
    """
    for turn_count in (0, 1, 3, 2):
        turned = np.ascontiguousarray(np.rot90(image, turn_count))
        if _is_similar(thumbnail, turned) or _is_similar(thumbnail, _add_bars(turned, thumbnail)):
            return True
    return False


def _add_bars(image: Rgb, thumbnail: Rgb) -> Rgb:
    """Pad `image` to the aspect ratio of `thumbnail`, in the colour of that one's corner."""
    (height, width), ratio = image.shape[:2], thumbnail.shape[1] / thumbnail.shape[0]
    rows, columns = round(max(width / ratio - height, 0)), round(max(height * ratio - width, 0))
    doubled = cv2.resize(image, (2 * width, 2 * height))  # a bar may end on half a pixel
    bars = rows, rows, columns, columns
    colour = thumbnail[0, 0].tolist()
    return cast(Rgb, cv2.copyMakeBorder(doubled, *bars, cv2.BORDER_CONSTANT, value=colour))


def _is_similar(thumbnail: Rgb, image: Rgb) -> bool:
    """Return whether `thumbnail` is close to `image` on average, and nearly everywhere."""
    size = COMPARISON_SIDE, COMPARISON_SIDE
    first, second = (cv2.resize(x, size, interpolation=cv2.INTER_AREA) for x in (thumbnail, image))
    exposure = (sum(cv2.mean(first)) - sum(cv2.mean(second))) / 3
    exposure = min(max(exposure, -EXPOSURE_LEVELS), EXPOSURE_LEVELS)
    second = cv2.addWeighted(second, 1, second, 0, exposure)
    if cv2.norm(first, second, cv2.NORM_L1) > THUMBNAIL_MEAN_LEVELS * first.size:
        return False
    # A scaled JPEG decode pads the last row and column, so an edge may be off by one sample.
    above = cv2.subtract(first, cv2.dilate(second, _NEIGHBOURHOOD))
    below = cv2.subtract(cv2.erode(second, _NEIGHBOURHOOD), first)
    return bool(
        np.count_nonzero(above + below > THUMBNAIL_LEVELS) < THUMBNAIL_FRACTION * first.size
    )
