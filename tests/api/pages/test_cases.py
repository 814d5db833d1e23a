import hashlib
import io

from playwright.sync_api import expect

from figleaf.database import history
from figleaf.services import previews
from figleaf.settings import Settings
from tests import shapes
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_card, assert_text
from tests.database import rows
from tests.database.complaints import file_complaint, store_rules
from tests.database.reviews import create_moderated_image

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@sqlite_only
def test_a_case_shows_its_texts_and_is_decided_with_a_rule_and_a_note(database, blobs, open_page):
    png = shapes.create_png(shapes.BLUE)
    sha256 = hashlib.sha256(png).hexdigest()
    create_moderated_image(database, "flagged")
    record = create_moderated_image(database, "reported", sha256=sha256, bare_skin=0.1)
    store_rules(database)
    file_complaint(database, record, text=MARKUP, reporter_id=MARKUP)
    page = open_page("ada")
    page.get_by_role("link", name="Reports 1").click()
    assert_card(page, "reported")
    assert_text(page, "There is nothing to see")
    expect(page.locator(".complaints blockquote")).to_have_text(MARKUP)

    # What was entered survives the arrival of another report, and then of its preview.
    file_complaint(database, record, source=io.BytesIO(png))
    page.reload()
    assert_text(page, "A worker is preparing the preview")
    page.keyboard.type("13n")
    page.keyboard.type("a label")  # these letters are also shortcuts
    file_complaint(database, record, text="third")
    previews.run_next_job(Settings(), database, blobs)
    assert_text(page, "3 reports")
    expect(page.locator(".preview img")).to_have_count(1)
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Enter")
    assert rows.read_record(database, record.id) == record
    page.keyboard.press("b")
    assert_text(page, "No image matches this filter")
    with database.read() as connection:
        event = history.get_history(connection, record.seq).events[-1]
    assert (event.outcome, event.rule, event.note) == ("block", "counterfeit", f"a label{MARKUP}")

    # A block must not uphold an appeal that arrived after the card was displayed.
    other_page = open_page("bob")
    other_page.goto(f"/review/pictures/{record.id}")
    file_complaint(database, rows.read_record(database, record.id), "appeal", text="It is real.")
    other_page.keyboard.press("b")
    assert_text(other_page, "read the appeal first")
    assert_text(other_page, "Blocked by ada under “No <i>counterfeit</i> goods”.")
    assert_text(other_page, f"a label{MARKUP}")
    page.goto(f"/review/pictures/{record.id}")
    assert_text(page, "The decision was yours")
    expect(page.get_by_role("button", name="Allow")).to_be_disabled()
    other_page.keyboard.type("2a")  # an allow drops the selected rule
    assert_text(other_page, "Allowed reported.")
