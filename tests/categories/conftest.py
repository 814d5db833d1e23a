import io
from contextlib import closing

import pytest

from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.database.rows import read_record
from tests.registry.embeddings import install_embedding


@pytest.fixture
def moderate_upload(database, intake, notifier):
    """A function that moderates its argument on one worker, with the tiny embedding model."""
    install_embedding()
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:

        def moderate_upload(data, **options):
            (accepted,) = intake.accept([Submission(io.BytesIO(data), **options)], "live")
            worker.drain()
            return read_record(database, accepted.id)

        yield moderate_upload
