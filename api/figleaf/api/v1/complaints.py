"""Routes for users' reports of an image, and for its uploader's appeals."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field

from figleaf.api.auth import ReadKey, require_scope
from figleaf.api.dependencies import AppContext, Context, PathRecord
from figleaf.api.problems import describe_errors
from figleaf.api.routing import create_router
from figleaf.api.v1 import body_parsing
from figleaf.api.v1.schemas import NextCursor, SequenceQuery, StrictModel
from figleaf.api.v1.submissions import FILE_SCHEMA, IdempotencyKey
from figleaf.core.cases import CaseKind, Resolution
from figleaf.core.upload_options import AccountId
from figleaf.database import complaints
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.services.review import access
from figleaf.services.review.complaints import (
    MAX_OPEN_REPORTS,
    MAX_TEXT_LENGTH,
    ComplaintRequest,
    accept_complaint,
)

router = create_router("Reports and appeals")

MAX_DOWNLOADS = 8  # concurrent; they have threads of their own, so slow hosts stall no other route
_download_pool = ThreadPoolExecutor(MAX_DOWNLOADS)

SubmitKey = Annotated[ApiKey, require_scope("submit")]


class AppealBody(StrictModel):
    text: str | None = Field(
        None, max_length=MAX_TEXT_LENGTH, description="The user's own words, for the moderator."
    )
    url: str | None = Field(None, description="The image itself, to be fetched now and shown.")


class ReportBody(AppealBody):
    reporter_id: AccountId = Field(
        None, description="Your id for the user. A user has one open report of an image."
    )


class Complaint(BaseModel):
    """A report or an appeal."""

    id: str
    image_id: str
    kind: CaseKind
    status: Literal["open", "resolved"]
    resolution: Resolution | None
    resolved_revision: int | None = Field(description="The image's revision that resolved it.")
    created_at: datetime
    resolved_at: datetime | None


class ComplaintDetails(Complaint):
    text: str | None = Field(description="Null without the scope `review`, or once it has expired.")
    reporter_id: str | None = Field(description="Likewise.")


class ComplaintPage(BaseModel):
    items: list[ComplaintDetails]
    next_cursor: NextCursor


def _describe_route(model: type[AppealBody], errors: dict[int, str]) -> dict[str, Any]:
    """Return the arguments of a POST route whose body is `model`, as JSON or as a form."""
    schema = model.model_json_schema()
    form = schema | {"properties": schema["properties"] | {"file": FILE_SCHEMA}}
    content = {body_parsing.JSON_TYPE: {"schema": schema}, body_parsing.FORM_TYPE: {"schema": form}}
    repeated = {200: {"model": Complaint, "description": "It repeats an earlier request."}}
    return {
        "status_code": 201,
        "responses": repeated | describe_errors(errors | {415: "Neither a form nor JSON."}),
        "openapi_extra": {"requestBody": {"content": content}},
    }


_REPORT_ERRORS = {
    409: "The image has no verdict yet, or the idempotency key was used for another request.",
    429: f"The image has {MAX_OPEN_REPORTS} open reports.",
}
_APPEAL_ERRORS = {409: "The image is not blocked, or this block was already appealed."}


@router.post("/v1/images/{id}/reports", **_describe_route(ReportBody, _REPORT_ERRORS))
async def submit_report(
    request: Request,
    response: Response,
    context: Context,
    key: SubmitKey,
    record: PathRecord,
    idempotency_key: IdempotencyKey = None,
) -> Complaint:
    """Pass on a user's report. It queues the image for a moderator, and changes no outcome.

    An allowed image has no preview, so send its `file` or `url`. It must have the image's SHA-256.
    """
    base = ComplaintRequest("report", idempotency_key=idempotency_key or None)
    return await _submit_complaint(request, response, context, key, record, base)


@router.post("/v1/images/{id}/appeals", **_describe_route(AppealBody, _APPEAL_ERRORS))
async def submit_appeal(
    request: Request,
    response: Response,
    context: Context,
    key: SubmitKey,
    record: PathRecord,
    idempotency_key: IdempotencyKey = None,
) -> Complaint:
    """Pass on the uploader's appeal against a block. Another moderator than its author gets it.

    Send the image's `file` or `url` if its preview may have expired.
    """
    base = ComplaintRequest("appeal", idempotency_key=idempotency_key or None)
    return await _submit_complaint(request, response, context, key, record, base)


@router.get("/v1/images/{id}/reports")
def list_reports(
    context: Context, key: ReadKey, record: PathRecord, query: Annotated[SequenceQuery, Query()]
) -> ComplaintPage:
    """Return the image's reports, newest first."""
    return _list_complaints(context, key, record, "report", query)


@router.get("/v1/images/{id}/appeals")
def list_appeals(
    context: Context, key: ReadKey, record: PathRecord, query: Annotated[SequenceQuery, Query()]
) -> ComplaintPage:
    """Return the image's appeals, newest first."""
    return _list_complaints(context, key, record, "appeal", query)


async def _submit_complaint(
    request: Request,
    response: Response,
    context: AppContext,
    key: ApiKey,
    record: Record,
    base: ComplaintRequest,
) -> Complaint:
    """Accept `base` with the fields in the body of `request`, and set the status of `response`."""
    model = ReportBody if base.kind == "report" else AppealBody
    accept = partial(accept_complaint, context.settings, context.database, context.blobs, record)
    async with body_parsing.read_fields(request, model, context.settings.limits) as (body, source):
        reporter_id = body.reporter_id if isinstance(body, ReportBody) else None
        complete = replace(base, text=body.text or "", reporter_id=reporter_id, source=source)
        if isinstance(source, str):
            result = await asyncio.wrap_future(_download_pool.submit(accept, complete, key))
        else:
            result = await run_in_threadpool(accept, complete, key)
    complaint, is_new = result
    response.status_code = 201 if is_new else 200
    return Complaint(**_get_fields(complaint, record))


def _list_complaints(
    context: AppContext, key: ApiKey, record: Record, kind: CaseKind, query: SequenceQuery
) -> ComplaintPage:
    with context.database.read() as connection:
        limit, before = query.limit + 1, query.sequence_number
        rows = complaints.list_complaints(connection, record.seq, kind, limit, before)
        if not access.can_read_texts(connection, record, key):
            rows = [replace(row, text=None, reporter_id=None) for row in rows]
    page, next_cursor = query.split_page(rows, lambda row: row.seq)
    items = [ComplaintDetails(**_get_fields(row, record)) for row in page]
    return ComplaintPage(items=items, next_cursor=next_cursor)


def _get_fields(complaint: complaints.Complaint, record: Record) -> dict[str, Any]:
    status = "resolved" if complaint.resolution else "open"
    return vars(complaint) | {"image_id": record.id, "status": status}
