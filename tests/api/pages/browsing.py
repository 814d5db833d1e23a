"""Assertions and request control for browser tests."""

from playwright.sync_api import expect

from tests.database import rows


def assert_card(page, name):
    expect(page.locator(".card:visible h2")).to_have_text(name)


def assert_text(page, text):
    expect(page.locator("main")).to_contain_text(text)


def read_outcomes(database, images):
    return [rows.read_record(database, image.id).outcome for image in images]


def sign_in(page, secret):
    """Submit `secret` in the sign-in form that `page` displays, and wait for the queue."""
    expect(page.get_by_label("Your key")).to_be_focused()
    page.keyboard.insert_text(secret)
    page.keyboard.press("Enter")
    page.wait_for_url("/review")


def stall_posts(page):
    """Make the POST requests of `page` hang, until `resume_posts` or a navigation.

    This replaces `XMLHttpRequest.send`, so unlike `page.route` it is in effect once it returns.
    """
    page.evaluate("""() => {
      const send = XMLHttpRequest.prototype.send, stalled = [];
      XMLHttpRequest.prototype.send = function (body) {
        if (body === null) send.call(this);
        else stalled.push([this, body]);
      };
      // An unsent request fires no event when it is aborted.
      XMLHttpRequest.prototype.abort = function () { this.dispatchEvent(new Event("loadend")); };
      window.resumePosts = (shouldFail) => {
        const finish = (request, body) => shouldFail
          ? request.dispatchEvent(new Event("loadend")) : send.call(request, body);
        XMLHttpRequest.prototype.send = function (body) { finish(this, body); };
        for (const [request, body] of stalled.splice(0)) finish(request, body);
      };
    }""")


def resume_posts(page, *, should_fail=False):
    """Send the stalled requests and all later ones, or with `should_fail` end them unsent."""
    page.evaluate("(shouldFail) => resumePosts(shouldFail)", should_fail)
