"""A poison job: an image that causes a segmentation fault in a real worker."""

import json
import os

import pytest
from sqlalchemy import select, update

from figleaf.database import jobs
from figleaf.database.clock import from_now
from figleaf.database.tables import images
from tests.database.rows import enqueue_images, read_record
from tests.servers import wait_until
from tests.service import Worker
from tests.shapes import BLUE, GREY, create_png

# Python runs this at the start of each process. No known file crashes the real decoders.
SITECUSTOMIZE = """
import ctypes, resource, sys

if "figleaf.tasks.moderation_worker" in sys.orig_argv:
    from figleaf.pipeline import ModerationPipeline

    def moderate(self, data, *arguments, real=ModerationPipeline.moderate):
        if data.endswith(b"poison"):
            print("crashing", file=sys.stderr, flush=True)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        return real(self, data, *arguments)

    ModerationPipeline.moderate = moderate
"""


def expire_lease(database, image_id):
    """Expire the lease of `image_id` now, and return the ids of all images under that lease."""
    lease = select(images.c.lease).where(images.c.id == image_id).scalar_subquery()
    statement = update(images).where(images.c.lease == lease).values(due_at=from_now(-1))
    with database.write() as connection:
        return set(connection.scalars(statement.returning(images.c.id)))


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_image_that_always_crashes_its_worker_is_the_only_error(database, intake, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    contents = [create_png((BLUE, GREY)[n % 2]) + bytes([n]) for n in range(16)]
    contents[11] += b"poison"
    ids = [enqueue_images(intake, content=content)[0] for content in contents]
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    with Worker(PYTHONPATH=path) as worker:
        batches = []
        for crash_count in range(1, jobs.MAX_ATTEMPTS + 1):
            wait_until(lambda n=crash_count: worker.read_log().count("crashing\n") == n)
            batches.append(expire_lease(database, ids[11]))
        wait_until(lambda: all(read_record(database, image_id).outcome for image_id in ids))
        lines = [
            json.loads(line) for line in worker.read_log().splitlines() if line.startswith("{")
        ]
    assert len(batches[0]) > 1
    assert batches[1:] == [{ids[11]}] * (jobs.MAX_ATTEMPTS - 1)
    expected = ["allow", "review"] * 8
    expected[11] = "error"
    assert [read_record(database, image_id).outcome for image_id in ids] == expected
    assert read_record(database, ids[11]).reasons[0].code == "worker_died"
    assert any(line.get("picture") == ids[11] for line in lines)
