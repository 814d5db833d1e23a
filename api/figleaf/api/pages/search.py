"""The search page: records by name, id or hash, and by uploader, moderator and outcome."""

import re
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from figleaf.api.dependencies import Context
from figleaf.api.pages.auth import REQUIRE_SESSION, CurrentSession, PageSession
from figleaf.api.pages.rendering import (
    WITHOUT_NUL,
    FilterText,
    build_page_url,
    create_router,
    render_page,
)
from figleaf.core.hashes import Hash, HashSet
from figleaf.core.policy import OUTCOMES, Outcome
from figleaf.core.upload_options import MAX_NAME_LENGTH
from figleaf.database import history, holds, keys, records
from figleaf.database.connection import Database
from figleaf.database.records import ID_PATTERN, Record
from figleaf.database.search import Cursor, Filters, find_records
from figleaf.services import hash_lists

router = create_router(REQUIRE_SESSION)

PAGE_SIZE = 50
SEARCH_TIMEOUT_SECONDS = 2  # after it, the page links to the rest of the search

_HASH = re.compile(r"(?:(sha256|pdq):\s*)?([0-9a-f]{64})")

type _Scan = Iterator[tuple[int, Record | None]]  # each scanned `seq`, and its record if it matches


class SearchQuery(BaseModel):
    q: str = Field("", max_length=2 * MAX_NAME_LENGTH, pattern=WITHOUT_NUL)
    uploader: FilterText = ""
    decided_by: FilterText = ""
    outcome: Outcome | None = None
    before: int | None = Field(None, gt=0, lt=2**63)

    def matches_record(self, record: Record) -> bool:
        return self.outcome in (None, record.outcome) and self.uploader in ("", record.uploader_id)

    def build_url(self, **overrides: str | int | None) -> str:
        """Return the URL of this search's first page, with `overrides`."""
        return build_page_url("/review/search", self.model_dump(exclude={"before"}) | overrides)


@router.get("/search")
def show_search(
    request: Request,
    context: Context,
    session: CurrentSession,
    query: Annotated[SearchQuery, Query()],
) -> Response:
    """Render the records that match `query`. Held images and their copies are for admins only."""
    deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS
    with context.database.read() as connection:
        deciders = _list_deciders(connection)
        query.decided_by = query.decided_by and keys.resolve_key_id(connection, query.decided_by)
    found, next_url, cursor = list[Record](), None, None
    for seq, record in _scan_records(context.database, query):
        if record and (query.decided_by or not session.is_admin):
            with context.database.read() as connection:
                record = record if _is_listable(connection, record, query, session) else None
        if cursor and ((record and len(found) == PAGE_SIZE) or time.monotonic() > deadline):
            next_url = query.build_url(before=cursor)
            break
        if record and query.matches_record(record):
            found.append(record)
        cursor = seq
    values = {"query": query, "records": found, "next_url": next_url, "outcomes": OUTCOMES}
    return render_page(request, "search", None, deciders=deciders, **values)


def _is_listable(
    connection: Connection, record: Record, query: SearchQuery, session: PageSession
) -> bool:
    """Return whether `record` matches `query.decided_by`, and `session` may see it."""
    if query.decided_by and not history.has_decided(connection, query.decided_by, record.seq):
        return False
    return session.is_admin or not holds.HoldMatcher(connection).matches_record(record)


def _list_deciders(connection: Connection) -> dict[str, str]:
    """Return a label for each key that has decided a stored record, by the key's id."""
    labels = {keys.ENVIRONMENT_KEY_NAME: keys.ENVIRONMENT_KEY_NAME}
    for key in sorted(keys.list_keys(connection), key=lambda key: key.name):
        suffix = f" (revoked {key.revoked_at:%Y-%m-%d %H:%M} UTC)" if key.revoked_at else ""
        labels[key.id] = key.name + suffix
    return {id_: label for id_, label in labels.items() if history.has_decided(connection, id_)}


def _scan_records(database: Database, query: SearchQuery) -> _Scan:
    """Scan for `query.q` as an `external_id`, a hash, an id or an uploader's id, newest first."""
    filters = Filters(
        outcomes=(query.outcome,) if query.outcome else (),
        uploader_id=query.uploader or None,
        decider_id=query.decided_by or None,
    )
    text = query.q.strip()
    # An `external_id` may have surrounding spaces, but usually they come from pasting.
    for name in filter(None, dict.fromkeys((query.q, text))):
        with database.read() as connection:
            is_known = find_records(connection, Filters(external_id=name), 1)
        if is_known:
            return _scan_index(database, replace(filters, external_id=name), query.before)
    if not text:
        return _scan_index(database, filters, query.before)
    if match := _HASH.fullmatch(text.lower()):
        if match[1] == "pdq":
            return _scan_similar(database, Hash.from_hex("pdq", match[2]), query.before)
        return _scan_index(database, replace(filters, sha256=match[2]), query.before)
    record = _get_record(database, text.lower()) if re.fullmatch(ID_PATTERN, text.lower()) else None
    if record:
        return iter([(record.seq, record)])
    return _scan_index(database, replace(filters, uploader_id=text), query.before)


def _scan_index(database: Database, filters: Filters, before: int | None) -> _Scan:
    while True:
        cursor = Cursor(before, datetime.now(UTC)) if before else None
        with database.read() as connection:
            page = find_records(connection, filters, PAGE_SIZE + 1, cursor)
        yield from ((record.seq, record) for record in page)
        if len(page) <= PAGE_SIZE:
            return
        before = page[-1].seq


def _scan_similar(database: Database, pdq: Hash, before: int | None) -> _Scan:
    for seq, image in hash_lists.search_images(database, HashSet([pdq]), before or 0):
        yield seq, _get_record(database, image.id) if image else None


def _get_record(database: Database, image_id: str) -> Record | None:
    with database.read() as connection:
        return records.get_record(connection, image_id)
