"""Expands the arguments of `submit` into one lazy stream of items."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from figleaf.client import url_list
from figleaf.core.data_urls import DataUrl, InvalidDataUrlError, is_data_url
from figleaf.core.errors import ModerationError
from figleaf.core.findings import Reason
from figleaf.core.limits import Limits
from figleaf.core.upload_options import (
    MAX_NAME_LENGTH,
    InvalidOptionError,
    UploadOptions,
    format_json,
)
from figleaf.media import files
from figleaf.media.content import open_content
from figleaf.runtime.terminal import escape_text

_NON_IMAGE_SUFFIX = re.compile(r"\.(txt|md|csv|tsv|jsonl?|ya?ml|xmp|log)", re.IGNORECASE)


@dataclass(frozen=True)
class Item:
    """A file or URL to submit."""

    source: str  # for display
    external_id: str = ""
    content: bytes | Path | str = field(default=b"", repr=False)  # an image, a video, or a URL
    version: str = ""  # of an object in a bucket, which may be replaced under the same URL
    error: Reason | None = None  # why it cannot be sent
    options: dict[str, str] = field(default_factory=dict, repr=False)  # see `format_options`

    def compute_fingerprint(self, policy: str) -> str:
        """Return a hash of the content, `external_id`, `version`, `options` and `policy`."""
        parts = self.external_id, self.version, policy, *sorted(self.options.items())
        digest = hashlib.sha256(repr(parts).encode())
        if isinstance(self.content, Path):
            # Sending the file reports a read error.
            with suppress(OSError), self.content.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        else:
            digest.update(self.content.encode() if isinstance(self.content, str) else self.content)
        return digest.hexdigest()


def format_options(values: dict[str, Any]) -> dict[str, str]:
    """Return the `UploadOptions` in `values` as form fields. Raises `InvalidOptionError`."""
    columns = UploadOptions.model_construct(**values).to_columns()
    return {
        name: value if isinstance(value, str) else format_json(value)
        for name, value in columns.items()
        if value is not None
    }


def iter_items(
    arguments: Iterable[str], url_lists: Iterable[Path], limits: Limits
) -> Iterator[Item | None]:
    """Yield the items in `arguments` and `url_lists`, and None for each skipped non-image."""
    for argument in arguments:
        if argument.lower().startswith("s3://"):
            yield from _iter_bucket_items(argument)
        elif is_data_url(argument) and not os.path.exists(argument):  # noqa: PTH110 (a long name)
            yield _build_data_url_item(argument, None, "data: URL")
        elif url_list.URL_PREFIX.match(argument) and not is_data_url(argument):
            yield _build_url_item(escape_text(argument))
        elif not argument:  # as from an unset shell variable; Path would read it as "."
            yield Item('""', error=Reason("unreadable", "an empty path names no file"))
        else:
            for file in files.walk_paths([Path(argument)]):
                yield None if file.is_skipped else _build_file_item(file.path, limits)
    for path in url_lists:
        for line in url_list.read_url_list(path):
            yield _build_line_item(
                line, f"{path}, line {line.number}" if line.number else str(path)
            )


def _build_line_item(line: url_list.Line, location: str) -> Item:
    if line.error:
        return Item(location, error=Reason("unreadable", line.error))
    if is_data_url(line.url):
        item = _build_data_url_item(line.url, line.external_id, f"data: URL ({location})")
    else:
        item = _build_url_item(line.url, line.external_id, location)
    try:
        return replace(item, options=format_options(line.options)) if line.options else item
    except InvalidOptionError as error:  # an oversized field would fail its whole batch
        return Item(location, error=Reason("refused", str(error)))


def _build_file_item(path: Path, limits: Limits) -> Item:
    try:
        with open_content(path, limits) as opened:
            content = opened if isinstance(opened, bytes) else path
    except ModerationError as error:
        return Item(str(path), error=error.reason)
    # An absolute path, so that a backfill can be rerun from another working directory.
    absolute_path = path.parent.resolve() / path.name
    return Item(str(path), _format_external_id(absolute_path), content)


def _build_url_item(url: str, external_id: str | None = None, location: str | None = None) -> Item:
    # A password or a query may be a secret, which must reach neither a record nor a log.
    is_s3 = url.lower().startswith("s3://")
    redacted_url = url if is_s3 else re.sub(r"(?<=://)[^/?#]*@|[?#].*", "", url)
    source = f"{redacted_url} ({location})" if location and redacted_url != url else redacted_url
    return Item(source, external_id or _format_external_id(redacted_url), url)


def _build_data_url_item(url: str, external_id: str | None, source: str) -> Item:
    """Return the content of `url` as a file. Its default id is its SHA-256, never the URL."""
    try:
        content = DataUrl.from_text(url).decode_in_place().read()
    except InvalidDataUrlError as error:
        return Item(source, error=Reason("unreadable", str(error)))
    return Item(source, external_id or f"sha256:{hashlib.sha256(content).hexdigest()}", content)


def _iter_bucket_items(url: str) -> Iterator[Item | None]:
    """Yield the objects under the prefix `url`, or the one it names, as URLs for the workers."""
    from figleaf.storage.aws import AWS_ERRORS, Bucket, describe_error

    bucket_name, _, key = url[len("s3://") :].partition("/")
    prefix = key if not key or key.endswith("/") else f"{key}/"
    try:
        bucket = Bucket(bucket_name)
        entries = bucket.list_objects(prefix)
        first_entry = next(entries, None) or next(
            (entry for entry in bucket.list_objects(key, limit=1) if entry["Key"] == key), None
        )
        if first_entry is None:
            yield Item(url, error=Reason("unreadable", "there is no such object or prefix"))
            return
        for entry in chain([first_entry], entries):
            name = f"s3://{bucket_name}/{entry['Key']}"
            suffix = "" if name.endswith("/") else Path(entry["Key"]).suffix
            # Objects often have no suffix, and their first bytes would cost a request each.
            if _NON_IMAGE_SUFFIX.fullmatch(suffix) or not (entry["Size"] or suffix):
                yield None
            else:
                yield Item(name, _format_external_id(name), name, entry.get("ETag", ""))
    except AWS_ERRORS as error:
        cause = f"the bucket cannot be listed: {describe_error(error)}"
        yield Item(url, error=Reason("unreadable", cause))


def _format_external_id(name: object) -> str:
    return escape_text(name)[-MAX_NAME_LENGTH:]
