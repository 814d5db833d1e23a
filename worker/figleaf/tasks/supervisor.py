"""Runs a worker host: the Celery workers, and the tasks that must not depend on the broker."""

import logging
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Self

from figleaf.broker.app import create_app
from figleaf.broker.notifier import WorkerNotifier
from figleaf.core.errors import UnavailableError
from figleaf.database import counters, jobs, workers
from figleaf.database.connection import Database
from figleaf.runtime.threads import run_periodically
from figleaf.services import retention, verdicts, webhooks
from figleaf.services.clock_monitor import ClockMonitor
from figleaf.services.fetching.fetcher import Fetcher
from figleaf.services.review import copies
from figleaf.settings import Settings
from figleaf.storage.blobs import open_blob_store
from figleaf.tasks import preview_process
from figleaf.tasks.celery_process import CeleryProcess

SWEEP_SECONDS = 1
RETENTION_SECONDS = 60
ORPHAN_SECONDS = 600  # long, because each pass lists the whole blob store

log = logging.getLogger(__name__)


class Supervisor:
    """A context manager for the Celery workers, the fetcher, the webhook sender and the sweeper."""

    def __init__(self, settings: Settings, database: Database, process_count: int) -> None:
        self._settings = settings
        self._database = database
        self._process_count = process_count
        self._name = f"{secrets.token_hex(4)}@{socket.gethostname()}"

    def __enter__(self) -> Self:
        settings, database = self._settings, self._database
        receiver = webhooks.create_receiver(settings)
        blobs = open_blob_store(settings)
        stop = threading.Event()
        with ExitStack() as stack:  # unwinds in reverse order, also if a later part fails to start
            stack.callback(self._remove_heartbeats)
            notifier = stack.enter_context(closing(WorkerNotifier(create_app(settings))))
            if receiver:
                stack.enter_context(closing(webhooks.WebhookSender(receiver, database)))
            stack.enter_context(closing(Fetcher(settings, database, blobs, notifier)))
            commands = [["figleaf.tasks.moderation_worker", self._name, str(self._process_count)]]
            if settings.broker_url:
                commands.append(["figleaf.tasks.submit_worker", self._name])
            processes = [stack.enter_context(closing(CeleryProcess(*args))) for args in commands]
            for process in processes:  # all get SIGTERM first, so their grace periods overlap
                stack.callback(process.request_stop)
                stack.callback(run_periodically(1, process.keep_alive, stop).join)
                stack.callback(stop.set)
            run_previews = partial(preview_process.run_due_jobs, settings, database, stop)
            stack.callback(run_periodically(SWEEP_SECONDS, run_previews, stop).join)
            stack.callback(stop.set)
            # The sweeper. Every worker host runs it, and it does not need the broker.
            for interval, function in (
                (SWEEP_SECONDS, lambda: sweep_jobs(database, notifier)),
                (SWEEP_SECONDS, ClockMonitor(database).check_clock),
                (SWEEP_SECONDS, lambda: copies.resume_updates(database)),
                (RETENTION_SECONDS, lambda: retention.erase_expired(database, settings)),
                (ORPHAN_SECONDS, lambda: retention.erase_orphans(database, blobs)),
            ):
                run_periodically(interval, function, stop)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_exc_info: object) -> None:
        self._stack.close()

    def wait_until_started(self) -> None:
        """Return once a worker process of this host has sent a heartbeat, ready or failing."""
        while not self._has_heartbeat():
            time.sleep(0.05)

    def _has_heartbeat(self) -> bool:
        with suppress(UnavailableError), self._database.read() as connection:
            summary = workers.summarize_workers(connection, self._name)
            return bool(summary.ready_count or summary.problems)
        return False

    def _remove_heartbeats(self) -> None:
        with suppress(UnavailableError), self._database.write() as connection:
            workers.delete_workers(connection, self._name)


def sweep_jobs(database: Database, notifier: WorkerNotifier) -> None:
    """Recover from crashes and lost messages: expire leases, and notify workers of due jobs.

    Also delete stale heartbeats and compact the counters.
    """
    with database.write() as connection:
        workers.delete_stale_workers(connection)
        if counters.needs_compaction(connection):
            counters.compact_counters(connection)
    with database.write() as connection:
        expired_jobs = verdicts.expire_leases(connection)
    for job in expired_jobs:
        log.warning("lease expired on attempt %d", job.attempts, extra={"picture": job.id})
    with database.read() as connection:
        if jobs.get_next_lane(connection):
            notifier.notify_workers()
