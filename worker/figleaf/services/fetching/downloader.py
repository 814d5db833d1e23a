"""Downloads from http(s) URLs and S3 buckets, within the address, size and time limits.

Buckets belong to the platform and are only read. botocore presigns a URL and aiohttp fetches it,
so the timeout, the header limits and the bounded decompression are those of any other download.
"""

import asyncio
import errno
import hashlib
import socket
import threading
from collections.abc import Awaitable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from ipaddress import ip_address
from typing import IO
from urllib.parse import urljoin
from xml.etree import ElementTree

import aiohttp
from botocore.exceptions import ClientError, NoCredentialsError, ProfileNotFound
from yarl import URL

from figleaf.core.errors import FigleafError, ModerationError, UnavailableError
from figleaf.media.containers import HEAD_BYTES, detect_video_format
from figleaf.runtime.tls import describe_tls_error
from figleaf.services.fetching import http_client, urls
from figleaf.services.fetching.http_client import FetchError
from figleaf.settings import Settings
from figleaf.storage.aws import AWS_ERRORS, Bucket

MAX_REDIRECTS = 5
MAX_ERROR_BYTES = 2**16  # of an S3 error response
MIN_VIDEO_BYTES_PER_SECOND = 2**20  # a video that arrives this fast never times out

_request_timeout = ContextVar[asyncio.Timeout]("request_timeout")
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_NOT_FOUND = "there is no such object"
_UNREADABLE = "the bucket could not be read; check AWS_REGION, the endpoint and the credentials"


class _BlockedAddressError(PermissionError):
    """The allowlist rejects an address. As an `OSError`, it makes aiohttp try the next one."""


class Downloader:
    """A thread-safe downloader for the URLs that `settings` allows."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._allowlist = urls.parse_allowlist(settings.fetch_allow)
        self._client = http_client.HttpClient()
        self._checked_session = self._client.create_session(socket_factory=self._create_socket)
        self._unchecked_session = self._client.create_session()  # for hosts in the allowlist
        self._cache_lock = threading.Lock()  # or each thread would create its own client
        self._get_bucket = cache(Bucket)
        self._get_s3_session = cache(self._client.create_session)

    def download(self, url: str, file: IO[bytes]) -> str:
        """Write the content of `url` to `file`, and return its SHA-256.

        Raises `ModerationError` if the source fails, and `UnavailableError` if `file` does.
        """
        try:
            source = urls.check_url(url, self._settings)  # may be stricter than at intake
        except FigleafError as error:
            raise FetchError(str(error), code="url_refused") from None
        if isinstance(source, urls.S3Object):
            request = self._fetch_object(*self._sign_object_url(source), file)
            error_prefix = "the bucket could not be read: "
        else:
            request, error_prefix = self._fetch_url(source, file), ""
        return self._client.submit(self._run_request(request, error_prefix)).result()

    def close(self) -> None:
        self._client.close()

    async def _run_request(self, request: Awaitable[str], error_prefix: str) -> str:
        """Await `request` within FIGLEAF_FETCH_SECONDS, and convert its errors to `FetchError`."""
        start = asyncio.get_running_loop().time()
        _request_timeout.set(timeout := asyncio.timeout_at(start + self._settings.fetch_seconds))
        try:
            async with timeout:
                return await request
        except TimeoutError:
            detail = f"the download took longer than {(timeout.when() or 0) - start:.4g} seconds"
            raise FetchError(detail, code="fetch_timeout", retry_after=0) from None
        except aiohttp.ClientError as error:
            match error:
                case aiohttp.ClientConnectorError(os_error=_BlockedAddressError()):
                    raise FetchError(urls.NOT_PUBLIC_MESSAGE, code="url_refused") from None
                case (
                    aiohttp.ClientConnectorDNSError(errno=socket.EAI_NONAME)
                    | aiohttp.ClientSSLError()
                    | aiohttp.InvalidURL()
                ):
                    retry_after = None
                case _:
                    retry_after = 0
            detail = error_prefix + http_client.describe_client_error(error)
            raise FetchError(detail, retry_after=retry_after) from None

    def _create_socket(self, address_info: aiohttp.AddrInfoType) -> socket.socket:
        """Return a socket for `address_info` if the allowlist permits its address.

        aiohttp calls this just before each connect, so DNS rebinding cannot change the address.
        """
        family, socket_type, protocol, _, (address, *_) = address_info
        if not self._allowlist.is_allowed(ip_address(address)):
            raise _BlockedAddressError(errno.EACCES, urls.NOT_PUBLIC_MESSAGE)
        return socket.socket(family, socket_type, protocol)

    async def _fetch_url(self, url: URL, file: IO[bytes]) -> str:
        # Redirects are followed here, so that an allowed host does not exempt the next one.
        for _ in range(1 + MAX_REDIRECTS):
            is_listed = self._allowlist.has_host(url)
            session = self._unchecked_session if is_listed else self._checked_session
            async with session.get(url, allow_redirects=False) as response:
                location = response.headers.get("Location")
                if response.status not in _REDIRECT_STATUSES or location is None:
                    return await self._save_body(response, file)
            try:
                url = urls.check_http_url(urljoin(str(url), location), self._allowlist)
            except FigleafError as error:
                raise FetchError(f"after a redirect, {error}", code="url_refused") from None
            except ValueError:
                raise FetchError("a redirect has an invalid URL", code="url_refused") from None
        raise FetchError(f"there were more than {MAX_REDIRECTS} redirects")

    def _sign_object_url(self, source: urls.S3Object) -> tuple[aiohttp.ClientSession, URL]:
        """Return a session that trusts the bucket's CA, and a presigned URL for `source`."""
        try:
            with self._cache_lock:
                bucket = self._get_bucket(source.bucket)
                session = self._get_s3_session(ca_file=bucket.ca_file)
            _check_literal_key(bucket, source.key)
            parameters = {"Bucket": source.bucket, "Key": source.key}
            url = bucket.client.generate_presigned_url("get_object", parameters)
            return session, URL(url, encoded=True)
        except (NoCredentialsError, ProfileNotFound) as error:
            self._get_bucket.cache_clear()  # a client looks for credentials only when created
            raise FetchError(f"the workers' AWS configuration: {error}", retry_after=0) from None
        except AWS_ERRORS as error:  # botocore's messages may include the key
            raise FetchError(describe_tls_error(error) or _UNREADABLE, retry_after=0) from None

    async def _fetch_object(self, session: aiohttp.ClientSession, url: URL, file: IO[bytes]) -> str:
        async with session.get(url, allow_redirects=False) as response:
            await _check_s3_status(response)
            return await self._save_body(response, file)

    async def _save_body(self, response: aiohttp.ClientResponse, file: IO[bytes]) -> str:
        """Write the body of `response` to `file`, up to the size limit. Return its SHA-256."""
        if (status := response.status) != 200:
            is_transient = status in (408, 429) or status >= 500
            retry_after = http_client.parse_retry_after(response) if is_transient else None
            raise FetchError(f"the host responded with status {status}", retry_after=retry_after)
        limits, declared_size = self._settings.limits, response.content_length or 0
        _check_size(declared_size, max(limits.max_bytes, limits.max_video_bytes))
        digest, size, head, is_video = hashlib.sha256(), 0, b"", False
        async for chunk in response.content.iter_any():  # aiohttp decompresses in bounded chunks
            head, size = head + chunk[: HEAD_BYTES - len(head)], size + len(chunk)
            is_video = is_video or detect_video_format(head) is not None
            known_size = max(size, declared_size) if len(head) == HEAD_BYTES else size
            _check_size(known_size, limits.get_max_bytes(is_video=is_video))
            if is_video:
                self._extend_timeout(len(chunk))
            digest.update(chunk)
            try:
                file.write(chunk)
                file.flush()
            except OSError as error:
                message = f"a temporary file cannot be written: {error.strerror}"
                raise UnavailableError(message) from error
        if size == 0:
            raise FetchError("the file is empty")
        return digest.hexdigest()

    def _extend_timeout(self, byte_count: int) -> None:
        """Give the current download the time that `byte_count` more bytes of a video may take."""
        timeout = _request_timeout.get()
        if not timeout.expired():
            timeout.reschedule((timeout.when() or 0) + byte_count / MIN_VIDEO_BYTES_PER_SECOND)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ModerationError("too_large", f"the file is larger than {max_bytes} bytes")


def _check_literal_key(bucket: Bucket, key: str) -> None:
    """Require that a `key` with an empty, `.` or `..` segment is listed exactly as given.

    Some stores normalize such a path and return another object, possibly from outside
    FIGLEAF_FETCH_BUCKETS. They never list such a key.
    """
    if {"", ".", ".."}.isdisjoint(key.split("/")):
        return
    try:
        keys = [entry["Key"] for entry in bucket.list_objects(key, limit=1)]
    except ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status == 403:
            raise FetchError("a key with an empty, . or .. segment needs s3:ListBucket") from None
        if status not in (400, 404):  # 400: the store rejects such keys
            raise
        keys = []
    if keys != [key]:
        raise FetchError(_NOT_FOUND)


async def _check_s3_status(response: aiohttp.ClientResponse) -> None:
    """Raise `FetchError` if the status of `response` has a meaning specific to S3."""
    if response.status == 404:
        raise FetchError(_NOT_FOUND)
    if response.status in (301, 307, 400):
        raise FetchError(_UNREADABLE, retry_after=0)
    if response.status in (401, 403):
        body = b""
        while chunk := await response.content.read(MAX_ERROR_BYTES - len(body)):
            body += chunk
        with suppress(ElementTree.ParseError):
            if ElementTree.fromstring(body).findtext("{*}Code") == "InvalidObjectState":
                raise FetchError("the object is archived (Glacier), and must be restored first")
        raise FetchError("the workers' AWS credentials may not read this object")
