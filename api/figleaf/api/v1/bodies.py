"""Parsing of the submissions in a request: a form, JSON, or an image as the whole body."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Request
from pydantic import BaseModel, Field
from starlette.datastructures import FormData

from figleaf.api.body_limits import get_body_reader
from figleaf.api.problems import Problem
from figleaf.api.v1.body_parsing import (
    FORM_TYPE,
    ITEM_FIELDS,
    JSON_TYPE,
    get_media_type,
    get_sources,
    open_spool,
    parse_form,
    read_json,
    spool_body,
    validate_fields,
)
from figleaf.api.v1.schemas import Name, WaitQuery
from figleaf.core.limits import Limits
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.core.upload_options import OPTION_NAMES, UploadOptions
from figleaf.database.tables import Lane
from figleaf.services.submissions import MAX_BATCH_SIZE, Source, Submission

MAX_BATCH_BYTES = 64 * 2**20  # total for a batch's files, unless the limit for one file is larger


_URL_HELP = "`http(s)://`, `data:`, or `s3://` in a bucket that the operator listed."
Url = Annotated[str, Field(description=_URL_HELP, examples=["https://cdn.example.com/17.jpg"])]


# FastAPI suppresses a pydantic warning only while it builds a query model, so that is not deferred.
class RequestOptions(UploadOptions, defer_build=False):
    """The options that apply to every image of a request."""

    policy: Name | None = Field(None, description="Default: `default`.", examples=["default"])
    lane: Lane | None = Field(None, description="`backfill` waits for `live`, the default.")


class ImageOptions(RequestOptions):
    external_id: Name | None = Field(
        None, description="Your id for the image. Need not be unique.", examples=["post-1842"]
    )


class ImageQuery(ImageOptions, WaitQuery):
    pass


class BatchQuery(RequestOptions, WaitQuery):
    pass


class ImageUrl(ImageOptions):
    url: Url


class BatchItem(UploadOptions):
    """One image of a batch. An invalid value rejects this item only."""

    url: Url
    external_id: str | None = None
    idempotency_key: str | None = None
    policy: str | None = Field(None, description="Overrides the batch's policy.")
    metadata: Any = Field(None, description="As for the batch. Another type rejects this item.")


class BatchUrls(RequestOptions):
    items: list[BatchItem] = Field(min_length=1, max_length=MAX_BATCH_SIZE)


@dataclass(frozen=True)
class SubmissionRequest:
    """A parsed request. `policy` is the request's own, which a batch item may override."""

    submissions: list[Submission]
    lane: Lane
    policy: str


@asynccontextmanager
async def read_submission(
    request: Request, query: ImageQuery, idempotency_key: str | None, limits: Limits
) -> AsyncIterator[SubmissionRequest]:
    """Yield the single submission in `request`. Its file is open until the block exits."""
    with open_spool(request) as (stack, spool):
        source: Source
        if get_media_type(request) == JSON_TYPE:
            body = await read_json(request, ImageUrl, spool, limits.max_bytes)
            source, options = spool.resolve_url(body.url), _merge_options(query, body)
        elif get_media_type(request) == FORM_TYPE:
            form = await parse_form(
                request, stack, spool, 1, limits.max_bytes, limits.max_video_bytes
            )
            source, *other_sources = get_sources(form, spool)
            if other_sources:
                raise Problem(422, "send one `file` or one `url`; /v1/batches takes several")
            options = _merge_options(query, validate_fields(ImageOptions, form))
        else:
            get_body_reader(request).max_video_bytes = limits.max_video_bytes
            source, options = await spool_body(request, stack, limits.max_bytes), query
        policy = options.policy or DEFAULT_POLICY.name
        submission = Submission(
            source, options.external_id, idempotency_key or None, policy, options
        )
        yield SubmissionRequest([submission], options.lane or "live", policy)


@asynccontextmanager
async def read_batch(
    request: Request, query: BatchQuery, idempotency_key: str | None, limits: Limits
) -> AsyncIterator[SubmissionRequest]:
    """Yield the submissions in `request`. Their files are open until the block exits.

    An item without its own idempotency key gets `idempotency_key`, followed by its index.
    """
    with open_spool(request) as (stack, spool):
        max_bytes = max(limits.max_bytes, MAX_BATCH_BYTES)
        if get_media_type(request) == JSON_TYPE:
            batch = await read_json(request, BatchUrls, spool, max_bytes)
            options, items = _merge_options(query, batch), batch.items
            sources: list[Source] = [spool.resolve_url(item.url) for item in items]
        elif get_media_type(request) == FORM_TYPE:
            form = await parse_form(
                request, stack, spool, MAX_BATCH_SIZE, max_bytes, limits.max_video_bytes
            )
            sources = get_sources(form, spool)
            options = _merge_options(query, validate_fields(RequestOptions, form, *ITEM_FIELDS))
            items = _get_items(form, len(sources))
        else:
            raise Problem(415, f"a batch is {FORM_TYPE} or {JSON_TYPE}")
        options.to_columns()  # an invalid value for the whole batch rejects the whole batch
        policy, submissions = options.policy or DEFAULT_POLICY.name, []
        for index, (source, item) in enumerate(zip(sources, items, strict=True)):
            key, item_options = item.idempotency_key, UploadOptions.merge(options, item)
            if idempotency_key and key is None:
                key = f"{idempotency_key}/{index}"
            submissions.append(
                Submission(source, item.external_id, key, item.policy or policy, item_options)
            )
        yield SubmissionRequest(submissions, options.lane or "live", policy)


def _merge_options[Model: BaseModel](query: Model, body: RequestOptions) -> Model:
    """Return `query` with the options that `body` sets. Raise a 422 if the two conflict."""
    names = type(query).model_fields
    updates = {name: value for name, value in body if value is not None and name in names}
    for name, value in updates.items():
        if getattr(query, name) not in (None, value):
            raise Problem(422, f"the query and the body disagree about `{name}`")
    return query.model_copy(update=updates)


def _get_items(form: FormData, count: int) -> list[BatchItem]:
    """Return the `ITEM_FIELDS` of each of the `count` images in `form`, without a `url`."""
    columns = [_get_item_values(form, name, count) for name in ITEM_FIELDS]
    rows = (dict(zip(ITEM_FIELDS, row, strict=True)) for row in zip(*columns, strict=True))
    return [BatchItem.model_validate(row | {"url": ""}) for row in rows]


def _get_item_values(form: FormData, name: str, count: int) -> list[str | None]:
    """Return the value of the field `name` for each of `count` items. Empty values are None."""
    values = [str(value) or None for value in form.getlist(name)]
    if len(values) == 1 and name in OPTION_NAMES:  # one post may have several images
        values *= count
    if values and len(values) != count:
        raise Problem(422, f"the form has {count} images but {len(values)} of `{name}`")
    return values or [None] * count
