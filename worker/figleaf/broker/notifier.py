"""Notifies the workers that there are jobs to claim."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from celery import Celery

from figleaf.broker.app import MODERATE, wrap_broker_error
from figleaf.runtime.threads import run_periodically

MAX_QUEUED_MESSAGES = 16  # a notified worker drains the job queue, so more would have no effect
RECOUNT_SECONDS = 0.02  # between counts of a full queue, or every upload would cause one
# A notified worker looks for jobs for at least this long, so a notification may precede its job.
LINGER_SECONDS = 0.006


class WorkerNotifier:
    """Publishes from a background thread, so that an unavailable broker blocks no caller."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._requested = threading.Event()
        self._stop = threading.Event()
        self._connection = app.connection_for_write()
        self._queue_length = MAX_QUEUED_MESSAGES  # at the last count, plus the messages since
        self._is_commit_fast = False
        run_periodically(0, self._publish, self._stop)

    def notify_workers(self) -> None:
        """Request a wake-up message, without blocking. Concurrent requests are coalesced."""
        self._requested.set()

    @contextmanager
    def announce_jobs(self) -> Iterator[None]:
        """Notify the workers of the jobs that the block commits.

        If the previous block took less than `LINGER_SECONDS`, the message is sent first, so that
        its delivery overlaps the block. It is sent again if this block takes longer.
        """
        started_at, was_fast = time.monotonic(), self._is_commit_fast
        if was_fast:
            self.notify_workers()
        yield
        self._is_commit_fast = is_fast = time.monotonic() - started_at < LINGER_SECONDS
        if not (was_fast and is_fast):
            self.notify_workers()

    def close(self) -> None:
        self._stop.set()
        self._requested.set()

    def _publish(self) -> None:
        self._requested.wait()
        self._requested.clear()
        if self._stop.is_set():
            self._connection.release()
            return
        try:
            self._connection.ensure_connection(max_retries=0)
            if self._queue_length >= MAX_QUEUED_MESSAGES:  # counting takes a round trip
                self._queue_length = self._count_messages()
            if self._queue_length < MAX_QUEUED_MESSAGES:
                self._send_message()
                self._queue_length += 1
            else:
                self._stop.wait(RECOUNT_SECONDS)
        except Exception as error:  # the transports have no common exception class
            self._connection.collect()
            self._connection = self._app.connection_for_write()
            raise wrap_broker_error(error) from error

    def _count_messages(self) -> int:
        return int(self._connection.default_channel.queue_declare(MODERATE).message_count)

    def _send_message(self) -> None:
        """Publish a minimal Celery message, which is a millisecond faster than `send_task`."""
        body: tuple[object, ...] = ([], {}, None)  # args, kwargs, callbacks
        headers = {"lang": "py", "task": MODERATE, "id": str(uuid.uuid4())}
        self._connection.Producer().publish(body, routing_key=MODERATE, headers=headers)
