"""The uploader on the card and in the search."""

import json

from playwright.sync_api import expect

from tests.api.clients import create_moderated_image, open_client, sqlite_only

MARKUP = '<img src=x onerror="alert(1)">&a=1'


@sqlite_only
def test_card_shows_the_uploader_and_metadata_as_text(open_page, database):
    metadata = json.dumps({"items": MARKUP, "<b>": ["=1+1", "https://example.com"]})
    with open_client(database) as client:
        create_moderated_image(client, database, query={"uploader_id": "other"})
        for outcome in ("allow", "block", "review"):
            query = {"uploader_id": MARKUP, "metadata": metadata, "content": outcome.encode()}
            create_moderated_image(client, database, outcome, query)
    page = open_page("ada")
    section = page.locator(".card .uploader").first
    expect(section.locator(".badge")).to_have_text(["block", "allow"])
    expected = [f"items {MARKUP}", '<b> ["=1+1","https://example.com"]']
    expect(section.locator(".metadata li")).to_have_text(expected)
    assert section.locator("img, b, .metadata a").count() == 0
    section.get_by_role("link", name=MARKUP).click()
    expect(page.locator(".records .badge")).to_have_text(["review", "block", "allow"])
    page.get_by_role("link", name="Block", exact=True).click()
    expect(page.locator(".records .badge")).to_have_text(["block"])
    page.goto("/review/search?q=other")
    expect(page.locator(".records .badge")).to_have_text(["allow"])
