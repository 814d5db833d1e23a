"""No change to ancillary data hides a flagged photo, or makes a displayable one an error."""

import base64
import struct
import zlib
from random import Random

import pytest
from PIL import Image

from benchmarks.formats import SAVERS
from benchmarks.wrappers import encode_image
from tests.media.builders import (
    build_chunk,
    build_exif,
    build_profile,
    build_segment,
    build_xmp,
    join_png,
    split_png,
)
from tests.media.images import create_texture, decode_file, encode_animation, get_decision

PHOTO = create_texture(size=(160, 120))
PROFILES = [build_profile(gamma) for gamma in (0.001, 1, 2.2, 200)]
EXIF_BLOCKS = [build_exif(PHOTO.resize((40, 30)), orientation) for orientation in (1, 3, 6)]
PNG_CHUNKS = [
    *(build_chunk(b"iCCP", b"name\0\0" + zlib.compress(each)) for each in PROFILES),
    *(build_chunk(b"gAMA", gamma.to_bytes(4)) for gamma in (0, 1, 100_000, 2**31)),
    *(build_chunk(b"cICP", bytes([*codes, 0, 1])) for codes in ((1, 13), (9, 16), (12, 8))),
    *(build_chunk(b"eXIf", each[6:]) for each in EXIF_BLOCKS),
    build_chunk(b"cHRM", struct.pack(">8L", 31270, 32900, 15000, 6000, 30000, 60000, 64000, 33000)),
    build_chunk(b"cHRM", bytes(32)),
    build_chunk(b"sRGB", b"\0"),
    build_chunk(b"tRNS", bytes(6)),
    build_chunk(b"acTL", struct.pack(">2L", 2, 0)),
    build_chunk(b"fcTL", struct.pack(">5L2H2B", 0, 8, 8, 0, 0, 1, 1, 0, 0)),
    build_chunk(b"pHYs", b""),
    build_chunk(b"zTXt", b"key\0\0" + zlib.compress(bytes(2**22))),
]
JPEG_SEGMENTS = [
    *(build_segment(0xE2, b"ICC_PROFILE\0\1\1" + each) for each in PROFILES),
    *(build_segment(0xE1, each) for each in EXIF_BLOCKS),
    build_segment(0xE0, b"JFIF\0"),
    build_segment(0xE0, b"JFIF\0\x09\x01\0\0\1\0\1\0\0"),
    build_segment(0xE2, b"ICC_PROFILE\0"),
    build_segment(0xE2, b"MPF\0MM\0*\0\0\0\x08\0\0"),
    build_segment(0xED, b"Photoshop 3.0\x008BIM\x04\x0c\0"),
    build_segment(0xEE, b"Adobe"),
    build_segment(0xFE, b"\xff\xd9\xff\xda"),
    build_xmp(Version="1.0"),
]
GIF_BLOCKS = [
    b"!\xfe\x03abc\0",
    b"!\xff\x0bNETSCAPE2.0\x03\x01\0\0\0",
    b"!\xff\x01x\0",
    b"!\xf9\x04\x08\x01\0\0\0",
    b"!\x01\0",
]
WEBP_CHUNKS = [
    kind + struct.pack("<L", len(body) + len(body) % 2) + body + bytes(len(body) % 2)
    for kind, bodies in ((b"ICCP", PROFILES), (b"EXIF", EXIF_BLOCKS), (b"XMP ", [b"<x>"]))
    for body in bodies
]


def insert_parts(parts, candidates, header_bytes, random):
    """Return `parts` with `candidates` inserted: repeated, in any order, and some corrupt."""
    parts = list(parts)
    for part in random.choices(random.sample(candidates, 3), k=random.randint(1, 5)):
        if random.random() < 0.4 and len(part) > header_bytes + 1:
            index = header_bytes + int(random.random() ** 3 * (len(part) - header_bytes - 1))
            part = part[:index] + random.randbytes(1) + part[index + 1 :]
        parts.insert(random.randint(0, len(parts)), part)
    return b"".join(parts)


def mutate_png(image, random):
    header, *chunks, end = split_png(encode_image(image, "PNG", compress_level=1))
    chunks = insert_parts(chunks, PNG_CHUNKS, 8, random)
    if random.random() < 0.5:  # a corrupt chunk with a valid checksum
        chunks = b"".join(build_chunk(x[4:8], x[8:-4]) for x in split_png(join_png([chunks])))
    return join_png([header, chunks, end])


def mutate_jpeg(image, random):
    file = encode_image(image, quality=90, progressive=random.random() < 0.5)
    tables, scan = file.index(b"\xff\xdb"), file.index(b"\xff\xda")
    header = insert_parts([file[2:tables], file[tables:scan]], JPEG_SEGMENTS, 4, random)
    return file[:2] + header + file[scan:]


def mutate_gif(image, random):
    file = encode_image(image, "GIF")
    start = 13 + (3 << (file[10] & 7) + 1)
    return file[:start] + insert_parts([file[start:-1]], GIF_BLOCKS, 3, random) + b";"


def mutate_webp(image, random):
    size = b"".join((side - 1).to_bytes(3, "little") for side in image.size)
    chunks = insert_parts([SAVERS["WEBP"](image)[12:]], WEBP_CHUNKS, 8, random)
    body = b"WEBPVP8X\x0a\0\0\0" + bytes([random.choice([0, 0x20, 0x2C]), 0, 0, 0]) + size + chunks
    return b"RIFF" + struct.pack("<L", len(body)) + body


MUTATORS = mutate_png, mutate_jpeg, mutate_gif, mutate_webp
SEEDS = range(40)


def is_displayed(page, file):
    script = "src => Object.assign(new Image(), {src}).decode().then(() => true, () => false)"
    return page.evaluate(script, "data:image/png;base64," + base64.b64encode(file).decode())


@pytest.mark.parametrize("mutate", MUTATORS)
def test_flagged_photo_is_never_allowed(mutate, data):
    photo = Image.open(data / "odd/hidden/flat-profile.jpg").copy()
    photo.info.clear()
    outcomes = {seed: get_decision(mutate(photo, Random(seed))).outcome for seed in SEEDS}
    assert [seed for seed, outcome in outcomes.items() if outcome == "allow"] == []
    assert "review" in outcomes.values()


@pytest.mark.parametrize("mutate", MUTATORS)
def test_file_that_chromium_displays_is_no_error(mutate, page):
    files = {seed: mutate(PHOTO, Random(seed)) for seed in SEEDS}
    assert any(is_displayed(page, file) for file in files.values())
    errors = [seed for seed, file in files.items() if get_decision(file).outcome == "error"]
    assert [seed for seed in errors if is_displayed(page, files[seed])] == []


def test_shared_ordinary_files_are_allowed(data):
    paths = list(data.glob("odd/ordinary/*"))
    assert {get_decision(path.read_bytes()).outcome for path in paths} == {"allow"}


@pytest.mark.parametrize("name", ["JPEG", "JPEG, progressive", "JPEG, CMYK"])
@pytest.mark.parametrize("trailer", [b"", bytes(64), b"\0\0\0\x18ftyp" + Random(0).randbytes(9999)])
def test_jpeg_without_an_end_marker_is_complete(name, trailer):
    file = SAVERS[name](PHOTO)
    stream = decode_file(file[:-2] + trailer)
    assert not stream.gaps
    assert (stream.views[0].pixels == decode_file(file).views[0].pixels).all()


def test_progressive_jpeg_without_its_last_scan_is_truncated():
    file = SAVERS["JPEG, progressive"](PHOTO)
    assert [gap.code for gap in decode_file(file[: file.rindex(b"\xff\xda")]).gaps] == ["truncated"]


@pytest.mark.parametrize("frame_count", [1, 2])
@pytest.mark.parametrize("fraction", [0.3, 0.97])
@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_truncated_png_or_gif_is_reviewed(format, fraction, frame_count):
    file = encode_animation([create_texture(seed) for seed in range(frame_count)], format)
    decision = get_decision(file[: int(fraction * len(file))])
    assert decision.outcome == "review"
    assert "truncated" in [reason.code for reason in decision.reasons]
