"""Routes for moderators' decisions, an image's history, and the change feed that platforms poll."""

from dataclasses import replace
from datetime import datetime
from typing import Annotated

from fastapi import Query
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, StrictBool, StrictInt, field_validator

from figleaf.api.auth import READ_SCOPE, ReadKey, ReviewKey
from figleaf.api.dependencies import Context, PathRecord
from figleaf.api.problems import describe_errors
from figleaf.api.routing import create_router
from figleaf.api.v1.schemas import SequenceQuery, StrictModel
from figleaf.core.findings import PublicReason, Reason
from figleaf.core.policy import Outcome
from figleaf.database import history
from figleaf.database.records import ImageRecord
from figleaf.services.review import access, decisions

router = create_router("Decisions and changes")


class Decision(StrictModel):
    action: decisions.Action = Field(description="`release` needs the scope `admin`.")
    revision: StrictInt = Field(description="The revision that the moderator saw.", examples=[1])
    block_list: StrictBool = Field(False, description="With `block`: also block similar images.")
    rule: str | None = Field(
        None, description="With `block` or `escalate`: the name of one of the policy's rules."
    )
    note: str | None = Field(
        None,
        max_length=decisions.MAX_NOTE_LENGTH,
        description="For keys with the scope `review` only.",
    )


class Event(BaseModel):
    """An automatic verdict or a moderator's decision."""

    revision: int
    outcome: Outcome
    reasons: list[PublicReason]
    decided_by: str | None = Field(description="The name of the key. Null if automatic.")
    changed_at: datetime
    rule: str | None = Field(description="The ground of a block, if one was named.")

    @field_validator("reasons", mode="before")
    @classmethod
    def _convert_reasons(cls, reasons: tuple[Reason, ...]) -> list[PublicReason]:
        return [reason.to_public_json() for reason in reasons]


class NotedEvent(Event):
    actor_id: str | None = Field(
        serialization_alias="decided_by_id", description="The key's id. A name can be reused."
    )
    note: str | None = Field(description="The moderator's. Null without the scope `review`.")


class History(BaseModel):
    held: bool = Field(description="Whether the image was escalated and is not yet released.")
    items: list[NotedEvent] = Field(
        description="Oldest first, starting with the automatic verdict."
    )


class Change(Event):
    """A verdict, or a later change of it. A higher `revision` supersedes a lower one."""

    id: str = Field(description="The image's id.")
    external_id: str | None
    sha256: str | None


class ChangePage(BaseModel):
    items: list[Change]
    next_cursor: str = Field(description="The next request's `cursor`, even if `items` is empty.")


@router.post(
    "/v1/images/{id}/decision",
    name="decide",
    response_model=ImageRecord,
    responses=describe_errors({409: "The record has changed, is held, or has no verdict."}),
)
def post_decision(
    context: Context, key: ReviewKey, record: PathRecord, body: Decision
) -> JSONResponse:
    """Apply a moderator's decision, and return the updated record.

    It is recorded under the key's name, and also applies to queued and later uploads of the same
    bytes under the same policy. A held image and its copies need `admin`, as does `allow` against
    an imported or escalated entry of the block list. It resolves the image's open reports and its
    appeal. An appeal against the key's own decision is a 403 if there is another moderator.
    """
    updated = decisions.apply_decision(
        context.database,
        record.id,
        body.revision,
        body.action,
        key,
        block_list=body.block_list,
        rule=body.rule,
        note=body.note,
    )
    return JSONResponse(updated.to_public_dict())


@router.get("/v1/images/{id}/history")
def read_history(context: Context, key: ReadKey, record: PathRecord) -> History:
    """Return every outcome that the image has had, and who decided it."""
    with context.database.read() as connection:
        events = history.get_history(connection, record.seq).events
        if not access.can_read_texts(connection, record, key):
            events = tuple(replace(event, note=None) for event in events)
    return History(held=record.held, items=[NotedEvent(**vars(event)) for event in events])


@router.get("/v1/changes", dependencies=[READ_SCOPE])
def list_changes(context: Context, query: Annotated[SequenceQuery, Query()]) -> ChangePage:
    """Return the changes after `cursor`, oldest first.

    Following `next_cursor` misses no change, however many workers commit concurrently.
    """
    with context.database.read() as connection:
        entries = history.list_events_after(connection, query.sequence_number, query.limit)
    return ChangePage(
        items=[Change(**vars(entry), **vars(entry.event)) for entry in entries],
        next_cursor=str(entries[-1].seq if entries else query.sequence_number),
    )
