"""The categories page, with a tiny random model."""

import subprocess
import sys

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.api.clients import sqlite_only
from tests.api.pages.test_auth import get_csrf_token, sign_in
from tests.categories.commands import BLUE, create_noise, list_names
from tests.categories.conftest import moderate_upload  # noqa: F401
from tests.database.reviews import create_secret
from tests.service import KEY

pytestmark = sqlite_only

MARKUP = "<b>a dog</b>"


def test_admin_previews_and_adds_a_category(open_page, moderate_upload):  # noqa: F811
    moderate_upload(create_noise(BLUE, 0), external_id=MARKUP)
    page = open_page(secret=KEY)
    page.get_by_role("link", name="Categories").click()
    page.get_by_label("What the images show").press_sequentially(f"{MARKUP}\na puppy?")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("status")).to_contain_text("of 1 recent uploads")
    expect(page.get_by_role("link", name=MARKUP)).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 700})
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    for name, role, text in [("knives", "alert", "is taken"), ("dogs", "status", "Added dogs")]:
        assert "dogs" not in list_names()
        page.get_by_label("Name of the score").fill(name)
        page.get_by_role("button", name="Add").click()
        expect(page.get_by_role(role).filter(has_text=text)).to_be_visible()
    expect(page.get_by_role("row", name="dogs")).to_contain_text(f"{MARKUP}, a puppy?")

    record = moderate_upload(create_noise(BLUE, 1))
    page.goto(f"/review/pictures/{record.id}")
    bar_count = page.locator(".score").count()
    assert 3 <= bar_count < len(record.findings.scores)
    page.get_by_text("more, not flagged").click()
    expect(page.locator(".other-scores dt")).to_have_count(
        len(record.findings.thresholds) - bar_count
    )


def test_page_rejects_moderators_and_reports_errors_of_the_text_tower(
    client,
    database,
    moderate_upload,  # noqa: F811
):
    def post_form(**fields):
        fields |= {"csrf": get_csrf_token(client), "name": "dogs", "action": "add"}
        return client.post("/review/categories", data=fields)

    sign_in(client, create_secret(database, "ada"))
    assert client.get("/review/categories").status_code == 403
    assert post_form(prompts="a dog").status_code == 403
    sign_in(client, KEY)
    for prompts, cause in [(" \n", "at least one prompt"), ("a dog " * 50, "too long")]:
        response = post_form(prompts=prompts)
        assert (response.status_code, cause in response.text) == (422, True)
    assert "dogs" not in list_names()


def test_api_process_imports_no_model_runtime(database):
    heavy = {"cv2", "numba", "onnxruntime", "tokenizers", "scipy"}
    code = f"import sys, figleaf.api.app; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
