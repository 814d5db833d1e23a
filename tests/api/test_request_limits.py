"""The limits of `protocol` and `body_limits`, on real sockets."""

import asyncio
import re
import select
import socket
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection
from types import SimpleNamespace

import httpx
import pytest

from figleaf.api import body_limits, protocol
from figleaf.api.problems import Problem
from tests.api.clients import build_auth_header, parse_problem, run_http_server, sqlite_only
from tests.servers import HANG_TIMEOUT, wait_until
from tests.service import KEY

pytestmark = sqlite_only

MIB = 2**20
GET = b"GET /healthz HTTP/1.1\r\nHost: a\r\n"
FORM = "multipart/form-data; boundary=b"
FILE_PART = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


def build_head(path="/v1/images", media_type="image/png", length=None, key=KEY):
    framing = f"Content-Length: {length}" if length else "Transfer-Encoding: chunked"
    return (
        f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
        f"Content-Type: {media_type}\r\n{framing}\r\n\r\n"
    ).encode()


def read_status(connection):
    return int(connection.recv(2**16).split()[1])


def read_statuses_until_closed(connection):
    received = b""
    with suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            received += chunk
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", received)]


@pytest.fixture
def url(database, caplog):
    with run_http_server(database) as url:
        yield url
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def send(url):
    """Yield a function that sends bytes on a new connection, and returns the open connection."""
    with ExitStack() as stack:

        def send_bytes(data):
            address = "127.0.0.1", httpx.URL(url).port
            connection = stack.enter_context(socket.create_connection(address, HANG_TIMEOUT))
            connection.sendall(data)
            return connection

        yield send_bytes


def test_an_oversized_request_is_rejected_and_closed(send):
    for request, expected in [
        (b"GET /?" + b"a" * MIB, [414]),
        (GET + b"X: " + b"x" * 70_000 + b"\r\n\r\n", [431]),
        (GET + b"X: " + b"x" * 8 * MIB, [431]),
        (GET + b"X: x\r\n" * 1000, [431]),
        (build_head() + b"1;" + b"x" * MIB, [431]),
        (build_head() + b"1\r\nx\r\n0\r\nX: " + b"x" * MIB, [431]),
        (build_head() + b"1\r\nx\r\n0\r\n" + b"X: x\r\n" * 1000, [431]),
        (GET + b"\r\n" + GET + b"X: x\r\n" * 1000, [200]),
        ((GET + b"\r\n") * 100, [200] * (protocol.MAX_PIPELINED_REQUESTS + 1)),
    ]:
        assert read_statuses_until_closed(send(request)) == expected, request[:60]


def test_large_headers_and_pipelined_uploads_are_accepted(send):
    upload = build_head(length=MIB) + bytes(MIB)
    last = GET + b"Cookie: " + b"x" * 60_000 + b"\r\nConnection: close\r\n\r\n"
    assert read_statuses_until_closed(send(upload * 3 + last)) == [202, 202, 202, 200]


def test_a_connection_that_completes_no_request_is_closed(send, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(protocol, "KEEP_ALIVE_SECONDS", 3600)
    assert read_statuses_until_closed(send(b"")) == []
    unread_responses = b"GET /docs/assets/swagger-ui-bundle.js HTTP/1.1\r\nHost: a\r\n\r\n" * 30
    for prefix in (
        GET + b"X: ",
        GET + b"\r\n" + GET + b"X: ",
        build_head(length=MIB, key="unknown"),
        unread_responses,
    ):
        with pytest.raises(ConnectionError):
            wait_until(partial(send(prefix).sendall, b"x"))


def test_an_idle_connection_is_closed_after_the_keep_alive_timeout(send, monkeypatch):
    monkeypatch.setattr(protocol, "STALL_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(protocol, "KEEP_ALIVE_SECONDS", 0.3)
    assert read_statuses_until_closed(send(GET + b"\r\n")) == [200]


def test_a_wait_and_an_idle_connection_outlast_the_stall_timeout(url, monkeypatch):
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=HANG_TIMEOUT)) as connection:

        def request_status(*arguments):
            connection.request(*arguments)
            with connection.getresponse() as response:
                response.read()
                return response.status

        # First, since the stall timeout also runs from the connection to its first request.
        assert request_status("GET", "/healthz") == 200
        monkeypatch.setattr(protocol, "STALL_TIMEOUT_SECONDS", 0.3)
        assert request_status("POST", "/v1/images?wait=1", b"x", build_auth_header(KEY)) == 202
        time.sleep(1)
        assert request_status("GET", "/healthz") == 200


def test_a_stalled_body_times_out_on_every_kind_of_route(send, monkeypatch):
    monkeypatch.setattr(body_limits, "TIMEOUT_SECONDS", 0.3)
    routes = [
        ("/v1/images", "image/png"),
        ("/v1/batches", FORM),
        ("/v1/batches", "application/json"),
        ("/v1/lists/block", "application/json"),
        ("/v1/lists/block/import", "text/plain"),
        ("/review/sign-in", "application/x-www-form-urlencoded"),
    ]
    for connection in [send(build_head(*route, 1000) + b"--b") for route in routes]:
        assert read_statuses_until_closed(connection) == [408]


def test_a_slow_body_needs_only_the_minimum_rate(database, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(body_limits, "time", clock)
    monkeypatch.setattr(body_limits, "TIMEOUT_SECONDS", 1000)
    monkeypatch.setattr(body_limits, "MIN_BYTES_PER_SECOND", 1)

    async def read_body(chunk_size):
        async def receive_chunk():
            await asyncio.sleep(0.001)  # lets an expired timeout fire
            clock.now += 300
            return {"type": "http.request", "body": bytes(chunk_size), "more_body": True}

        request = SimpleNamespace(receive=receive_chunk, headers={})
        reader = body_limits.BodyReader(request, body_limits.SharedLimits())
        for _ in range(15):
            await reader.receive()

    asyncio.run(read_body(300))
    with pytest.raises(Problem) as raised:
        asyncio.run(read_body(200))
    assert raised.value.status_code == 408


@pytest.mark.parametrize(
    "request_bytes",
    [
        build_head(length=9 * MIB) + bytes(MIB),
        build_head("/v1/batches", FORM, 9 * MIB) + (FILE_PART + bytes(100_000) + b"\r\n") * 10,
        build_head("/v1/batches", "application/json", MIB) + b" " * 900_000,
        build_head("/v1/lists/block/import", "text/plain", 9 * MIB) + bytes(MIB),
    ],
    ids=["raw", "form", "json", "import"],
)
def test_stalled_bodies_are_evicted_for_a_new_upload(request_bytes, url, send, monkeypatch):
    monkeypatch.setattr(body_limits, "MEMORY_BUDGET_BYTES", 2 * MIB)
    monkeypatch.setattr(body_limits.shutil, "disk_usage", lambda _: SimpleNamespace(free=3 * MIB))
    monkeypatch.setattr("figleaf.storage.blobs.MIN_FREE_BYTES", 0)
    stalled = [send(request_bytes) for _ in range(6)]
    wait_until(lambda: len(select.select(stalled, [], [], 0)[0]) >= 3)
    assert {read_status(connection) for connection in select.select(stalled, [], [], 0)[0]} == {503}
    assert httpx.post(
        f"{url}/v1/images", content=bytes(MIB), headers=build_auth_header(KEY), timeout=HANG_TIMEOUT
    ).is_success


def test_a_form_has_limits_on_fields_and_part_headers(client):
    field = b'--b\r\nContent-Disposition: form-data; name="url"\r\n'
    for body in (
        field + b"\r\n" + b"x" * 20_000 + b"\r\n",
        (field + b"\r\nx\r\n") * 610,
        field + b"X: " + b"x" * 5000 + b"\r\n\r\nx\r\n",
        field + b"X: x\r\n" * 9 + b"\r\nx\r\n",
    ):
        response = client.post(
            "/v1/batches", content=body + b"--b--", headers={"Content-Type": FORM}
        )
        assert parse_problem(response)[0] == 400


def test_json_has_a_limit_on_values_that_ignores_strings(client):
    response = client.post("/v1/images", json=dict.fromkeys(range(5001)))
    assert parse_problem(response) == (422, "the JSON has more than 5000 values")
    items = [{"url": "invalid", "external_id": '",' * 200}] * 100
    assert client.post("/v1/batches", json={"items": items}).status_code == 200
