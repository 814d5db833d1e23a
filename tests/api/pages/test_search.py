"""The search, the empty filter and unknown pages."""

import pytest
from playwright.sync_api import expect

from figleaf.api.pages import search
from figleaf.core.errors import ModerationError
from figleaf.core.hashes import Fingerprint
from figleaf.database import jobs
from figleaf.database.jobs import JobResult
from figleaf.services import verdicts
from tests.api.clients import sqlite_only
from tests.api.pages.browsing import assert_text
from tests.database.reviews import Moderator, build_upload, create_moderated_image


def assert_names(page, *names):
    expect(page.locator(".records td a")).to_have_text(list(names))


def test_search_finds_prefixed_hashes_and_errors_and_omits_held_images(
    open_page, database, monkeypatch
):
    monkeypatch.setattr(search, "PAGE_SIZE", 2)
    pdq = Fingerprint({"whole": bytes(range(256))}).to_bytes()
    image = create_moderated_image(database, "first", pdq=pdq)
    create_moderated_image(database, "second")
    Moderator(database, "bob").decide(create_moderated_image(database, "held"), "escalate")
    with database.write() as connection:
        jobs.enqueue_jobs(connection, [build_upload("damaged")])
        lease, error = jobs.claim_jobs(connection, 1), ModerationError("damaged", "no image")
        verdicts.finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
    page = open_page("ada")
    page.get_by_role("link", name="Errors").click()
    assert_names(page, "damaged")
    page.get_by_role("link", name="Any outcome").click()
    assert_names(page, "damaged", "second")
    page.get_by_role("link", name="Older images").click()
    assert_names(page, "first")
    for text in (f"sha256:{image.sha256}", f" SHA256:{image.sha256.upper()} ", image.id):
        page.goto(f"/review/search?q={text}")
        assert_names(page, "first")
    page.goto(f"/review/search?q=pdq:{bytes(range(32)).hex()}")
    assert_names(page, "first")
    page.goto("/review/search?q=held")
    assert_text(page, "No image has that name")


@sqlite_only
def test_empty_filter_counts_the_rest_of_the_queue(open_page, database):
    create_moderated_image(database)
    page = open_page("ada")
    page.goto("/review?reason=gore")
    assert_text(page, "1 still queued under other filters")


@sqlite_only
@pytest.mark.parametrize(
    ("path", "accept", "expected_type"),
    [
        ("/unknown", "text/html,*/*", "text/html"),
        ("/review/unknown", "text/html,*/*", "text/html"),
        ("/unknown", "*/*", "application/problem+json"),
        ("/v1/unknown", "text/html,*/*", "application/problem+json"),
    ],
)
def test_unknown_page_is_html_for_a_browser(client, path, accept, expected_type):
    response = client.get(path, headers={"Accept": accept})
    assert response.status_code == 404
    assert response.headers["content-type"].startswith(expected_type)
