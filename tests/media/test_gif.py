"""A GIF's frames are composited as in a browser, at the cost of what they change."""

import base64
import io
from itertools import batched
from random import Random

import numpy as np
import pytest
from PIL import Image

from benchmarks.costly import build_gif, build_screen_recording, pack_bits
from benchmarks.wrappers import encode_image
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.media.decoders import gif
from figleaf.media.frame import TRUNCATED
from tests.media.images import create_texture, decode_file, find_view

READ_FRAMES = """async text => {
  const data = Uint8Array.from(atob(text), character => character.charCodeAt(0));
  const decoder = new ImageDecoder({data, type: "image/gif"}), frames = [];
  await decoder.tracks.ready;
  for (let frameIndex = 0; frameIndex < decoder.tracks.selectedTrack.frameCount; frameIndex++) {
    const {image} = await decoder.decode({frameIndex});
    const context = new OffscreenCanvas(16, 12).getContext("2d");
    context.drawImage(image, 0, 0);
    frames.push([...context.getImageData(0, 0, 16, 12).data]);
  }
  return frames;
}"""


def build_random_gif(random):
    patches = []
    for index in range(6):
        size = random.randint(1, 9), random.randint(1, 9)
        image = Image.frombytes("P", size, bytes(random.choices(range(4), k=size[0] * size[1])))
        image.putpalette(random.randbytes(12))
        options = {"transparency": 1} if random.random() < 0.5 else {}
        position = random.randrange(12 if index else 7), random.randrange(9 if index else 3)
        position = (40, 2) if index and random.random() < 0.15 else position
        patches.append((image, position, options | {"disposal": random.randrange(8)}))
    return build_gif((16, 12), patches)


def test_frames_equal_those_of_chromium(page, monkeypatch):
    monkeypatch.setattr(gif, "smooth_dithering", lambda pixels, *_: pixels)
    page.route("**", lambda route: route.fulfill(body="", content_type="text/html"))
    page.goto("http://localhost/")  # `ImageDecoder` needs a secure context
    for seed in range(20):
        file = build_random_gif(Random(seed))
        expected = page.evaluate(READ_FRAMES, base64.b64encode(file).decode())
        frames = [frame.read(1) for frame in gif.open_gif(file, DEFAULT_LIMITS).frames]
        assert [
            np.asarray(Image.fromarray(x).convert("RGBA")).ravel().tolist() for x in frames[:6]
        ] == expected, seed


@pytest.mark.parametrize("is_interlaced", [False, True])
def test_image_that_small_frames_assemble_has_a_view(is_interlaced):
    photo = create_texture().quantize()
    corners = [(x, y) for y in range(0, 240, 80) for x in range(0, 320, 80)]
    options = {"interlace": is_interlaced}
    patches = [(photo.crop((x, y, x + 80, y + 80)), (x, y), options) for x, y in corners]
    assert find_view(build_gif(photo.size, patches), photo.convert("RGB"))


def read_first_frame(file):
    opened = gif.open_gif(file, DEFAULT_LIMITS)
    return next(opened.frames).read(1), opened.gaps


def build_gif_of_codes(width, index_bits, codes):
    """Return a grey GIF of one row, from the values and bit counts in `codes`."""
    data, size = pack_bits(*codes), width.to_bytes(2, "little") + b"\1\0"
    blocks = [bytes([len(x)]) + bytes(x) for x in batched(data, 255, strict=False)]
    header = b"GIF89a" + size + bytes(3) + b"," + bytes(4) + size + bytes([0, index_bits])
    return b"".join([header, *blocks, b"\0;"])


@pytest.mark.parametrize("colour_count", [1, 2, 5, 256])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (333, 201)])
def test_pixels_equal_those_of_pillow(monkeypatch, colour_count, size):
    monkeypatch.setattr(gif, "smooth_dithering", lambda pixels, *_: pixels)
    file = encode_image(create_texture().resize(size).quantize(colour_count), "GIF")
    pixels, gaps = read_first_frame(file)
    assert not gaps and np.array_equal(pixels, Image.open(io.BytesIO(file)).convert("RGB"))


def test_full_table_of_short_indices_stays_in_use_without_a_clear_code(monkeypatch):
    monkeypatch.setattr(gif, "smooth_dithering", lambda pixels, *_: pixels)
    values = [*Random(0).choices(range(4), k=4200), 4095, 6]
    codes = [(4, 3), *((x, min((5 + n).bit_length(), 12)) for n, x in enumerate(values))]
    pixels, gaps = read_first_frame(build_gif_of_codes(4204, 2, codes))
    assert not gaps and pixels[0, :, 0].tolist() == values[:4200] + values[4089:4091] + values[:2]


@pytest.mark.parametrize(
    ("index_bits", "codes"),
    [(2, [(6, 3)] * 9), (2, [(1, 3), (7, 3)] * 9), (2, [(1, 3), (5, 3)] * 9), (200, [(1, 80)])],
)
def test_undefined_code_or_early_end_is_a_gap(index_bits, codes):
    assert read_first_frame(build_gif_of_codes(4, index_bits, codes))[1] == [TRUNCATED]


def test_full_hd_screen_recording_is_accepted():
    file = build_screen_recording(200)
    assert len(file) < 1_000_000
    assert not decode_file(file).gaps
