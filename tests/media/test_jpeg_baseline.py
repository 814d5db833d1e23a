"""Figleaf's reduced decode of a JPEG equals libjpeg's, and damage is left to libjpeg."""

from random import Random

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.media.decoders import jpeg, jpeg_kernels
from figleaf.media.pixels import shrink_image
from tests.media.images import create_texture

PHOTO = create_texture(size=(333, 251))
NOISE = Image.fromarray(np.random.default_rng(0).integers(64, 192, (251, 333, 3), np.uint8))

each_kernel_path = pytest.mark.parametrize("factor", [4, 16])


@pytest.fixture(autouse=True)
def accept_small_files(monkeypatch):
    monkeypatch.setattr(jpeg, "MIN_BASELINE_BYTES", 0)


def decode_baseline(file, factor):
    return jpeg._decode_baseline(file, jpeg.read_header(file), factor)


def decode_with_libjpeg(file, factor):
    scale = min(factor, jpeg.MAX_FACTOR)
    pixels = jpeg._decode_leniently(file, jpeg.read_header(file), scale)
    return shrink_image(pixels, factor // scale)


@pytest.mark.parametrize("factor", [4, 8, 16, 32])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0, "quality": 100},
        {"subsampling": 1, "quality": 5},
        {"subsampling": 2, "optimize": True},
        {"restart_marker_blocks": 7},
        {"restart_marker_rows": 1, "qtables": [[255] * 64] * 2},
    ],
)
def test_pixels_equal_the_scaled_decode(factor, mode, options):
    file = encode_image(PHOTO.convert(mode), **options) + b"\xff\0trailer"
    # For 4:2:2, libjpeg interpolates chroma from half the width that it returns.
    tolerance = 4 if options.get("subsampling") == 1 and mode == "RGB" else 1
    difference = cv2.absdiff(decode_baseline(file, factor), decode_with_libjpeg(file, factor))
    assert difference.mean() < tolerance


@pytest.mark.parametrize("quality", [30, 90, 100])
@pytest.mark.parametrize("optimize", [False, True])
def test_every_coefficient_counts_at_half_the_size(quality, optimize, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.MAXBLOCK", 2**20)  # `optimize` needs the whole file to fit
    file = encode_image(NOISE, subsampling=0, quality=quality, optimize=optimize)
    assert cv2.absdiff(decode_baseline(file, 2), decode_with_libjpeg(file, 2)).max() <= 3


def test_photos_equal_the_scaled_decode(data):
    files = [path.read_bytes() for path in sorted((data / "photos/everyday").iterdir())[::8]]
    pairs = [(decode_baseline(x, 2), decode_with_libjpeg(x, 2)) for x in files]
    errors = [cv2.absdiff(*pair).max() for pair in pairs if pair[0] is not None]
    assert len(errors) > 0.9 * len(files)
    assert max(errors) <= 3


@each_kernel_path
@pytest.mark.parametrize("options", [{"progressive": True}, {"keep_rgb": True}])
def test_other_encodings_are_left_to_libjpeg(options, factor):
    assert decode_baseline(encode_image(PHOTO, **options), factor) is None


def test_coarser_chroma_than_requested_is_left_to_libjpeg():
    assert decode_baseline(encode_image(PHOTO, subsampling=2), 2) is None


def test_planes_past_the_memory_limit_are_left_to_libjpeg(monkeypatch):
    monkeypatch.setattr("figleaf.media.decoders.jpeg_baseline.MAX_PLANE_BYTES", 2**15)
    file = encode_image(PHOTO)
    assert decode_baseline(file, 4) is None
    assert decode_baseline(file, 16) is not None


@each_kernel_path
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_truncated_file_is_left_to_libjpeg(ending, factor):
    assert decode_baseline(encode_image(PHOTO)[:-40] + ending, factor) is None


@each_kernel_path
def test_invalid_unused_dc_symbol_is_left_to_libjpeg(factor):
    symbols = bytes(range(12))
    file = encode_image(PHOTO).replace(symbols, symbols[:-1] + b"\xe1", 1)
    assert decode_baseline(file, factor) is None


@each_kernel_path
def test_missing_quantization_table_is_left_to_libjpeg(factor):
    assert decode_baseline(encode_image(PHOTO).replace(b"\xff\xdb", b"\xff\xfe"), factor) is None


@pytest.mark.parametrize(("factor", "index"), [(16, 0), (4, 0), (4, 1)])
def test_coefficient_that_overflows_is_left_to_libjpeg(factor, index):
    """Libjpeg wraps 255 × 257 around, so a browser shows detail where clamping gives white."""
    file = encode_image(PHOTO.convert("L"), qtables=[[1] * 64])
    assert decode_baseline(file, factor) is not None
    offset = file.index(b"\xff\xdb") + 5 + index
    assert decode_baseline(file[:offset] + b"\xff" + file[offset + 1 :], factor) is None


@pytest.mark.parametrize(
    ("counts", "is_valid"),
    [
        ({1: 1, 2: 1, 3: 1, 4: 1, 5: 1, 16: 200}, True),
        ({1: 2}, False),  # a code of only ones
        ({1: 3}, False),  # more codes than the length has
        ({1: 1, 16: 1}, False),  # a long code before the table's section for those
    ],
)
def test_huffman_codes_must_fit_the_table(counts, is_valid):
    definition = bytes(counts.get(x, 0) for x in range(1, 17)) + bytes(sum(counts.values()))
    table = np.zeros(jpeg_kernels.SYMBOL_COUNT, jpeg_kernels.SYMBOL)
    assert jpeg_kernels.fill_symbols(np.frombuffer(definition, np.uint8), table) == is_valid


@pytest.mark.parametrize("factor", [2, 8])
@pytest.mark.parametrize("restart_rows", [0, 2])
def test_corrupt_file_is_decoded_as_libjpeg_does_or_not_at_all(restart_rows, factor):
    original = encode_image(PHOTO, subsampling=0, restart_marker_rows=restart_rows)
    random, decoded_count = Random(0), 0
    for _ in range(200):
        file = bytearray(original)
        file[2 + int(random.random() ** 3 * (len(file) - 2))] = random.randrange(256)
        try:
            header = jpeg.read_header(file := bytes(file))
        except SyntaxError:
            continue
        if header.size == PHOTO.size and (pixels := decode_baseline(file, factor)) is not None:
            decoded_count += 1
            assert np.median(cv2.absdiff(pixels, decode_with_libjpeg(file, factor))) <= 1
    assert decoded_count > 20
