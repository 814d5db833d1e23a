from contextlib import ExitStack, closing

import pytest

from figleaf.api.compat import moderation
from figleaf.services.fetching import fetcher
from figleaf.settings import load_settings
from figleaf.tasks import worker_process
from tests.api.clients import run_http_server


@pytest.fixture
def start_service(database, blobs, notifier, monkeypatch):
    """A function that starts the API, a worker and a fetcher in threads, and returns the URL."""
    monkeypatch.setattr(worker_process, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(fetcher, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(moderation, "WAIT_SECONDS", 200)  # Numba's cache may be empty

    def start_threads(*, has_worker=True, **options):
        if has_worker:
            settings = load_settings()
            worker = worker_process.WorkerProcess(settings, "test", notifier)
            stack.enter_context(closing(worker)).start_polling()
            stack.enter_context(closing(fetcher.Fetcher(settings, database, blobs, notifier)))
        return stack.enter_context(run_http_server(database, **options))

    with ExitStack() as stack:
        yield start_threads
