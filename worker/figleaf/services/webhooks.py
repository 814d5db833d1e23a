"""Posts each event of an image to the platform, signed as Standard Webhooks specifies."""

import asyncio
import base64
import json
import logging
import random
import threading
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

import aiohttp
from standardwebhooks import Webhook
from yarl import URL

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database import deliveries
from figleaf.database.connection import Database
from figleaf.database.deliveries import Attempt, Message
from figleaf.runtime.threads import run_periodically
from figleaf.services.fetching import http_client
from figleaf.services.fetching.urls import parse_http_url
from figleaf.settings import Settings

MAX_REQUESTS = 32  # concurrent
MAX_CLAIMED = 500  # deliveries per host, in flight or waiting for a request slot
SLOT_TIMEOUT_SECONDS = 2  # a delivery that waits longer for a slot is released
RESPONSE_TIMEOUT_SECONDS = 15
CLAIM_SECONDS = 30  # exceeds the sum of both timeouts
POLL_SECONDS = 0.1
GRACE_SECONDS = 1  # for the responses that are outstanding at shutdown

MIN_RETRY_DELAY, MAX_RETRY_DELAY = 2, 600  # seconds between attempts of one delivery
RETRY_WINDOW_SECONDS = 86400  # since a delivery was queued; a later failure is final
OUTAGE_STATUSES = (408, 429, 502, 503, 504)
PROBE_SIZE = 4  # deliveries in each probe of the backlog, after that many consecutive failures
MAX_PROBE_INTERVAL = 10  # seconds
PRIORITY_SECONDS = 60  # a delivery has priority for this long, which also bounds the index scan
PRIORITY_INTERVAL_SECONDS = 1  # between requests that bypass MAX_REQUESTS and the probe interval

_NEWEST = deliveries.select_newest(PRIORITY_SECONDS)
_UNATTEMPTED = deliveries.select_unattempted(PRIORITY_SECONDS)

log = logging.getLogger(__name__)


class WebhookReceiver:
    """The platform's endpoint. The operator configures it, so its address may be private."""

    def __init__(self, url: URL, key: bytes) -> None:
        self._url = url
        self._signer = Webhook(key)

    async def post(self, session: aiohttp.ClientSession, message: Message) -> Attempt:
        """Sign and send `message` once. A failure is returned, not raised."""
        body = json.dumps(build_payload(message))
        now = datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": message.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(message.id, now, body),
        }
        try:
            request = session.post(self._url, data=body, headers=headers, allow_redirects=False)
            async with asyncio.timeout(RESPONSE_TIMEOUT_SECONDS), request as response:
                with suppress(aiohttp.ClientError):
                    await response.content.readany()  # drain a short body, to reuse the connection
        except TimeoutError:
            return _build_failure(message, f"no response within {RESPONSE_TIMEOUT_SECONDS} seconds")
        except aiohttp.ClientError as error:
            return _build_failure(message, http_client.describe_client_error(error))
        result = f"status {response.status}"
        if 200 <= response.status < 300:
            return Attempt(message, result)
        is_outage = response.status in OUTAGE_STATUSES
        return _build_failure(message, result, http_client.parse_retry_after(response), is_outage)


def build_payload(message: Message) -> dict[str, Any]:
    """Return the body of `message`. Its `data` is the record, whatever its `type`."""
    data, timestamp = message.record.to_public_dict(), message.created_at.isoformat()
    if (case := message.case_event) is None:
        return {"type": "image.verdict", "timestamp": data["updated_at"], "data": data}
    resolution = case.resolution if message.kind == "case_resolved" else None
    return {
        "type": f"{case.kind}.{message.kind.removeprefix('case_')}",
        "timestamp": timestamp,
        "data": data,
        "case": {"ids": case.ids, "resolution": resolution},
    }


def _build_failure(
    message: Message, result: str, retry_after: float = 0, is_outage: bool = True
) -> Attempt:
    """Return a failed attempt with a jittered exponential backoff of at least `retry_after`."""
    delay = min(MIN_RETRY_DELAY * 2**message.attempts, MAX_RETRY_DELAY) * random.uniform(0.8, 1)
    return Attempt(message, result, max(delay, retry_after), is_outage)


def create_receiver(settings: Settings) -> WebhookReceiver | None:
    """Return the receiver in `settings`, or None if unset. Raises `FigleafError` if invalid."""
    if settings.webhook_url is None:
        return None
    try:
        url = parse_http_url(settings.webhook_url.get_secret_value())
    except FigleafError:
        raise FigleafError("FIGLEAF_WEBHOOK_URL must be an http:// or https:// URL") from None
    secret = settings.webhook_secret.get_secret_value() if settings.webhook_secret else ""
    encoded_key, key = secret.strip().removeprefix("whsec_").rstrip("="), b""
    with suppress(ValueError):
        key = base64.b64decode(encoded_key + "=" * (-len(encoded_key) % 4), validate=True)
    if not 24 <= len(key) <= 64:
        raise FigleafError(
            "FIGLEAF_WEBHOOK_URL needs FIGLEAF_WEBHOOK_SECRET: whsec_ and 24 to 64 random bytes "
            "in base64. `figleaf webhooks secret` generates one"
        )
    return WebhookReceiver(url, key)


class WebhookSender:
    """Sends due deliveries to `receiver` in the background, until it is closed.

    Create it before moderation starts: on the first run, earlier changes get no delivery.
    """

    def __init__(self, receiver: WebhookReceiver, database: Database) -> None:
        self._database = database
        self._claimed: dict[Future[Attempt | None], Message] = {}
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._failure_count = 0  # consecutive
        self._outage_count = 0  # consecutive attempts with `is_outage`
        self._probe_interval, self._probe_at = 0, 0.0
        self._priority_at = self._last_attempt_at = 0.0
        self._stop = threading.Event()
        with database.write() as connection:
            deliveries.initialize_cursor(connection)
        self._client = http_client.HttpClient()
        self._post = partial(receiver.post, self._client.create_session())
        self._thread = run_periodically(POLL_SECONDS, self._send_due, self._stop)

    def close(self) -> None:
        """Stop sending, and release the deliveries with no response after GRACE_SECONDS."""
        self._stop.set()
        self._thread.join()
        wait(self._claimed, GRACE_SECONDS)
        self._client.close()
        with suppress(UnavailableError):
            self._record_results(list(self._claimed))

    def _send_due(self) -> None:
        """Start due deliveries and record finished ones. A slow response blocks no other."""
        while not self._stop.is_set():
            claimed_count = self._start_due()
            self._record_results(wait(self._claimed, POLL_SECONDS).done)
            if claimed_count < MAX_REQUESTS:
                return

    def _start_due(self) -> int:
        """Claim and start the deliveries that may be sent now, and return their count."""
        now = time.monotonic()
        backlog_limit, first_attempt_limit = self._get_claim_limits(now)
        priority_limit = int(now >= self._priority_at)
        if not (priority_limit or backlog_limit or first_attempt_limit):
            return 0
        with self._database.read() as connection:
            if not deliveries.has_work(connection):
                return 0
        while True:
            if self._stop.is_set():
                return 0
            with self._database.write() as connection:
                if deliveries.create_deliveries(connection, MAX_CLAIMED) < MAX_CLAIMED:
                    claim = partial(deliveries.claim_deliveries, connection, seconds=CLAIM_SECONDS)
                    # The newest delivery never waits for older ones that fail or time out.
                    priority = claim(priority_limit, query=_NEWEST)
                    first_attempts = claim(first_attempt_limit, query=_UNATTEMPTED)
                    backlog = claim(backlog_limit)
                    break
        for message in priority:
            self._priority_at = now + PRIORITY_INTERVAL_SECONDS
            self._claimed[self._client.submit(self._post(message))] = message
        for message in first_attempts + backlog:
            self._claimed[self._client.submit(self._post_in_slot(message))] = message
        if self._probe_interval and backlog:
            self._probe_interval = min(2 * self._probe_interval, MAX_PROBE_INTERVAL)
            self._probe_at = now + self._probe_interval
        return len(priority + first_attempts + backlog)

    def _get_claim_limits(self, now: float) -> tuple[int, int]:
        """Return how many deliveries to claim from the backlog, and how many first attempts."""
        capacity = max(0, MAX_CLAIMED - len(self._claimed))
        idle_seconds = now - self._last_attempt_at
        if len(self._claimed) >= MAX_REQUESTS and idle_seconds > SLOT_TIMEOUT_SECONDS:
            return 0, 0  # all requests are stalled; a claim would hide rows from _NEWEST
        if not self._probe_interval:
            return capacity, 0
        probe_limit = min(PROBE_SIZE, capacity) if now >= self._probe_at else 0
        # A receiver that rejects some records may accept the next, so only retries are throttled.
        return probe_limit, capacity - probe_limit if self._outage_count < PROBE_SIZE else 0

    async def _post_in_slot(self, message: Message) -> Attempt | None:
        """Post `message` in a request slot. Return None on a slot timeout or at shutdown."""
        try:
            await asyncio.wait_for(self._slots.acquire(), SLOT_TIMEOUT_SECONDS)
        except TimeoutError:
            return None
        try:
            return None if self._stop.is_set() else await self._post(message)
        finally:
            self._slots.release()

    def _record_results(self, futures: Collection[Future[Attempt | None]]) -> None:
        """Store the attempts of the finished `futures`, and release the other deliveries."""
        if not futures:
            return
        # Removed first: if the write fails, their claims expire and they become due again.
        messages = [self._claimed.pop(future) for future in futures]
        completed = [future for future in futures if future.done() and not future.cancelled()]
        attempts = [attempt for future in completed if (attempt := future.result())]
        with self._database.write() as connection:
            deliveries.record_attempts(connection, messages, attempts, RETRY_WINDOW_SECONDS)
        self._update_throttle(attempts)

    def _update_throttle(self, attempts: Sequence[Attempt]) -> None:
        """Update the failure counts from which `_get_claim_limits` throttles requests."""
        if not attempts:
            return
        self._last_attempt_at = time.monotonic()
        is_outage = all(attempt.is_outage for attempt in attempts)
        self._outage_count = self._outage_count + len(attempts) if is_outage else 0
        if any(attempt.retry_delay is None for attempt in attempts):
            if self._probe_interval:
                log.info("webhook delivery has resumed")
            self._failure_count = self._probe_interval = 0
        else:
            if not self._failure_count:
                log.warning("a webhook failed and will be retried: %s", attempts[-1].result)
            self._failure_count += len(attempts)
            if self._failure_count >= PROBE_SIZE and not self._probe_interval:
                self._probe_interval, self._probe_at = 1, time.monotonic() + 1
