"""Blobs in S3-compatible storage.

obstore transfers them, at a fifth of botocore's CPU time per request. botocore supplies the
configuration and the listing, since obstore reads no profile and fails on keys such as `a//b`.
"""

import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, TYPE_CHECKING

from obstore.exceptions import BaseError, PermissionDeniedError
from obstore.store import S3Store

from figleaf.core.errors import UnavailableError
from figleaf.storage.aws import AWS_ERRORS, Bucket, describe_error

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config, S3Credential

READ_AHEAD_COUNT = 4
MAX_BUFFERED_BYTES = 16 * 2**20  # a larger file is streamed to the store
BULK_DELETE_RETRY_SECONDS = 600
# botocore renews credentials 10 minutes or more before they expire; obstore asks 5 minutes early.
CREDENTIAL_LIFETIME = timedelta(minutes=9)

log = logging.getLogger(__name__)


def _create_store(url: str, bucket: Bucket, *, bulk_delete: bool) -> S3Store:
    """Return an obstore client for `url` with the configuration and credentials of `bucket`."""

    def get_credential() -> S3Credential:
        frozen = bucket.get_credentials().get_frozen_credentials()
        return {
            "access_key_id": frozen.access_key,
            "secret_access_key": frozen.secret_key,
            "token": frozen.token,
            "expires_at": datetime.now(UTC) + CREDENTIAL_LIFETIME,
        }

    config: S3Config = {"disable_bulk_delete": not bulk_delete}
    if bucket.client.meta.region_name != "aws-global":
        config["region"] = bucket.client.meta.region_name
    if not bucket.is_virtual_hosted:
        config["endpoint"] = bucket.client.meta.endpoint_url
    options: ClientConfig = {
        "allow_http": True,  # an http:// endpoint is the operator's own choice
        "connect_timeout": "5s",
        "read_timeout": "60s",
        "timeout": "1h",  # a model file may be large
    }
    if bucket.ca_file:
        options["root_certificate"] = Path(bucket.ca_file).read_bytes()
    return S3Store.from_url(
        url,
        config=config,
        client_options=options,
        credential_provider=get_credential,
        # The default is three minutes of retries. Callers retry, and hold no request meanwhile.
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
    )


@contextmanager
def _wrap_s3_errors() -> Iterator[None]:
    try:
        yield
    except (BaseError, *AWS_ERRORS) as error:
        raise UnavailableError(f"the storage is unavailable: {describe_error(error)}") from error


class S3BlobStore:
    """A `BlobStore` at `url`, which has the form s3://bucket/prefix."""

    def __init__(self, url: str) -> None:
        with _wrap_s3_errors():
            self._bucket = Bucket(url.split("/")[2])
            self._store = _create_store(url, self._bucket, bulk_delete=False)
            self._bulk_store = _create_store(url, self._bucket, bulk_delete=True)
        self._bulk_delete_at = 0.0
        self._executor = ThreadPoolExecutor(READ_AHEAD_COUNT)

    def put(self, key: str, content: IO[bytes]) -> None:
        size = content.seek(0, os.SEEK_END)
        content.seek(0)
        with _wrap_s3_errors():
            # An interrupted multipart upload would leave parts that no listing shows.
            if size <= MAX_BUFFERED_BYTES:
                self._store.put(key, content.read(), use_multipart=False)
            else:  # only botocore streams a single request
                client = Bucket(self._bucket.name).client
                client.put_object(Bucket=self._bucket.name, Key=self._add_prefix(key), Body=content)

    def open(self, key: str) -> IO[bytes] | None:
        with _wrap_s3_errors(), ExitStack() as stack:
            try:
                response = self._store.get(key)
            except FileNotFoundError:
                self._store.list_with_delimiter(key)  # raises if the bucket is missing
                return None
            file = stack.enter_context(tempfile.TemporaryFile())
            file.writelines(response.stream(min_chunk_size=2**20))
            file.seek(0)
            stack.pop_all()
            return file

    def _add_prefix(self, key: str) -> str:
        return f"{self._store.prefix}/{key}" if self._store.prefix else key

    def get(self, key: str) -> bytes | None:
        with _wrap_s3_errors():
            with suppress(FileNotFoundError):
                return bytes(self._store.get(key).bytes())
            # A missing bucket is also a FileNotFoundError, but only then does a listing fail.
            self._store.list_with_delimiter(key)
        return None

    def get_many(self, keys: Sequence[str]) -> Iterator[bytes | None]:
        return self._executor.map(self.get, keys, buffersize=READ_AHEAD_COUNT)

    def delete(self, keys: Sequence[str]) -> None:
        bulk_error = None
        if len(keys) > 1 and time.monotonic() >= self._bulk_delete_at:
            try:
                return self._bulk_store.delete(list(keys))
            except (BaseError, OSError) as error:  # stores that lack it return any status
                bulk_error = describe_error(error)
        with _wrap_s3_errors():
            if errors := [error for error in self._executor.map(self._delete_key, keys) if error]:
                raise errors[0]
        if bulk_error:
            log.info("bulk delete failed, so objects are deleted singly: %s", bulk_error)
            self._bulk_delete_at = time.monotonic() + BULK_DELETE_RETRY_SECONDS

    def _delete_key(self, key: str) -> PermissionDeniedError | None:
        """Return a denial instead of raising it, so that the other keys are still deleted."""
        try:
            with suppress(FileNotFoundError):
                self._store.delete(key)
        except PermissionDeniedError as error:
            return error
        return None

    def list(self, directory: str) -> Iterator[tuple[str, datetime]]:
        prefix = self._add_prefix(f"{directory}/")
        with _wrap_s3_errors():
            # A new client: one that was created while credentials were unavailable never has any.
            for entry in Bucket(self._bucket.name).list_objects(prefix):
                yield entry["Key"].removeprefix(prefix), entry["LastModified"]
