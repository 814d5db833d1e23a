import gzip
import ssl
import time
import tracemalloc
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from figleaf.core.errors import ModerationError
from tests.sites import LARGE_HEADERS, StubServer, create_private_ca, respond_with

IMAGE_RESPONSE = respond_with(body=b"image")


def capture_error(download, url, **settings):
    with pytest.raises(ModerationError) as raised:
        download(f"{url}/?signature=SECRET", **settings)
    assert "SECRET" not in raised.value.reason.detail
    return raised.value


def test_a_signed_url_keeps_its_escapes(download):
    target = "/o/a%2Fb%7e(1).jpg?Policy=e%3D%2b~_&x=a+b&&y"
    with StubServer(respond_with(302, Location=target), IMAGE_RESPONSE) as server:
        assert download(server.url + target) == b"image"
        download(f"{server.url}/my café.jpg#top")
    assert [request.target for request in server.requests] == [
        target,
        target,
        "/my%20caf%C3%A9.jpg",
    ]


@pytest.mark.parametrize(
    "addresses",
    [["127.0.0.1"], ["10.0.0.1", "fd00::1"], ["::ffff:10.0.0.1"], ["64:ff9b::a00:1"]],
)
def test_a_name_that_resolves_to_a_private_address_is_never_connected_to(
    addresses, download, network
):
    network.names["cdn.example"] = addresses
    with StubServer(IMAGE_RESPONSE) as server:
        error = capture_error(download, f"http://cdn.example:{server.port}", fetch_allow="")
    assert (error.reason.code, error.retry_after) == ("url_refused", None)
    assert network.connected_addresses == []


def test_each_address_of_one_lookup_is_checked_on_connect(download, network):
    network.names["cdn.example"] = ["93.184.215.14", "127.0.0.1"]
    with StubServer(IMAGE_RESPONSE) as server:
        capture_error(download, f"http://cdn.example:{server.port}", fetch_allow="")
    assert (network.lookups, network.connected_addresses) == (["cdn.example"], ["93.184.215.14"])


@pytest.mark.parametrize(
    "entry", ["127.0.0.0/8", "CDN.internal", "cdn.internal:{}", "http://cdn.internal:{}/"]
)
def test_the_allowlist_accepts_a_network_or_a_host(entry, download, network):
    network.names["cdn.internal"] = ["127.0.0.1"]
    with StubServer(IMAGE_RESPONSE) as server:
        url = f"http://cdn.internal:{server.port}/"
        assert download(url, fetch_allow=entry.format(server.port)) == b"image"


@pytest.mark.parametrize(
    "location",
    ["http://127.0.0.1:{}/", "//db.internal:{}/", "//cdn.internal:{}/", "s3://b/k", "http://[/"],
)
def test_an_allowed_host_cannot_redirect_outside_the_allowlist(location, download, network):
    network.names |= {"cdn.internal": ["127.0.0.1"], "db.internal": ["127.0.0.1"]}
    with (
        StubServer(IMAGE_RESPONSE) as private_server,
        StubServer(respond_with(307, Location=location.format(private_server.port))) as server,
    ):
        host = f"cdn.internal:{server.port}"
        error = capture_error(download, f"http://{host}", fetch_allow=host, fetch_buckets="b")
    assert error.reason.code == "url_refused"
    assert (len(server.requests), private_server.requests) == (1, [])


def test_redirects_are_limited_and_forward_no_password_or_cookie(download):
    redirect = respond_with(302, Location="/again", Set_Cookie="a=b")
    with (
        StubServer(redirect) as loop_server,
        StubServer(respond_with(301, Location=loop_server.url)) as server,
    ):
        error = capture_error(download, server.url.replace("//", "//me:SECRET@"))
    assert "more than 5 redirects" in error.reason.detail
    assert "Authorization" in server.requests[0].headers
    assert [
        {"Authorization", "Cookie"} & set(request.headers) for request in loop_server.requests
    ] == [set()] * 5


def test_proxy_variables_and_netrc_are_ignored(download, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login me password SECRET")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with StubServer(IMAGE_RESPONSE) as proxy, StubServer(IMAGE_RESPONSE) as server:
        for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        download(server.url)
    assert proxy.requests == []
    assert "Authorization" not in server.requests[0].headers


def stream_forever(start, chunk, interval=0):
    def send_chunks(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\n" + start)
        while True:
            handler.wfile.write(chunk)
            time.sleep(interval)

    return send_chunks


@pytest.mark.parametrize(
    "responder",
    [respond_with(Content_Length=10**12), stream_forever(b"\r\n", bytes(999))],
    ids=["declared", "endless"],
)
def test_a_file_larger_than_max_bytes_is_rejected(responder, download):
    with StubServer(responder) as server:
        assert capture_error(download, server.url, max_bytes=5000).reason.code == "too_large"


def test_max_bytes_applies_to_the_decompressed_body(download):
    small, huge = (
        respond_with(body=gzip.compress(bytes(size)), Content_Encoding="gzip")
        for size in (10**5, 10**8)
    )
    with StubServer(small, huge) as server:
        assert download(server.url, max_bytes=10**5) == bytes(10**5)
        tracemalloc.start()
        error = capture_error(download, server.url, max_bytes=10**5)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert error.reason.code == "too_large"
    assert peak < 10**7


@pytest.mark.parametrize("start", [b"X-Slow: ", b"\r\n"], ids=["headers", "body"])
def test_a_slow_response_times_out(start, download):
    with StubServer(stream_forever(start, b"x", 0.02)) as server:
        error = capture_error(download, server.url, fetch_seconds=0.3)
    assert (error.reason.code, error.retry_after) == ("fetch_timeout", 0)


def send_truncated_body(handler):
    respond_with(body=b"half", Content_Length=8)(handler)
    handler.close_connection = True


@pytest.mark.parametrize(
    ("responder", "cause", "retry_after"),
    [
        (respond_with(404), "status 404", None),
        (respond_with(206, b"part"), "status 206", None),
        (respond_with(302), "status 302", None),
        (respond_with(), "empty", None),
        (respond_with(503), "status 503", 0),
        (respond_with(429, Retry_After=90), "status 429", 90),
        (respond_with(429, Retry_After="9" * 400), "status 429", 3600),
        (respond_with(429, Retry_After="soon"), "status 429", 0),
        (respond_with(Link="x" * 66000), "longer than 65536 bytes", 0),
        (respond_with(**{f"X_{index}": "x" for index in range(260)}), "more than 256 headers", 0),
        (send_truncated_body, "truncated", 0),
        (lambda handler: handler.wfile.write(b"SECRET\r\n\r\n"), "malformed", 0),
    ],
)
def test_a_failure_has_a_cause_and_a_retry_delay(responder, cause, retry_after, download):
    with StubServer(responder) as server:
        error = capture_error(download, server.url)
    assert cause in error.reason.detail
    assert error.retry_after == retry_after


def test_retry_after_may_be_a_date(download):
    tomorrow = format_datetime(datetime.now(UTC) + timedelta(days=1), usegmt=True)
    with StubServer(respond_with(503, Retry_After=tomorrow)) as server:
        assert capture_error(download, server.url).retry_after == 3600


def test_a_closed_port_is_retried_and_an_unknown_name_is_not(download):
    closed = capture_error(download, StubServer().url)
    unknown = capture_error(download, "http://nowhere.example")
    assert (closed.reason.detail, closed.retry_after) == (
        "could not connect: Connection refused",
        0,
    )
    assert "resolved" in unknown.reason.detail
    assert unknown.retry_after is None


def test_large_response_headers_are_accepted(download):
    with StubServer(respond_with(body=b"image", **LARGE_HEADERS)) as server:
        assert download(server.url) == b"image"


def test_a_private_ca_is_accepted_only_if_trusted(download, tmp_path, monkeypatch):
    ca_file, context = create_private_ca(tmp_path)
    with StubServer(IMAGE_RESPONSE, tls=context) as server:
        error = capture_error(download, server.url)
        assert "unable to get local issuer certificate" in error.reason.detail
        assert (error.retry_after, server.requests) == (None, [])
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        assert download(server.url) == b"image"


def test_a_tls_failure_names_its_cause(download, tmp_path, monkeypatch):
    ca_file, context = create_private_ca(tmp_path, address="127.0.0.2")
    monkeypatch.setenv("SSL_CERT_FILE", ca_file)
    with StubServer(IMAGE_RESPONSE, tls=context) as server:
        assert "IP address mismatch" in capture_error(download, server.url).reason.detail
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers("aRSA")  # none fits the server's EC key
    with StubServer(IMAGE_RESPONSE, tls=context) as server:
        assert "handshake failure" in capture_error(download, server.url).reason.detail
