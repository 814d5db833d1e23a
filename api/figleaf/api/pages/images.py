"""The pages for single images: search, held images, details, thumbnails and trial uploads."""

from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Form, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse
from sqlalchemy import Connection

from figleaf.api.dependencies import AppContext, Context, PathRecord
from figleaf.api.pages.auth import REQUIRE_ADMIN, REQUIRE_SESSION, CurrentSession, PageSession
from figleaf.api.pages.cards import ActionForm, apply_action, build_cards
from figleaf.api.pages.rendering import WITHOUT_NUL, Notice, create_router, render_page
from figleaf.api.problems import Problem
from figleaf.api.v1 import bodies, body_parsing
from figleaf.api.v1.submissions import accept_image
from figleaf.core.upload_options import MAX_NAME_LENGTH
from figleaf.database import block_entries, holds, list_entries, records, review_actions
from figleaf.database.block_entries import BlockEntry
from figleaf.database.records import Record
from figleaf.database.tables import previews, skin_maps
from figleaf.runtime.terminal import escape_text
from figleaf.services.review import access, listing

router = create_router(REQUIRE_SESSION)

PAGE_SIZE = 50
WAIT_SECONDS = 3  # for a trial upload's verdict; after that, the page polls for it
TRIAL_PREFIX = "try:"  # so that a file name cannot collide with one of the platform's ids

BeforeSeq = Annotated[int | None, Query(gt=0, lt=2**63)]
_THUMBNAILS = {"preview": (previews, "image/jpeg"), "skin-map": (skin_maps, "image/png")}


@dataclass(frozen=True)
class ListMatch:
    entry: BlockEntry
    source: Record | None  # None if an admin added the entry, or if its record was erased


@router.get("/held", dependencies=[REQUIRE_ADMIN])
def show_held(request: Request, context: Context, before: BeforeSeq = None) -> Response:
    with context.database.read() as connection:
        rows = holds.list_held_images(connection, PAGE_SIZE + 1, before)
        held_count = holds.count_held_images(connection)
    return render_page(request, "held", images=rows, held_count=held_count, page_size=PAGE_SIZE)


@router.get("/pictures/{id}")
def show_image(request: Request, context: Context, record: PathRecord) -> Response:
    return _render_image(request, context, record)


@router.post("/pictures/{id}")
def submit_image_action(
    request: Request, context: Context, record: PathRecord, form: ActionForm
) -> Response:
    notice = apply_action(context.database, request.state.session, form)
    with context.database.read() as connection:
        record = records.get_record(connection, record.id) or record
    return _render_image(request, context, record, notice)


@router.post("/pictures/{id}/unlist")
def remove_list_entry(
    context: Context, session: CurrentSession, record: PathRecord, entry_seq: Annotated[int, Form()]
) -> Response:
    listing.remove_entry(context.database, record, entry_seq, session.key)
    return RedirectResponse(f"/review/pictures/{record.id}", 303)


@router.get("/pictures/{id}/{kind}", response_class=Response)
def get_thumbnail(
    request: Request,
    context: Context,
    record: PathRecord,
    kind: Literal["preview", "skin-map"],
    view: Annotated[str | None, Query(max_length=200, pattern=WITHOUT_NUL)] = None,
) -> Response:
    """Return the skin map, or the preview of the view labelled `view` or else the primary one."""
    table, media_type = _THUMBNAILS[kind]
    with context.database.read() as connection:
        access.check_hold_access(connection, record, request.state.session.key)
        content = records.get_thumbnail(connection, table, record, view)
    if content is None:
        raise Problem(404, "this thumbnail was never stored, or it has expired")
    return Response(content, media_type=media_type)


@router.get("/try")
def show_upload_form(request: Request, context: Context) -> Response:
    max_bytes = max(context.settings.max_bytes, context.settings.max_video_bytes)
    return render_page(request, "upload", max_bytes=max_bytes)


@router.post("/try")
async def upload_image(request: Request, context: Context, name: str = "image") -> Response:
    """Submit the body as a regular upload, to demonstrate the service, and render its card."""
    if body_parsing.get_media_type(request) != "application/octet-stream":
        raise Problem(415, "the body must be the file itself")  # a URL needs the scope `submit`
    external_id = (TRIAL_PREFIX + escape_text(name))[:MAX_NAME_LENGTH]
    query = bodies.ImageQuery.model_validate({"external_id": external_id, "wait": WAIT_SECONDS})
    record = await accept_image(request, context, query)
    return await run_in_threadpool(_render_image, request, context, record)


def _render_image(
    request: Request, context: AppContext, record: Record, notice: Notice | None = None
) -> Response:
    session: PageSession = request.state.session
    with context.database.read() as connection:
        values = {
            "cards": build_cards(connection, session, record),
            "undoable": review_actions.find_undoable_action(connection, session.key.id, record),
            "list_matches": _find_list_matches(connection, record),
            "is_listed": list_entries.is_listed(connection, record),
        }
    return render_page(request, "image", notice, record=record, **values)


def _find_list_matches(connection: Connection, record: Record) -> list[ListMatch]:
    """Return a match for each imported entry that matches `record`, and one for each source."""
    block_entries.refresh_cache(connection)
    entries: dict[str | int, BlockEntry] = {}
    for entry in listing.find_matching_entries(connection, record):
        entries.setdefault(entry.source or entry.seq, entry)
    return [
        ListMatch(entry, records.get_record(connection, entry.source)) for entry in entries.values()
    ]
