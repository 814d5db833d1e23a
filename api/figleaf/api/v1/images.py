"""Routes that list, read, erase and retry image records."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Query, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, Field

from figleaf.api.auth import ADMIN_SCOPE, READ_SCOPE, ReviewKey
from figleaf.api.dependencies import Context, PathRecord
from figleaf.api.problems import Problem, describe_errors
from figleaf.api.routing import create_router
from figleaf.api.v1.schemas import HexHash, Name, NextCursor, PageQuery, Queued, WaitQuery
from figleaf.core.policy import Outcome
from figleaf.database import jobs, keys, records, search
from figleaf.database.records import ImageRecord, Record
from figleaf.database.tables import Status, skin_maps
from figleaf.services import retention
from figleaf.services.review import access

router = create_router("Images")

_EPOCH, _MICROSECOND = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)
_MAX_TIME = datetime(9000, 1, 1, tzinfo=UTC)


def _parse_time(text: str) -> datetime:
    """Parse `text` as ISO 8601 only. pydantic would read the year `2027` as a Unix timestamp."""
    try:
        # In a query, an unescaped `+02:00` arrives as ` 02:00`.
        time = datetime.fromisoformat(re.sub(r"(:[\d.]+) (\d\d:?\d\d)$", r"\1+\2", text.upper()))
    except ValueError:
        raise ValueError("write a time as 2027-01-31 or 2027-01-31T18:00:00Z") from None
    # Clamped, because converting the calendar's first or last day to UTC overflows.
    return min(max(time if time.tzinfo else time.replace(tzinfo=UTC), _EPOCH), _MAX_TIME)


Time = Annotated[datetime, BeforeValidator(_parse_time)]


class CursorQuery(PageQuery):
    """A page of records. The cursor is `SEQ-MICROSECONDS`, from the previous page's last record."""

    cursor: str = Field(
        "", pattern="^([0-9]{1,18}-[0-9]{1,17})?$", description="The last `next_cursor`, if any."
    )


class ListQuery(CursorQuery):
    status: Status | None = None
    outcome: list[Outcome] = Field([], description="Repeat it to match any of several outcomes.")
    external_id: Name | None = None
    uploader_id: Name | None = None
    decided_by: Name | None = Field(
        None, description="A key that has decided the record: its id, or the latest of a name."
    )
    sha256: HexHash | None = None
    since: Time | None = Field(None, description="Created at or after. UTC unless it has a zone.")
    until: Time | None = Field(None, description="Created before.")


class ImagePage(BaseModel):
    items: list[ImageRecord]
    next_cursor: NextCursor


@router.get("/v1/images", dependencies=[READ_SCOPE], response_model=ImagePage)
def list_images(context: Context, query: Annotated[ListQuery, Query()]) -> JSONResponse:
    """Return the records that match every filter, newest first."""
    outcomes, sha256 = tuple(query.outcome), query.sha256 and query.sha256.lower()
    decider_id = None
    if query.decided_by:
        with context.database.read() as connection:
            decider_id = keys.resolve_key_id(connection, query.decided_by)
    filters = search.Filters(
        query.status,
        outcomes,
        query.external_id,
        sha256,
        query.since,
        query.until,
        uploader_id=query.uploader_id,
        decider_id=decider_id,
    )
    return _render_page(context, filters, query)


@router.get("/v1/images/{id}", dependencies=[READ_SCOPE], response_model=ImageRecord)
async def read_image(
    context: Context, record: PathRecord, query: Annotated[WaitQuery, Query()]
) -> JSONResponse:
    """Return the record, whether or not it has a verdict after `wait` seconds."""
    latest = await context.verdict_poller.wait_for_verdicts([record], query.wait)
    return JSONResponse(latest[record.id].to_public_dict())


@router.get(
    "/v1/images/{id}/skin-map",
    response_class=Response,
    responses={200: {"description": "16 grey levels; white is skin.", "content": {"image/png": {}}}}
    | describe_errors({404: "There is no such image, or it has no skin map."}),
)
def read_skin_map(context: Context, key: ReviewKey, record: PathRecord) -> Response:
    """Return the skin map as a PNG.

    It shows a body's outline, so it is protected like a preview. A held image needs `admin`.
    """
    with context.database.read() as connection:
        access.check_hold_access(connection, record, key)
        png = records.get_thumbnail(connection, skin_maps, record)
    if png is None:
        cause = "none was made, or it has expired" if record.outcome else "it has no verdict yet"
        raise Problem(404, f"the image has no skin map: {cause}")
    return Response(png, media_type="image/png")


@router.delete(
    "/v1/images/{id}",
    dependencies=[ADMIN_SCOPE],
    status_code=204,
    responses=describe_errors({409: "The image is held until an admin releases it."}),
)
def erase_image(context: Context, record: PathRecord) -> None:
    """Erase the record, its history, the upload and the thumbnails, even during moderation."""
    retention.erase_image(context.database, context.blobs, record.id)


@router.get("/v1/errors", dependencies=[ADMIN_SCOPE], response_model=ImagePage)
def list_errors(context: Context, query: Annotated[CursorQuery, Query()]) -> JSONResponse:
    """Return the records with a retryable error, newest first.

    An error is retryable if the file did not cause it. Its upload is kept for a week.
    """
    return _render_page(context, search.Filters(retriable=True), query)


@router.post("/v1/errors/retry", dependencies=[ADMIN_SCOPE])
def retry_errors(context: Context) -> Queued:
    """Requeue every image that has a retryable error."""
    with context.database.write() as connection:
        return Queued(queued=len(jobs.retry_jobs(connection)))


@router.post(
    "/v1/images/{id}/retry",
    dependencies=[ADMIN_SCOPE],
    responses=describe_errors({409: "The image has no retryable error."}),
)
def retry_image(context: Context, record: PathRecord) -> Queued:
    """Requeue one image that has a retryable error."""
    with context.database.write() as connection:
        if not jobs.retry_jobs(connection, [record.id]):
            raise Problem(409, "the image has no retryable error; /v1/errors lists those that do")
    return Queued(queued=1)


def _render_page(context: Context, filters: search.Filters, query: CursorQuery) -> JSONResponse:
    """Return an `ImagePage` of the records that match `filters`, from `query.cursor` on."""
    with context.database.read() as connection:
        rows = search.find_records(connection, filters, query.limit + 1, _parse_cursor(query))
    page, next_cursor = query.split_page(rows, _format_cursor)
    items = [record.to_public_dict() for record in page]
    return JSONResponse({"items": items, "next_cursor": next_cursor})


def _format_cursor(record: Record) -> str:
    return f"{record.seq}-{(record.created_at - _EPOCH) // _MICROSECOND}"


def _parse_cursor(query: CursorQuery) -> search.Cursor | None:
    if not query.cursor:
        return None
    seq, microseconds = map(int, query.cursor.split("-"))
    return search.Cursor(seq, _EPOCH + microseconds * _MICROSECOND)
