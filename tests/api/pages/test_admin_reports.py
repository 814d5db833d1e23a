"""The pages of the audit trail and of the transparency report."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from figleaf.api.pages import audit
from tests.api.clients import sqlite_only
from tests.api.pages.test_auth import get_csrf_token, sign_in
from tests.database.reviews import Moderator, create_moderated_image, create_secret
from tests.service import KEY

pytestmark = sqlite_only

MARKUP = "<b>alice</b>"


def assert_accessible(page):
    page.set_viewport_size({"width": 360, "height": 700})
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_admin_reads_both_pages(open_page, database, monkeypatch):
    monkeypatch.setattr(audit, "PAGE_SIZE", 1)
    Moderator(database, MARKUP).decide(create_moderated_image(database), "block")
    create_secret(database, "bob")
    page = open_page(secret=KEY)
    page.get_by_role("link", name="Audit").click()
    page.get_by_label("Action").select_option("key")
    page.get_by_role("button", name="Filter").click()
    page.wait_for_url("**action=key*")
    page.get_by_role("link", name="Older entries").click()
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
    assert_accessible(page)

    page.get_by_role("link", name="Transparency").click()
    expect(page.get_by_role("img", name="Actions per day, with a peak of 1")).to_be_visible()
    assert_accessible(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert "actions.human,,1" in download.value.path().read_text()
    page.goto("/review/transparency?since=2999")
    expect(page.get_by_role("alert")).to_contain_text("before it starts")


@pytest.mark.parametrize("path", ["audit", "transparency", "transparency?download=csv"])
def test_a_moderator_is_rejected(client, database, path):
    sign_in(client, create_secret(database, "alice"))
    assert client.get(f"/review/{path}").status_code == 403


def test_a_change_on_a_page_has_the_actor_of_the_session(client, database):
    sign_in(client, create_secret(database, "alice"))
    record = create_moderated_image(database)
    form = {"action": "escalate", "image_id": record.id, "revision": 1}
    client.post("/review", data=form | {"csrf": get_csrf_token(client)})
    (entry,) = client.get("/v1/audit?action=hold").json()["items"]
    assert (entry["actor"], entry["subject"]) == ("alice", record.id)
