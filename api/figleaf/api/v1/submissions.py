"""Routes that accept images, singly or in a batch."""

from typing import Annotated, Any

from fastapi import Header, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from figleaf.api.auth import require_scope
from figleaf.api.dependencies import Context
from figleaf.api.problems import ProblemDetails, describe_errors, to_problem
from figleaf.api.routing import create_router
from figleaf.api.v1 import bodies, body_parsing
from figleaf.database.records import ImageRecord, Record
from figleaf.services.submissions import MAX_BATCH_SIZE, RejectedError

router = create_router("Images", require_scope("submit"))

IdempotencyKey = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        max_length=500,  # leaves room for an item's index in a batch
        description="A retry with the same key returns the first record, and adds none.",
    ),
]
_BACKLOG_FULL = {429: "The lane's backlog is at its limit. Nothing was accepted."}
FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_PER_ITEM_VALUES = {
    "type": ["array", "string"],  # in a form, a single value is the same as a list of one
    "items": {"type": "string"},
    "default": [],  # or /docs fills in a placeholder
    "description": "One for each file, in order, or none at all. An empty value counts as absent.",
}
_BATCH_PARTS = {
    "file": {"type": "array", "items": FILE_SCHEMA, "minItems": 1, "maxItems": MAX_BATCH_SIZE},
    **dict.fromkeys(body_parsing.ITEM_FIELDS, _PER_ITEM_VALUES),
}


class BatchResult(BaseModel):
    status: int = Field(description="The HTTP status that this item alone would have received.")
    record: ImageRecord | None = Field(None, description="With status 200 or 202.")
    problem: ProblemDetails | None = Field(None, description="With any other status.")


class BatchResults(BaseModel):
    results: list[BatchResult] = Field(description="In the order of the items.")


def _describe_request_body(
    json_model: type[BaseModel], properties: dict[str, Any], *raw_types: str
) -> dict[str, Any]:
    """Return a route's `openapi_extra`. FastAPI cannot derive a body that the route reads itself.

    The body is `json_model`, a form of `properties`, or one of `raw_types`. A form also takes the
    query's options, but /docs would then show each twice.
    """
    schemas = {
        body_parsing.FORM_TYPE: {"type": "object", "properties": properties, "required": ["file"]},
        body_parsing.JSON_TYPE: {"$ref": f"#/components/schemas/{json_model.__name__}"},
    } | dict.fromkeys(raw_types, FILE_SCHEMA)
    content = {media_type: {"schema": schema} for media_type, schema in schemas.items()}
    return {"requestBody": {"required": True, "content": content}}


@router.post(
    "/v1/images",
    status_code=202,
    response_model=ImageRecord,
    response_description="Accepted and durably stored. The image will get a verdict.",
    responses={200: {"model": ImageRecord, "description": "The record has its verdict."}}
    | describe_errors({409: "The idempotency key was used for another request."} | _BACKLOG_FULL),
    openapi_extra=_describe_request_body(
        bodies.ImageUrl, {"file": FILE_SCHEMA}, "application/octet-stream"
    ),
)
async def submit_image(
    request: Request,
    context: Context,
    query: Annotated[bodies.ImageQuery, Query()],
    idempotency_key: IdempotencyKey = None,
) -> JSONResponse:
    """Submit a form with a `file`, JSON with a `url`, or the image itself as any other type.

    Every option but `wait` may also be a field of the form or the JSON.
    """
    record = await accept_image(request, context, query, idempotency_key)
    headers = {"Location": f"/v1/images/{record.id}"}
    return JSONResponse(record.to_public_dict(), _get_status_code(record), headers)


@router.post(
    "/v1/batches",
    response_model=BatchResults,
    response_description="A result for each item. Some may be rejections.",
    responses=describe_errors({415: "The body is neither a form nor JSON."} | _BACKLOG_FULL),
    openapi_extra=_describe_request_body(bodies.BatchUrls, _BATCH_PARTS),
)
async def submit_batch(
    request: Request,
    context: Context,
    query: Annotated[bodies.BatchQuery, Query()],
    idempotency_key: IdempotencyKey = None,
) -> JSONResponse:
    """Submit a form that repeats `file`, or JSON with URLs. `wait` applies to the whole batch."""
    limits = context.settings.limits
    async with bodies.read_batch(request, query, idempotency_key, limits) as body:
        await run_in_threadpool(context.intake.validator.check_policy, body.policy)
        results = await run_in_threadpool(context.intake.accept, body.submissions, body.lane)
    accepted = [result for result in results if isinstance(result, Record)]
    latest = await context.verdict_poller.wait_for_verdicts(accepted, query.wait)
    return JSONResponse({"results": [_build_batch_result(result, latest) for result in results]})


async def accept_image(
    request: Request, context: Context, query: bodies.ImageQuery, idempotency_key: str | None = None
) -> Record:
    """Enqueue the image in `request`, and wait up to `query.wait` seconds for its verdict."""
    limits = context.settings.limits
    async with bodies.read_submission(request, query, idempotency_key, limits) as body:
        (result,) = await run_in_threadpool(context.intake.accept, body.submissions, body.lane)
    if isinstance(result, RejectedError):
        raise result
    return (await context.verdict_poller.wait_for_verdicts([result], query.wait))[result.id]


def _get_status_code(record: Record) -> int:
    return 200 if record.status == "done" else 202


def _build_batch_result(item: Record | RejectedError, latest: dict[str, Record]) -> dict[str, Any]:
    """Return the `BatchResult` JSON for `item`. `latest` has the current records, by id."""
    if isinstance(item, RejectedError):
        problem = to_problem(item)
        return {"status": problem.status_code, "problem": problem.to_json()}
    record = latest[item.id]
    return {"status": _get_status_code(record), "record": record.to_public_dict()}
