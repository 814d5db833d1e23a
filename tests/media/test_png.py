"""A PNG whose transparency or palette alone draws an image is rendered as in a browser."""

import base64
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.media.decoders.pillow import MISSING_COLOURS, UNREAD_TRANSPARENCY, open_with_pillow
from figleaf.media.decoders.png import normalize_png
from figleaf.media.frame import LIGHT
from tests.media.builders import build_chunk, join_png
from tests.media.images import create_texture, decode_file, encode_animation

GREY, RGB, PALETTE = 0, 2, 3
BLACK_PALETTE = b"PLTE", bytes(6)
READ_PIXELS = """async src => {
  const image = Object.assign(new Image(), {src});
  await image.decode();
  const context = new OffscreenCanvas(2, 1).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, 2, 1);
  context.drawImage(image, 0, 0);
  return [...context.getImageData(0, 0, 2, 1).data].filter((_, index) => index % 4 < 3);
}"""
# The bit depth, the colour type, a row of two pixels, and chunks that make only one transparent.
CASES = {
    "16-bit grey": (16, GREY, b"\1\5\1\6", [(b"tRNS", b"\1\5")]),
    "16-bit RGB": (16, RGB, b"\1\5" * 5 + b"\1\6", [(b"tRNS", b"\1\5" * 3)]),
    "long grey key": (8, GREY, b"\5\6", [(b"tRNS", b"\0\5\0")]),
    "long RGB key": (8, RGB, b"\5" * 5 + b"\6", [(b"tRNS", b"\0\5" * 4)]),
    "key with a high byte": (4, GREY, b"\x12", [(b"tRNS", b"\1\1")]),
    "key after a short one": (8, GREY, b"\5\6", [(b"tRNS", b"\0"), (b"tRNS", b"\0\5")]),
    "before the palette": (
        8,
        PALETTE,
        b"\0\1",
        [(b"tRNS", b"\xff"), BLACK_PALETTE, (b"tRNS", b"\0")],
    ),
}


def build_png(bit_depth, colour_type, row, chunks, frame_count=1):
    header = struct.pack(">2L5B", 2, 1, bit_depth, colour_type, 0, 0, 0)
    pixels = zlib.compress(b"\0" + row)
    control = b"fcTL", struct.pack(">5L2H2B", 0, 2, 1, 0, 0, 1, 1, 0, 0)
    frames = [control, (b"fdAT", bytes(4) + pixels)] * (frame_count - 1)
    chunks = [(b"IHDR", header), *chunks, (b"IDAT", pixels), *frames, (b"IEND", b"")]
    return join_png(build_chunk(*chunk) for chunk in chunks)


def test_transparency_equals_that_of_chromium(page):
    for name, fields in CASES.items():
        file = build_png(*fields)
        url = "data:image/png;base64," + base64.b64encode(file).decode()
        expected = page.evaluate(READ_PIXELS, url)
        assert expected[0] == 255 > expected[3], name
        opened = open_with_pillow("PNG", file, DEFAULT_LIMITS)
        frame = next(opened.frames)
        assert np.ravel(frame.render(frame.read(1), LIGHT)).tolist() == expected, name
        assert not opened.gaps, name


def test_animation_with_a_16_bit_transparent_colour_has_a_gap():
    file = build_png(*CASES["16-bit grey"], frame_count=2)
    assert decode_file(file).gaps == (UNREAD_TRANSPARENCY,)


@pytest.mark.parametrize(("row", "expected"), [(b"\0\1", ()), (b"\0\2", (MISSING_COLOURS,))])
def test_index_past_the_palette_is_a_gap(row, expected):
    assert decode_file(build_png(8, PALETTE, row, [BLACK_PALETTE])).gaps == expected


def test_normalizing_copies_the_pixel_data_once():
    data = encode_animation([create_texture(seed, (160, 120)) for seed in range(4)], "PNG")
    tracemalloc.start()
    try:
        normalize_png(data, [])
        assert tracemalloc.get_traced_memory()[1] < 1.5 * len(data)
    finally:
        tracemalloc.stop()
