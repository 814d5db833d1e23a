"""The delivery log, through the API and through the command line."""

import pytest
from typer.testing import CliRunner

from figleaf.cli.webhooks import app as commands
from figleaf.database import deliveries
from figleaf.services.webhooks import create_receiver
from figleaf.settings import Settings
from tests.database.outbox import queue_deliveries


@pytest.fixture
def ids(intake, database):
    """Return the ids of three deliveries, newest first: two failed and one delivered."""
    queue_deliveries(intake, database, 3, seconds_ago=61)
    with database.write() as connection:
        first, *others = claimed = deliveries.claim_deliveries(connection, 3, 30)
        failures = [deliveries.Attempt(delivery, "status 500", 1) for delivery in others]
        deliveries.record_attempts(
            connection,
            claimed,
            [deliveries.Attempt(first, "status 204"), *failures],
            retry_window=60,
        )
    return [delivery.id for delivery in reversed(claimed)]


def test_deliveries_are_paginated_filtered_and_resent(ids, client):
    def list_ids(**query):
        return [item["id"] for item in client.get("/v1/deliveries", params=query).json()["items"]]

    page = client.get("/v1/deliveries?limit=2").json()
    assert (page["items"][0]["status"], page["items"][0]["result"]) == ("failed", "status 500")
    assert list_ids(cursor=page["next_cursor"]) == list_ids(status="delivered") == ids[2:]
    assert list_ids(image_id=page["items"][1]["image_id"]) == [ids[1]]
    assert client.post("/v1/deliveries/resend-failed").json() == {"queued": 2}
    assert client.post(f"/v1/deliveries/{ids[2]}/resend").json() == {"queued": 1}
    assert list_ids(status="pending") == ids
    for unknown in (f"{ids[0]}0", "%00_1", "a_" + "9" * 30):
        assert client.post(f"/v1/deliveries/{unknown}/resend").status_code == 404


def test_the_command_line_lists_and_resends(ids):
    def run_command(*arguments):
        return CliRunner().invoke(commands, arguments)

    lines = run_command("list", "--status", "failed").stdout.splitlines()
    assert [line.split("\t")[:4] for line in lines] == [
        [delivery_id, "allow", "failed", "1"] for delivery_id in ids[:2]
    ]
    assert run_command("resend", "--failed").stdout == "Queued 2 again.\n"
    partial_result = run_command("resend", ids[2], "other")
    assert partial_result.stdout == "Queued 1 again.\n"
    assert str(partial_result.exception) == "there is no delivery other"
    assert "3 pending and 0 failed" in run_command("list").stderr


def test_a_generated_secret_is_accepted():
    secret = CliRunner().invoke(commands, ["secret"]).stdout
    assert create_receiver(Settings(webhook_url="https://platform.example", webhook_secret=secret))
