"""A small file that is costly to decode is rejected before any pixel is decoded."""

import io
import os
import struct
from functools import partial

import numpy as np
import pytest
import tifffile
from PIL import Image

from benchmarks.costly import build_layered_jxl
from benchmarks.wrappers import encode_image
from figleaf.core.errors import ModerationError
from figleaf.media import cost
from figleaf.media.decoders import jxl, tiff
from figleaf.runtime.cpu_limit import call_with_limit
from tests.media.builders import build_chunk, join_png
from tests.media.images import create_texture, decode_file, get_rejection
from tests.media.test_damage import encode_sample, patch_bytes


def build_tiff(tags, page_count=1):
    """Return a TIFF whose pages all have `tags`, each a number or a count and an offset."""
    fields = {code: x if isinstance(x, tuple) else (1, x) for code, x in sorted(tags.items())}
    entries = b"".join(struct.pack("<HHLL", code, 4, *field) for code, field in fields.items())
    file = b"II*\0" + struct.pack("<L", 2**16) + bytes(2**16 - 8)
    for index in range(1, page_count + 1):
        following = len(file) + len(entries) + 6 if index < page_count else 0
        file += struct.pack("<H", len(tags)) + entries + struct.pack("<L", following)
    return file


def build_costly_files():
    page = {256: 16, 257: 16, 258: 8, 259: 8, 262: 1}
    header = build_chunk(b"IHDR", struct.pack(">2I5B", 15_000, 15_000, 1, 0, 0, 0, 0))
    frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x4c\x01\0"
    size = struct.pack(">2H", 12_000, 12_000)
    return {
        "canvas": join_png([header, build_chunk(b"IDAT", b"x")]),
        "frames": b"GIF89a" + struct.pack("<2H3B", 700, 700, 0, 0, 0) + frame * 2000,
        "scans": patch_bytes(encode_sample("JPEG, progressive"), b"\xff\xc2", 5, size),
        "tiles": build_tiff(page | {322: 8000, 323: 8000, 324: 8, 325: 99}, 100),
    }


@pytest.mark.parametrize("name", build_costly_files())
def test_costly_file_is_rejected(name):
    assert get_rejection(build_costly_files()[name]).code == "too_much_work"


def test_shared_costly_files_are_rejected(data):
    codes = {get_rejection(path.read_bytes()).code for path in data.glob("odd/costly/*")}
    assert codes == {"too_much_work", "too_many_frames"}


def test_reading_the_same_bytes_many_times_is_rejected():
    file = tiff.MeteredFile(bytes(500_000))
    with pytest.raises(ModerationError, match="more CPU time"):
        for _ in range(100):
            file.seek(0)
            file.read()


def test_larger_file_has_a_larger_budget():
    cost.check_cost(2_000_000, 4 * cost.MAX_NANOSECONDS, 4 * cost.MAX_MEMORY_BYTES)
    with pytest.raises(ModerationError, match="more memory"):
        cost.check_cost(999_999, 0, cost.MAX_MEMORY_BYTES + 1)


def test_blank_scan_of_a_page_is_accepted():
    assert decode_file(encode_image(Image.new("1", (4960, 7016), 1), "PNG")).views


def test_hidden_frames_of_a_jpeg_xl_get_no_time_for_its_pixels(monkeypatch):
    monkeypatch.setattr(jxl, "MIN_SECONDS", 0.05)
    monkeypatch.setattr(jxl, "BYTE_SECONDS", 0)
    monkeypatch.setattr(jxl, "PIXEL_SECONDS", 1)
    monkeypatch.setattr(cost, "MAX_NANOSECONDS", 10**12)
    assert get_rejection(build_layered_jxl(1024, 300, is_hidden=True)).code == "too_much_work"
    assert len(decode_file(build_layered_jxl(256, 2, is_hidden=True)).views) == 1  # in a new child


def test_layers_of_a_jpeg_xl_are_counted_before_decoding(monkeypatch):
    monkeypatch.setattr(jxl, "call_with_limit", None)
    assert get_rejection(build_layered_jxl(2048, 40)).code == "too_much_work"


def test_jpeg_xl_with_a_few_layers_is_accepted():
    assert len(decode_file(build_layered_jxl(256, 3)).views) == 1


def test_error_in_the_child_is_raised_in_the_parent():
    child_id = call_with_limit(os.getpid, 5)
    with pytest.raises(RuntimeError, match="division by zero"):
        call_with_limit(partial(divmod, 1, 0), 5)
    assert call_with_limit(os.getpid, 5) == child_id != os.getpid()


def test_raw_file_with_a_preview_page_is_named():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:  # the layout of a NEF
        writer.write(np.asarray(create_texture(size=(160, 120))), subifds=1, subfiletype=1)
        writer.write(np.zeros((64, 64), np.uint16), photometric="cfa")
    assert "camera raw" in get_rejection(file.getvalue()).detail


def test_raw_file_without_a_first_page_is_named():
    file = build_tiff({254: 1, 259: 6, 271: 0, 330: 8})  # the layout of an ARW
    assert "camera raw" in get_rejection(file).detail
