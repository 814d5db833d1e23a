"""Everything that a user could see in a file has a view."""

from random import Random

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.formats import SAVERS, encode_heic
from benchmarks.wrappers import WRAPPERS, encode_image
from figleaf.media.stream import MAX_VIEWS, TOO_MANY_VIEWS
from tests.media.images import (
    create_texture,
    decode_file,
    encode_animation,
    find_view,
    get_decision,
    measure_distance,
)

PHOTO = create_texture()
OTHERS = [create_texture(seed) for seed in range(1, 12)]


def list_labels(file):
    return [view.location.label for view in decode_file(file).views]


def assert_matches_box(view, page):
    """Assert that `view` shows the region of `page` that its location names."""
    assert measure_distance(view.pixels, np.asarray(page)[view.location.box.slices]) < 8


@pytest.mark.parametrize("size", [(640, 480), (480, 640), (1600, 900), (600, 1300), (16, 16)])
def test_ordinary_image_has_one_view(size):
    assert list_labels(encode_image(create_texture(size=size))) == ["whole"]


@pytest.mark.parametrize("name", ["PNG", "WEBP", "AVIF", "HEIC", "JXL", "TIFF"])
def test_transparency_is_composited_on_light_and_dark(name):
    translucent = PHOTO.copy()
    translucent.putalpha(128)
    views = decode_file(SAVERS[name](translucent)).views
    assert [view.location.label for view in views] == [
        "whole",
        "on a dark page",
        "without transparency",
    ]
    assert measure_distance(views[2].pixels, PHOTO) < 4
    for view, page in zip(views[:2], ("white", "black"), strict=True):
        expected = Image.alpha_composite(Image.new("RGBA", translucent.size, page), translucent)
        assert measure_distance(view.pixels, expected.convert("RGB")) < 4


def test_image_in_the_alpha_channel_is_not_allowed():
    white = Image.new("RGB", PHOTO.size, "white")
    white.putalpha(PHOTO.convert("L"))
    assert "on a dark page" in get_decision(encode_image(white, "PNG")).reasons[0].detail


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "AVIF", "TIFF", "MPO"])
def test_single_different_frame_has_a_view(format):
    size = (64, 48)
    frames = [create_texture(1, size) for _ in range(60)]
    for index, frame in enumerate(frames):
        frame.putpixel((index, 0), (255, 255, 255))  # or encoders would merge the frames
    frames[56] = create_texture(2, size)
    options = {"WEBP": {"lossless": True, "method": 0}, "AVIF": {"speed": 10}}.get(format, {})
    stream = decode_file(encode_animation(frames, format, **options))
    assert [view.location.label for view in stream.views] == ["whole", "frame 57"]
    assert measure_distance(stream.views[1].pixels, frames[56]) < 8
    assert not stream.gaps


def test_every_heic_image_has_a_view():
    assert (
        find_view(
            encode_heic(OTHERS[0], save_all=True, append_images=[PHOTO]), PHOTO
        ).location.label
        == "frame 2"
    )


def test_apng_has_views_of_its_default_image_and_frames():
    file = encode_animation(
        [OTHERS[0], OTHERS[1], PHOTO], "PNG", default_image=True, compress_level=1
    )
    assert list_labels(file) == ["whole", "frame 2", "frame 3"]
    assert find_view(file, OTHERS[0]).location.label == "whole"
    assert find_view(file, PHOTO).location.label == "frame 3"


@pytest.mark.parametrize("is_grey", [False, True])
def test_finely_textured_cell_of_a_collage_has_a_view(is_grey):
    cell = create_texture(16).convert("L" if is_grey else "RGB").convert("RGB")
    page = Image.new("RGB", (664, 256))
    page.paste(create_texture(1), (8, 8))
    page.paste(cell, (336, 8))
    assert find_view(encode_image(page, "PNG", compress_level=1), cell)


def test_slow_fade_has_a_view_near_its_end():
    target = create_texture(2, (64, 48))
    frames = [Image.blend(create_texture(1, (64, 48)), target, step / 99) for step in range(100)]
    assert (
        min(
            measure_distance(view.pixels, target)
            for view in decode_file(encode_animation(frames, "TIFF")).views
        )
        < 6
    )


def test_animation_over_the_view_limit_is_not_allowed():
    file = encode_animation(
        [create_texture(seed, (24, 24)) for seed in range(MAX_VIEWS + 1)], "TIFF"
    )
    assert "too_many_views" in [reason.code for reason in get_decision(file).reasons]


def test_gain_map_has_no_view(data):
    stream = decode_file(min((data / "photos/phone").iterdir()).read_bytes())
    assert len(stream.views) == 1 and not stream.gaps


@pytest.mark.parametrize("wrapper", ["border", "screenshot", "collage", "strip", "animation"])
def test_wrapped_photo_has_its_own_view(wrapper):
    assert find_view(WRAPPERS[wrapper](PHOTO, OTHERS, Random(wrapper)), PHOTO)


def test_label_gives_the_size_and_position_of_a_panel():
    page = Image.new("RGB", (800, 600), "white")
    page.paste(PHOTO, (400, 100))
    assert list_labels(encode_image(page, "PNG")) == ["whole", "320×240 panel at 400,100"]
    assert_matches_box(decode_file(encode_image(page, "PNG")).views[1], page)


def test_small_photo_on_a_large_page_has_a_view():
    page = Image.new("RGB", (5000, 4000), "white")
    page.paste(PHOTO, (800, 1600))
    assert_matches_box(find_view(encode_image(page), PHOTO), page)


def test_photo_beside_a_sidebar_and_text_has_a_view():
    page = Image.new("RGB", (1280, 720), "white")
    draw = ImageDraw.Draw(page)
    draw.rectangle((0, 0, 200, 720), "#282c34")
    draw.rectangle((0, 0, 1280, 61), "#dee1e6")
    draw.multiline_text((800, 80), "Some words beside the picture\n" * 25, "black", font_size=18)
    page.paste(PHOTO, (300, 200))
    assert_matches_box(find_view(encode_image(page), PHOTO), page)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("cell", "gutter"), [((300, 70), 0), ((300, 70), 8), ((150, 200), 0)])
def test_panels_cover_all_photos_in_a_strip(cell, gutter, is_transposed):
    page, is_photo = Image.new("RGB", (300, 3000), "white"), np.zeros((3000, 300), bool)
    for top in range(0, 3000, cell[1] + gutter):
        page.paste(create_texture(top, cell), (0, top))
        is_photo[top : top + cell[1], : cell[0]] = True
    if is_transposed:
        page, is_photo = page.transpose(Image.Transpose.TRANSPOSE), is_photo.T
    is_covered = np.zeros_like(is_photo)
    for view in decode_file(encode_image(page)).views[1:]:
        assert_matches_box(view, page)
        is_covered[view.location.box.slices] = True
    assert is_covered[is_photo].mean() > 0.93


def create_strip(width, height):
    """Return a white strip with a square photo at its bottom, and that photo."""
    page, photo = Image.new("RGB", (width, height), "white"), create_texture(size=(width, width))
    page.paste(photo, (0, height - width))
    return page, photo


def test_photo_at_the_end_of_a_thin_strip_has_a_view():
    page, photo = create_strip(200, 40_000)
    stream = decode_file(encode_image(page))
    assert not stream.gaps
    for view in stream.views[1:]:
        assert_matches_box(view, page)
    assert any(measure_distance(view.pixels, photo) < 12 for view in stream.views[1:])


def test_strip_that_is_too_thin_to_tile_has_a_gap():
    page, _ = create_strip(40, 12_000)
    assert decode_file(encode_image(page)).gaps == (TOO_MANY_VIEWS,)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "AVIF", "PNG"])
def test_timestamp_is_the_sum_of_earlier_frame_durations(format):
    # Pillow sets a WebP or AVIF frame's duration on `load`, and a GIF or APNG frame's on `seek`.
    views = decode_file(encode_animation(OTHERS[:4], format, duration=[100, 250, 1000, 40])).views
    assert [view.location.frame_index for view in views] == [0, 1, 2, 3]
    assert [view.location.timestamp_seconds for view in views] == [0, 0.1, 0.35, 1.35]


def test_apng_default_image_has_no_duration():
    file = encode_animation(OTHERS[:4], "PNG", default_image=True, duration=[100, 250, 40])
    assert [view.location.timestamp_seconds for view in decode_file(file).views] == [
        0,
        0,
        0.1,
        0.35,
    ]
