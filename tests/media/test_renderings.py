"""Each rendering that a viewer produces has a view, and an ordinary photo has only one."""

import struct

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from benchmarks.formats import SAVERS, encode_heic, encode_jxl
from benchmarks.wrappers import encode_image
from tests.media import builders
from tests.media.images import (
    create_texture,
    decode_file,
    encode_animation,
    find_view,
    get_decision,
    get_findings,
)

PHOTO, COVER = create_texture(), create_texture(1)
WHITE_PROFILE = builders.build_profile(0.001)


def list_labels(file):
    stream = decode_file(file)
    assert not stream.gaps
    return [view.location.label for view in stream.views]


def find_label(file, image=PHOTO):
    return find_view(file, image).location.label


def test_no_shared_hidden_image_is_allowed(data):
    paths = list(data.glob("odd/hidden/*"))
    assert {get_decision(path.read_bytes()).reasons[0].code for path in paths} == {"bare_skin"}


def test_ultra_hdr_photos_have_no_further_rendering(data):
    for path in data.glob("photos/phone/*"):
        assert list_labels(path.read_bytes()) == ["whole"]


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "TIFF"])
def test_image_under_a_flat_profile_has_a_view(name):
    assert find_label(SAVERS[name](PHOTO, icc_profile=WHITE_PROFILE)) == "without colour metadata"


def test_image_under_a_flat_profile_in_jpeg_xl_has_a_view():
    file = imagecodecs.jpegxl_encode_jpeg(encode_image(PHOTO, icc_profile=WHITE_PROFILE))
    assert find_label(bytes(file)) == "without colour metadata"


def test_image_that_only_an_overridden_chunk_reveals_has_a_view():
    dark = PHOTO.point(lambda level: round(255 * (level / 255) ** 2.2))
    header, *rest = builders.split_png(encode_image(dark, "PNG"))
    gamma = builders.build_chunk(b"gAMA", (100_000).to_bytes(4))
    file = builders.join_png([header, builders.build_chunk(b"sRGB", b"\0"), gamma, *rest])
    assert find_label(file) == "with colour metadata 2"


@pytest.mark.parametrize(("gamma", "view_count"), [(1, 1), (1000, 2)])
def test_icon_has_a_further_view_only_if_its_gamma_hides_levels(gamma, view_count):
    header, *rest = builders.split_png(encode_image(PHOTO.resize((32, 32)), "PNG"))
    chunk = builders.build_chunk(b"gAMA", (100_000 * gamma).to_bytes(4))
    assert len(list_labels(builders.join_png([header, chunk, *rest]))) == view_count


def test_png_chromaticities_are_applied():
    header, *rest = builders.split_png(encode_image(Image.merge("RGB", PHOTO.split()[::-1]), "PNG"))
    points = struct.pack(">8L", 31270, 32900, 15000, 6000, 30000, 60000, 64000, 33000)
    file = builders.join_png([header, builders.build_chunk(b"cHRM", points), *rest])
    assert find_label(file) == "whole"


@pytest.mark.parametrize("name", ["PNG", "WEBP", "AVIF", "HEIC", "JXL", "TIFF"])
def test_image_under_zero_alpha_has_a_view(name):
    hidden = PHOTO.copy()
    hidden.putalpha(0)
    options = {"WEBP": {"exact": True}, "JXL": {"level": None}}.get(name, {})
    assert find_label(SAVERS[name](hidden, **options)) == "without transparency"


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC"])
def test_different_exif_thumbnail_has_a_view(name):
    assert find_label(SAVERS[name](COVER, exif=builders.build_exif(PHOTO))) == "embedded thumbnail"


@pytest.mark.parametrize("turn", [0, 90])
@pytest.mark.parametrize("size", [(600, 400), (400, 600), (640, 360), (501, 375)])
def test_camera_thumbnail_has_no_view(size, turn):
    photo = create_texture(size=size)
    thumbnail = ImageOps.pad(photo.rotate(turn, expand=True), (160, 120))
    assert list_labels(encode_image(photo, exif=builders.build_exif(thumbnail, 6))) == ["whole"]


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "HEIC"])
def test_uncompressed_exif_thumbnail_has_a_view(name):
    exif = builders.build_exif_bitmap(PHOTO.resize((128, 96)))
    assert find_label(SAVERS[name](COVER, exif=exif)) == "embedded thumbnail"


@pytest.mark.parametrize("prefix", [b"JFIF\0\1\2\0\0\1\0\1", b"JFXX\0\x13"])
def test_uncompressed_jfif_thumbnail_has_a_view(prefix):
    segment = builders.build_segment(
        0xE0, prefix + bytes([128, 96]) + PHOTO.resize((128, 96)).tobytes()
    )
    assert find_label(b"\xff\xd8" + segment + encode_image(COVER)[2:]) == "embedded thumbnail"


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "TIFF", "JXL"])
def test_xmp_thumbnail_has_a_view(name):
    xmp, chunks = builders.build_xmp_thumbnail(PHOTO), PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", xmp, zip=True)
    if name == "JXL":
        file = encode_jxl(COVER, usecontainer=True) + builders.build_box(b"xml ", xmp)
    else:
        file = SAVERS[name](COVER, xmp=xmp, pnginfo=chunks, tiffinfo={700: xmp})
    assert find_label(file) == "embedded thumbnail"


def test_oversized_xmp_thumbnail_is_not_allowed():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "<g:image>" + "&#xA;" * 300_000, zip=True)
    file = encode_image(COVER, "PNG", pnginfo=chunks)
    assert [gap.code for gap in decode_file(file).gaps] == ["unread_frames"]


def test_jpeg_xl_preview_has_a_view():
    assert find_label(builders.encode_jxl_preview(COVER, PHOTO)) == "embedded thumbnail"
    assert list_labels(builders.encode_jxl_preview(COVER, COVER)) == ["whole"]


def test_thumbnail_from_before_an_exposure_edit_has_no_view():
    exif = builders.build_exif(PHOTO.point(lambda level: level + 18))
    assert list_labels(encode_image(PHOTO, exif=exif)) == ["whole"]


def test_photo_with_a_laptop_profile_has_one_view(data):
    assert list_labels((data / "photos/food/225990.jpg").read_bytes()) == ["whole"]


@pytest.mark.parametrize("name", ["JPEG", "PNG", "TIFF"])
def test_image_that_a_grey_profile_reveals_has_a_view(name):
    grey = PHOTO.convert("L")
    dark = grey.point(lambda level: round(255 * (level / 255) ** 2.2))
    file = SAVERS[name](dark, icc_profile=builders.build_grey_profile(1))
    assert find_label(file, grey.convert("RGB")) == "with colour metadata 2"
    assert list_labels(SAVERS[name](grey, icc_profile=builders.build_grey_profile(1.8))) == [
        "whole"
    ]


def test_matching_heic_thumbnail_has_no_view():
    assert list_labels(encode_heic(PHOTO, thumbnails=[128])) == ["whole"]


def test_too_many_thumbnails_are_not_allowed():
    exif = builders.build_exif(COVER.resize((32, 24))) * 9
    assert [gap.code for gap in decode_file(encode_image(COVER, exif=exif)).gaps] == [
        "unread_frames"
    ]


GAIN_MAP_SEGMENTS = {
    "XMP": builders.build_xmp(GainMapMin=-8, GainMapMax=8, OffsetSDR=0, OffsetHDR=0),
    "ISO": builders.build_segment(
        0xE2, b"urn:iso:std:iso:ts:21496:-1\0" + builders.build_iso_parameters(8)
    ),
}


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize("form", GAIN_MAP_SEGMENTS)
def test_image_in_a_jpeg_gain_map_has_a_view(form, is_indexed):
    gains = builders.compute_gains(COVER, PHOTO, 8)
    file = builders.encode_with_gain_map(COVER, gains, GAIN_MAP_SEGMENTS[form], is_indexed)
    assert find_label(file) == "with gain map on an HDR display"


@pytest.mark.parametrize("value", ["nan", "inf", "0", "-1e99", "text", "1 2"])
def test_invalid_gain_map_parameters_leave_the_base_image(value):
    segment = builders.build_xmp(GainMapMax=value, Gamma=value, HDRCapacityMax=value)
    assert find_label(builders.encode_with_gain_map(PHOTO, COVER, segment)) == "whole"


@pytest.mark.parametrize("role", ["thumbnail", "still", "gain map"])
def test_further_avif_item_has_a_view(role):
    other = builders.compute_gains(COVER, PHOTO, 8) if role == "gain map" else PHOTO
    file = builders.encode_items(COVER, other, role, builders.build_iso_parameters(8))
    assert find_view(file, PHOTO).location.rendering


def test_image_in_a_heic_gain_map_has_a_view():
    gains, parameters = builders.compute_gains(COVER, PHOTO, 8), builders.build_iso_parameters(8)
    file = builders.encode_items(COVER, gains, "gain map", parameters, "HEIC")
    assert find_label(file) == "with gain map on an HDR display"


def test_image_in_a_jpeg_xl_gain_map_has_a_view():
    gains, parameters = builders.compute_gains(COVER, PHOTO, 8), builders.build_iso_parameters(8)
    bundle = len(parameters).to_bytes(3), parameters, bytes(5), encode_jxl(gains, level=95)
    file = encode_jxl(COVER, usecontainer=True) + builders.build_box(b"jhgm", *bundle)
    assert find_label(file) == "with gain map on an HDR display"


@pytest.mark.parametrize("counts", [[], [1], [3, 3], [0, 3], [2**31 + 1]])
def test_apng_frames_have_views_whatever_count_is_declared(counts):
    header, *rest = builders.split_png(encode_animation([COVER, create_texture(2), PHOTO], "PNG"))
    controls = [builders.build_chunk(b"acTL", struct.pack(">2L", count, 0)) for count in counts]
    rest = [chunk for chunk in rest if chunk[4:8] != b"acTL"]
    assert find_label(builders.join_png([header, *controls, *rest])) == "frame 3"


@pytest.mark.parametrize("offset", [(45_000, 45_000), (320, 0)])
def test_gif_frame_outside_the_canvas_has_a_view(offset):
    file = encode_animation([COVER, PHOTO])
    start = file.rindex(b"," + struct.pack("<4H", 0, 0, *PHOTO.size)) + 1
    # It follows the two frames that a browser shows.
    assert find_label(file[:start] + struct.pack("<2H", *offset) + file[start + 4 :]) == "frame 3"


def test_each_frame_of_a_jpeg_xl_animation_has_a_view():
    file = bytes(imagecodecs.jpegxl_encode(np.stack([COVER, COVER, PHOTO]), level=90, effort=1))
    assert list_labels(file) == ["whole", "frame 3"]
    assert find_label(file) == "frame 3"


def test_further_renderings_do_not_lower_a_score(data):
    photos = [Image.open(path).convert("RGB") for path in sorted(data.glob("photos/boxing/*"))[:3]]
    frames = [each.resize(COVER.size) for each in (COVER, photos[0])]
    exif = b"".join(builders.build_exif(each.resize((160, 120))) for each in photos[1:])
    plain, extended = (get_findings(encode_animation(frames, "PNG", exif=x)) for x in (b"", exif))
    scores = plain.get_view_scores("bare_skin")
    assert len(extended.views) > len(plain.views)
    assert extended.get_view_scores("bare_skin").items() >= scores.items()
