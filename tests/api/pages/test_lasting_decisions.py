"""Decisions in Chromium, followed by uploads through the API and the pipeline, and by webhooks."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from figleaf.database import jobs
from figleaf.database.jobs import JobResult
from figleaf.services import verdicts, webhooks
from figleaf.services.policy_cache import PolicyCache
from figleaf.settings import Settings
from tests.api.clients import create_key_header
from tests.api.pages.browsing import assert_card, assert_text, resume_posts, stall_posts
from tests.media.images import create_texture, encode_image, get_pipeline
from tests.servers import wait_until
from tests.service import KEY
from tests.sites import StubServer, respond_with

WEBHOOK_SECRET = "whsec_" + "A" * 44


def create_file(*, is_grey=False, width=320):
    """Return a PNG that is allowed, unless it `is_grey`."""
    image = create_texture().resize((width, width * 3 // 4))
    return encode_image(image.convert("L" if is_grey else "RGB"), "PNG")


class Platform:
    """Uploads images, moderates them in this process, and receives their webhooks."""

    def __init__(self, client, database, receiver):
        self.client, self._database, self._receiver = client, database, receiver
        self._cache, self.ids = PolicyCache(), {}

    def upload_image(self, name, content):
        """Return the outcome of `content`, uploaded with the `external_id` `name`."""
        response = self.client.post("/v1/images", content=content, params={"external_id": name})
        self.ids[name] = response.json()["id"]
        self._cache.refresh(self._database)
        with self._database.write() as connection:
            lease = jobs.claim_jobs(connection, 1)
        (job,), policy = lease.jobs, self._cache.get_policy("default")
        moderation = get_pipeline().moderate(content, policy, self._cache.lists, job.sha256)
        result = JobResult(job, moderation.attach_thumbnails())
        with self._database.write() as connection:
            return verdicts.finish_jobs(connection, lease, [result])[0].verdict.decision.outcome

    def open_image(self, page, name):
        page.goto(f"/review/pictures/{self.ids[name]}")

    def assert_webhooks(self, **expected):
        """Assert the outcomes that were sent for each name, in the order of their revisions."""
        count = sum(map(len, expected.values()))
        wait_until(lambda: len(self._receiver.requests) >= count)
        payloads = [json.loads(request.body)["data"] for request in self._receiver.requests]
        outcomes = {}
        for payload in sorted(payloads, key=lambda payload: payload["revision"]):
            outcomes.setdefault(payload["external_id"], []).append(payload["outcome"])
        assert outcomes == expected


@pytest.fixture
def platform(client, database):
    with StubServer(respond_with(204)) as receiver:
        settings = Settings(webhook_url=receiver.url, webhook_secret=WEBHOOK_SECRET)
        with closing(webhooks.WebhookSender(webhooks.create_receiver(settings), database)):
            yield Platform(client, database, receiver)


def press_key(page, key, notice):
    page.keyboard.press(key)
    expect(page.locator("#notice")).to_contain_text(notice)


def test_block_applies_to_queued_and_later_uploads_until_it_is_undone(open_page, platform):
    content = create_file(is_grey=True)
    assert [platform.upload_image(name, content) for name in ("first", "queued")] == ["review"] * 2
    page = open_page("ada")
    press_key(page, "b", "Blocked first")
    assert_text(page, "The review queue is empty")
    assert platform.upload_image("later", content) == "block"
    page.keyboard.press("u")
    assert_card(page, "first")
    expect(page.get_by_role("link", name="All 3")).to_be_visible()
    reverted = ["review", "block", "review"]
    platform.assert_webhooks(first=reverted, queued=reverted, later=["block", "review"])


def test_failed_decision_gives_one_webhook_when_it_is_sent_again(open_page, platform):
    platform.upload_image("first", create_file(is_grey=True))
    page = open_page("ada")
    stall_posts(page)
    resume_posts(page, should_fail=True)
    page.keyboard.press("b")
    assert_text(page, "Not saved: Block “first”")
    platform.assert_webhooks(first=["review"])
    resume_posts(page)
    page.get_by_role("button", name="Send again").click()
    platform.assert_webhooks(first=["review", "block"])


def test_won_appeal_allows_the_bytes_and_removal_requeues_copies(open_page, platform):
    content, page = create_file(), open_page("ada")
    platform.upload_image("first", content)
    platform.open_image(page, "first")
    press_key(page, "l", "Blocked first")
    assert platform.upload_image("second", content) == "block"
    platform.open_image(page, "second")
    for text in ("Decision on first", "ada", f"{datetime.now(UTC):%Y-%m-}"):
        expect(page.locator(".list-entries")).to_contain_text(text)
    press_key(page, "a", "Allowed second")
    assert platform.upload_image("third", content) == "allow"

    assert platform.upload_image("resized", create_file(width=240)) == "block"
    platform.open_image(page, "resized")
    page.get_by_text("Remove this entry").click()
    page.get_by_role("button", name="Remove from the block list").click()
    expect(page.locator(".card .badge")).to_have_text("review")
    platform.assert_webhooks(
        first=["allow", "block"],
        second=["block", "allow"],
        third=["allow"],
        resized=["block", "review"],
    )


def test_only_an_admin_overrides_an_imported_entry(open_page, platform, database):
    content, note = create_file(), "<b>ticket</b> 4411"
    platform.upload_image("first", content)
    platform.client.post("/v1/lists/block", json={"image_id": platform.ids["first"], "note": note})
    platform.upload_image("second", content)
    page = open_page("ada")
    platform.open_image(page, "second")
    for text in ("only an admin can allow it", "Imported", note):
        expect(page.locator(".list-entries")).to_contain_text(text)
    expect(page.get_by_text("Remove this entry")).to_have_count(0)
    expect(page.get_by_role("button", name="Allow")).to_be_disabled()
    response = platform.client.post(
        f"/v1/images/{platform.ids['second']}/decision",
        json={"action": "allow", "revision": 1},
        headers=create_key_header(database, "bob", "review"),
    )
    assert response.status_code == 403

    page = open_page(secret=KEY)
    platform.open_image(page, "second")
    press_key(page, "a", "Allowed second")
    assert platform.upload_image("third", content) == "allow"
    platform.assert_webhooks(first=["allow"], second=["block", "allow"], third=["allow"])


def test_escalation_blocks_and_holds_earlier_copies(open_page, platform):
    for name, width in (("identical", 320), ("resized", 240), ("reported", 320)):
        assert platform.upload_image(name, create_file(width=width)) == "allow"
    page = open_page("ada")
    platform.open_image(page, "reported")
    page.keyboard.press("e")
    press_key(page, "Enter", "Escalated reported")
    platform.assert_webhooks(**{name: ["allow", "block"] for name in platform.ids})
    for image_id in platform.ids.values():
        assert platform.client.delete(f"/v1/images/{image_id}").status_code == 409
    page.goto("/review/search")
    expect(page.locator(".records")).to_have_count(0)

    page = open_page(secret=KEY)
    page.goto("/review/held")
    expect(page.get_by_role("heading", level=1)).to_have_text("Held images 3")
    expect(page.locator("td:nth-child(2)")).to_have_text(["ada"] * 3)
    expect(page.locator("td a")).to_have_text(["resized", "identical", "reported"])
    page.get_by_role("link", name="identical").click()
    assert_text(page, "No preview exists")
    assert Axe().run(page).violations_count == 0
