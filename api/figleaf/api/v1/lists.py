"""Routes that administer the block list and the allow list."""

import time
from collections.abc import Sequence
from datetime import datetime
from itertools import batched, chain
from typing import Annotated, Self

from fastapi import Path, Query, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse
from pydantic import BaseModel, Field, model_validator

from figleaf.api.auth import ADMIN_SCOPE, AdminKey
from figleaf.api.dependencies import Context, load_record
from figleaf.api.problems import IMAGE_NOT_FOUND, Problem, describe_errors
from figleaf.api.routing import create_router
from figleaf.api.v1.body_parsing import FORM_TYPE, get_media_type, read_body
from figleaf.api.v1.schemas import HexHash, Name, NextCursor, SequenceQuery, StrictModel
from figleaf.core.hashes import Hash, HashKind, HashSet, ListName
from figleaf.core.policy import Outcome
from figleaf.database import list_entries
from figleaf.services import hash_files, hash_lists
from figleaf.services.review import listing

router = create_router("Lists", ADMIN_SCOPE)

MAX_MATCHES = 1000
SEARCH_TIMEOUT_SECONDS = 2
EXPORT_CHUNK_LINES = 1000
MAX_IMPORT_BYTES = 16 * 2**20  # about 230,000 hashes

_IMPORT_CONTENT = {"text/plain": {"schema": {"type": "string"}, "example": f"pdq:{'5a' * 32}"}}

PolicyNames = Annotated[
    list[Name], Field(max_length=100, description="The policies that it is limited to, if any.")
]


class Addition(StrictModel):
    """An addition to a list, with exactly one of `sha256`, `pdq` and `image_id`."""

    sha256: HexHash | None = None
    pdq: HexHash | None = Field(None, description="For the block list only.")
    image_id: Name | None = Field(None, description="The id of a record whose hashes are added.")
    note: Name | None = None
    policies: PolicyNames = Field([])

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if sum(value is not None for value in (self.sha256, self.pdq, self.image_id)) != 1:
            raise ValueError("give exactly one of sha256, pdq and image_id")
        return self


class ListedHash(BaseModel):
    kind: HashKind
    hash: str

    @classmethod
    def from_hash(cls, listed: Hash) -> Self:
        return cls(kind=listed.kind, hash=listed.value.hex())


class ListEntry(ListedHash):
    note: str | None
    policies: PolicyNames
    added_by: str | None = Field(description="The name of the key. Null for the command line.")
    added_at: datetime


class ListEntries(BaseModel):
    items: list[ListEntry]
    next_cursor: NextCursor


class EarlierRecord(BaseModel):
    """An existing record that matches a listed hash."""

    id: str
    external_id: str | None
    outcome: Outcome | None = Field(description="Unchanged: a list alters no earlier verdict.")
    matched: ListedHash
    distance: int = Field(description="The Hamming distance in bits. 0 for SHA-256.")


class Matches(BaseModel):
    matches: list[EarlierRecord] = Field(description="Newest first.")
    next_cursor: str | None = Field(
        description="The `cursor` for `GET /v1/lists/{name}/matches`. Null if the search is done."
    )


class Added(Matches):
    added: int = Field(description="The number of hashes that were not on the list before.")
    warning: str | None = Field(description="Set if the hashes appear to be of the other kind.")


class AddedOne(Added):
    hashes: list[ListedHash]


class MatchQuery(SequenceQuery):
    """The hashes to search for. The default is the whole list."""

    sha256: HexHash | None = None
    pdq: HexHash | None = None


class ExportQuery(StrictModel):
    kind: HashKind | None = Field(None, description="Export only this kind, without a prefix.")
    policy: Name | None = Field(None, description="Export only what applies under this policy.")


class ImportQuery(StrictModel):
    kind: HashKind | None = Field(None, description="The kind of the hashes without a prefix.")
    note: Name | None = None
    policies: PolicyNames = Field([])


@router.get("/v1/lists/{name}")
def read_list(
    context: Context, name: ListName, query: Annotated[SequenceQuery, Query()]
) -> ListEntries:
    """Return the list's entries, oldest first."""
    with context.database.read() as connection:
        rows = list_entries.get_entry_page(connection, name, query.sequence_number, query.limit + 1)
    page, next_cursor = query.split_page(rows, lambda row: row.seq)
    items = [
        ListEntry(**row._asdict() | {"hash": row.hash.hex(), "added_by": row.actor}) for row in page
    ]
    return ListEntries(items=items, next_cursor=next_cursor)


@router.post("/v1/lists/{name}", responses=describe_errors(IMAGE_NOT_FOUND))
def add_to_list(context: Context, key: AdminKey, name: ListName, body: Addition) -> AddedOne:
    """Add a hash, or a stored image's hashes, and return the earlier records that match.

    The entry applies from the next image on.
    """
    hashes = _parse_hashes(body)
    if body.image_id:
        record = load_record(context, body.image_id)
        with context.database.read() as connection:
            hashes = listing.get_image_hashes(connection, name, record)
    added = _add_hashes(context, name, hashes, body, key.name)
    return AddedOne(**dict(added), hashes=list(map(ListedHash.from_hash, hashes)))


@router.delete(
    "/v1/lists/{name}/{kind}/{hash}",
    status_code=204,
    responses=describe_errors({404: "The hash is not on that list."}),
)
def remove_from_list(
    context: Context,
    key: AdminKey,
    name: ListName,
    kind: HashKind,
    value: Annotated[HexHash, Path(alias="hash")],
) -> None:
    """Remove one hash from the list. Images that only this hash blocked return to the queue."""
    hashes = [Hash(kind, bytes.fromhex(value))]
    if not hash_lists.remove_hashes(context.database, name, hashes, key.name):
        raise Problem(404, f"that hash is not on the {name} list")


@router.get("/v1/lists/{name}/matches")
def find_matches(
    context: Context, name: ListName, query: Annotated[MatchQuery, Query()]
) -> Matches:
    """Return the records that match `sha256` or `pdq`, or by default any hash on the list.

    Each request has a short timeout. Follow `next_cursor` until it is null, past empty pages too.
    """
    hashes = HashSet(_parse_hashes(query) or hash_lists.iter_hashes(context.database, name))
    return _search_records(context, hashes, query.limit, query.sequence_number)


@router.get("/v1/lists/{name}/export", response_class=PlainTextResponse)
def export_list(
    context: Context, name: ListName, query: Annotated[ExportQuery, Query()]
) -> StreamingResponse:
    """Return one hash per line, prefixed with `sha256:` or `pdq:` unless `kind` is given."""
    hashes = hash_lists.iter_distinct_hashes(context.database, name, query.policy)
    lines = hash_files.format_hashes(hashes, query.kind)
    chunks = map("".join, batched(lines, EXPORT_CHUNK_LINES, strict=False))
    first_chunk = next(chunks, "")  # before the headers, so that an outage gives 503
    return StreamingResponse(chain([first_chunk], chunks), media_type="text/plain")


@router.post(
    "/v1/lists/{name}/import",
    responses=describe_errors({415: "The body is a form."}),
    openapi_extra={"requestBody": {"content": _IMPORT_CONTENT}},
)
async def import_list(
    request: Request,
    context: Context,
    key: AdminKey,
    name: ListName,
    query: Annotated[ImportQuery, Query()],
) -> Added:
    """Add the hashes in a text or CSV body of up to 16 MiB. One invalid line rejects all of it."""
    if get_media_type(request) == FORM_TYPE:
        raise Problem(415, "send the file itself as the body, as `curl --data-binary @FILE` does")
    # No variable holds the body, so that its memory is freed before the search.
    hashes = await run_in_threadpool(
        hash_files.parse_hashes, await read_body(request, MAX_IMPORT_BYTES), query.kind
    )
    return await run_in_threadpool(_add_hashes, context, name, hashes, query, key.name)


def _parse_hashes(fields: Addition | MatchQuery) -> list[Hash]:
    by_kind: dict[HashKind, str | None] = {"sha256": fields.sha256, "pdq": fields.pdq}
    return [Hash(kind, bytes.fromhex(text)) for kind, text in by_kind.items() if text]


def _add_hashes(
    context: Context,
    name: ListName,
    hashes: Sequence[Hash],
    options: Addition | ImportQuery,
    actor: str,
) -> Added:
    """Add `hashes` to the list `name`, and search for the earlier records that match them."""
    hashes = hash_lists.limit_hashes(hashes, options.policies)
    added_count = hash_lists.import_hashes(
        context.database, name, hashes, note=options.note, actor=actor
    )
    matches = _search_records(context, HashSet(hashes), MAX_MATCHES)
    return Added(**dict(matches), added=added_count, warning=hash_files.detect_wrong_kind(hashes))


def _search_records(context: Context, hashes: HashSet, limit: int, before_seq: int = 0) -> Matches:
    """Return up to `limit` records that match `hashes`, stopping after SEARCH_TIMEOUT_SECONDS."""
    matches: list[EarlierRecord] = []
    deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS
    for seq, image in hash_lists.search_images(context.database, hashes, before_seq):
        if image:
            matched, distance = ListedHash.from_hash(image.match.listed), image.match.distance
            matches.append(EarlierRecord(**vars(image), matched=matched, distance=distance))
        if len(matches) == limit or time.monotonic() > deadline:
            return Matches(matches=matches, next_cursor=str(seq))
    return Matches(matches=matches, next_cursor=None)
