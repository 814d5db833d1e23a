import hashlib
import logging
import threading
from contextlib import closing
from unittest.mock import Mock

import pytest
from sqlalchemy import select

from figleaf.core.errors import UnavailableError
from figleaf.database import jobs
from figleaf.database.tables import images
from figleaf.services import remoderation, retention
from figleaf.services.fetching import fetcher
from figleaf.services.intake import Intake
from figleaf.services.submissions import Submission
from figleaf.settings import Settings
from figleaf.storage.blobs import UPLOADS, get_upload_key
from tests.database.rows import claim_batch, expire_all_leases, finish_batch, read_record
from tests.servers import wait_until
from tests.sites import StubServer, respond_after, respond_with

IMAGE_RESPONSE = respond_with(body=b"image")


class Service:
    def __init__(self, database, blobs, notifier):
        self.database = database
        self._dependencies = (Settings(fetch_allow="127.0.0.1"), database, blobs, notifier)
        self.intake = Intake(*self._dependencies)

    def submit(self, server, count=1, lane="live"):
        submissions = [Submission(f"{server.url}/?signature=SECRET")] * count
        return [result.id for result in self.intake.accept(submissions, lane)]

    def start_fetcher(self):
        return closing(fetcher.Fetcher(*self._dependencies))

    def get_row(self, image_id):
        with self.database.read() as connection:
            return connection.execute(select(images).where(images.c.id == image_id)).one()

    def wait_until_fetched(self, image_id):
        return wait_until(lambda: self.get_row(image_id).sha256)


@pytest.fixture
def service(database, blobs, notifier, monkeypatch):
    monkeypatch.setattr(fetcher, "RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(fetcher, "UNAVAILABLE_RETRY_SECONDS", 0.01)
    return Service(database, blobs, notifier)


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def test_a_fetched_image_is_queued_and_its_url_is_cleared(service, blobs):
    with StubServer(respond_with(503), IMAGE_RESPONSE) as server, service.start_fetcher():
        [image_id] = service.submit(server)
        assert service.wait_until_fetched(image_id) == hashlib.sha256(b"image").hexdigest()
    row = service.get_row(image_id)
    assert (row.status, row.url, row.attempts, row.faults) == ("queued", None, 0, 0)
    assert blobs.get(get_upload_key(image_id)) == b"image"


@pytest.mark.parametrize(("body", "expected"), [(b"image", "queued"), (b"other", "done")])
def test_a_backfill_accepts_only_the_bytes_that_were_fetched_before(body, expected, service):
    with StubServer(IMAGE_RESPONSE, respond_with(body=body)) as server, service.start_fetcher():
        [image_id] = service.submit(server)
        sha256 = service.wait_until_fetched(image_id)
        finish_batch(service.database, claim_batch(service.database))
        with service.database.write() as connection:
            remoderation.requeue_records(connection, {image_id: server.url})
        row = wait_until(lambda: ((x := service.get_row(image_id)).outcome or not x.url) and x)
    assert (row.status, row.sha256) == (expected, sha256)
    assert row.outcome == ("error" if expected == "done" else None)


@pytest.mark.parametrize(("status", "request_count"), [(404, 1), (500, 3)])
def test_a_failed_fetch_ends_as_an_error_that_can_be_retried(
    status, request_count, service, caplog
):
    caplog.set_level(logging.INFO)
    with StubServer(respond_with(status)) as server, service.start_fetcher():
        [image_id] = service.submit(server)
        wait_until(lambda: service.get_row(image_id).outcome == "error")
        [reason] = read_record(service.database, image_id).reasons
        assert reason.detail == f"the host responded with status {status}"
        assert len(server.requests) == request_count
        server.responders = [IMAGE_RESPONSE]
        with service.database.write() as connection:
            assert jobs.retry_jobs(connection) == [image_id]
        service.wait_until_fetched(image_id)
    assert "SECRET" not in caplog.text


def test_retry_after_defers_the_job(service):
    with StubServer(respond_with(429, Retry_After=900)) as server, service.start_fetcher():
        [image_id] = service.submit(server)
        wait_until(lambda: service.get_row(image_id).faults)
    row = service.get_row(image_id)
    assert (row.due_at - row.created_at).total_seconds() >= 900


def test_a_stalled_host_at_the_head_of_the_queue_blocks_no_other(service, release):
    with (
        StubServer(respond_after(release, IMAGE_RESPONSE)) as stalled,
        StubServer(IMAGE_RESPONSE) as fast,
    ):
        stalled_ids = service.submit(stalled, 2 * fetcher.MAX_FETCHES)
        [image_id] = service.submit(fast)
        with service.start_fetcher():
            service.wait_until_fetched(image_id)
            assert len(stalled.requests) <= fetcher.MAX_FETCHES_PER_HOST
            release.set()
            for stalled_id in stalled_ids:
                service.wait_until_fetched(stalled_id)


def test_two_hosts_fetch_each_url_once(service):
    with StubServer(IMAGE_RESPONSE) as server, service.start_fetcher(), service.start_fetcher():
        for image_id in service.submit(server, 60):
            service.wait_until_fetched(image_id)
    assert len(server.requests) == 60


def test_a_backfill_is_not_fetched_far_ahead_of_moderation(service):
    service.submit(StubServer(), lane="backfill")
    [live] = service.submit(StubServer())
    with service.database.write() as connection:
        assert len(jobs.get_due_urls(connection, 9)) == 2
        waiting = range(jobs.MAX_PREFETCHED + 1)
        jobs.enqueue_jobs(
            connection, [{"id": str(n), "policy": "", "lane": "live"} for n in waiting]
        )
    with service.database.read() as connection:
        assert list(jobs.get_due_urls(connection, 9)) == [service.get_row(live).seq]


def test_a_storage_outage_is_retried_without_another_download(service, blobs, monkeypatch):
    errors, put = [UnavailableError("the storage is full")] * 9, blobs.put

    def put_after_errors(key, content):
        if errors:
            raise errors.pop()
        put(key, content)

    monkeypatch.setattr(blobs, "put", put_after_errors)
    with StubServer(IMAGE_RESPONSE) as server, service.start_fetcher():
        service.wait_until_fetched(*service.submit(server))
    assert (errors, len(server.requests)) == ([], 1)


def test_a_record_erased_during_storage_leaves_no_upload(service, blobs, monkeypatch):
    stored, put = threading.Event(), blobs.put

    def erase_then_put(key, content):
        retention.erase_image(service.database, blobs, key.partition("/")[2])
        put(key, content)
        stored.set()

    monkeypatch.setattr(blobs, "put", erase_then_put)
    with StubServer(IMAGE_RESPONSE) as server, service.start_fetcher() as running:
        service.submit(server)
        wait_until(lambda: stored.is_set() and not running._running)
    assert list(blobs.list(UPLOADS)) == []


def test_a_fetch_that_lost_its_lease_does_not_overwrite_the_upload(service, blobs, release):
    with (
        StubServer(respond_after(release, respond_with(body=b"stale")), IMAGE_RESPONSE) as server,
        service.start_fetcher() as running,
    ):
        [image_id] = service.submit(server)
        wait_until(lambda: server.requests and expire_all_leases(service.database))
        service.wait_until_fetched(image_id)
        release.set()
        wait_until(lambda: not running._running)
    assert blobs.get(get_upload_key(image_id)) == b"image"


def test_a_long_fetch_renews_its_lease_and_is_released_on_close(service, release, monkeypatch):
    monkeypatch.setattr(jobs, "LEASE_SECONDS", 0.2)  # sets how often it is renewed
    with StubServer(respond_after(release, IMAGE_RESPONSE)) as server, service.start_fetcher():
        [image_id] = service.submit(server)
        wait_until(lambda: server.requests)
        first = service.get_row(image_id).due_at
        wait_until(lambda: service.get_row(image_id).due_at > first)
    row = service.get_row(image_id)
    assert (row.status, row.attempts, row.faults) == ("queued", 0, 0)


def test_a_fetched_video_has_its_own_size_limit_and_is_marked(service, download):
    video = b"\0\0\0\x18ftypmp42".ljust(5000, b"\0")
    with StubServer(respond_with(body=video)) as server, service.start_fetcher():
        assert download(server.url, max_bytes=1000, max_video_bytes=5000) == video
        [image_id] = service.submit(server)
        service.wait_until_fetched(image_id)
    assert service.get_row(image_id).has_video


def test_a_url_notifies_the_workers_only_once_it_is_fetched(service, notifier, monkeypatch):
    monkeypatch.setattr(notifier, "notify_workers", notify_workers := Mock())
    with StubServer(IMAGE_RESPONSE) as server:
        service.submit(server)
        assert not notify_workers.called
        with service.start_fetcher():
            wait_until(lambda: notify_workers.called)


def test_jobs_beyond_the_limit_of_their_host_do_not_wait_for_the_next_poll(service, monkeypatch):
    monkeypatch.setattr(fetcher, "POLL_SECONDS", 3600)
    with StubServer(IMAGE_RESPONSE) as server:
        image_ids = service.submit(server, 3 * fetcher.MAX_FETCHES_PER_HOST + 1)
        with service.start_fetcher():
            for image_id in image_ids:
                service.wait_until_fetched(image_id)
