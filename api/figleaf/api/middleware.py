"""ASGI middleware: request body limits, default response headers and request metrics."""

import time
from urllib.parse import urlsplit

from fastapi import Request
from prometheus_client import CollectorRegistry, Counter, Histogram
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from figleaf.api.body_limits import BodyReader, SharedLimits
from figleaf.api.routing import get_route_class


class RequestMiddleware:
    """Limits each request's body, completes its response headers and records its metrics.

    These metrics cover this process only. The service's other metrics come from the database.
    """

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._limits = SharedLimits()
        self._request_count = Counter(
            "figleaf_http_requests",
            "Requests that this process answered.",
            ["method", "route", "status"],
            registry=registry,
        )
        self._request_seconds = Histogram(
            "figleaf_http_request_seconds",
            "Time to answer a request, with any `wait`.",
            ["method", "route"],
            buckets=(0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start_time, status = time.perf_counter(), 500
        request = Request(scope, receive)

        async def send_message(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                _complete_headers(request, message)
            await send(message)

        reader = request.state.body_reader = BodyReader(request, self._limits)
        try:
            await self._app(scope, reader.receive, send_message)
        finally:
            reader.release_budgets()
            # The label is the route's template, because the path may contain an image id.
            labels = scope["method"], getattr(scope.get("route"), "path", "none")
            self._request_count.labels(*labels, status).inc()
            self._request_seconds.labels(*labels).observe(time.perf_counter() - start_time)


def _complete_headers(request: Request, message: Message) -> None:
    """Add the default headers that the `http.response.start` message lacks."""
    existing, defaults = dict(message["headers"]), get_route_class(request).response_headers
    missing = (header for header in defaults.items() if header[0] not in existing)
    message["headers"] = [*message["headers"], *missing]
    headers = MutableHeaders(scope=message)
    if message["status"] == 307:
        # Starlette's trailing-slash redirect has a scheme and a host, which a proxy changes.
        headers["location"] = urlsplit(headers["location"])._replace(scheme="", netloc="").geturl()
    elif message["status"] == 408:
        headers["connection"] = "close"
