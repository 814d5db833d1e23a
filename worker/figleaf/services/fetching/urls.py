"""URL validation without network access: syntax, the allowlist and signature parameters."""

import re
import socket
import string
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import quote, unquote, urlsplit

from yarl import URL

from figleaf.core.errors import FigleafError
from figleaf.settings import Settings

MAX_URL_LENGTH = 8000  # room for a signature with a session token
NOT_PUBLIC_MESSAGE = "the URL leads to an address that is not public and not in FIGLEAF_FETCH_ALLOW"


type IpAddress = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# `is_global` is true for some of these, depending on the Python version.
_RESERVED_NETWORKS = (
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("192.0.0.0/24"),  # protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("224.0.0.0/4"),  # multicast
    ip_network("2001::/23"),  # protocol assignments, with Teredo
    ip_network("2002::/16"),  # 6to4, which wraps any IPv4 address
    ip_network("3fff::/20"),  # documentation
)

_SIGV4 = "algorithm credential date expires signedheaders security-token content-sha256 region-set"
_EXPIRY = "expires expiry exp"
_AZURE = "sv ss srt sr sp st se si sip spr sdd ses skoid sktid skt ske sks skv saoid suoid scid"
# A signature parameter, and the parameters that are ignored only in a URL that has it. All others
# are significant: treating two objects as one would give the second the verdict of the first.
_SIGNING_SCHEMES = {
    **{
        f"x-{vendor}-signature": " ".join(f"x-{vendor}-{name}" for name in _SIGV4.split())
        for vendor in ("amz", "goog", "oss")
    },
    # Version 2 of S3, Google Cloud Storage and OSS; CloudFront; Cloud CDN.
    "signature": f"{_EXPIRY} awsaccesskeyid x-amz-security-token googleaccessid ossaccesskeyid "
    "security-token policy key-pair-id hash-algorithm keyname urlprefix",
    "sig": f"{_EXPIRY} {_AZURE}",
    "token": f"{_EXPIRY} token_path",  # Bunny, Fastly, Firebase, Supabase
    "hmac": _EXPIRY,
    "q-signature": "q-sign-algorithm q-ak q-sign-time q-key-time q-header-list q-url-param-list "
    "x-cos-security-token",  # Tencent COS
    "auth_key": "",  # Alibaba CDN
    "verify": "",  # Cloudflare
    "__token__": "",  # Akamai
    "hdnts": "",  # Akamai
    "authorization": "",  # Backblaze B2
}


@dataclass(frozen=True)
class Allowlist:
    """The destinations that a URL may reach: public addresses, `networks` and `hosts`."""

    networks: tuple[IPv4Network | IPv6Network, ...]
    hosts: frozenset[tuple[str, int | None]]  # with a port, or None for any

    def has_host(self, url: URL) -> bool:
        """Return whether the host of `url` is allowed, whatever its name resolves to."""
        host = (url.raw_host or "").removesuffix(".")
        return (host, None) in self.hosts or (host, url.port) in self.hosts

    def is_allowed(self, address: IpAddress) -> bool:
        address = _extract_ipv4(address)
        return _is_public(address) or any(address in network for network in self.networks)


@cache
def parse_allowlist(entries: tuple[str, ...]) -> Allowlist:
    """Parse the `entries` of FIGLEAF_FETCH_ALLOW. Raises `FigleafError` if one is invalid."""
    networks, hosts = [], set()
    for position, entry in enumerate(entries, 1):
        try:
            networks.append(ip_network(entry, strict=False))
        except ValueError:
            if (host := _parse_host_entry(entry)) is None:
                raise FigleafError(
                    f"FIGLEAF_FETCH_ALLOW: entry {position} is not a host, a host:port, an address "
                    "or a network such as 10.0.0.0/8"
                ) from None
            hosts.add(host)
    return Allowlist(tuple(networks), frozenset(hosts))


def _parse_host_entry(entry: str) -> tuple[str, int | None] | None:
    try:
        url = URL(entry if "://" in entry else f"//{entry}")
    except ValueError:
        return None
    host = url.raw_host or ""
    if url.raw_path_qs not in ("", "/") or not re.fullmatch(r"[\w.:-]+", host):
        return None
    return host.removesuffix("."), url.port


def _extract_ipv4(address: IpAddress) -> IpAddress:
    """Return the IPv4 address in an IPv4-mapped or NAT64 `address`, or else `address`."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: IpAddress) -> bool:
    if isinstance(address, IPv6Address) and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _RESERVED_NETWORKS)


@dataclass(frozen=True)
class S3Object:
    bucket: str
    key: str


def check_url(url: str, settings: Settings) -> URL | S3Object:
    """Parse `url`, and raise `FigleafError` unless `settings` allows fetching it.

    A host name is not resolved here: the downloader checks its addresses when it connects.
    """
    if len(url) > MAX_URL_LENGTH:
        raise FigleafError(f"the URL is longer than {MAX_URL_LENGTH} characters")
    scheme, _, rest = url.lstrip().partition("://")
    # An object's key may have control characters, but PostgreSQL cannot store NUL.
    invalid_categories = ("Cs",) if scheme.lower() == "s3" else ("Cc", "Cs")
    if "\0" in url or any(unicodedata.category(char) in invalid_categories for char in url):
        raise FigleafError("the URL must be text without control characters")
    if scheme.lower() == "s3":
        return _parse_s3_object(rest, settings.fetch_buckets)
    if scheme.lower() not in ("http", "https"):
        raise FigleafError("the URL must start with http://, https://, s3:// or data:")
    return check_http_url(url, parse_allowlist(settings.fetch_allow))


def check_http_url(text: str, allowlist: Allowlist) -> URL:
    """Parse `text`, and reject a literal address that `allowlist` does not allow."""
    url = parse_http_url(text)
    address = _parse_literal_address(url.raw_host or "")
    if address and not (allowlist.is_allowed(address) or allowlist.has_host(url)):
        raise FigleafError(NOT_PUBLIC_MESSAGE)
    return url


def parse_http_url(text: str) -> URL:
    """Parse the http(s) URL `text`, preserving its escapes, which a signature may cover."""
    with suppress(ValueError):
        parts = urlsplit(text.strip())
        server = URL(f"{parts.scheme}://{parts.netloc}")
        if server.scheme in ("http", "https") and server.raw_host:
            server.raw_host.encode("idna")  # as the resolver does, which rejects an empty label
            return URL.build(
                scheme=server.scheme,
                authority=server.raw_authority,
                path=_escape_component(parts.path),
                query_string=_escape_component(parts.query),
                encoded=True,
            )
    raise FigleafError("the URL is not a valid http:// or https:// URL")


def _escape_component(part: str) -> str:
    """Percent-encode only the spaces and non-ASCII characters of `part`, as a browser does."""
    return quote(part, safe=string.punctuation, errors="surrogateescape")


def _parse_literal_address(host: str) -> IpAddress | None:
    """Return the address that `host` denotes, or None if it needs a DNS lookup."""
    host = "127.0.0.1" if host == "localhost" else host
    with suppress(ValueError):
        return ip_address(host)
    with suppress(OSError, ValueError):
        return ip_address(socket.inet_aton(host))  # legacy notations, such as 0x7f.1
    return None


def _parse_s3_object(path: str, fetch_buckets: tuple[str, ...]) -> S3Object:
    """Parse `path` as bucket/key, and require that an entry of `fetch_buckets` covers it."""
    bucket, _, key = path.partition("/")
    prefixes = tuple(f"{entry.removeprefix('s3://').rstrip('/')}/" for entry in fetch_buckets)
    if not path.startswith(prefixes):
        raise FigleafError("the URL names no object in a bucket that FIGLEAF_FETCH_BUCKETS lists")
    if not key:
        raise FigleafError("the object's key must not be empty")
    return S3Object(bucket, key)


def strip_signature(url: str) -> str:
    """Return a value that is equal for two signings of `url`. It is for comparison only."""
    base, _, query = url.partition("?")
    if base.strip().lower().startswith("s3://"):  # `?` is part of the object's key
        return url
    parameters = [(unquote(pair.partition("=")[0]).lower(), pair) for pair in query.split("&")]
    signatures = _SIGNING_SCHEMES.keys() & {name for name, _ in parameters}
    if not signatures:
        return url
    ignored = signatures.union(*(_SIGNING_SCHEMES[name].split() for name in signatures))
    remaining = "&".join(pair for name, pair in parameters if name not in ignored)
    return f"{base}?{remaining}" if remaining else base
