"""Swagger UI at /docs, used in Chromium."""

import pytest
from playwright.sync_api import expect

from tests import shapes
from tests.api.clients import sqlite_only
from tests.service import KEY


@sqlite_only
@pytest.mark.parametrize("operation", ["submit_image", "submit_batch"])
def test_execute_succeeds_with_only_a_file(open_page, operation):
    page = open_page()
    page.goto("/docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator(".modal-ux input").fill(KEY)
    page.keyboard.press("Enter")
    page.locator(".modal-ux .btn-done").click()
    block = page.locator(f"#operations-Images-{operation}")
    block.locator(".opblock-summary-control").click()
    block.get_by_role("button", name="Try it out").click()
    file = {"name": "a.png", "mimeType": "image/png", "buffer": shapes.create_png(shapes.BLUE)}
    block.locator("input[type=file]").set_input_files(file)
    for name in ("policy", "lane", "external_id"):
        expect(block.locator(".parameter__name", has_text=name)).to_have_count(1)
    with page.expect_response(lambda response: response.request.method == "POST") as sent:
        block.get_by_role("button", name="Execute").click()
    body = sent.value.json()
    assert sent.value.ok, body
    record = body["results"][0]["record"] if operation == "submit_batch" else body
    assert (record["policy"], record["external_id"]) == ("default", None)
