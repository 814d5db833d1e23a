import pytest


@pytest.fixture(scope="module")
def page(browser):
    """A page of Chromium, the oracle for what a viewer sees."""
    return browser.new_page()
