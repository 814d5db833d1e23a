"""The whole service as real processes: HTTP in, SQL and metrics out."""

import os
import signal
from collections import Counter

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import text

from figleaf.storage.blobs import UPLOADS
from tests.database.rows import enqueue_images, read_record
from tests.servers import HANG_TIMEOUT, wait_until
from tests.service import Serve, Worker
from tests.shapes import BLUE, create_png


def read_verdicts(database):
    with database.read() as connection:
        return connection.execute(text("SELECT * FROM verdicts WHERE status = 'done'")).all()


def has_exited(processes):
    return not any(
        process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes
    )


@pytest.mark.parametrize("broker", ["files", "redis"])
def test_photos_sent_over_http_get_one_verdict_each(broker, database, blobs, data, request):
    if broker == "redis":
        request.getfixturevalue("redis_server")
    photos = sorted(data.glob("photos/*/*"))[::25]
    with Serve(workers=2) as service:
        ids = [
            service.client.post("/v1/images", content=path.read_bytes()).json()["id"]
            for path in photos
        ]
        wait_until(lambda: len(read_verdicts(database)) == len(photos))
        metrics = text_string_to_metric_families(service.client.get("/metrics").text)
        samples = next(metric for metric in metrics if metric.name == "figleaf_verdicts").samples
        assert ids[0] in service.read_log()
    rows = read_verdicts(database)
    assert sorted((row.id, row.revision) for row in rows) == sorted(
        (image_id, 1) for image_id in ids
    )
    outcomes = Counter(row.outcome for row in rows)
    assert set(outcomes) == {"allow", "review"}
    assert {
        sample.labels["outcome"]: sample.value for sample in samples if sample.value
    } == outcomes
    assert list(blobs.list(UPLOADS)) == []


@pytest.mark.parametrize(
    ("signal_number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_serve_leaves_no_process_after_any_signal(signal_number, status):
    with Serve() as service:
        processes = service.list_processes()
        assert len(processes) == 3
        service.process.send_signal(signal_number)
        assert service.process.wait() == status
        wait_until(lambda: has_exited(processes))
        assert "Traceback" not in service.read_log()


@pytest.mark.parametrize("service_class", [Worker, Serve])
def test_sigterm_delivered_to_any_thread_stops_the_service(service_class):
    with service_class() as service:
        os.kill(service.list_processes()[0].threads()[1].id, signal.SIGTERM)
        assert service.process.wait(HANG_TIMEOUT) == 0


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("setting", "code"),
    [
        ({"FIGLEAF_PICTURE_SECONDS": "1"}, "time_limit"),
        ({"FIGLEAF_PICTURE_MEGABYTES": "600"}, "memory_limit"),
    ],
)
def test_image_over_a_limit_gets_an_error_and_the_others_are_processed(
    setting, code, database, intake, data
):
    huge = (data / "formats/heif/200MP.heic").read_bytes()
    ids = [
        enqueue_images(intake, content=content)[0]
        for content in (create_png(BLUE), create_png(BLUE), huge, create_png(BLUE))
    ]
    with Worker(**setting):
        wait_until(lambda: len(read_verdicts(database)) == 4)
    records = [read_record(database, image_id) for image_id in ids]
    huge_record = records.pop(2)
    assert (huge_record.outcome, huge_record.reasons[0].code) == ("error", code)
    for record in records:  # on a stalled machine, a small image can reach the time limit too
        assert record.outcome == "allow" or record.reasons[0].code == code == "time_limit"


def assert_upload_is_allowed(service):
    response = service.client.post("/v1/images?wait=120", content=create_png(BLUE))
    assert response.json()["outcome"] == "allow"


def test_jobs_are_processed_while_redis_is_frozen(redis_server):
    with Serve() as service:
        assert_upload_is_allowed(service)
        with redis_server.freeze_processes():
            assert_upload_is_allowed(service)
            wait_until(lambda: "the broker is unavailable" in service.read_log())


def test_jobs_are_processed_and_children_replaced_if_redis_is_down_at_start(redis_server):
    redis_server.kill()
    with Serve() as service:
        assert_upload_is_allowed(service)
        (child,) = service.list_worker_processes()
        child.kill()
        assert_upload_is_allowed(service)
        assert "the broker is unavailable" in service.read_log()
