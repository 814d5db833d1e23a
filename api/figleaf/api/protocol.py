"""uvicorn's HTTP protocol, with the limits for which it has no setting.

uvicorn bounds neither the headers nor the pipeline, and any byte cancels its keep-alive timeout.
"""

import asyncio
from collections.abc import Sized
from typing import Any, NoReturn

from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

from figleaf.api.problems import Problem

MAX_TARGET_BYTES = 16 * 2**10
MAX_HEADER_BYTES = 64 * 2**10
MAX_HEADER_COUNT = 200
MAX_PIPELINED_REQUESTS = 32
STALL_TIMEOUT_SECONDS = 25
KEEP_ALIVE_SECONDS = 75  # longer than the 60 for which most load balancers reuse a connection
DISCARD_PAUSE_SECONDS = 0.01

_HEADER_LIMITS = f"headers are limited to {MAX_HEADER_COUNT} fields and {MAX_HEADER_BYTES} bytes"


class _PipelineFlowControl(FlowControl):
    """Reads nothing while pipelined requests are queued, so they hold at most one read's bytes."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if not (self._pipeline or self._transport.is_closing()):
            super().resume_reading()


class BoundedHttpProtocol(HttpToolsProtocol):
    """Bounds the URL, the headers, the pipeline and the time that a connection may stall."""

    _header_bytes = 0
    # Bytes since the last request or body data. httptools reports a header or trailer only once
    # it is complete, and a chunk extension never.
    _unreported_bytes = 0
    _rejected = False
    _is_idle = False  # a request has been read completely, and no byte of the next
    _active_cycle: RequestResponseCycle | None = None  # `cycle` is the last of a pipeline
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)
        self._restart_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._disconnect_application()
        self._cancel_timer()

    def data_received(self, data: bytes | memoryview) -> None:
        if not self._rejected:
            self._unreported_bytes += len(data)
            super().data_received(data)
            if self._unreported_bytes > MAX_TARGET_BYTES + 2 * MAX_HEADER_BYTES:
                self._reject_request(Problem(431, _HEADER_LIMITS))
        if self._rejected or (self.cycle and self.cycle.response_complete):
            # Discarding input at full speed would starve the other connections.
            self.flow.pause_reading()
            self.loop.call_later(DISCARD_PAUSE_SECONDS, self.flow.resume_reading)

    def on_message_begin(self) -> None:
        if len(self.pipeline) >= MAX_PIPELINED_REQUESTS:
            self._abort_parsing(Problem(429, "too many pipelined requests"))
        super().on_message_begin()
        self._header_bytes = 0
        self._is_idle = False
        self._restart_timer()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_idle = True

    def on_url(self, url: bytes) -> None:
        super().on_url(url)
        if len(self.url) > MAX_TARGET_BYTES:
            self._abort_parsing(Problem(414, f"the URL is longer than {MAX_TARGET_BYTES} bytes"))

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes > MAX_HEADER_BYTES or len(self.headers) >= MAX_HEADER_COUNT:
            self._abort_parsing(Problem(431, _HEADER_LIMITS))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unreported_bytes = 0
        if not self.flow.write_paused:
            self._cancel_timer()

    def on_body(self, body: bytes) -> None:
        self._unreported_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if self._active_cycle:
            self._active_cycle.body = bytearray()  # uvicorn keeps what was not read
        super().on_response_complete()
        self._restart_timer()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_timer()

    def send_400_response(self, msg: str) -> None:
        """Reject the request. uvicorn calls this after any parser error or `_abort_parsing`."""
        self._reject_request(Problem(400, "the request is not valid HTTP"))

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._active_cycle = cycle
        super()._start_asgi_task(cycle, app)

    def _disconnect_application(self) -> None:
        if self._active_cycle and not self._active_cycle.response_complete:
            self._active_cycle.disconnected = True
            self._active_cycle.message_event.set()

    def _abort_parsing(self, problem: Problem) -> NoReturn:
        self._reject_request(problem)
        raise problem

    def _reject_request(self, problem: Problem) -> None:
        """Respond with `problem`, and discard all further input."""
        if self._rejected or self.transport.is_closing():
            return
        self._rejected = True
        if self.cycle and not self.cycle.response_complete:
            if self.pipeline or not self.cycle.more_body or self.cycle.response_started:
                # `problem` would be read as an earlier request's response: send those and close.
                self.cycle.keep_alive = False
                return
            self._disconnect_application()
        response = problem.to_response()
        headers = [*response.raw_headers, (b"connection", b"close")]
        head = STATUS_LINE[problem.status_code] + b"".join(b"%b: %b\r\n" % h for h in headers)
        self.transport.write(head + b"\r\n" + response.body)
        # A full close with unread input resets the connection, and the client loses the response.
        self.transport.write_eof()
        self.flow.resume_reading()
        if self._timer is None:
            self._restart_timer()

    def _restart_timer(self) -> None:
        self._cancel_timer()
        unsent_bytes = self.transport.get_write_buffer_size()
        is_reusable = self._is_idle and not (unsent_bytes or self._rejected)
        timeout = KEEP_ALIVE_SECONDS if is_reusable else STALL_TIMEOUT_SECONDS
        self._timer = self.loop.call_later(timeout, self._handle_timeout, unsent_bytes)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _handle_timeout(self, previous_unsent_bytes: int) -> None:
        """Drop the connection, unless a request is in progress or a response is being read."""
        unsent_bytes = self.transport.get_write_buffer_size()
        in_progress = self.cycle and not (self.cycle.response_complete or self.cycle.disconnected)
        if unsent_bytes != previous_unsent_bytes or (in_progress and not unsent_bytes):
            self._restart_timer()
        else:
            self.transport.abort()  # `close` would wait for the client to read the buffer
