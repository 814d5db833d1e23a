"""Decodes HEIC: every top-level image, with its thumbnails and gain maps."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import prod
from typing import Any, cast

import numpy as np
import pillow_heif
from pillow_heif import HeifImage
from pillow_heif.heif import BaseImage

from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.media import gain_map, srgb
from figleaf.media.containers import has_image_sequence
from figleaf.media.decoders.heif_items import ItemIndex
from figleaf.media.decoders.jpeg import open_thumbnails
from figleaf.media.decoders.pillow import UNREAD_SEQUENCE
from figleaf.media.frame import (
    MAX_ALTERNATIVES,
    TOO_MUCH_METADATA,
    UNREAD_ITEMS,
    Frame,
    GainMap,
    OpenedFile,
    build_frame,
)

pillow_heif.options.DECODE_THREADS = 1

PIXEL_NANOSECONDS, ALPHA_NANOSECONDS, BYTES_PER_PIXEL = 30, 30, 10
_DECODE_ERRORS = ValueError, RuntimeError, EOFError, OSError, SyntaxError

type _GainMaps = list[tuple[BaseImage, gain_map.Parameters]]


def open_heic(data: bytes, limits: Limits) -> OpenedFile:
    images = sorted(pillow_heif.open_heif(data), key=lambda image: not image.info["primary"])
    gaps = [UNREAD_SEQUENCE] if has_image_sequence(data) else []
    sizes = [image.size for image in images]
    thumbnails, maps = _list_thumbnails(images[0], gaps), _list_gain_maps(images[0], data, gaps)
    extra_sizes = [each.size for each in thumbnails] + [each.size for each, _ in maps]
    limits.check_frames([sizes[0], *extra_sizes])
    extra_pixels = sum(map(prod, extra_sizes))
    nanoseconds = PIXEL_NANOSECONDS * (sum(map(prod, sizes)) + extra_pixels)
    nanoseconds += sum(ALPHA_NANOSECONDS * prod(image.size) for image in images if image.has_alpha)
    bytes_per_pixel = BYTES_PER_PIXEL + BYTES_PER_PIXEL * extra_pixels // max(map(prod, sizes))
    frames = _iter_frames(images, thumbnails, maps, gaps)
    return OpenedFile(sizes, bytes_per_pixel, frames, gaps, nanoseconds)


def _list_thumbnails(image: HeifImage, gaps: list[Reason]) -> list[BaseImage]:
    """Return the thumbnails of `image`, not yet decoded."""
    info: dict[str, Any] = image.info
    count = len(info["thumbnails"])
    if count > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    thumbnails: list[BaseImage] = []
    for index in range(min(count, MAX_ALTERNATIVES)):
        with suppress(*_DECODE_ERRORS):
            thumbnails.append(image.get_thumbnail(index))
    return thumbnails


def _list_gain_maps(image: HeifImage, data: bytes, gaps: list[Reason]) -> _GainMaps:
    """Return the gain maps of `image` in the file `data`, not yet decoded.

    Vendors store one as an auxiliary image, and ISO 21496-1 as an input of a `tmap` item.
    """
    auxiliary = cast(dict[str, list[int]], image.info["aux"])
    ids = [x for kind, each in auxiliary.items() if "gainmap" in kind for x in each]
    stated = []
    try:
        index = ItemIndex(data)
        stated = index.find_extra_items().gain_maps
    except LookupError, struct.error:
        gaps.append(UNREAD_ITEMS)
    entries = stated + [(x, gain_map.Parameters()) for x in set(ids) - dict(stated).keys()]
    if len(entries) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    maps: _GainMaps = []
    for item_id, parameters in entries[:MAX_ALTERNATIVES]:
        try:
            if any(item_id in each for each in auxiliary.values()):
                maps.append((image.get_aux_image(item_id), parameters))
            else:
                file = pillow_heif.open_heif(index.build_file(item_id))
                maps.append((file[file.primary_index], parameters))
        except _DECODE_ERRORS:
            gaps += [UNREAD_ITEMS] * (item_id not in ids)
    return maps


def _iter_frames(
    images: list[HeifImage], thumbnails: list[BaseImage], maps: _GainMaps, gaps: list[Reason]
) -> Iterator[Frame]:
    info: dict[str, Any] = images[0].info
    previews = open_thumbnails([info["exif"] or b""], info.get("xmp", b""), 1, gaps)
    previews += _decode_embedded_images(thumbnails)
    gain_maps = [
        GainMap(x, values) for each, values in maps for x in _decode_embedded_images([each])
    ]
    # An image retains its pixels while it is referenced.
    yield replace(_decode_image(images.pop(0)), thumbnails=previews, gain_maps=gain_maps)
    while images:
        yield _decode_image(images.pop(0))


def _decode_embedded_images(images: list[BaseImage]) -> list[Frame]:
    frames = []
    for image in images:
        with suppress(*_DECODE_ERRORS):  # no viewer shows it either
            frames.append(_decode_image(image))
    return frames


def _decode_image(image: BaseImage) -> Frame:
    info: dict[str, Any] = getattr(image, "info", {})
    conversions = srgb.list_profile_conversions(info.get("icc_profile"))
    if codes := info.get("nclx_profile"):
        primaries, transfer = codes["color_primaries"], codes["transfer_characteristics"]
        conversions.insert(0, srgb.from_codes(primaries, transfer))
    to_srgb, *others = conversions or [None]
    # libheif has already applied the rotation that the EXIF orientation repeats.
    pixels = np.asarray(image)[:, : image.size[0]]
    return build_frame(pixels, to_srgb=to_srgb, other_conversions=others)
