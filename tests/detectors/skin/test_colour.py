import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.filters import FILTERS
from benchmarks.wrappers import encode_image
from figleaf.detectors.skin import colour
from figleaf.media.stream import decode_first_view
from tests.media.images import create_texture


@pytest.fixture(scope="module")
def photos(data):
    paths = sorted((data / "photos/boxing").iterdir())[3::12]
    return [Image.open(io.BytesIO(path.read_bytes())).convert("RGB") for path in paths]


def count_abstentions(images):
    return sum(
        colour.find_abstention(decode_first_view(encode_image(image))) is not None
        for image in images
    )


@pytest.mark.parametrize("name", FILTERS)
def test_colour_abstains_on_filtered_photos(photos, name):
    assert count_abstentions(map(FILTERS[name], photos)) >= len(photos) - 1


@pytest.mark.parametrize("name", ["duotone", "red veil"])
def test_filter_that_the_network_misses_still_abstains(data, name):
    paths = sorted((data / "photos/boxing").iterdir())[150:190]
    images = (FILTERS[name](Image.open(path).convert("RGB")) for path in paths)
    assert count_abstentions(images) == len(paths)


def test_colour_rarely_abstains_on_unfiltered_photos(photos):
    assert count_abstentions(photos) <= 1


@pytest.mark.parametrize("skin", [(240, 200, 180), (200, 145, 115), (110, 72, 55)])
def test_frame_full_of_skin_is_not_tinted(skin):
    shade = 0.8 + 0.25 * np.asarray(create_texture().convert("L"))[..., None] / 255
    assert colour.find_abstention((shade * skin).astype(np.uint8)) is None


@pytest.mark.parametrize("size", [(1, 1), (1, 200), (200, 150)])
@pytest.mark.parametrize("fill", ["white", "black", "#e0ac8a"])
def test_colour_does_not_abstain_on_blank_image(size, fill):
    pixels = np.asarray(Image.new("RGB", size, fill))
    assert colour.is_blank(pixels) and colour.find_abstention(pixels) is None


def draw_diagram():
    image = Image.new("L", (800, 600), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((60, 80, 300, 220), None, "black", 3)
    draw.ellipse((480, 320, 740, 520), None, "black", 3)
    draw.line((300, 150, 500, 360), "black", 3)
    draw.text((80, 420), "Figure 1: the queue", "black", font_size=32)
    return image


def test_grey_diagram_and_gradient_do_not_abstain():
    gradients = Image.linear_gradient("L"), Image.radial_gradient("L")
    assert count_abstentions([draw_diagram(), *gradients]) == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda photo: photo.point(lambda level: level // 16),
        lambda photo: photo.point(lambda level: 235 + level // 13),
        lambda photo: photo.point(lambda level: level // 64 * 85),
        lambda photo: photo.point(lambda level: 255 * (level > 110)),
        lambda photo: photo.convert("1").convert("L"),
    ],
    ids=["dark", "faint", "posterized", "thresholded", "dithered"],
)
def test_grey_photo_does_not_pass_for_a_graphic(photos, edit):
    assert count_abstentions(edit(photo.convert("L")) for photo in photos) == len(photos)


def test_small_grey_photo_in_a_diagram_abstains(photos):
    pages = [draw_diagram() for _ in photos]
    for page, photo in zip(pages, photos, strict=True):
        page.paste(photo.resize((120, 90)), (600, 60))
    assert count_abstentions(pages) == len(pages)


def test_synthetic_gradient_is_not_tinted():
    y, x = np.mgrid[:256, :256].astype(np.uint8)
    assert colour.find_abstention(np.dstack([x, y, np.full_like(y, 128)])) is None
