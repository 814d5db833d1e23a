"""Claims across tabs and sessions, skipped images, and undo."""

from playwright.sync_api import expect

from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_card, assert_text, read_outcomes
from tests.database.reviews import Moderator, create_moderated_image, create_secret


def test_second_tab_does_not_release_the_first_tabs_images(open_page, database):
    for index in range(6):
        create_moderated_image(database, str(index), bare_skin=0.5 + index / 100)
    page = open_page("ada")
    second_tab = page.context.new_page()
    second_tab.goto("/review?order=riskiest")
    assert_card(second_tab, "5")
    assert Moderator(database, "ben").claim() == ["2", "3"]


def test_new_session_takes_over_the_claims_of_a_lost_one(open_page, database):
    create_moderated_image(database, "only")
    secret = create_secret(database, "ada")
    open_page(secret=secret).close()
    assert_card(open_page(secret=secret), "only")


@sqlite_only
def test_image_decided_in_another_tab_is_attributed_to_the_moderator(open_page, database):
    for name in "123":
        create_moderated_image(database, name)
    page = open_page("ada")
    second_tab = page.context.new_page()
    second_tab.goto("/review")
    second_tab.keyboard.press("b")
    assert_text(second_tab, "Blocked 1.")
    page.evaluate("import('/review/static/cards.js').then(cards => cards.refreshCards())")
    assert_text(page, "You set 1 to block.")
    assert_card(page, "2")


def test_skipped_images_can_be_restored_while_others_wait(open_page, database):
    for name in "1234":
        create_moderated_image(database, name)
    page = open_page("ada")
    page.keyboard.press("s")
    page.get_by_role("button", name="Restore skipped 1").click()
    assert_card(page, "1")
    expect(page.get_by_role("button", name="Restore skipped")).to_have_count(0)


@sqlite_only
def test_undo_names_its_target_and_reports_what_happened(open_page, database):
    images = [create_moderated_image(database, name) for name in "123"]
    page = open_page("ada")
    page.keyboard.press("u")
    assert_text(page, "There is nothing to undo")
    page.keyboard.press("s")
    undo_button = page.get_by_role("button", name="Undo skip of 1")
    expect(undo_button).to_be_visible()
    assert Moderator(database, "ben").claim() == ["1"]
    undo_button.click()
    assert_text(page, "1 went to another moderator")
    assert read_outcomes(database, images) == ["review"] * 3


def test_undo_goes_back_several_steps_on_an_images_page(open_page, database):
    image = create_moderated_image(database, "1")
    page = open_page("ada")
    page.goto(f"/review/pictures/{image.id}")
    steps = zip("abuu", ("allow", "block", "allow", "review"), strict=True)
    for key, outcome in steps:
        page.keyboard.press(key)
        expect(page.locator(".card .badge")).to_have_text(outcome)
    expect(page.get_by_role("button", name="Undo")).to_have_count(0)
    expect(page.locator(".preview img")).to_have_js_property("naturalWidth", 320)
