"""The aiohttp configuration and error descriptions that downloads, webhooks and `submit` share."""

import asyncio
import os
import ssl
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp

from figleaf.core.errors import ModerationError
from figleaf.runtime.tls import allow_private_cas, describe_tls_error

MAX_HEADER_BYTES = 2**16  # of each response header
MAX_HEADER_COUNT = 256
MAX_DNS_LOOKUPS = 128  # concurrent; slow lookups for one host must not exhaust the thread pool
MAX_RETRY_AFTER_SECONDS = 3600


class FetchError(ModerationError):
    """A failed download. `retry_after` is the minimum delay in seconds, or None if permanent."""

    def __init__(
        self, detail: str, *, code: str = "fetch_failed", retry_after: float | None = None
    ) -> None:
        # The URL is kept for `jobs retry`, since the operator may fix a permission or a setting.
        super().__init__(code, detail, is_retryable=True)
        self.retry_after = retry_after


async def open_session(
    socket_factory: aiohttp.SocketFactoryType | None = None,
    ca_file: str | None = None,
    **options: Any,
) -> aiohttp.ClientSession:
    """Return a session with no timeout or connection limit; the caller enforces both.

    `ca_file` replaces the system's CAs. `options` are passed to `aiohttp.ClientSession`.
    """
    context = allow_private_cas(ssl.create_default_context(cafile=ca_file))
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, socket_factory=socket_factory, ssl=context),
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADER_COUNT + 2,  # aiohttp may count the status line and the blank line
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "Figleaf", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=None),
        trust_env=False,  # a proxy would bypass the address check, and .netrc holds passwords
        **options,
    )


class HttpClient:
    """Runs requests for threads on a background event loop, where a timeout can cancel them."""

    def __init__(self) -> None:
        self._sessions: list[aiohttp.ClientSession] = []
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_DNS_LOOKUPS))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def create_session(self, **options: Any) -> aiohttp.ClientSession:
        """Return `open_session(**options)`, bound to this client's loop and closed with it."""
        self._sessions.append(session := self.submit(open_session(**options)).result())
        return session

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """Schedule `coroutine`. Its future is cancelled if the client is closed first."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        self.submit(self._close_sessions()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close_sessions(self) -> None:
        pending_tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
        for session in self._sessions:
            await session.close()


def describe_client_error(error: aiohttp.ClientError | TimeoutError) -> str:
    """Return the cause of `error` without the URL, which aiohttp's own messages include."""
    if tls_cause := describe_tls_error(error):
        return tls_cause
    match error:
        case TimeoutError():
            return "the request timed out"
        case aiohttp.ClientConnectorDNSError():
            return "the host name could not be resolved"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientProxyConnectionError() | aiohttp.ClientHttpProxyError():
            return "could not connect through the proxy"
        case aiohttp.ClientConnectorError():
            return "could not connect" + (f": {os.strerror(error.errno)}" if error.errno else "")
        case aiohttp.ClientConnectionError():
            return "the connection was lost"
        case aiohttp.ClientResponseError():
            return (
                f"the response is malformed, or has more than {MAX_HEADER_COUNT} headers "
                f"or one longer than {MAX_HEADER_BYTES} bytes"
            )
    return "the response body is truncated or malformed"


def parse_retry_after(response: aiohttp.ClientResponse, default: float = 0) -> float:
    """Return the delay in seconds from the Retry-After header (seconds or a date), or `default`."""
    value = response.headers.get("Retry-After", "")
    seconds = default
    with suppress(ValueError, TypeError, OverflowError):
        if value.isdecimal():
            seconds = int(value)
        else:
            seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    return max(0, min(seconds, MAX_RETRY_AFTER_SECONDS))
