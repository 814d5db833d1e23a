"""Runs the due preview jobs in a process of their own: `python -m figleaf.tasks.preview_process`.

A decoder may crash or hang, so the supervisor must not call one. The jobs are rare, so the process
exists only while some are due.
"""

import signal
import subprocess
import sys
import threading
from contextlib import closing, suppress

import psutil

from figleaf.core.errors import UnavailableError
from figleaf.database import preview_jobs
from figleaf.database.connection import Database
from figleaf.runtime import logs
from figleaf.settings import Settings, load_settings
from figleaf.storage.blobs import open_blob_store

WATCHDOG_SECONDS = 0.05  # between checks of the memory limit


def run_due_jobs(settings: Settings, database: Database, stop: threading.Event) -> None:
    """Run the process if a job is due. Kill it once `stop` is set, or past the memory limit."""
    with database.read() as connection:
        if not preview_jobs.has_due_job(connection):
            return
    command = [sys.executable, "-P", "-m", __name__]
    with psutil.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                is_too_large = process.memory_info().rss > settings.picture_megabytes * 2**20
                if is_too_large or stop.wait(WATCHDOG_SECONDS):
                    process.kill()


def main() -> None:
    from figleaf.services import previews  # the supervisor needs no decoders

    logs.configure_logging()
    settings = load_settings()
    # After an outage, the claimed job becomes due again.
    with suppress(UnavailableError), closing(Database(settings)) as database:
        blobs, has_more = open_blob_store(settings), True
        while has_more:
            signal.setitimer(signal.ITIMER_REAL, previews.get_timeout_seconds(settings))
            has_more = previews.run_next_job(settings, database, blobs)


if __name__ == "__main__":
    main()
