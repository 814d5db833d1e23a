import socket

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import ModerationError
from figleaf.database import workers
from figleaf.database.jobs import JobResult
from figleaf.services import verdicts
from tests.database.rows import claim_batch, enqueue_images, read_record

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def run_jobs(*arguments):
    return CliRunner().invoke(app, ["jobs", *arguments])


def test_the_check_passes_only_for_a_ready_worker_on_this_host(database, intake):
    def send_heartbeat(host, problem):
        with database.write() as connection:
            workers.record_heartbeat(connection, f"one@{host}/7", problem)

    enqueue_images(intake, 2, "backfill")
    assert "live: 0 waiting\nbackfill: 2 waiting, the oldest for" in run_jobs("status").stdout
    send_heartbeat("elsewhere", None)
    send_heartbeat(socket.gethostname(), "the model is damaged")
    result = run_jobs("status", "--check")
    assert "the model is damaged" in result.stdout
    assert "no worker on this host" in str(result.exception)
    send_heartbeat(socket.gethostname(), None)
    assert run_jobs("status", "--check").exit_code == 0


def test_only_retryable_errors_are_listed_and_retried(database, intake):
    retryable_id, corrupt_id = enqueue_images(intake, 2)
    lease = claim_batch(database)
    errors = [
        ModerationError("time_limit", "slow", is_retryable=True),
        ModerationError("corrupt", "bad"),
    ]
    with database.write() as connection:
        verdicts.finish_jobs(
            connection, lease, list(map(JobResult.from_error, lease.jobs, errors, strict=True))
        )
    assert [line.split("\t")[::2] for line in run_jobs("list").stdout.splitlines()] == [
        [retryable_id, "time_limit"]
    ]
    assert corrupt_id in str(run_jobs("retry", retryable_id, corrupt_id).exception)
    assert [read_record(database, image_id).status for image_id in (retryable_id, corrupt_id)] == [
        "queued",
        "done",
    ]
