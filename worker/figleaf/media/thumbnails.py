"""Encodes the previews and skin maps that are stored with a verdict."""

import io
from typing import cast

import cv2
import imagecodecs
import numpy as np
from PIL import Image

from figleaf.media.pixels import MAX_BILINEAR_SCALE, Rgb, SkinMap
from figleaf.media.views import View

PREVIEW_SIDE = 512

_SIXTEEN_LEVELS = (np.rint(np.arange(256) / 17) * 17).astype(np.uint8)


def encode_map(skin_map: SkinMap) -> bytes:
    """Return `skin_map` as a lossless 8-bit greyscale PNG."""
    # The same size as from OpenCV, in half the time.
    options = imagecodecs.PNG
    png = imagecodecs.png_encode(
        skin_map, level=1, strategy=options.STRATEGY.RLE, filter=options.FILTER.NONE
    )
    return cast(bytes, png)  # it has another type only with `out`


def encode_map_thumbnail(skin_map: SkinMap) -> bytes:
    """Return `skin_map` as a 16-level PNG, which takes a quarter of the space and half the time."""
    return encode_map(cast(SkinMap, cv2.LUT(skin_map, _SIXTEEN_LEVELS)))


def encode_preview(view: View) -> bytes:
    """Return `view` as a JPEG for moderators, re-encoded so that it has no file metadata."""
    pixels = view.detail_pixels
    height, width = pixels.shape[:2]
    if (scale := max(height, width) / PREVIEW_SIDE) > 1:
        size = max(1, round(width / scale)), max(1, round(height / scale))
        # Pillow's `thumbnail` takes from two to ten times as long.
        method = cv2.INTER_LINEAR if scale <= MAX_BILINEAR_SCALE else cv2.INTER_AREA
        pixels = cast(Rgb, cv2.resize(pixels, size, interpolation=method))
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
    return buffer.getvalue()
