"""The page "Try an image", with several files."""

from playwright.sync_api import expect

from figleaf.services import verdicts
from tests import shapes
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_card, resume_posts, stall_posts
from tests.database import reviews, rows
from tests.service import KEY

pytestmark = sqlite_only


def build_file(name, width):
    content = shapes.create_png(shapes.BLUE, (width, 60))
    return {"name": name, "mimeType": "image/png", "buffer": content}


def test_each_file_shows_its_progress_and_its_verdict(open_page, database, monkeypatch):
    monkeypatch.setattr("figleaf.api.pages.images.WAIT_SECONDS", 0)
    page = open_page(secret=KEY)
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto("/review/try")
    stall_posts(page)
    page.locator("#file").set_input_files([build_file("a.png", 70), build_file("b.png", 80)])
    page.locator("#file").set_input_files(build_file("c.png", 90))
    expect(page.get_by_role("progressbar")).to_have_count(3)
    resume_posts(page)
    expect(page.locator("#uploads .badge")).to_have_text(["queued"] * 3)
    lease = rows.claim_batch(database)
    with database.write() as connection:
        results = [reviews.build_result(job, {"bare_skin": 0.07}) for job in lease.jobs]
        verdicts.finish_jobs(connection, lease, results)
    expect(page.locator("#uploads .badge")).to_have_text(["allow"] * 3)
    assert_card(page, "try:c.png")
    expect(page.locator(".card .badge")).to_be_in_viewport(ratio=1)
    assert (
        page.locator(".actions").bounding_box()["y"] > page.locator(".reasons").bounding_box()["y"]
    )
    page.get_by_role("button", name="b.png").click()
    assert_card(page, "try:b.png")
    expect(page.locator(".preview img")).to_have_js_property("naturalWidth", 80)
