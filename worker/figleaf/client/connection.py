"""Requests to the API, retried while its backlog is full or it restarts."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self
from urllib.request import getproxies, proxy_bypass

import aiohttp
from tenacity import retry, retry_if_result, stop_after_delay
from yarl import URL

from figleaf.client.address import ServiceAddress
from figleaf.core.errors import FigleafError
from figleaf.runtime.terminal import escape_text, print_stderr
from figleaf.runtime.tls import describe_tls_error
from figleaf.services.fetching import http_client
from figleaf.services.fetching.urls import parse_http_url

MAX_OUTAGE_SECONDS = 300  # how long a service that has responded before is retried
IDLE_TIMEOUT_SECONDS = 120
_CONNECT_TIMEOUT = aiohttp.ClientTimeout(connect=10)
_OUTAGE_STATUSES = (None, 502, 503, 504)

type FormField = tuple[str, str | bytes | Path]  # bytes and paths are sent as files


@dataclass(frozen=True)
class Response:
    """The result of one request."""

    status: int | None  # None if the connection failed
    body: dict[str, Any]  # empty unless it is a JSON object
    error_message: str  # to show if the caller does not expect `status` or `body`
    retry_delay: float


def _get_retry_delay(state: Any) -> Any:
    return state.outcome.result().retry_delay


def _raise_outage_error(state: Any) -> None:
    cause = state.outcome.result().error_message
    raise FigleafError(f"gave up after {MAX_OUTAGE_SECONDS} s: {cause}")


class Connection:
    """An authenticated session with the service at `address`, as an async context manager."""

    def __init__(self, address: ServiceAddress) -> None:
        self._address = address
        self._url = parse_http_url(address.url)
        self._display_url = self._url.with_user(None)
        self._printed_messages: set[str] = set()
        self._has_responded = False

    async def __aenter__(self) -> Self:
        trace = aiohttp.TraceConfig()
        trace.on_request_chunk_sent.append(_extend_timeout)
        proxy = _find_proxy(self._url)
        self._session = await http_client.open_session(proxy=proxy, trace_configs=[trace])
        if self._url == self._display_url:  # credentials in the URL would use the same header
            self._session.headers["Authorization"] = f"Bearer {self._address.key}"
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    def print_once(self, message: str) -> None:
        """Print `message` to stderr, unless another request has already printed it."""
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            print_stderr(message)

    # A 429 is retried indefinitely and restarts the outage timer: the service works, but is busy.
    @retry(retry=retry_if_result(lambda response: response.status == 429), wait=_get_retry_delay)
    @retry(
        retry=retry_if_result(lambda response: response.status in _OUTAGE_STATUSES),
        wait=_get_retry_delay,
        stop=stop_after_delay(MAX_OUTAGE_SECONDS),
        retry_error_callback=_raise_outage_error,
    )
    async def request(self, path: str, form: Sequence[FormField] = (), **query: Any) -> Response:
        """POST `form` to `path`, or GET `path` if `form` is empty. It must be idempotent."""
        try:
            response = await self._send_request(path, form, query)
            self._has_responded = True
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = http_client.describe_client_error(error)
            message = f"cannot reach {self._display_url}: {cause}"
            if not self._has_responded:
                hint = ". Is `figleaf serve` running? FIGLEAF_URL or --url sets another address"
                raise FigleafError(message + ("" if describe_tls_error(error) else hint)) from None
            response = Response(None, {}, message, retry_delay=1)
        if response.status in (429, *_OUTAGE_STATUSES):
            self.print_once(f"Waiting: {response.error_message}")
        return response

    async def _send_request(self, path: str, form: Sequence[FormField], query: Any) -> Response:
        data = aiohttp.FormData(default_to_multipart=True)
        for name, value in form:
            content = _open_video(value) if isinstance(value, Path) else value
            data.add_field(name, content, filename=None if isinstance(value, str) else "image")
        async with asyncio.timeout(IDLE_TIMEOUT_SECONDS) as timeout:
            response = await self._session.request(
                "POST" if form else "GET",
                parse_http_url(self._address.url + path).update_query(query),
                data=data if form else None,
                allow_redirects=False,
                timeout=_CONNECT_TIMEOUT,
                trace_request_ctx={"timeout": timeout},
            )
            body = _parse_json_object(await response.read())
        status_line = escape_text(f"{response.status} {response.reason}")
        message = f"{self._display_url} responded with {status_line}, not with a Figleaf response"
        if response.content_type == "application/problem+json" and body.get("detail"):
            message = escape_text(body["detail"])
        return Response(response.status, body, message, http_client.parse_retry_after(response, 5))

    def require_body(self, response: Response, field: str) -> dict[str, Any]:
        """Return the body of `response` if it is a 2xx with `field`. Otherwise abort the run."""
        if response.status in range(200, 300) and field in response.body:
            return response.body
        hint = "; check FIGLEAF_API_KEY" if response.status in (401, 403) else ""
        if response.status in (404, 405):
            hint = f"; is {self._display_url} the service's base URL, without a page's path?"
        raise FigleafError(response.error_message + hint)


def _open_video(path: Path) -> IO[bytes]:
    """Open `path` for aiohttp, which streams and closes it."""
    try:
        return path.open("rb")
    except OSError as error:
        raise FigleafError(f"cannot read {escape_text(str(path))}: {error.strerror}") from None


async def _extend_timeout(_session: object, context: SimpleNamespace, _chunk: object) -> None:
    """Restart the idle timeout as an upload progresses. aiohttp has no write timeout."""
    deadline = asyncio.get_running_loop().time() + IDLE_TIMEOUT_SECONDS
    with suppress(RuntimeError):  # the response arrived before the upload finished
        context.trace_request_ctx["timeout"].reschedule(deadline)


def _find_proxy(url: URL) -> str | None:
    """Return the proxy that the environment sets for `url`, or None.

    aiohttp's `trust_env` would also apply .netrc, whose credentials conflict with the API key.
    """
    # A proxy cannot reach this host's loopback interface, and must not receive its images.
    if url.host in ("127.0.0.1", "::1", "localhost") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxy = getproxies().get(url.scheme) or getproxies().get("all")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"


def _parse_json_object(content: bytes) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(content), dict):
            return value
    return {}
