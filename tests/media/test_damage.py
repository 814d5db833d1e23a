"""A damaged or oversized file gets a verdict, and a partly analyzed file is never allowed."""

import struct
import subprocess
import sys
import zlib
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.formats import SAVERS
from figleaf.core.limits import Limits
from tests.media.images import (
    create_texture,
    decode_file,
    encode_animation,
    get_decision,
    get_rejection,
    measure_distance,
)

FRAMES = [create_texture(seed, (96, 64)) for seed in range(3)]
ANIMATED = ("GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO")
KINDS = [*SAVERS, *(f"{format}, animated" for format in ANIMATED)]


@cache
def encode_sample(kind):
    return (
        SAVERS[kind](FRAMES[0]) if kind in SAVERS else encode_animation(FRAMES, kind.split(",")[0])
    )


def has_all_views(file, original):
    views, expected = decode_file(file).views, decode_file(original).views
    return all(any(measure_distance(v.pixels, w.pixels) < 1 for v in views) for w in expected)


@pytest.mark.parametrize("kind", KINDS)
@given(fraction=st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_flagged_or_rejected_unless_no_pixels_are_lost(kind, fraction):
    file = encode_sample(kind)[: int(fraction * len(encode_sample(kind)))]
    codes = {reason.code for reason in get_decision(file).reasons}
    causes = {"truncated", "damaged", "unread_frames", "empty", "unsupported_format"}
    assert codes & causes or has_all_views(file, encode_sample(kind))


@pytest.mark.parametrize("kind", KINDS)
@given(st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), max_size=6))
def test_corrupted_file_is_not_reported_as_a_model_failure(kind, changes):
    file = bytearray(encode_sample(kind))
    for position, byte in changes:
        file[int(position**3 * len(file))] = byte  # mostly in the headers
    assert "model_failed" not in {reason.code for reason in get_decision(bytes(file)).reasons}


@pytest.mark.parametrize("kind", ["JPEG", "JPEG, progressive", "JPEG, CMYK"])
@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
@pytest.mark.parametrize("padding", [b"", b"\0\0"])
def test_partial_jpeg_is_analyzed_and_not_allowed(kind, ending, padding):
    file = encode_sample(kind).replace(b"\xff\xdb", padding + b"\xff\xdb", 1)
    decision = get_decision(file[: len(file) * 3 // 4] + ending)
    assert decision.outcome == "review"
    assert "truncated" in [reason.code for reason in decision.reasons]


def build_png_header(width, height):
    def build_chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + zlib.crc32(kind + body).to_bytes(4)

    header = build_chunk(b"IHDR", struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + build_chunk(b"IDAT", zlib.compress(bytes(999)))


def patch_bytes(file, marker, offset, new):
    index = file.index(marker) + offset
    return file[:index] + new + file[index + len(new) :]


def build_oversized_files():
    """Return small files whose headers declare gigabytes of pixels, by file name."""
    gif = encode_animation([Image.new("P", (8, 8), (n, 0, 0)) for n in range(200)])
    return {
        "a.png": build_png_header(40_000, 40_000),
        "thin.png": build_png_header(1, 200_000_000),
        "a.jpg": patch_bytes(
            encode_sample("JPEG"), b"\xff\xc0", 5, struct.pack(">2H", 60_000, 60_000)
        ),
        "a.gif": patch_bytes(encode_sample("GIF"), b"GIF", 6, struct.pack("<2H", 60_000, 60_000)),
        "long.gif": patch_bytes(gif, b"GIF", 6, struct.pack("<2H", 10_000, 10_000)),
        "a.bmp": patch_bytes(encode_sample("BMP"), b"BM", 18, struct.pack("<2I", 40_000, 40_000)),
        "a.webp": patch_bytes(
            encode_sample("WEBP"), b"\x9d\x01\x2a", 3, struct.pack("<2H", 16_383, 16_383)
        ),
        "long.webp": patch_bytes(
            encode_sample("WEBP, animated"), b"VP8X", 12, (30_000).to_bytes(3, "little") * 2
        ),
        "a.avif": patch_bytes(
            encode_sample("AVIF"), b"ispe", 8, struct.pack(">2I", 16_300, 16_300)
        ),
        "a.heic": patch_bytes(
            encode_sample("HEIC"), b"ispe", 8, struct.pack(">2I", 20_000, 20_000)
        ),
        "a.jxl": b"\xff\x0a" + (0b11 << 1 | 39_999 << 3 | 1 << 33).to_bytes(16, "little"),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_oversized_files_are_rejected_within_1_gib_of_memory(tmp_path):
    for name, file in build_oversized_files().items():
        (tmp_path / name).write_bytes(file)
    command = ["sh", "-c", 'ulimit -v 1048576 && exec "$@"', "-", sys.executable, "-c"]
    code = "from figleaf.cli.main import main; main()"
    result = subprocess.run(
        [*command, code, "scan", "-j1", tmp_path], capture_output=True, text=True
    )
    rows = result.stdout.splitlines()[1:]
    assert len(rows) == len(build_oversized_files()), result.stderr
    assert [row for row in rows if "the limit is" not in row and "a.jxl" not in row] == []
    assert "JXL file is damaged" in result.stdout  # it has a size, but no frame header


@pytest.mark.parametrize("kind", KINDS)
def test_each_limit_is_enforced_for_each_format(kind):
    file, pixels = encode_sample(kind), 96 * 64
    assert get_rejection(file, max_bytes=len(file) - 1).code == "too_large"
    assert get_rejection(file, max_pixels=pixels - 1).code == "too_many_pixels"
    if kind not in SAVERS:
        assert get_rejection(file, max_frames=2).code == "too_many_frames"
        assert get_rejection(file, max_total_pixels=3 * pixels - 1).code == "too_much_work"


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_image_below_the_pixel_limit_is_decoded(kind):
    assert not decode_file(encode_sample(kind), Limits(max_pixels=2 * 96 * 64)).gaps


def test_jpeg_with_too_many_scans_is_rejected():
    file = encode_sample("JPEG, progressive")
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    assert (
        get_rejection(file[:-2] + last_scan * 500, max_total_pixels=10**5).code == "too_much_work"
    )


@pytest.mark.parametrize("defect", ["an entry too few", "an image of another format"])
def test_jpeg_with_an_invalid_mpf_index_has_a_gap(defect):
    file = bytearray(encode_sample("MPO, animated"))
    if defect == "an entry too few":
        file[file.index(struct.pack("<HHLL", 0xB001, 4, 1, 3)) + 8] = 4
    else:
        file[file.index(struct.pack("<L", 0x030000), file.index(b"MPF\0") + 40) + 16 + 3] = 1
    assert [gap.code for gap in decode_file(bytes(file)).gaps] == ["unread_frames"]
