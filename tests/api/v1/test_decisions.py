import pytest

from tests.api.clients import create_key_header, parse_problem, sqlite_only
from tests.database.reviews import create_moderated_image
from tests.servers import wait_until
from tests.services.test_webhooks import start_sender, verify_payloads
from tests.sites import StubServer, respond_with

pytestmark = sqlite_only


def post_decision(client, image, action, revision=1, headers=None, **fields):
    body = {"action": action, "revision": revision, **fields}
    return client.post(f"/v1/images/{image.id}/decision", json=body, headers=headers)


def test_a_decision_reaches_the_record_the_feed_and_the_history(client, database):
    image, ada = create_moderated_image(database), create_key_header(database, "ada", "review")
    record = post_decision(client, image, "block", headers=ada, block_list=True).json()
    assert (record["outcome"], record["revision"]) == ("block", 2)
    assert client.get(f"/v1/images/{image.id}").json() == record
    assert client.get("/v1/lists/block").json()["items"][0]["hash"] == image.sha256
    for path in ("/v1/changes", f"/v1/images/{image.id}/history"):
        events = [
            (item["outcome"], item["decided_by"]) for item in client.get(path).json()["items"]
        ]
        assert events == [("review", None), ("block", "ada")]
    status, detail = parse_problem(post_decision(client, image, "allow"))
    assert status == 409
    assert detail.startswith("ada set it to block")


def test_each_decision_reaches_the_webhook_receiver(client, database):
    with StubServer(respond_with(204)) as site, start_sender(site, database):
        image = create_moderated_image(database)
        for revision, action in enumerate(("allow", "undo", "escalate"), 1):
            last = post_decision(client, image, action, revision).json()
        wait_until(lambda: len(site.requests) == 4)
    events = sorted(verify_payloads(site), key=lambda event: event["revision"])
    assert [event["outcome"] for event in events] == ["review", "allow", "review", "block"]
    assert events[-1] == last


def test_escalated_image_and_its_copies_require_admin(client, database):
    image, ada = create_moderated_image(database), create_key_header(database, "ada", "review")
    copy, path = create_moderated_image(database, sha256=image.sha256), f"/v1/images/{image.id}"
    post_decision(client, image, "escalate", headers=ada)
    assert client.get(f"{path}/history").json()["held"]
    for held_image in (image, copy):
        assert client.get(f"/v1/images/{held_image.id}/skin-map", headers=ada).status_code == 403
    assert parse_problem(post_decision(client, image, "release", 2, ada))[0] == 403
    assert client.delete(path).status_code == 409
    assert post_decision(client, image, "release", 2).status_code == 200
    assert client.delete(path).status_code == 204


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"action": "allow"}, "revision"),
        ({"action": "approve", "revision": 1}, "'allow'"),
        ({"action": "allow", "revision": 1, "block_list": True}, "requires the action"),
    ],
)
def test_invalid_decision_is_rejected_with_its_cause(body, cause, client, database):
    status, detail = parse_problem(
        client.post(f"/v1/images/{create_moderated_image(database).id}/decision", json=body)
    )
    assert status == 422
    assert cause in detail
