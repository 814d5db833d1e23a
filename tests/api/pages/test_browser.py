"""End-to-end tests of the review page in Chromium."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from figleaf.core.views import ViewLocation
from figleaf.database import list_entries, tables
from figleaf.database.tables import previews
from figleaf.services import retention, verdicts
from figleaf.settings import Settings
from tests import shapes
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_card, assert_text, read_outcomes
from tests.database import reviews, rows
from tests.database.reviews import Moderator, create_moderated_image
from tests.service import KEY

pytestmark = sqlite_only

MARKUP = '"><img src=x onerror=alert(1)></h2>{{7*7}}&amp;'


def test_queue_is_operable_by_keyboard(open_page, database):
    images = [create_moderated_image(database, name) for name in "12345"]
    page = open_page("ada")
    expect(page.get_by_role("link", name="All 5")).to_be_visible()
    preview, skin_map = (page.locator(f".card:visible .{name} img") for name in ("preview", "map"))
    for name, key in zip("1234", "abls", strict=True):
        assert_card(page, name)
        for image in (preview, skin_map):
            expect(image).to_have_css("filter", re.compile("blur"))
        page.keyboard.press("Space")
        expect(preview).to_have_css("filter", "none")
        expect(page.locator(".card:visible ellipse:visible")).to_have_count(2)
        page.keyboard.press(key)
    assert_card(page, "5")
    page.keyboard.press("e")
    page.keyboard.press("Escape")
    page.keyboard.press("e")
    page.dispatch_event("#confirm-escalate", "close")  # from the first dialog, delayed by load
    page.keyboard.press("Enter")
    assert_text(page, "Nothing left for you")
    assert read_outcomes(database, images) == ["allow", "block", "block", "review", "block"]
    with database.read() as connection:
        listed = [entry.source for entry in list_entries.get_entry_page(connection, "block", 0, 9)]
    assert listed == [images[2].id, images[4].id]
    page.get_by_role("button", name="Restore skipped").press("Enter")
    assert_card(page, "4")


def test_repeated_undo_reverts_actions_in_reverse_order(open_page, database):
    images = [create_moderated_image(database, name) for name in "1234"]
    page = open_page("ada")
    for name, button in zip("123", ("Allow", "Skip", "Block and list"), strict=True):
        assert_card(page, name)
        page.get_by_role("button", name=button).click()
    page.keyboard.press("u")
    assert_text(page, "Undid your last action on 3")
    for name in "32":
        assert_card(page, name)
        page.get_by_role("button", name="Undo").click()
    assert_card(page, "1")
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    assert read_outcomes(database, images) == ["review"] * 4
    assert rows.count_rows(database, tables.list_entries) == 0


def test_moderators_claim_different_images_and_see_conflicts(open_page, database):
    first, *_ = [create_moderated_image(database, name) for name in "1234"]
    ada, ben = open_page("ada"), open_page("ben")
    assert_card(ada, "1")
    assert_card(ben, "3")
    ben.goto(f"/review/pictures/{first.id}")
    ben.keyboard.press("b")
    assert_text(ben, "ben blocked it")
    ada.keyboard.press("a")
    expect(ada.get_by_role("alert")).to_contain_text(
        "Allow “1”. It was rejected: ben set it to block"
    )
    assert read_outcomes(database, [first]) == ["block"]
    assert_card(ada, "2")


def test_escalation_removes_a_preloaded_copy(open_page, database):
    original = create_moderated_image(database, "original")
    create_moderated_image(database, "copy", sha256=original.sha256)
    create_moderated_image(database, "other")
    page = open_page("ada")
    page.keyboard.press("e")
    page.keyboard.press("Enter")
    assert_text(page, "Escalated original")
    expect(page.locator(".card h2")).to_have_text(["other"])


def test_appeal_can_be_decided_after_the_preview_expires(open_page, database):
    blocked = Moderator(database, "ben").decide(
        create_moderated_image(database, "post-7", view=ViewLocation(2)), "block"
    )
    rows.backdate_column(database, previews.c.finalized_at, 191 * 86400)
    retention.erase_expired(database, Settings())
    page = open_page("ada")
    page.keyboard.press("/")
    page.get_by_role("searchbox").fill(" post-7 ")
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("q="))
    page.get_by_role("link", name="post-7").click()
    expect(page.get_by_text("The preview has expired")).to_be_visible()
    assert_text(page, "Deciding view: frame 3")
    page.wait_for_load_state()
    page.keyboard.press("a")
    history = [re.compile(text) for text in ("Figleaf asked", "ben blocked", "ada allowed")]
    expect(page.locator(".history li")).to_have_text(history)
    assert read_outcomes(database, [blocked]) == ["allow"]


def test_empty_queue_polls_for_images_and_escapes_names(open_page, database):
    page = open_page(MARKUP)
    assert_text(page, "The review queue is empty")
    page.keyboard.press("a")
    create_moderated_image(database, MARKUP)
    assert_card(page, MARKUP)
    expect(page.get_by_role("button", name="Allow")).to_be_enabled()
    page.keyboard.press("a")
    assert_text(page, f"Allowed …{MARKUP[-39:]}")
    assert page.locator("[onerror]").count() == 0
    page.goto("/review/search")
    page.get_by_role("searchbox").fill(MARKUP)
    page.keyboard.press("Enter")
    page.wait_for_url(re.compile("q="))
    expect(page.get_by_role("searchbox")).to_have_value(MARKUP)
    page.get_by_role("link", name=MARKUP).click()
    assert_text(page, f"{MARKUP} allowed it")
    assert page.locator("[onerror]").count() == 0


def test_thumbnails_require_a_session(open_page, database):
    image_url = f"/review/pictures/{create_moderated_image(database).id}"
    page = open_page("ada")
    assert page.request.get(f"{image_url}/preview").body() == reviews.build_preview()
    assert page.evaluate("document.cookie") == ""
    page.get_by_role("button", name="Sign out").click()
    page.get_by_label("Your key").wait_for()
    page.go_back()
    expect(page.get_by_label("Your key")).to_be_visible()
    assert [page.goto(f"{image_url}/{kind}").status for kind in ("preview", "skin-map")] == [
        401,
        401,
    ]


def test_trial_upload_displays_the_local_file_without_a_preview(open_page, database, monkeypatch):
    monkeypatch.setattr("figleaf.api.pages.images.WAIT_SECONDS", 0)
    page = open_page(secret=KEY)
    page.goto("/review/try")
    file = {"name": "<b>.png", "mimeType": "image/png", "buffer": b""}
    page.locator("#file").set_input_files(file)
    assert_text(page, "The file is empty")
    page.locator("#file").set_input_files(
        file | {"buffer": shapes.create_png(shapes.BLUE, (90, 60))}
    )
    assert_card(page, "try:<b>.png")
    lease = rows.claim_batch(database)
    with database.write() as connection:
        verdicts.finish_jobs(
            connection, lease, [reviews.build_result(lease.jobs[0], {"bare_skin": 0.07})]
        )
    assert_text(page, "Nothing was flagged")
    expect(page.locator(".score").first).to_have_text(re.compile(r"0\.07\s+Review from 0\.40"))
    expect(page.locator(".preview img")).to_have_js_property("naturalWidth", 90)
    assert rows.count_rows(database, previews) == 0


@pytest.mark.parametrize(("scheme", "width"), [("light", 1366), ("dark", 360)])
def test_pages_pass_axe_and_have_no_horizontal_overflow(scheme, width, open_page, database):
    held = Moderator(database, "ben").decide(create_moderated_image(database, "held"), "escalate")
    create_moderated_image(database, "long" * 128, bare_skin=0.5, gore=0.6)
    page = open_page(secret=KEY)
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 700})
    for path in ("/sign-in", "/search", "/try", f"/pictures/{held.id}", "?reason=none", ""):
        page.goto(f"/review{path}")
        results = Axe().run(page)
        assert results.violations_count == 0, results.generate_report()
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path


def test_overruled_reasons_are_labelled_as_automatic(open_page, database):
    image = create_moderated_image(database, bare_skin=0.1)
    page = open_page("ada")
    page.goto(f"/review/pictures/{image.id}")
    heading = page.locator("section:has(.reasons) h3")
    for key, text in (("b", "Reasons of the automatic verdict"), ("u", "Reasons")):
        page.keyboard.press(key)
        expect(heading).to_have_text(text)
