"""Decodes the formats that Pillow supports natively: PNG, WebP, AVIF, BMP and TIFF."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice
from math import prod
from typing import cast

import cv2
import imagecodecs
import numpy as np
from PIL import Image, ImageFile, ImageSequence

from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.media import srgb
from figleaf.media.containers import has_image_sequence
from figleaf.media.cost import check_cost, estimate_conversions
from figleaf.media.decoders import tiff
from figleaf.media.decoders.avif_repair import merge_association_boxes
from figleaf.media.decoders.heif_items import ItemIndex
from figleaf.media.decoders.metadata import Metadata, apply_metadata
from figleaf.media.decoders.png import normalize_png
from figleaf.media.frame import (
    MAX_ALTERNATIVES,
    TOO_MUCH_METADATA,
    TRUNCATED,
    UNMANAGED,
    UNREAD_ITEMS,
    Frame,
    GainMap,
    OpenedFile,
    Pixels,
    build_frame,
    downscale_image,
)
from figleaf.media.pixels import shrink_image

# Each format's plugin; its peak memory in bytes per pixel for a still and for an animation; and its
# CPU nanoseconds per pixel of a file that compresses well.
_FORMATS = {
    "PNG": ("PngImagePlugin", 5, 21, 22),
    "WEBP": ("WebPImagePlugin", 17, 21, 30),
    "AVIF": ("AvifImagePlugin", 17, 25, 40),
    "BMP": ("BmpImagePlugin", 5, 5, 22),
    "TIFF": ("TiffImagePlugin", 13, 13, 20),
}
_ARRAY_DECODERS = {"PNG": "spng_decode", "WEBP": "webp_decode", "TIFF": "tiff_decode"}
ALPHA_NANOSECONDS = 25  # per pixel, for premultiplying, and for the rendering without alpha
RUN_LENGTH_NANOSECONDS = 150  # per pixel of such a BMP, which Pillow decodes in Python
KEYED_BYTES_PER_PIXEL = 8  # 16-bit RGBA, for a PNG with a transparent colour

# Pillow does not expose the H.273 code points of an AVIF.
_CODE_POINTS = re.compile(rb"colrnclx\0(.)\0(.)", re.DOTALL)
_HEADER_BYTES = 2**16
_PNG_DEPTH_OFFSET = 24

MAX_DRAWING_COLOURS, SMALL_PALETTE_COLOURS = 7, 160
FINE_SIGMA, COARSE_SIGMA = 0.65, 1.15  # pixels, for a full palette and for a small one

UNREAD_SEQUENCE = Reason("unread_frames", "The file is an animation that was read as a still.")
UNREAD_TRANSPARENCY = Reason("unread_frames", "The PNG's transparent colour was not applied.")
MISSING_COLOURS = Reason("unread_frames", "The PNG uses colours that its palette lacks.")


def open_with_pillow(name: str, data: bytes, limits: Limits) -> OpenedFile:
    """Read the headers of `data`, which has the format `name`."""
    plugin_name, still, animated, _ = _FORMATS[name]
    plugin = import_module(f"PIL.{plugin_name}")  # otherwise Pillow imports all of its plugins
    if name == "AVIF":
        vars(plugin)["DEFAULT_MAX_THREADS"] = 1
    opener = {"PNG": _open_png, "TIFF": _open_tiff, "AVIF": _open_avif}.get(name)
    file = (
        opener(data, limits)
        if opener
        else _open_frames(_open_image(name, data), limits, [], data=data)
    )
    bytes_per_pixel = file.bytes_per_pixel + (animated if len(file.sizes) > 1 else still)
    return replace(file, bytes_per_pixel=bytes_per_pixel)


def _open_image(name: str, data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(data), formats=[name])


def _open_frames(
    image: Image.Image,
    limits: Limits,
    gaps: list[Reason],
    metadata: Metadata | None = None,
    data: bytes = b"",
) -> OpenedFile:
    """Return the frames of `image`, which all have its size. `data` is its file, or is empty."""
    sizes = [image.size] * min(getattr(image, "n_frames", 1), limits.max_frames + 1)
    metadata = metadata or _read_metadata(image)
    nanoseconds = _estimate_nanoseconds(image, sizes)
    nanoseconds += estimate_conversions(metadata.conversions, sizes)
    frames = _iter_frames(image, gaps, metadata)
    if data and len(sizes) == 1:
        frames = _iter_still(image, data, gaps, metadata)
    return OpenedFile(sizes, 0, frames, gaps, nanoseconds)


def _estimate_nanoseconds(image: Image.Image, sizes: Iterable[tuple[int, int]]) -> int:
    """Return the CPU time of frames that have `sizes`, and the format and mode of `image`."""
    per_pixel = _FORMATS[str(image.format)][3] + ALPHA_NANOSECONDS * image.has_transparency_data
    if image.format == "BMP" and image.info["compression"] in (1, 2):
        per_pixel += RUN_LENGTH_NANOSECONDS
    return per_pixel * sum(map(prod, sizes))


def _open_png(data: bytes, limits: Limits) -> OpenedFile:
    gaps: list[Reason] = []
    data, metadata = normalize_png(data, gaps)
    image = _open_image("PNG", data)
    file = _open_frames(image, limits, gaps, metadata, data)
    if data[_PNG_DEPTH_OFFSET] < 16 or "transparency" not in image.info:
        return file
    # Pillow does not match a transparent colour of 16 bits.
    if len(file.sizes) > 1:
        gaps.append(UNREAD_TRANSPARENCY)
        return file
    frames = _iter_keyed_still(image, data, gaps, metadata)
    return replace(file, frames=frames, bytes_per_pixel=KEYED_BYTES_PER_PIXEL)


def _open_tiff(data: bytes, limits: Limits) -> OpenedFile:
    tiff.reject_camera_raw(data)
    gaps: list[Reason] = []
    sizes: list[tuple[int, int]] = []
    nanoseconds = tile_bytes = 0
    pages = Image.open(tiff.MeteredFile(data), formats=["TIFF"])
    for size, work, buffer in islice(tiff.iter_page_costs(pages, gaps), limits.max_frames + 1):
        sizes.append(size)
        nanoseconds += work + _estimate_nanoseconds(pages, [size])
        tile_bytes = max(tile_bytes, buffer)
        limits.check_frames([size])
        check_cost(len(data), nanoseconds)  # reading the remaining directories takes time too
    is_plain = len(sizes) == 1 and tiff.is_plain_page(pages)
    frames = (
        _iter_still(pages, data, gaps, _read_metadata(pages))
        if is_plain
        else _iter_frames(_open_image("TIFF", data), gaps)
    )
    return OpenedFile(sizes, tile_bytes // max(map(prod, sizes)), frames, gaps, nanoseconds)


def _open_avif(data: bytes, limits: Limits) -> OpenedFile:
    data = merge_association_boxes(data)
    image, gaps = _open_image("AVIF", data), list[Reason]()
    codes = dict.fromkeys(_CODE_POINTS.findall(data, 0, _HEADER_BYTES))
    conversions = srgb.list_profile_conversions(image.info.get("icc_profile"))
    conversions += [srgb.from_codes(ord(a), ord(b)) for a, b in islice(codes, MAX_ALTERNATIVES)]
    metadata = Metadata(conversions or [None], [image.info.get("exif", b"")], _get_xmp(image))
    file = _open_frames(image, limits, gaps, metadata)
    if len(file.sizes) == 1 and has_image_sequence(data):
        gaps.append(UNREAD_SEQUENCE)
    if len(codes) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)

    items: dict[int, Image.Image] = {}
    try:
        index = ItemIndex(data)
        extras = index.find_extra_items()
        item_ids = [*extras.stills, *extras.thumbnails, *(each for each, _ in extras.gain_maps)]
        for item_id in item_ids[:MAX_ALTERNATIVES]:
            with suppress(OSError, ValueError):
                items[item_id] = _open_image("AVIF", index.build_file(item_id))
    except LookupError, struct.error:
        gaps.append(UNREAD_ITEMS)
        return file
    if not items.keys() >= {*item_ids}:
        gaps.append(UNREAD_ITEMS)
    sizes = [each.size for each in items.values()]
    limits.check_frames([image.size, *sizes])

    def iter_frames() -> Iterator[Frame]:
        first = next(file.frames)
        frames: dict[int, Frame] = {}
        for item_id, item in items.items():
            try:
                frames[item_id] = next(_iter_frames(item, gaps))
            except OSError, ValueError, RuntimeError, SyntaxError:
                gaps.append(UNREAD_ITEMS)
        # An animation's still, like a thumbnail, usually repeats the first frame.
        previews = [frames[each] for each in extras.stills + extras.thumbnails if each in frames]
        maps = [
            GainMap(frames[each], values) for each, values in extras.gain_maps if each in frames
        ]
        yield replace(first, thumbnails=[*first.thumbnails, *previews], gain_maps=maps)
        yield from file.frames

    extra_bytes = _FORMATS["AVIF"][1] * sum(map(prod, sizes)) // prod(image.size)
    nanoseconds = file.nanoseconds + _estimate_nanoseconds(image, sizes)
    return OpenedFile(file.sizes, extra_bytes, iter_frames(), gaps, nanoseconds)


def _iter_frames(
    image: Image.Image, gaps: list[Reason], metadata: Metadata | None = None
) -> Iterator[Frame]:
    """Yield the frames of `image`. An APNG's default image is first, and has no duration.

    Without `metadata`, each frame has what Pillow reports for it.
    """
    for index, page in enumerate(ImageSequence.Iterator(image)):
        if page.format == "PNG" and not index:
            file = cast(io.BytesIO, cast(ImageFile.ImageFile, page).fp)
            page = _load_available_pixels(page, file.getvalue(), gaps)
        page.load()  # rotates a TIFF, and sets the duration of a WebP or AVIF frame
        if page.mode == "P" and page.format == "PNG" and _has_index_past_palette(page):
            gaps.append(MISSING_COLOURS)
        profile, read = page.info.get("icc_profile"), partial(_read_pixels, page)
        frame = Frame(
            page.size,
            partial(read, profile=profile),
            duration_seconds=page.info.get("duration", 0) / 1000,
            read_opaque=partial(read, is_opaque=True),
        )
        frame = apply_metadata(frame, metadata or _read_metadata(page), index == 0, gaps)
        if page.mode == "CMYK" and profile:
            frame = replace(frame, variants={UNMANAGED: replace(frame, read=read)})
        yield frame
        if page is not image:
            return


def _has_index_past_palette(image: Image.Image) -> bool:
    """Return whether `image` uses an index past its palette, which viewers colour differently."""
    colour_count = len(image.getpalette() or ()) // 3
    return colour_count < 256 and any(image.histogram()[colour_count:])


def _iter_still(
    image: Image.Image, data: bytes, gaps: list[Reason], metadata: Metadata
) -> Iterator[Frame]:
    """Yield the only frame of `data`, in a fraction of Pillow's time if it is intact and RGB."""
    frame = None
    if image.mode in ("RGB", "RGBA"):
        with suppress(ValueError, RuntimeError, IndexError):  # Pillow decides what is damaged
            frame = (
                _map_bitmap(image, data) if image.format == "BMP" else _decode_still(image, data)
            )
    if frame:
        yield apply_metadata(frame, metadata, True, gaps)
    else:
        yield from _iter_frames(image, gaps, metadata)


def _decode_still(image: Image.Image, data: bytes) -> Frame:
    """Decode the PNG, WebP or TIFF `data` into an array, which Pillow would have to copy."""
    decode = getattr(imagecodecs, _ARRAY_DECODERS[str(image.format)])
    shape = image.height, image.width, len(image.mode)
    return build_frame(decode(data, out=np.empty(shape, np.uint8)))


def _map_bitmap(image: Image.Image, data: bytes) -> Frame | None:
    """Return a frame that reads the BMP `data` in place, if that has 24 bits a pixel."""
    codec, _, offset, arguments = cast(ImageFile.ImageFile, image).tile[0]
    if codec != "raw" or not isinstance(arguments, tuple) or arguments[0] != "BGR":
        return None
    _, row_bytes, direction = arguments
    rows = np.frombuffer(data, np.uint8, image.height * row_bytes, offset).reshape(-1, row_bytes)
    stored = rows[:, : 3 * image.width].reshape(image.height, -1, 3)

    def read_pixels(factor: int) -> Pixels:
        pixels = cv2.cvtColor(shrink_image(stored, factor), cv2.COLOR_BGR2RGB)
        return cast(Pixels, cv2.flip(pixels, 0) if direction < 0 else pixels)

    return Frame(image.size, read_pixels)


def _iter_keyed_still(
    image: Image.Image, data: bytes, gaps: list[Reason], metadata: Metadata
) -> Iterator[Frame]:
    """Yield the only frame of the 16-bit PNG `data`, which has a transparent colour."""
    try:
        samples = imagecodecs.png_decode(data)
    except ValueError, RuntimeError:
        gaps.append(UNREAD_TRANSPARENCY)
        yield from _iter_frames(image, gaps, metadata)
    else:
        samples >>= 8
        yield apply_metadata(build_frame(samples.astype(np.uint8)), metadata, True, gaps)


def _load_available_pixels(image: Image.Image, data: bytes, gaps: list[Reason]) -> Image.Image:
    """Load and return `image`, or if its file `data` is truncated, what a browser shows of it."""
    try:
        image.load()
    except OSError as error:
        if "memory" in str(error):
            raise
        gaps.append(TRUNCATED)
        image = _open_image(str(image.format), data)
        ImageFile.LOAD_TRUNCATED_IMAGES = True
        try:
            image.load()
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
    return image


def _read_metadata(image: Image.Image) -> Metadata:
    conversions = srgb.list_profile_conversions(image.info.get("icc_profile")) or [None]
    exif = image.info.get("exif", b"")
    # Browsers ignore the orientation of a WebP.
    return Metadata(conversions, [exif, b""] if image.format == "WEBP" else [exif], _get_xmp(image))


def _get_xmp(image: Image.Image) -> bytes:
    xmp = image.info.get("xmp")
    return xmp if isinstance(xmp, bytes) else str(xmp or "").encode()  # a TIFF tag has any type


def _read_pixels(
    image: Image.Image, factor: int, profile: bytes | None = None, is_opaque: bool = False
) -> Pixels:
    pixels = downscale_image(image, factor, profile, is_opaque)
    return smooth_dithering(pixels, image, factor) if image.mode in ("P", "PA") else pixels


def smooth_dithering(pixels: Pixels, source: Image.Image, factor: int) -> Pixels:
    """Blur `pixels`, which is downscaled by `factor` from an image with the colours of `source`.

    A palette turns smooth skin into banding or dithering, which the models mistake for fur.
    """
    colours = source.getcolors(SMALL_PALETTE_COLOURS)
    if colours and len(colours) <= MAX_DRAWING_COLOURS:  # a blur would add shading
        return pixels
    sigma = (COARSE_SIGMA if colours else FINE_SIGMA) / factor**0.5
    return cast(Pixels, cv2.GaussianBlur(pixels, (0, 0), sigma))
