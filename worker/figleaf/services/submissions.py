"""What a caller submits, and its validation. `intake` stores what passes."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from io import BufferedIOBase
from typing import IO, Any, cast

from sqlalchemy import Row

from figleaf.core.data_urls import DataUrl, InvalidDataUrlError, is_data_url
from figleaf.core.errors import FigleafError
from figleaf.core.policy import BUILT_IN_POLICIES
from figleaf.core.upload_options import (
    NO_OPTIONS,
    OPTION_NAMES,
    InvalidOptionError,
    UploadOptions,
    check_name,
)
from figleaf.database import policies, records
from figleaf.database.connection import Database
from figleaf.database.tables import Lane
from figleaf.media.containers import contains_video, is_video_file
from figleaf.services.fetching.urls import check_url, strip_signature
from figleaf.settings import Settings

MAX_BATCH_SIZE = 100

type Source = IO[bytes] | DataUrl | str  # a seekable file, or a URL
type Request = dict[str, Any]  # the column values of a validated submission


class RejectedError(FigleafError):
    """The submission is invalid, and would be rejected again."""


class TooLargeError(RejectedError):
    """The file exceeds `Settings.max_bytes`, or `max_video_bytes`."""


class KeyReusedError(RejectedError):
    """The idempotency key belongs to a submission with different content."""


@dataclass(frozen=True)
class Submission:
    source: Source = field(repr=False)
    external_id: str | None = None
    idempotency_key: str | None = None
    policy: str = "default"
    options: UploadOptions = field(default_factory=lambda: NO_OPTIONS, repr=False)


class SubmissionValidator:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._settings = settings
        self._database = database

    def check_policy(self, name: str) -> None:
        """Raise `RejectedError` unless new uploads may request the policy `name`."""
        if name not in BUILT_IN_POLICIES:
            with self._database.read() as connection:
                if not policies.has_policy(connection, name):
                    raise RejectedError(f"there is no policy named {name!r}")

    @cached_property
    def _installation_id(self) -> str:
        return records.get_installation_id(self._database)

    def build_request(self, submission: Submission, lane: Lane) -> Request | RejectedError:
        """Return the column values and the `source` of `submission`, or why it is invalid."""
        url, sha256 = None, None
        try:
            check_name("external_id", submission.external_id)
            check_name("the idempotency key", submission.idempotency_key)
            options = submission.options.to_columns()
            self.check_policy(submission.policy)
            source = decode_data_url(submission.source)
            if isinstance(source, str):
                self._check_url(url := source)
            else:
                sha256 = self._hash_file(source)
        except InvalidOptionError as error:
            return RejectedError(str(error))
        except RejectedError as error:
            return error
        request = vars(submission) | {"source": source, "url": url, "sha256": sha256, "lane": lane}
        del request["options"]
        request |= options
        return request | {
            "has_video": not isinstance(source, str) and contains_video(source),
            "id": records.generate_image_id(self._installation_id),
            "request_hash": _hash_request(request, strip_signature(url) if url else sha256),
        }

    def _check_url(self, url: str) -> None:
        try:
            check_url(url, self._settings)
        except FigleafError as error:
            raise RejectedError(str(error)) from None

    def _hash_file(self, file: IO[bytes]) -> str:
        """Return the SHA-256 of `file`. Raises `RejectedError` if it is empty or too large."""
        size = file.seek(0, os.SEEK_END)
        if size == 0:
            raise RejectedError("the file is empty")
        if size > (max_bytes := self._settings.limits.get_max_bytes(is_video=is_video_file(file))):
            raise TooLargeError(f"the file is larger than {max_bytes} bytes")
        file.seek(0)
        return hashlib.file_digest(cast(BufferedIOBase, file), "sha256").hexdigest()


def decode_data_url(source: Source) -> IO[bytes] | str:
    """Return the content of `source` if it is a data: URL, which is then an upload like any other.

    Any other `source` is returned unchanged.
    """
    if isinstance(source, str) and is_data_url(source):
        source = DataUrl.from_text(source)
    try:
        return source.decode_in_place() if isinstance(source, DataUrl) else source
    except InvalidDataUrlError as error:
        raise RejectedError(str(error)) from None


def _hash_request(request: Request, content_id: str | None) -> str:
    """Return the stored hash of `request`, whose `content_id` is a SHA-256 or a URL."""
    parts = [content_id, request["external_id"], request["policy"]]
    # Without options, the hash is the one that version 0.1.0 stored.
    parts += [{name: request[name]} for name in OPTION_NAMES if request[name] is not None]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def is_same_request(request: Request, row: Row[Any]) -> bool:
    """Return whether `row` was stored for the content and the options of `request`."""
    # Version 0.1.0 stored the hash of the URL with its signature.
    return row.request_hash in (request["request_hash"], _hash_request(request, request["url"]))
