"""The resolution and the content of the previews that the pipeline attaches to a verdict."""

import io
from unittest.mock import Mock

import pytest
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.media import stream
from tests.media.images import (
    create_texture,
    decode_file,
    encode_animation,
    get_pipeline,
    measure_distance,
)


def create_flagged_image(size, seed=0):
    """Return a grey texture, which gets `review` with the reason `no_colour`."""
    return create_texture(seed, size).convert("L").convert("RGB")


def decode_previews(verdict):
    return {label: Image.open(io.BytesIO(x)) for label, x in verdict.analysis.previews.items()}


def replace_decoder(monkeypatch, **options):
    """Replace the function that every decode of a still image starts with, and return the mock."""
    monkeypatch.setattr(stream, "_read_headers", mock := Mock(**options))
    return mock


@pytest.mark.parametrize("file_format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("size", "expected_size"),
    [((2016, 1512), (512, 384)), ((420, 560), (384, 512)), ((500, 375), (500, 375))],
)
def test_preview_is_as_large_as_the_original_allows(file_format, size, expected_size):
    image = create_flagged_image(size)
    verdict = get_pipeline().moderate(encode_image(image, file_format)).attach_thumbnails()
    preview = decode_previews(verdict)["whole"]
    assert preview.size == expected_size and measure_distance(preview, image) < 2


def test_preview_of_a_panel_in_a_rotated_file_shows_the_scored_region():
    collage, exif = Image.new("RGB", (2240, 940), "white"), Image.Exif()
    collage.paste(create_texture(1, (1040, 780)), (56, 80))
    collage.paste(create_flagged_image((1040, 780)), (1144, 80))
    exif[0x0112] = 6  # the orientation
    moderation = get_pipeline().moderate(encode_image(collage, exif=exif))
    verdict = moderation.attach_thumbnails()
    assert any(location.box for location in verdict.decision.preview_views)
    for location in verdict.decision.preview_views:
        preview, scored = decode_previews(verdict)[location.label], moderation.contexts[location]
        assert max(scored.view.detail.size) < max(preview.size) == 512
        assert measure_distance(preview, scored.view.pixels) < 3


def test_enlarged_view_keeps_its_rendering_and_background():
    image = create_texture(size=(560, 420)).convert("RGBA")
    image.putalpha(create_texture(1, (560, 420)).convert("L").point(lambda x: 255 * (x > 128)))
    decoded = decode_file(encode_image(image, "PNG"))
    enlarged = {x.location.label: x for x in decoded.enlarge_views(decoded.views, 512)}
    assert enlarged.keys() >= {"whole", "on a dark page", "without transparency"}
    for view in decoded.views:
        if not view.location.box:
            assert enlarged[view.location.label].detail.size == (560, 420)
            assert measure_distance(enlarged[view.location.label].detail, view.pixels) < 2


@pytest.mark.parametrize(
    "data",
    [
        encode_image(create_texture(size=(560, 420))),
        encode_image(create_flagged_image((320, 240))),
        encode_image(create_flagged_image((640, 480))),
        encode_animation([create_flagged_image((560, 420), x) for x in range(2)], duration=100),
    ],
    ids=["allowed", "full resolution", "small gain", "animation"],
)
def test_file_is_not_decoded_again(monkeypatch, data):
    moderation = get_pipeline().moderate(data)
    decoder = replace_decoder(monkeypatch)
    moderation.attach_thumbnails()
    decoder.assert_not_called()


def test_costly_file_keeps_the_scored_resolution(monkeypatch):
    monkeypatch.setattr(stream, "MAX_ENLARGING_NANOSECONDS", 1_000_000)
    moderation = get_pipeline().moderate(encode_image(create_flagged_image((560, 420))))
    assert decode_previews(moderation.attach_thumbnails())["whole"].size == (280, 210)


def test_later_page_is_not_replaced_by_the_first():
    pages = [create_flagged_image((560, 420), seed) for seed in range(2)]
    verdict = get_pipeline().moderate(encode_animation(pages, "TIFF")).attach_thumbnails()
    previews = decode_previews(verdict)
    assert previews["whole"].size == (512, 384)
    assert measure_distance(previews["frame 2"], pages[1]) < 2


@pytest.mark.parametrize("error", [MemoryError(), OSError("broken")])
def test_failed_second_decode_changes_only_the_resolution(monkeypatch, error):
    moderation = get_pipeline().moderate(encode_image(create_flagged_image((560, 420))))
    replace_decoder(monkeypatch, side_effect=error)
    verdict = moderation.attach_thumbnails()
    assert verdict.decision == moderation.verdict.decision
    assert decode_previews(verdict)["whole"].size == (280, 210)
