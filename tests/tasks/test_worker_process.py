"""The loop of a `WorkerProcess`, run in the test process on real databases."""

import io
import threading
from contextlib import closing
from unittest.mock import DEFAULT, Mock

import pytest

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database import jobs, records, version_counters, workers
from figleaf.database.tables import images, previews, skin_maps
from figleaf.detectors.skin.detector import SkinDetector
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.settings import load_settings
from figleaf.storage.blobs import UPLOADS, DirectoryBlobStore, get_upload_key
from figleaf.tasks import batch, worker_process
from figleaf.tasks.moderator import JobModerator
from figleaf.tasks.worker_process import WorkerProcess
from tests.database.rows import backdate_column, enqueue_images, read_record
from tests.servers import wait_until
from tests.shapes import BLUE, GREY, create_png


@pytest.fixture
def worker(database, notifier, monkeypatch):
    monkeypatch.setattr(worker_process, "RETRY_SECONDS", 0)
    monkeypatch.setattr(worker_process, "TASK_SECONDS", 60)
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        yield worker


def has_thumbnails(database, image_id):
    with database.read() as connection:
        stored = records.get_record(connection, image_id)
        return [
            records.get_thumbnail(connection, table, stored) is not None
            for table in (skin_maps, previews)
        ]


def test_each_file_gets_its_verdict_and_only_a_flagged_one_keeps_a_preview(
    database, blobs, intake, worker
):
    ids = [
        enqueue_images(intake, content=content)[0]
        for content in (create_png(BLUE), create_png(GREY), b"<html></html>")
    ]
    worker.drain()
    assert [read_record(database, image_id).outcome for image_id in ids] == [
        "allow",
        "review",
        "error",
    ]
    assert [has_thumbnails(database, image_id) for image_id in ids] == [
        [True, False],
        [True, True],
        [False] * 2,
    ]
    assert list(blobs.list(UPLOADS)) == []


def test_storage_outage_never_becomes_a_verdict(database, intake, worker, monkeypatch):
    def raise_unavailable(*_):
        raise UnavailableError("down")

    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    with monkeypatch.context() as patch:
        patch.setattr(DirectoryBlobStore, "get", raise_unavailable)
        for _ in range(12):
            worker.drain()
            backdate_column(database, images.c.due_at, 1)
        patch.setattr(
            DirectoryBlobStore, "get", lambda *_: None
        )  # reachable, but still starting up
        worker.drain()
        backdate_column(database, images.c.due_at, 1)
    assert read_record(database, image_id).status == "queued"
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"


def test_live_upload_preempts_a_backfill_batch(database, intake, worker, monkeypatch):
    moderate, order = JobModerator.moderate, []

    def moderate_and_enqueue(self, job, data):
        order.append(job.lane)
        if len(order) == 9:  # within the batch of 8 to 15
            enqueue_images(intake, content=create_png(BLUE))
        return moderate(self, job, data)

    monkeypatch.setattr(batch, "LIVE_POLL_SECONDS", 0)
    monkeypatch.setattr(batch, "BATCH_SECONDS", {"live": 60, "backfill": 60})
    monkeypatch.setattr(JobModerator, "moderate", moderate_and_enqueue)
    backfill = enqueue_images(intake, 20, "backfill", create_png(BLUE))
    worker.drain()
    assert order == ["backfill"] * 9 + ["live"] + ["backfill"] * 11
    assert {read_record(database, image_id).outcome for image_id in backfill} == {"allow"}


def test_a_backfill_does_not_wait_for_its_deletion_but_closing_does(
    database, blobs, intake, worker, monkeypatch
):
    resumed, delete = threading.Event(), DirectoryBlobStore.delete
    (image_id,) = enqueue_images(intake, 1, "backfill", create_png(BLUE))
    monkeypatch.setattr(DirectoryBlobStore, "delete", lambda *x: resumed.wait(60) and delete(*x))
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"
    assert len(list(blobs.list(UPLOADS))) == 1
    resumed.set()
    worker.close()
    assert list(blobs.list(UPLOADS)) == []


def test_a_failed_deletion_is_logged(database, intake, worker, monkeypatch, caplog):
    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    monkeypatch.setattr(
        DirectoryBlobStore, "delete", Mock(side_effect=UnavailableError("read-only"))
    )
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"
    assert "uploads were not deleted, and the sweeper will retry: read-only" in caplog.text


def test_missing_uploads_do_not_block_other_jobs(database, blobs, intake, worker):
    blobs.delete([get_upload_key(image_id) for image_id in enqueue_images(intake, 20)])
    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"


@pytest.mark.parametrize("replacement", [None, create_png(GREY)], ids=["missing", "replaced"])
def test_permanently_missing_upload_ends_as_a_retryable_error(
    replacement, database, blobs, intake, worker
):
    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    blobs.delete([get_upload_key(image_id)])
    if replacement:
        blobs.put(get_upload_key(image_id), io.BytesIO(replacement))
    for _ in range(worker_process.MISSING_UPLOAD_RETRIES + 1):
        worker.drain()
        backdate_column(database, images.c.due_at, 1)
    with database.read() as connection:
        assert [record.reasons[0].code for record in records.iter_retriable(connection)] == [
            "upload_missing"
        ]


def test_exception_on_one_image_keeps_its_upload_and_fails_no_other(
    database, blobs, intake, worker, monkeypatch
):
    moderate = ModerationPipeline.moderate

    def moderate_or_raise(self, data, *arguments):
        if data == create_png(GREY):
            raise MemoryError
        return moderate(self, data, *arguments)

    monkeypatch.setattr(ModerationPipeline, "moderate", moderate_or_raise)
    failing_id, other_id = (
        enqueue_images(intake, content=create_png(colours))[0] for colours in (GREY, BLUE)
    )
    worker.drain()
    assert (read_record(database, failing_id).outcome, read_record(database, other_id).outcome) == (
        "error",
        "allow",
    )
    assert [name for name, _ in blobs.list(UPLOADS)] == [failing_id]


@pytest.mark.parametrize(
    ("error", "expected_message"),
    [
        (FigleafError("the file is damaged"), "the file is damaged"),
        (UnavailableError("the storage is down: no route to s3.internal"), "the storage is down"),
    ],
)
def test_worker_that_cannot_load_models_claims_no_jobs_and_reports_the_cause(
    database, intake, worker, monkeypatch, error, expected_message
):
    def raise_error(*_):
        raise error

    def get_problems():
        with database.read() as connection:
            return workers.summarize_workers(connection).problems

    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    with database.write() as connection:
        version_counters.increment_version(connection, "models")
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "get_active_ids", lambda _: ("another@1",))
        patch.setattr(catalog, "load_active_models", raise_error)
        worker.drain()
        assert read_record(database, image_id).status == "queued"
        assert wait_until(get_problems) == (expected_message,)
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"


def test_a_notified_worker_finds_a_job_that_is_committed_after_its_first_query(
    database, intake, worker, monkeypatch
):
    get_next_lane, image_ids = jobs.get_next_lane, []

    def query_and_enqueue(connection):
        lane = get_next_lane(connection)
        if not image_ids:
            image_ids.extend(enqueue_images(intake, content=create_png(BLUE)))
        return lane

    monkeypatch.setattr(jobs, "get_next_lane", query_and_enqueue)
    monkeypatch.setattr("figleaf.tasks.worker_process.LINGER_SECONDS", 0.1)
    worker.drain()
    assert read_record(database, *image_ids).outcome == "allow"


def test_exception_inside_the_pipeline_is_logged_with_its_traceback(
    database, intake, worker, monkeypatch, caplog
):
    monkeypatch.setattr(SkinDetector, "detect", Mock(side_effect=KeyError("a bug")))
    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    worker.drain()
    assert read_record(database, image_id).reasons[0].code == "model_failed"
    assert [record.picture for record in caplog.records if record.exc_info] == [image_id]
    assert "Traceback" in caplog.text and "KeyError: 'a bug'" in caplog.text


def test_commit_is_retried_and_its_outage_is_logged_once(
    database, intake, worker, monkeypatch, caplog
):
    errors = [UnavailableError("down")] * 3
    release_jobs = Mock(wraps=jobs.release_jobs, side_effect=[*errors, DEFAULT])
    monkeypatch.setattr(jobs, "release_jobs", release_jobs)
    monkeypatch.setattr(batch, "COMMIT_RETRY_SECONDS", 0)
    (image_id,) = enqueue_images(intake, content=create_png(BLUE))
    worker.drain()
    assert read_record(database, image_id).outcome == "allow"
    assert caplog.messages.count("retrying the commit: down") == 1
