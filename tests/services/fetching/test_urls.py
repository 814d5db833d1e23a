from contextlib import suppress
from ipaddress import ip_address

import pytest
from hypothesis import given
from hypothesis import strategies as st

from figleaf.core.errors import FigleafError
from figleaf.services.fetching.urls import S3Object, check_url, parse_allowlist, strip_signature
from figleaf.settings import Settings

NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 192.168.1.1 169.254.1.1 100.64.0.1 192.0.0.192
    192.0.2.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 168.63.129.16
    :: ::1 fe80::1 fe80::1%1 fc00::1 fd00::1 fec0::1 ff02::1 ff0e::1 2001:db8::1 3fff::1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1
    64:ff9b::169.254.1.1 64:ff9b:1::1 2002:7f00:1::1 2001::1
"""
PUBLIC = "93.184.215.14 172.32.0.1 2606:2800::1 ::ffff:93.184.215.14 64:ff9b::93.184.215.14"


def test_only_public_addresses_are_permitted_by_default():
    addresses = f"{NOT_PUBLIC} {PUBLIC}".split()
    assert [
        address for address in addresses if parse_allowlist(()).is_allowed(ip_address(address))
    ] == PUBLIC.split()


def test_an_allowed_network_admits_only_its_own_addresses():
    permitted = filter(
        parse_allowlist(("10.0.0.0/8",)).is_allowed, map(ip_address, NOT_PUBLIC.split())
    )
    expected = ["10.0.0.1", "::ffff:10.0.0.1", "64:ff9b::10.0.0.1"]
    assert list(permitted) == [ip_address(address) for address in expected]


@pytest.mark.parametrize(
    "host",
    ["127.0.0.1", "LocalHost", "[::ffff:7f00:1]", "2130706433", "0x7f.1", "a.example@10.0.0.1"],
)
def test_a_literal_private_address_is_rejected_without_a_lookup(host, network):
    with pytest.raises(FigleafError, match="FIGLEAF_FETCH_ALLOW"):
        check_url(f"http://{host}/a.jpg", Settings())
    assert network.lookups == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("file:///SECRET", "must start with"),
        ("example.com/SECRET", "must start with"),
        ("http:///SECRET", "not a valid"),
        ("http://a..example/SECRET", "not a valid"),
        ("http://a.example:99999/SECRET", "not a valid"),
        ("http://[SECRET/", "not a valid"),
        ("http://a.example/SECRET\r\nX: y", "control characters"),
        ("http://a.example/SECRET\ud800", "control characters"),
        ("http://a.example/" + "SECRET" * 2000, "longer than"),
        ("s3://other/SECRET", "FIGLEAF_FETCH_BUCKETS"),
        ("s3://photos-private/SECRET", "FIGLEAF_FETCH_BUCKETS"),
        ("s3://shared/private/SECRET", "FIGLEAF_FETCH_BUCKETS"),
        ("s3://photos/SECRET\0", "control characters"),
        ("s3://photos/", "key"),
    ],
    ids=range(14),
)
def test_a_rejection_includes_its_cause_but_not_the_url(url, cause):
    with pytest.raises(FigleafError, match=cause) as raised:
        check_url(url, Settings(fetch_buckets="photos, shared/public"))
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("fetch_buckets", ["photos", "s3://photos/", "other, photos/2026"])
def test_an_objects_key_is_taken_literally(fetch_buckets):
    source = check_url("s3://photos/2026/a b%20?#.jpg", Settings(fetch_buckets=fetch_buckets))
    assert source == S3Object("photos", "2026/a b%20?#.jpg")


@pytest.mark.parametrize("entry", ["*.internal", "10.0.0.0/33", "cdn.internal/images", "a:b"])
def test_an_invalid_allowlist_entry_is_rejected(entry):
    with pytest.raises(FigleafError, match="FIGLEAF_FETCH_ALLOW: entry 2"):
        parse_allowlist(("10.0.0.0/8", entry))


@given(st.sampled_from(["http://", "https://a", "s3://b/", ""]), st.text("[]:@/?#%.\\ 0aü℀\0"))
def test_any_text_is_accepted_or_raises_figleaf_error(start, rest):
    with suppress(FigleafError):
        assert check_url(start + rest, Settings(fetch_buckets="b")) is not None


@pytest.mark.parametrize(
    "query",
    [
        "X-Amz-Credential=k{0}&X-Amz-Date={0}&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
        "X-Goog-Date={0}&X-Goog-Expires={0}&X-Goog-Signature={0}",
        "AWSAccessKeyId={0}&Expires={0}&Signature={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "sv=2024&st={0}&se={0}&sp=r&sig={0}",
        "token={0}&expires={0}",
    ],
)
def test_only_the_signature_is_removed(query):
    for unsigned in ("https://cdn.example/a?", "https://cdn.example/a?id=1&versionId=2&"):
        assert strip_signature(unsigned + query.format(1)) == unsigned[:-1]


@pytest.mark.parametrize(
    "url", ["https://cdn.example/a?si=1&policy=2", "https://cdn.example/a?", "s3://bucket/a?sig=1"]
)
def test_an_unsigned_url_is_unchanged(url):
    assert strip_signature(url) == url
