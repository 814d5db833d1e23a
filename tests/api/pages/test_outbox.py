"""Every decision is visibly saving, saved or failed."""

import re

import pytest
from playwright.sync_api import expect

from figleaf.database import history, tables
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import (
    assert_card,
    assert_text,
    read_outcomes,
    resume_posts,
    sign_in,
    stall_posts,
)
from tests.database.reviews import Moderator, create_moderated_image
from tests.service import KEY

FAILURES = "#failures .banner"


@pytest.fixture
def images(database):
    return [create_moderated_image(database, name) for name in "123"]


def read_event_kinds(database, image):
    with database.read() as connection:
        return [event.kind for event in history.get_history(connection, image.seq).events]


@sqlite_only
def test_next_image_is_displayed_while_a_decision_is_saving(open_page, database, images):
    page = open_page("ada")
    expect(page.locator(".card + .card .preview img")).to_have_js_property("naturalWidth", 320)
    stall_posts(page)
    page.keyboard.down("a")
    page.keyboard.down("a")  # key repeat, which must not decide the next image
    assert_card(page, "2")
    expect(page.locator("#saving")).to_have_text("Saving decision: Allow “1”…")
    assert read_outcomes(database, images) == ["review"] * 3
    resume_posts(page)
    expect(page.get_by_text("Allowed 1.")).to_be_visible()
    assert read_outcomes(database, images) == ["allow", "review", "review"]


def test_decision_after_the_session_ended_is_sent_after_signing_in(open_page, database, images):
    page = open_page(secret=KEY)
    with database.write() as connection:
        connection.execute(tables.sessions.delete())
    page.keyboard.press("b")
    page.wait_for_url(re.compile("sign-in"))
    expect(page.locator(FAILURES)).to_contain_text("Block “1”. Your session had ended.")
    sign_in(page, KEY)
    page.get_by_role("button", name="Send again").click()
    assert_text(page, "Blocked 1.")
    expect(page.locator(FAILURES)).to_have_count(0)
    assert read_outcomes(database, images) == ["block", "review", "review"]
    assert_card(page, "2")


def test_stalled_decisions_warn_on_leaving_and_survive_a_reload(open_page, database, images):
    page, dialog_types = open_page("ada"), []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.accept()))
    stall_posts(page)
    page.keyboard.press("b")
    page.keyboard.press("b")
    assert_text(page, "Saving 2 decisions: Block “1”, Block “2”")
    page.reload()
    expect(page.locator(FAILURES)).to_contain_text(["Block “1”", "Block “2”"])
    page.get_by_role("button", name="Send again").last.click()
    assert_text(page, "Blocked 2.")
    assert_card(page, "1")
    page.keyboard.press("b")  # deciding the image again also resolves its failure
    assert_text(page, "Blocked 1.")
    page.reload()
    expect(page.locator(FAILURES)).to_have_count(0)
    assert dialog_types == ["beforeunload"]
    assert read_outcomes(database, images) == ["block", "block", "review"]


@sqlite_only
def test_stalled_decision_fails_after_the_timeout(open_page, images):
    page = open_page("ada")
    page.clock.install()
    stall_posts(page)
    page.keyboard.press("b")
    assert_text(page, "Saving decision")
    page.clock.fast_forward("00:21")
    expect(page.locator(FAILURES)).to_contain_text("Block “1”. Figleaf did not respond.")


def test_failure_stays_in_view_on_a_scrolled_phone(open_page, database, images):
    page = open_page("ada")
    page.set_viewport_size({"width": 360, "height": 640})
    stall_posts(page)
    resume_posts(page, should_fail=True)
    page.get_by_role("button", name="Block", exact=True).click()
    assert_card(page, "2")
    page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(page.locator(FAILURES)).to_be_in_viewport(ratio=1)
    page.keyboard.press("u")
    assert_text(page, "Nothing was undone")
    page.get_by_role("button", name="Discard").click()
    expect(page.locator(FAILURES)).to_have_count(0)


def test_decision_whose_response_was_lost_is_applied_once(open_page, database, images):
    page = open_page("ada")
    stall_posts(page)
    page.keyboard.press("l")
    fields = {"image_id": images[0].id, "revision": 1, "action": "block_list"}
    page.request.post("/review", form=fields | {"csrf": page.input_value("[name=csrf]")})
    resume_posts(page, should_fail=True)
    expect(page.locator(FAILURES)).to_have_count(1)
    resume_posts(page)
    page.get_by_role("button", name="Send again").click()
    assert_text(page, "Blocked 1")
    assert read_event_kinds(database, images[0]) == ["verdict", "block"]


@sqlite_only
def test_decision_can_be_sent_again_after_a_sign_in_in_another_tab(open_page, database, images):
    page = open_page(secret=KEY)
    other_tab = page.context.new_page()
    other_tab.goto("/review/sign-in")
    sign_in(other_tab, KEY)
    page.keyboard.press("b")
    page.get_by_role("button", name="Send again").click()
    assert_text(page, "Blocked 1.")


@pytest.mark.parametrize("width", [1366, 360])
def test_release_asks_for_confirmation_and_no_button_moves(width, open_page, database, images):
    held = Moderator(database, "ben").decide(images[0], "escalate")
    page = open_page(secret=KEY)
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(f"/review/pictures/{held.id}")
    buttons = page.locator(".actions button:not([value=release])")
    boxes = [button.bounding_box() for button in buttons.all()]
    release_box = page.get_by_role("button", name="Release the hold").bounding_box()
    point = release_box["x"] + 20, release_box["y"] + 20
    page.mouse.dblclick(*point)
    expect(page.get_by_role("dialog")).to_contain_text("Release the hold?")
    assert read_event_kinds(database, held) == ["verdict", "escalate"]
    page.get_by_role("button", name="Release", exact=True).dblclick()
    assert_text(page, "Released 1")
    assert [button.bounding_box() for button in buttons.all()] == boxes
    assert page.evaluate("point => document.elementFromPoint(...point).tagName", point) == "FORM"
    assert read_event_kinds(database, held) == ["verdict", "escalate", "release"]
