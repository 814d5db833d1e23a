"""Reads a request's body within its limits: as JSON, as a form, or as a file."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import IO

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from figleaf.api.body_limits import get_body_reader
from figleaf.api.problems import Problem
from figleaf.api.v1.data_url_spool import URL_FIELD, DataUrlSpool, ImageField
from figleaf.core.data_urls import is_data_url
from figleaf.core.errors import UnavailableError
from figleaf.core.limits import Limits
from figleaf.core.upload_options import OPTION_NAMES, UploadOptions
from figleaf.services.submissions import MAX_BATCH_SIZE, Source

FORM_TYPE, JSON_TYPE = "multipart/form-data", "application/json"
MAX_JSON_BYTES = 2**20  # without the data: URLs
MAX_ENCODING_RATIO = 1.5  # of a data: URL in JSON to its image: base64, and escapes within it
MAX_JSON_VALUES = 5000  # a full batch has about 700, and its metadata
MAX_FIELD_BYTES = 16 * 2**10  # the longest caption, and twice the longest URL but a data: URL
FORM_OVERHEAD_BYTES = 2**20  # allowed for fields and part headers, beyond the files
PART_OVERHEAD_BYTES = 2**11  # memory for the objects that represent one part
ITEM_FIELDS = ("external_id", "idempotency_key", *OPTION_NAMES)  # which a batch's form repeats

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')


@contextmanager
def open_spool(
    request: Request, field: ImageField = URL_FIELD
) -> Iterator[tuple[ExitStack, DataUrlSpool]]:
    """Yield a stack for the files of `request`, and a spool for the images in `field`.

    Its body budgets are released when the block exits, so before any `wait`.
    """
    with ExitStack() as stack:
        stack.callback(get_body_reader(request).release_budgets)
        yield stack, DataUrlSpool(get_body_reader(request), stack, field)


def get_media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return the body. Unlike `request.body`, spool a large one as it arrives and cache no copy."""
    with ExitStack() as stack:
        return (await spool_body(request, stack, max_bytes)).read()


async def read_json[Model: BaseModel](
    request: Request, model: type[Model], spool: DataUrlSpool, max_bytes: int
) -> Model:
    """Parse the body as `model`. Its data: URLs, with up to `max_bytes` of images, go to `spool`.

    Values are counted first, because validating 1 MiB of unknown keys takes 100 MB.
    """
    get_body_reader(request).max_bytes = MAX_JSON_BYTES + int(MAX_ENCODING_RATIO * max_bytes)
    try:
        body = await spool.read_json(request.stream(), MAX_JSON_BYTES)
    except OSError as error:
        raise _build_spool_error(error) from error
    if _JSON_STRING.sub(b"", body).count(b",") >= MAX_JSON_VALUES:
        raise Problem(422, f"the JSON has more than {MAX_JSON_VALUES} values")
    parsed = _validate_body(model.model_validate_json, body)
    for part in (parsed, *getattr(parsed, "items", ())):
        if isinstance(part, UploadOptions):
            part.metadata = spool.restore_urls(part.metadata)
    return parsed


@asynccontextmanager
async def read_fields[Model: BaseModel](
    request: Request, model: type[Model], limits: Limits
) -> AsyncIterator[tuple[Model, Source | None]]:
    """Yield the JSON or form in `request` as `model`, and its `file` or `url` if it has one."""
    with open_spool(request) as (stack, spool):
        if get_media_type(request) == JSON_TYPE:
            body = await read_json(request, model, spool, limits.max_bytes)
            url = getattr(body, "url", None)
            yield body, spool.resolve_url(url) if url else None
        elif get_media_type(request) == FORM_TYPE:
            form = await parse_form(
                request, stack, spool, 1, limits.max_bytes, limits.max_video_bytes
            )
            if len(sources := get_sources(form, spool, min_count=0)) > 1:
                raise Problem(422, "send one `file` or one `url`")
            yield validate_fields(model, form), next(iter(sources), None)
        elif get_media_type(request) or await read_body(request, MAX_FIELD_BYTES):
            raise Problem(415, f"the body must be {JSON_TYPE} or {FORM_TYPE}")
        else:
            yield model(), None


async def spool_body(request: Request, stack: ExitStack, max_bytes: int) -> IO[bytes]:
    """Copy a body of up to `max_bytes` to a spooled file, which `stack` closes."""
    reader = get_body_reader(request)
    reader.max_bytes = max_bytes
    upload = reader.create_upload(stack)
    try:
        async for chunk in request.stream():
            await upload.write(chunk)
        await upload.seek(0)
    except OSError as error:
        raise _build_spool_error(error) from error
    return upload.file


class _FormParser(MultiPartParser):
    """Charges a form's files and fields to the body budgets, and detects truncation."""

    has_ended = False  # Starlette accepts a form that is truncated inside a file

    def __init__(
        self, request: Request, stack: ExitStack, spool: DataUrlSpool, max_files: int
    ) -> None:
        super().__init__(
            request.headers,
            request.stream(),
            max_files=max_files,
            max_fields=(len(ITEM_FIELDS) + 1) * max_files + 9,
            max_part_size=MAX_FIELD_BYTES,
        )
        self._reader = get_body_reader(request)
        self._stack = stack
        self._spool = spool
        self._token: str | None = None  # of the current part, if it was moved to `spool`

    def on_headers_finished(self) -> None:
        super().on_headers_finished()
        if default_upload := self._current_part.file:
            default_upload.file.close()
            self._current_part.file = self._reader.create_upload(self._stack)

    def on_part_data(self, data: bytes, start: int, end: int) -> None:
        part = self._current_part
        is_long = len(part.data) + end - start > MAX_FIELD_BYTES
        if part.file is None and is_long:
            received = bytes(part.data) + data[start:end]
            if part.field_name != "url" or not is_data_url(received.decode("latin-1")):
                raise MultiPartException(
                    f"the field {part.field_name[:40]!r} exceeds the limit of "
                    f"{MAX_FIELD_BYTES} bytes for any field"
                )
            self._token, part.file = self._spool.create_upload()
            data, start, end = received, 0, len(received)
        super().on_part_data(data, start, end)

    def on_part_end(self) -> None:
        super().on_part_end()
        if self._token:
            self.items[-1], self._token = ("url", self._token), None
        # A decoded field takes up to four times its encoded size.
        self._reader.overhead_bytes += PART_OVERHEAD_BYTES + sum(map(sys.getsizeof, self.items[-1]))

    def on_end(self) -> None:
        self.has_ended = True


async def parse_form(
    request: Request,
    stack: ExitStack,
    spool: DataUrlSpool,
    max_files: int,
    max_bytes: int,
    max_video_bytes: int,
) -> FormData:
    """Parse a form of up to `max_files` files, totalling `max_bytes`, or `max_video_bytes`."""
    reader = get_body_reader(request)
    reader.max_bytes, reader.is_batch = max_bytes + FORM_OVERHEAD_BYTES, max_files > 1
    reader.max_video_bytes = max_video_bytes + FORM_OVERHEAD_BYTES
    parser = _FormParser(request, stack, spool, max_files)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise Problem(400, f"the form cannot be parsed: {error.message}") from None
    except OSError as error:
        raise _build_spool_error(error) from error
    if not parser.has_ended:
        raise Problem(400, "the form is truncated before its closing boundary")
    return form


def get_sources(form: FormData, spool: DataUrlSpool, min_count: int = 1) -> list[Source]:
    """Return the `file` and `url` parts of `form`, in order."""
    sources: list[Source] = []
    for name, value in form.multi_items():
        if isinstance(value, UploadFile) != (name == "file"):
            raise Problem(422, "an image must be in the part `file`, the only one with a file name")
        if isinstance(value, UploadFile):
            sources.append(value.file)
        elif name == "url" and value:
            sources.append(spool.resolve_url(value))
    if not min_count <= len(sources) <= MAX_BATCH_SIZE:
        raise Problem(422, f"the form has {len(sources)} parts named `file` or `url`")
    return sources


def validate_fields[Model: BaseModel](model: type[Model], form: FormData, *excluded: str) -> Model:
    """Validate the fields of `form` as `model`, except its sources and the `excluded` names.

    An empty field counts as absent, because browsers also send fields that were not filled in.
    """
    names = [name for name in form if name not in ("file", "url", *excluded)]
    for name in names:
        if len(set(form.getlist(name))) > 1:
            raise Problem(422, f"the form has more than one `{name}`")
    return _validate_body(model.model_validate, {name: form[name] or None for name in names})


def _validate_body[Body, Model](validate: Callable[[Body], Model], body: Body) -> Model:
    """Return `validate(body)`, raising a validation error as the client's error."""
    try:
        return validate(body)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None


def _build_spool_error(error: OSError) -> UnavailableError:
    return UnavailableError(f"cannot spool the upload: {error.strerror}")
