"""Videos in the service: their size limit, their storage, and their share of the workers."""

import io
import json
import subprocess
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from figleaf.database import jobs, workers
from figleaf.settings import load_settings
from figleaf.storage.blobs import DirectoryBlobStore
from figleaf.tasks.worker_process import WorkerProcess
from tests.database.rows import claim_batch, enqueue_images, finish_batch, read_record
from tests.media.videos import encode_video
from tests.service import FIGLEAF, Serve
from tests.shapes import BLUE, create_png

VIDEO = encode_video([np.asarray(Image.open(io.BytesIO(create_png(BLUE))))] * 45)


def register_workers(database, count):
    with database.write() as connection:
        for index in range(count):
            workers.record_heartbeat(connection, f"worker/{index}", None)


def get_ids(lease):
    return [job.id for job in lease.jobs]


@pytest.mark.parametrize("content", [VIDEO, create_png(BLUE) + VIDEO], ids=["video", "embedded"])
@pytest.mark.parametrize(("process_count", "slot_count"), [(1, 1), (2, 1), (3, 2)])
def test_videos_leave_one_process_free(database, intake, content, process_count, slot_count):
    register_workers(database, process_count)
    videos, photos = enqueue_images(intake, 4, content=content), enqueue_images(intake, 2)
    leases = [claim_batch(database) for _ in range(slot_count)]
    assert list(map(get_ids, leases)) == [[video] for video in videos[:slot_count]]
    assert get_ids(claim_batch(database)) == photos
    assert claim_batch(database) is None
    with database.read() as connection:
        assert jobs.get_next_lane(connection) is None
    finish_batch(database, leases[0])
    assert get_ids(claim_batch(database)) == [videos[slot_count]]


def test_a_video_shares_no_batch_so_that_a_crash_affects_no_other_job(database, intake):
    before = enqueue_images(intake, 2)
    video, after = enqueue_images(intake, content=VIDEO), enqueue_images(intake, 2)
    assert [get_ids(claim_batch(database)) for _ in range(3)] == [before, video, after]


def test_a_worker_does_not_read_a_video_into_memory(database, intake, notifier, monkeypatch):
    (video_id,) = enqueue_images(intake, content=VIDEO)
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        monkeypatch.delattr(DirectoryBlobStore, "get")
        worker.drain()
    record = read_record(database, video_id).to_public_dict()
    assert (record["outcome"], record["image"]["duration_seconds"]) == ("allow", 1.5)


def test_a_video_may_exceed_the_size_limit_of_an_image(tmp_path):
    padding = (2**21).to_bytes(4) + b"free".ljust(2**21 - 4, b"\0")
    (path := tmp_path / "video.mp4").write_bytes(VIDEO + padding)
    image, too_large = create_png(BLUE) + padding, VIDEO + 3 * padding
    with Serve(FIGLEAF_MAX_BYTES="1000", FIGLEAF_MAX_VIDEO_BYTES=str(2**22)) as service:
        for content, status in ((VIDEO + padding, 200), (image, 413), (too_large, 413)):
            for body in ({"content": content}, {"files": {"file": io.BytesIO(content)}}):
                assert service.client.post("/v1/images?wait=120", **body).status_code == status
        environment = service.environment | {"FIGLEAF_URL": service.url}
        for command in (["submit", "--wait"], ["scan"]):
            arguments = [FIGLEAF, *command, "--json", path]
            output = subprocess.check_output(arguments, env=environment)
            assert json.loads(output)["outcome"] == "allow"


def test_an_explicit_size_limit_also_applies_to_videos(monkeypatch):
    monkeypatch.setenv("FIGLEAF_MAX_BYTES", "1000")
    assert load_settings().max_video_bytes == 1000
