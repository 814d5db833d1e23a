from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from tests.api.clients import run_http_server
from tests.api.pages.browsing import sign_in
from tests.database.reviews import create_secret
from tests.servers import HANG_TIMEOUT

expect.set_options(timeout=1000 * HANG_TIMEOUT)


@pytest.fixture
def open_page(browser, database):
    """Yield a function that opens the page in a new browser context, and optionally signs in."""
    errors = []
    with run_http_server(database) as url, ExitStack() as contexts:

        def open_in_new_context(name=None, secret=None):
            page = contexts.enter_context(browser.new_context(base_url=url)).new_page()
            page.context.set_default_timeout(1000 * HANG_TIMEOUT)
            page.on("pageerror", lambda error: errors.append(error))
            page.on("console", lambda line: "Security Policy" in line.text and errors.append(line))
            page.goto("/review")
            if name or secret:
                sign_in(page, secret or create_secret(database, name))
            return page

        yield open_in_new_context
    assert errors == []
