"""Converts a decoded video frame to what a player shows."""

import struct
from functools import partial
from typing import cast

import av
import cv2
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Colorspace, VideoReformatter

from figleaf.media import srgb
from figleaf.media.frame import Frame, Pixels

MAX_PIXEL_ASPECT = 8  # bounds the width after scaling
MIN_HD_SIDE = 720  # from which players assume BT.709 for an untagged video
UNSPECIFIED = 2  # in ITU-T H.273

# The EXIF orientation for the signs of the display matrix's entries a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class FrameRenderer:
    """Renders the frames of one track, whose pixels are `pixel_aspect` times as wide as high."""

    def __init__(self, pixel_aspect: float) -> None:
        self._pixel_aspect = min(max(pixel_aspect, 1 / MAX_PIXEL_ASPECT), MAX_PIXEL_ASPECT)
        self._reformatters: dict[int, VideoReformatter] = {}  # each caches one scaler's tables

    def build_frame(self, frame: av.VideoFrame) -> Frame:
        size = max(round(frame.width * self._pixel_aspect), 1), frame.height
        to_srgb = srgb.from_codes(frame.color_primaries, frame.color_trc)
        return Frame(
            size, partial(self._read_pixels, frame, size), to_srgb, _get_orientation(frame)
        )

    def _read_pixels(self, frame: av.VideoFrame, size: tuple[int, int], factor: int) -> Pixels:
        has_alpha = any(component.is_alpha for component in frame.format.components)
        is_untagged_hd = frame.colorspace == UNSPECIFIED and min(size) >= MIN_HD_SIDE
        if factor not in self._reformatters:
            self._reformatters[factor] = VideoReformatter()
        converted = self._reformatters[factor].reformat(
            frame,
            width=-(-size[0] // factor),
            height=-(-size[1] // factor),
            format="rgba" if has_alpha else "rgb24",
            src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
            src_color_range=frame.color_range,
            interpolation="AREA",
            threads=1,
        )
        pixels = converted.to_ndarray().copy()  # without the padding of each row
        return cast(Pixels, cv2.cvtColor(pixels, cv2.COLOR_RGBA2mRGBA) if has_alpha else pixels)


def _get_orientation(frame: av.VideoFrame) -> int:
    """Return the EXIF orientation that is nearest to the display matrix of `frame`."""
    if (matrix := frame.side_data.get(SideDataType.DISPLAYMATRIX)) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    entries = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    a, b, c, d = ((entry > 0) - (entry < 0) for entry in entries)
    return _ORIENTATIONS.get((a, b, c, d), 1)
