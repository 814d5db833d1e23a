"""The card shows the whole upload, and every view that a reason names."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from figleaf.core.views import WHOLE
from figleaf.database.tables import previews
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_text
from tests.api.pages.uploads import create_cell, create_collage, store_frames

CURRENT_IMAGE, CAPTION = ".view[data-current] img", ".captions [data-current]"


def build_collage():
    """Return a collage whose top right and bottom left cells are greyscale."""
    return create_collage([create_cell(seed, is_grey=seed in (1, 2)) for seed in range(4)])


def test_collage_is_displayed_whole_with_each_flagged_cell(open_page, database):
    store_frames(database, "collage", build_collage())
    page = open_page("ada")
    expect(page.locator(CAPTION)).to_have_text(re.compile(r"1 of 3 ·\s+Whole image"))
    regions = page.locator(".regions rect").evaluate_all(
        "rects => rects.map(rect => [rect.x.baseVal.value, rect.y.baseVal.value])"
    )
    assert sorted(regions) == [[20, 260], [340, 20]]
    expect(page.locator(".filmstrip img").last).to_have_css("filter", re.compile("blur"))
    page.keyboard.press("Space")
    expect(page.locator(".filmstrip img").last).to_have_css("filter", "none")
    for position in ("340,20", "20,260"):
        page.keyboard.press("ArrowRight")
        expect(page.locator(CAPTION)).to_contain_text(f"panel at {position}")
        expect(page.locator(CURRENT_IMAGE)).to_have_js_property("naturalWidth", 300)
    page.keyboard.press("ArrowRight")
    expect(page.locator(CAPTION)).to_contain_text("Whole image")


@sqlite_only
def test_zoom_magnifies_and_pans_until_the_image_is_blurred(open_page, database):
    store_frames(database, "collage", build_collage())
    page = open_page("ada")
    image = page.locator(CURRENT_IMAGE)
    initial = image.bounding_box()
    page.keyboard.press("z")
    zoomed = image.bounding_box()
    assert zoomed["width"] > 2 * initial["width"]
    page.keyboard.press("ArrowRight")
    assert image.bounding_box()["x"] < zoomed["x"]
    page.keyboard.press("Space")
    assert image.bounding_box() == initial
    expect(image).to_have_css("filter", re.compile("blur"))


def test_animation_opens_at_the_frame_of_its_flagged_panel(open_page, database):
    colour = [create_cell(seed).resize(build_collage().size) for seed in (5, 6)]
    store_frames(database, "animation", *colour, build_collage())
    page = open_page("ada")
    expect(page.locator(CAPTION)).to_contain_text("Frame 3 at 0:01.0")
    expect(page.locator(".view[data-current] rect")).to_have_count(2)
    assert_text(page, "Other analyzed frames, not shown: 1")
    page.get_by_role("button", name="1: Frame 1").click()
    expect(page.locator(CAPTION)).to_contain_text("Frame 1")


@sqlite_only
def test_regions_are_scaled_to_the_size_of_their_own_frame(open_page, database):
    store_frames(database, "pages", create_cell(5), build_collage(), file_format="TIFF")
    page = open_page("ada")
    expect(page.locator(".regions")).to_have_attribute("viewBox", "0 0 660 500")


@sqlite_only
def test_record_with_only_a_panels_preview_says_so(open_page, database):
    store_frames(database, "migrated", build_collage())
    with database.write() as connection:
        connection.execute(previews.delete().where(previews.c.view == WHOLE.label))
    assert_text(open_page("ada"), "Only this part of the file was kept")


@sqlite_only
@pytest.mark.parametrize(("scheme", "width"), [("dark", 1366), ("light", 360)])
def test_viewer_passes_axe_and_its_controls_are_on_screen(scheme, width, open_page, database):
    store_frames(database, "collage", build_collage())
    page = open_page("ada")
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 700})
    for name in ("Oldest first", "Riskiest first"):
        expect(page.get_by_role("link", name=name)).to_be_in_viewport(ratio=1)
    page.keyboard.press("z")
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
