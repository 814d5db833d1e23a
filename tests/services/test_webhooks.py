import base64
import json
import subprocess
import threading
from contextlib import closing

import pytest
from standardwebhooks import Webhook

from figleaf.core.decision import Decision
from figleaf.core.errors import FigleafError
from figleaf.core.findings import Reason
from figleaf.database import deliveries, delivery_log, jobs
from figleaf.database.history import Change
from figleaf.detectors.compiler_process import COMPILING_MESSAGE
from figleaf.services import webhooks
from figleaf.settings import Settings
from tests.database.rows import claim_batch, enqueue_images, finish_batch, read_record
from tests.servers import wait_until
from tests.service import FIGLEAF, Serve
from tests.shapes import BLUE, create_png
from tests.sites import LARGE_HEADERS, StubServer, respond_after, respond_with

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def start_sender(server, database):
    settings = Settings(webhook_url=f"{server.url}/hook?token=SECRET", webhook_secret=SECRET)
    return closing(webhooks.WebhookSender(webhooks.create_receiver(settings), database))


def moderate_images(intake, database, count=1):
    ids = enqueue_images(intake, count)
    finish_batch(database, claim_batch(database, count))
    return ids


def verify_payloads(server):
    return [
        Webhook(SECRET).verify(request.body, request.headers)["data"] for request in server.requests
    ]


def list_deliveries(database, **filters):
    with database.read() as connection:
        return delivery_log.list_deliveries(connection, 1000, **filters)


def test_a_verdict_and_its_later_change_are_each_sent_signed(intake, database):
    moderate_images(intake, database)  # from before there was a webhook
    with StubServer(respond_with(204)) as server:
        with start_sender(server, database):
            pass
        [image_id] = moderate_images(intake, database)
        first = read_record(database, image_id)
        with database.write() as connection:
            blocked = Decision("block", (Reason("person", "décidé"),))
            jobs.revise_verdicts(connection, [Change(first.seq, 2, blocked, "ada", "block")])
        with start_sender(server, database):
            wait_until(lambda: len(list_deliveries(database, status="delivered")) == 2)
    old, new = sorted(verify_payloads(server), key=lambda payload: payload["revision"])
    assert old == first.to_public_dict() | {"updated_at": old["updated_at"]}
    assert new == read_record(database, image_id).to_public_dict()
    assert json.loads(server.requests[0].body)["type"] == "image.verdict"
    assert {request.headers["webhook-id"] for request in server.requests} == {
        f"{image_id}_{n}" for n in "12"
    }


def test_a_delivery_is_retried_under_one_id_and_follows_no_redirect(
    intake, database, monkeypatch, caplog
):
    monkeypatch.setattr(webhooks, "MIN_RETRY_DELAY", 0)
    monkeypatch.setattr(webhooks, "MAX_PROBE_INTERVAL", 0.01)
    monkeypatch.setattr(webhooks, "RESPONSE_TIMEOUT_SECONDS", 600)
    with StubServer(respond_with(200)) as redirect_target:
        redirect = respond_with(307, Location=redirect_target.url)
        with (
            StubServer(respond_with(500), redirect, respond_with(200)) as server,
            start_sender(server, database),
        ):
            moderate_images(intake, database)
            [delivery] = wait_until(lambda: list_deliveries(database, status="delivered"))
    assert delivery.attempts == len(server.requests) == 3
    assert {request.headers["webhook-id"] for request in server.requests} == {delivery.id}
    assert redirect_target.requests == []
    assert "status 500" in caplog.text
    assert "SECRET" not in caplog.text


def test_an_attempt_without_a_response_times_out(intake, database, monkeypatch):
    monkeypatch.setattr(webhooks, "RESPONSE_TIMEOUT_SECONDS", 0.1)
    with StubServer(lambda _: None) as server, start_sender(server, database):
        moderate_images(intake, database)
        [delivery] = wait_until(lambda: [x for x in list_deliveries(database) if x.attempts])
    assert (delivery.status, delivery.result) == ("pending", "no response within 0.1 seconds")


def test_two_hosts_send_each_verdict_once(intake, database):
    with (
        StubServer(respond_with(200, b"ok")) as server,
        start_sender(server, database),
        start_sender(server, database),
    ):
        ids = [image_id for _ in range(6) for image_id in moderate_images(intake, database, 20)]
        wait_until(lambda: len(list_deliveries(database, status="delivered")) == len(ids))
    assert sorted(payload["id"] for payload in verify_payloads(server)) == sorted(ids)


def test_an_unavailable_receiver_is_only_probed(intake, database):
    with StubServer(respond_with(503, Retry_After=900)) as server, start_sender(server, database):
        moderate_images(intake, database, webhooks.PROBE_SIZE)
        wait_until(
            lambda: (
                sum(entry.attempts for entry in list_deliveries(database)) == webhooks.PROBE_SIZE
            )
        )
        first = list_deliveries(database)[0]
        moderate_images(intake, database, 40)
        wait_until(lambda: len(server.requests) > webhooks.PROBE_SIZE)
    assert len(server.requests) <= 3 * webhooks.PROBE_SIZE
    assert round((first.due_at - first.tried_at).total_seconds()) == 900


def create_id_responder(accepted_ids, rejection):
    def send_response(handler):
        is_accepted = handler.headers["webhook-id"].partition("_")[0] in accepted_ids
        (respond_with(204) if is_accepted else rejection)(handler)

    return send_response


@pytest.mark.parametrize("status", [404, 500, 503, None], ids=str)
def test_a_new_delivery_overtakes_older_ones_that_fail(status, intake, database, monkeypatch):
    monkeypatch.setattr(webhooks, "RESPONSE_TIMEOUT_SECONDS", 600)
    monkeypatch.setattr(webhooks, "PRIORITY_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr(webhooks, "SLOT_TIMEOUT_SECONDS", 0.4)
    accepted_ids, release = [], threading.Event()
    rejection = respond_with(status) if status else respond_after(release, respond_with(500))
    with (
        StubServer(create_id_responder(accepted_ids, rejection)) as server,
        start_sender(server, database),
    ):
        moderate_images(intake, database, webhooks.PROBE_SIZE)
        wait_until(lambda: len(server.requests) >= webhooks.PROBE_SIZE)
        moderate_images(intake, database, 200)
        wait_until(lambda: len(list_deliveries(database)) > 200)
        accepted_ids += enqueue_images(intake, 1)
        finish_batch(database, claim_batch(database, 1))
        [delivery] = wait_until(lambda: list_deliveries(database, status="delivered"))
        release.set()
    assert (delivery.image_id, delivery.attempts) == (accepted_ids[0], 1)


@pytest.mark.parametrize("status", [422, 500])
def test_rejections_throttle_retries_but_no_first_attempt(status, intake, database, monkeypatch):
    monkeypatch.setattr(webhooks, "MIN_RETRY_DELAY", 0)
    with StubServer(respond_with(status)) as server, start_sender(server, database):
        moderate_images(intake, database, webhooks.PROBE_SIZE)
        wait_until(
            lambda: (
                sum(entry.attempts for entry in list_deliveries(database)) >= webhooks.PROBE_SIZE
            )
        )
        ids = set(moderate_images(intake, database, 200))
        wait_until(lambda: ids <= {payload["id"] for payload in verify_payloads(server)})
    assert len(server.requests) < 300


def test_a_response_with_large_headers_counts_as_delivered(intake, database):
    with StubServer(respond_with(204, **LARGE_HEADERS)) as server, start_sender(server, database):
        moderate_images(intake, database)
        [delivery] = wait_until(
            lambda: [entry for entry in list_deliveries(database) if entry.attempts]
        )
    assert delivery.status == "delivered"


def test_a_stalled_response_blocks_no_other_delivery(intake, database, monkeypatch):
    monkeypatch.setattr(webhooks, "RESPONSE_TIMEOUT_SECONDS", 600)
    release = threading.Event()
    with (
        StubServer(respond_after(release, respond_with(200)), respond_with(200)) as server,
        start_sender(server, database),
    ):
        moderate_images(intake, database)
        wait_until(lambda: server.requests)
        moderate_images(intake, database, 3)
        wait_until(lambda: len(list_deliveries(database, status="delivered")) == 3)
        assert [entry.attempts for entry in list_deliveries(database, status="pending")] == [0]
        release.set()


def test_close_releases_the_deliveries_that_await_a_response(intake, database):
    release = threading.Event()
    with (
        StubServer(respond_after(release, respond_with(200))) as server,
        start_sender(server, database),
    ):
        moderate_images(intake, database)
        wait_until(lambda: server.requests)
    release.set()
    with database.write() as connection:
        assert [message.attempts for message in deliveries.claim_deliveries(connection, 9, 30)] == [
            0
        ]


@pytest.mark.parametrize("secret", [None, "hunter2", "whsec_c2hvcnQ=", "whsec_" + "é" * 44])
def test_a_url_needs_a_valid_secret(secret):
    with pytest.raises(FigleafError, match="FIGLEAF_WEBHOOK_SECRET"):
        webhooks.create_receiver(Settings(webhook_url=StubServer().url, webhook_secret=secret))


def test_an_invalid_setting_aborts_startup(monkeypatch):
    monkeypatch.setenv("FIGLEAF_WEBHOOK_URL", "platform/hook?token=SECRET")
    process = subprocess.run([FIGLEAF, "worker"], capture_output=True, text=True, timeout=120)
    assert process.returncode == 2 and "SECRET" not in process.stderr
    messages = [x for x in process.stderr.splitlines() if COMPILING_MESSAGE not in x]
    assert messages == ["figleaf: FIGLEAF_WEBHOOK_URL must be an http:// or https:// URL"]


def test_a_receiver_that_is_down_across_a_restart_gets_every_verdict():
    receiver = StubServer(respond_with(204))
    webhook_variables = {"FIGLEAF_WEBHOOK_URL": receiver.url, "FIGLEAF_WEBHOOK_SECRET": SECRET}
    with (
        StubServer(respond_with(body=create_png(BLUE))) as cdn,
        Serve(FIGLEAF_FETCH_ALLOW=cdn.url, **webhook_variables) as service,
    ):

        def submit_url():
            return service.client.post("/v1/images?wait=120", json={"url": cdn.url}).json()

        verdicts = [submit_url() for _ in range(5)]
        assert service.stop() == 0
        service.start()
        verdicts.append(submit_url())
        with receiver:
            wait_until(
                lambda: (
                    len({payload["id"] for payload in verify_payloads(receiver)}) == len(verdicts)
                )
            )
    assert {payload["outcome"] for payload in verdicts} == {"allow"}
    assert all(payload in verdicts for payload in verify_payloads(receiver))
