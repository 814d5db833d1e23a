import gzip
from functools import partial
from urllib.parse import parse_qs, quote, unquote

import pytest

from figleaf.client import sources
from figleaf.core.errors import ModerationError
from figleaf.core.limits import DEFAULT_LIMITS
from tests.sites import StubServer, create_private_ca, respond_with


@pytest.fixture(autouse=True)
def resolve_loopback(network):
    network.names["127.0.0.1"] = ["127.0.0.1"]  # urllib3 resolves literal addresses too


@pytest.fixture
def download_object(s3, download, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    return partial(download, fetch_buckets="platform")


@pytest.mark.parametrize("key", ["a.jpg", "2026/my café+100%?#[1].jpg"])
def test_an_object_is_downloaded_and_not_deleted(key, s3, download_object):
    content = bytes(range(256)) * 1000
    s3.open_bucket("platform").put(key, content)
    assert download_object(f"s3://platform/{key}") == content
    assert s3.open_bucket("platform").head(key)["size"] == len(content)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://platform/SECRET", "no such object"),
        ("s3://platform/%2e%2e/figleaf/.probe", "no such object"),
        ("s3://figleaf/.probe", "FIGLEAF_FETCH_BUCKETS"),
        ("s3://platform/.probe", "larger than 1 bytes"),
    ],
)
def test_an_unreadable_object_has_a_cause_and_is_not_retried(url, cause, download_object):
    with pytest.raises(ModerationError, match=cause) as raised:
        download_object(url, max_bytes=1)
    assert getattr(raised.value, "retry_after", None) is None


def test_wrong_credentials_are_named_as_the_cause(download_object, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ModerationError, match="credentials"):
        download_object("s3://platform/.probe")


def test_an_unreachable_store_is_retried(download_object, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", StubServer().url)
    with pytest.raises(ModerationError, match="could not be read") as raised:
        download_object("s3://platform/.probe")
    assert raised.value.retry_after == 0


UNUSUAL_KEYS = ["/a", "a", "a\x01\r\n", "a ", "a/", "a/../b", "a/./b", "a//b", "a/b"]


def serve_literal_keys(handler):
    """Respond as AWS does, with each object's key as its content. SeaweedFS normalizes keys."""
    path, _, query = handler.path.partition("?")
    if "list-type" not in query:
        return respond_with(body=unquote(path).removeprefix("/platform/").encode())(handler)
    prefix = parse_qs(query).get("prefix", [""])[0]
    entries = "".join(
        f"<Contents><Key>{quote(key)}</Key><Size>1</Size></Contents>"
        for key in UNUSUAL_KEYS
        if key.startswith(prefix)
    )
    body = f"<ListBucketResult><EncodingType>url</EncodingType>{entries}</ListBucketResult>"
    respond_with(body=body.encode())(handler)


def test_every_legal_key_is_listed_and_read_literally(download_object, monkeypatch):
    with StubServer(serve_literal_keys) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        items = sources.iter_items(["s3://platform"], [], DEFAULT_LIMITS)
        assert [download_object(item.content).decode() for item in items] == UNUSUAL_KEYS


@pytest.mark.parametrize("key", ["/.probe", "./.probe", "a/../.probe", "../figleaf/.probe"])
def test_a_store_that_normalizes_keys_returns_no_other_object(key, download_object):
    with pytest.raises(ModerationError, match="no such object"):
        download_object(f"s3://platform/{key}")


def test_a_gzip_encoded_object_is_decompressed_up_to_max_bytes(download_object, monkeypatch):
    with StubServer(
        respond_with(body=gzip.compress(bytes(10**5)), Content_Encoding="gzip")
    ) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        assert download_object("s3://platform/a") == bytes(10**5)
        with pytest.raises(ModerationError, match="larger than"):
            download_object("s3://platform/a", max_bytes=10**4)


def test_an_archived_object_is_named_as_the_cause(download_object, monkeypatch):
    with StubServer(respond_with(403, b"<Error><Code>InvalidObjectState</Code></Error>")) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(ModerationError, match="archived"):
            download_object("s3://platform/a")


def test_fetch_seconds_is_the_timeout(download_object, monkeypatch):
    with StubServer(lambda _: None) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(ModerationError, match=r"longer than 0\.2 seconds"):
            download_object("s3://platform/a", fetch_seconds=0.2)


@pytest.mark.parametrize("variable", ["AWS_CA_BUNDLE", "SSL_CERT_FILE"])
def test_a_private_ca_is_accepted_only_if_trusted(variable, download_object, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
    ca_file, context = create_private_ca(tmp_path)
    with StubServer(serve_literal_keys, tls=context) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(ModerationError, match="local issuer"):
            download_object("s3://platform/a")
        monkeypatch.setenv(variable, ca_file)
        assert download_object("s3://platform/a//b") == b"a//b"
