"""A platform's own Celery app, which knows only the task's name, against a real worker."""

import hashlib
import json

import pytest
from celery import Celery
from celery.exceptions import Reject
from sqlalchemy import select, update

from figleaf.core.errors import UnavailableError
from figleaf.database import jobs
from figleaf.database.jobs import JobResult
from figleaf.database.records import Record
from figleaf.database.tables import images
from figleaf.services import verdicts
from figleaf.services.fetching.http_client import FetchError
from figleaf.services.intake import BacklogFullError
from figleaf.tasks.submit_worker import SubmitTask
from tests.servers import wait_until
from tests.service import Worker
from tests.shapes import BLUE, create_png
from tests.sites import StubServer, respond_with

URL = "https://cdn.example/a.jpg?signature=SECRET"  # never fetched: those tests run no fetcher


def read_records(database):
    with database.read() as connection:
        return [Record.from_row(row) for row in connection.execute(select(images).order_by("seq"))]


@pytest.fixture
def task(intake, database):
    return SubmitTask(intake, database).run


def test_duplicate_message_creates_one_record(task, database):
    task(url=URL, idempotency_key=7, external_id=1842, lane="backfill")
    task(URL, "7", "1842")
    assert [(record.external_id, record.status) for record in read_records(database)] == [
        ("1842", "queued")
    ]


def test_re_signed_url_adds_no_record_and_a_different_url_is_rejected_once(task, database):
    task(f"{URL}1&id=1", "key")
    with database.write() as connection:
        lease = jobs.claim_jobs(connection, 1, to_fetch=True)
        jobs.mark_fetched(connection, [jobs.FetchedJob(lease, lease.jobs[0], "0" * 64)])
    task(f"{URL}2&id=1", "key")
    assert len(read_records(database)) == 1
    with database.read() as connection:
        assert connection.scalar(select(images.c.url)) is None
    task(f"{URL}3&id=2", "key")
    task(f"{URL}4&id=2", "key")
    assert [record.outcome for record in read_records(database)] == [None, "error"]


def test_a_re_signed_url_replaces_one_that_is_pending_or_has_failed(task, database):
    task(URL, "key")
    for renewed_url in (f"{URL}1", f"{URL}2"):
        task(renewed_url, "key")
        with database.write() as connection:
            lease = jobs.claim_jobs(connection, 1, to_fetch=True)
            assert lease.jobs[0].url == renewed_url
            verdicts.finish_jobs(
                connection, lease, [JobResult.from_error(lease.jobs[0], FetchError("403"))]
            )
        task(renewed_url, "key")
        assert [record.outcome for record in read_records(database)] == ["error"]


def test_a_request_hash_that_includes_the_signature_still_matches(task, database):
    task(URL, "key")
    released_hash = hashlib.sha256(json.dumps([URL, None, "default"]).encode()).hexdigest()
    with database.write() as connection:
        connection.execute(update(images).values(request_hash=released_hash))
    task(URL, "key")
    assert len(read_records(database)) == 1


@pytest.mark.parametrize(
    ("overrides", "cause", "name"),
    [
        ({"url": "ftp://SECRET"}, "must start with", "key"),
        ({"url": "ftp://SECRET", "idempotency_key": URL}, "must start with", None),
        ({"url": b"SECRET\xff", "external_id": "post"}, "url: ", "post"),
        ({"polcy": "strict", "external_id": "post"}, "polcy: ", "post"),
        ({"policy": "lax"}, "no policy named 'lax'", "key"),
        ({"lane": "slow"}, "lane: ", "key"),
        ({"external_id": "a\0"}, "control characters", "key"),
        ({"idempotency_key": None, "external_id": 5}, "idempotency_key: ", "5"),
    ],
)
def test_rejection_creates_an_error_record_and_does_not_use_the_key(
    overrides, cause, name, task, database
):
    valid = {"url": URL, "idempotency_key": "key"}
    for arguments in (valid | overrides, valid | overrides, valid):
        task(**arguments)
    rejected, accepted = read_records(database)
    assert (rejected.outcome, rejected.reasons[0].code) == ("error", "refused")
    assert cause in rejected.reasons[0].detail
    assert rejected.external_id == name
    assert "SECRET" not in str(rejected.to_public_dict())
    assert accepted.status == "queued"


@pytest.mark.parametrize(
    "error", [UnavailableError("down"), BacklogFullError("full"), KeyError(URL)]
)
def test_server_side_error_requeues_the_message(error, task, intake, monkeypatch, caplog):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(intake, "accept", raise_error)
    with pytest.raises(Reject) as raised:
        task(URL, "key")
    assert raised.value.requeue
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_platform_enqueues_by_name_on_a_redis_that_it_shares(redis_server, database):
    platform = Celery(broker=redis_server.url, set_as_current=False)
    redis = redis_server.create_client()
    with StubServer(respond_with(body=create_png(BLUE))) as cdn:
        url = f"{cdn.url}/?signature=SECRET"

        def send_task(key, name="figleaf.submit", queue="figleaf.submit", lane="live", **options):
            arguments = {"url": url, "idempotency_key": key, "external_id": key, "lane": lane}
            platform.send_task(name, kwargs=arguments, queue=queue, **options)

        send_task("own", name="platform.resize", queue="celery")
        send_task("misnamed", name="figleaf.sumbit")
        send_task("pickled", serializer="pickle")
        send_task("live")
        backfill_keys = [f"old-{number}" for number in range(3)]
        for key in backfill_keys:  # more than the lane holds
            send_task(key, queue="figleaf.backfill", lane="backfill")
        with Worker(FIGLEAF_FETCH_ALLOW=cdn.url, FIGLEAF_MAX_BACKFILL="1") as worker:
            wait_until(
                lambda: [record.outcome for record in read_records(database)] == ["allow"] * 4
            )
            wait_until(lambda: not redis.exists("figleaf.submit", "figleaf.backfill"))
            log = worker.read_log()
    assert sorted(record.external_id for record in read_records(database)) == [
        "live",
        *backfill_keys,
    ]
    assert redis.llen("celery") == 1
    assert "backlog has reached its limit" in log
    assert "unregistered task" in log
    assert "ContentDisallowed" in log
    assert "SECRET" not in log
