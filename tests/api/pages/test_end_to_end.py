"""A marketplace's case from the upload to the transparency report, on the production servers."""

import json
from collections import Counter
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect
from standardwebhooks import Webhook
from typer.testing import CliRunner

from figleaf.cli.main import app
from tests.api.pages.browsing import assert_card, assert_text, sign_in
from tests.database.complaints import store_rules
from tests.database.reviews import create_secret
from tests.servers import HANG_TIMEOUT, wait_until
from tests.service import Serve
from tests.services.test_webhooks import SECRET
from tests.shapes import BLUE, GREY, create_png
from tests.sites import StubServer, respond_with


class Platform:
    """Calls the API as a platform does, and reads the webhooks that `receiver` got."""

    def __init__(self, client, receiver):
        self.client, self._receiver = client, receiver

    def list_events(self):
        requests = {each.headers["webhook-id"]: each for each in self._receiver.requests}
        return [Webhook(SECRET).verify(each.body, each.headers) for each in requests.values()]

    def wait_for_event(self, event_type, image_id, revision):
        def find_event():
            for event in self.list_events():
                data = event["data"]
                if (event["type"], data["id"], data["revision"]) == (
                    event_type,
                    image_id,
                    revision,
                ):
                    return event

        return wait_until(find_event)

    def upload_image(self, name, colours, uploader_id):
        query = {"external_id": name, "uploader_id": uploader_id}
        response = self.client.post("/v1/images", content=create_png(colours), params=query)
        return self.wait_for_event("image.verdict", response.json()["id"], 1)["data"]


def count_events(events):
    """Return the transparency report's totals, as a platform can count them from its webhooks."""
    counts = Counter()
    for event in events:
        data, (subject, step) = event["data"], event["type"].split(".")
        if subject != "image":
            name = event["case"]["resolution"] or step
            counts[f"{subject}s", name] += len(event["case"]["ids"])
        elif data["revision"] == 1:
            counts.update([("uploads", "total"), ("uploads", data["outcome"])])
        else:
            counts.update([("decisions", "total"), ("decisions", data["outcome"])])
            if data["outcome"] == "block":
                counts.update([("actions", "total"), ("actions", "human")])
            else:  # the only allow in this test follows a block
                counts.update([("reversals", "total"), ("reversals", "of_human")])
    return counts


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_report_block_appeal_reversal_erasure_and_totals(database, redis_server, browser):
    store_rules(database)
    with ExitStack() as stack:
        receiver = stack.enter_context(StubServer(respond_with(204)))
        variables = {"FIGLEAF_WEBHOOK_URL": receiver.url, "FIGLEAF_WEBHOOK_SECRET": SECRET}
        service = stack.enter_context(Serve(**variables))
        platform, client = Platform(service.client, receiver), service.client
        ada, bob = (stack.enter_context(browser.new_page(base_url=service.url)) for _ in range(2))
        for page in (ada, bob):
            page.set_default_timeout(1000 * HANG_TIMEOUT)
        for page, name in ((ada, "ada"), (bob, "bob")):
            page.goto("/review")
            sign_in(page, create_secret(database, name))
            page.goto("/review/search")  # an open queue would claim the case

        record = platform.upload_image("handbag", BLUE, "seller")
        other = platform.upload_image("sketch", GREY, "artist")
        assert (record["outcome"], other["outcome"]) == ("allow", "review")
        image_id, path = record["id"], f"/v1/images/{record['id']}"

        form = {"data": {"text": "It is a fake."}, "files": {"file": create_png(BLUE)}}
        report_ids = [client.post(f"{path}/reports", **each).json()["id"] for each in (form, {})]
        assert platform.wait_for_event("report.received", image_id, 1)["data"] == record

        ada.goto("/review?case=report")
        assert_card(ada, "handbag")
        assert_text(ada, "It is a fake.")
        expect(ada.locator(".preview img")).to_have_js_property("naturalWidth", 320)
        ada.keyboard.type("3nWrong logo\nb")
        blocked = platform.wait_for_event("image.verdict", image_id, 2)["data"]
        assert (blocked["outcome"], blocked["rule"]) == ("block", "counterfeit")
        assert not (blocked["automated_detection"] or blocked["automated_decision"])
        case = platform.wait_for_event("report.resolved", image_id, 2)["case"]
        assert case == {"ids": report_ids, "resolution": "actioned"}

        client.post(f"{path}/appeals", json={"text": "I have the receipt."}).raise_for_status()
        platform.wait_for_event("appeal.received", image_id, 2)
        ada.goto("/review?case=appeal")
        assert_text(ada, "Nothing left for you")
        bob.goto("/review?case=appeal")
        for text in ("I have the receipt.", "Wrong logo"):
            assert_text(bob, text)
        expect(bob.locator(".preview img")).to_have_js_property("naturalWidth", 320)
        bob.keyboard.press("a")
        assert platform.wait_for_event("image.verdict", image_id, 3)["data"]["outcome"] == "allow"
        case = platform.wait_for_event("appeal.resolved", image_id, 3)["case"]
        assert case["resolution"] == "reversed"

        wait_until(lambda: len(platform.list_events()) == 9)  # an erasure drops what is unsent
        assert client.delete("/v1/uploaders/seller").json()["erased"] == 1
        assert [item["id"] for item in client.get("/v1/images").json()["items"]] == [other["id"]]
        assert client.get(f"{path}/reports").status_code == 404

    command = ["transparency-report", "--since", "yesterday", "--json"]
    report = json.loads(CliRunner().invoke(app, command).stdout)
    totals = {
        (group, name): value
        for group, values in report.items()
        if isinstance(values, dict)
        for name, value in values.items()
        if value and name != "median_seconds"
    }
    assert totals == count_events(platform.list_events())
    (rule,) = report["rules"]
    assert (rule["rule"], rule["reports_actioned"], rule["reversals"]) == ("counterfeit", 2, 1)
    assert not any(text in str(platform.list_events()) for text in ("logo", "fake", "receipt"))
