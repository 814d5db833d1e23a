"""Long polling for `?wait=`: one thread queries the verdicts that all requests wait for."""

import asyncio
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched

from figleaf.database import records
from figleaf.database.connection import Database
from figleaf.database.records import Record
from figleaf.runtime.threads import run_periodically

MAX_WAIT_SECONDS = 300
MIN_INTERVAL_SECONDS, MAX_INTERVAL_SECONDS = 0.0005, 0.25  # between two polls
BACKOFF_FRACTION = 0.05  # within those bounds, the interval is this fraction of the time waited
# Concurrent requests queue for the workers, so that a longer pause delays each by little.
PAUSE_SECONDS_PER_WAITER, MAX_PAUSE_SECONDS = 0.0015, 0.015  # after a query, for each other waiter
MAX_INITIAL_DELAY_SECONDS = 0.02  # before a request's first poll
INITIAL_DELAY_FRACTION = 0.8  # of a recent wait, which also includes the poll that ended it
IDS_PER_QUERY = 500


@dataclass(eq=False)
class _Waiter:
    """One waiting request. Its times are values of `time.monotonic`."""

    pending_ids: set[str]
    start_time: float
    due_time: float  # of its next poll
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    done_records: dict[str, Record] = field(default_factory=dict)
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    def compute_interval(self, now: float) -> float:
        # A batch takes longer to moderate, and costs more to poll.
        minimum = MIN_INTERVAL_SECONDS * len(self.pending_ids)
        return min(max((now - self.start_time) * BACKOFF_FRACTION, minimum), MAX_INTERVAL_SECONDS)


class VerdictPoller:
    """Polls `database` from a background thread, which runs until `close`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiters: set[_Waiter] = set()
        self._initial_delay = 0.0
        self._waiter_added = threading.Event()
        self._stop = threading.Event()
        run_periodically(0, self._poll_due_waiters, self._stop)

    async def wait_for_verdicts(self, items: Sequence[Record], timeout: float) -> dict[str, Record]:
        """Return `items` by id, updated with the verdicts that arrive within `timeout` seconds."""
        records_by_id = {record.id: record for record in items}
        pending_ids = {record.id for record in items if record.status != "done"}
        if not pending_ids or not timeout or self._stop.is_set():
            return records_by_id
        now = time.monotonic()
        waiter = _Waiter(pending_ids, now, now + self._initial_delay)
        self._waiters.add(waiter)
        self._waiter_added.set()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(timeout, MAX_WAIT_SECONDS)):
                    await waiter.finished.wait()
        finally:
            self._waiters.discard(waiter)
        return records_by_id | waiter.done_records

    def close(self) -> None:
        """Stop polling, and make every `wait_for_verdicts` call return immediately."""
        self._stop.set()
        self._waiter_added.set()
        for waiter in self._waiters.copy():
            self._finish_waiter(waiter)

    def _poll_due_waiters(self) -> None:
        """Query the verdicts of the waiters that are due, or sleep until one is."""
        self._waiter_added.clear()
        waiters, now = self._waiters.copy(), time.monotonic()
        next_due_time = min((waiter.due_time for waiter in waiters), default=now + MAX_WAIT_SECONDS)
        if next_due_time > now:
            self._waiter_added.wait(next_due_time - now)
            return
        # Waiters that are almost due are included, so that many waiters share few queries.
        due = [w for w in waiters if w.due_time - now <= w.compute_interval(now) / 2]
        for waiter in due:
            waiter.due_time = now + MAX_INTERVAL_SECONDS  # applies if the query raises
        done = self._fetch_done_records({key for waiter in due for key in waiter.pending_ids})
        now = time.monotonic()
        for waiter in due:
            waiter.done_records |= {key: done[key] for key in waiter.pending_ids if key in done}
            waiter.pending_ids.difference_update(waiter.done_records)
            waiter.due_time = now + waiter.compute_interval(now)
            if not waiter.pending_ids:
                self._finish_waiter(waiter)
                # Polling sooner than the fastest recent verdict only takes CPU from the workers.
                ceiling = min(self._initial_delay + MIN_INTERVAL_SECONDS, MAX_INITIAL_DELAY_SECONDS)
                self._initial_delay = min(
                    INITIAL_DELAY_FRACTION * (now - waiter.start_time), ceiling
                )
        pause = min(PAUSE_SECONDS_PER_WAITER * (len(waiters) - 1), MAX_PAUSE_SECONDS)
        time.sleep(max(pause, MIN_INTERVAL_SECONDS))

    def _fetch_done_records(self, image_ids: set[str]) -> dict[str, Record]:
        with self._database.read() as connection:
            return {
                record.id: record
                for batch in batched(image_ids, IDS_PER_QUERY, strict=False)
                for record in records.get_done_records(connection, batch)
            }

    def _finish_waiter(self, waiter: _Waiter) -> None:
        self._waiters.discard(waiter)
        waiter.loop.call_soon_threadsafe(waiter.finished.set)
