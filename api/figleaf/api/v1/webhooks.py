"""Routes that list webhook deliveries and resend them."""

from datetime import datetime
from typing import Annotated

from fastapi import Path, Query
from pydantic import BaseModel, Field

from figleaf.api.auth import ADMIN_SCOPE
from figleaf.api.dependencies import Context
from figleaf.api.problems import Problem, describe_errors
from figleaf.api.routing import create_router
from figleaf.api.v1.schemas import NextCursor, Queued, SequenceQuery
from figleaf.core.policy import Outcome
from figleaf.database import delivery_log
from figleaf.database.deliveries import DeliveryStatus
from figleaf.database.records import ID_PATTERN

router = create_router("Webhooks", ADMIN_SCOPE)


class DeliveryQuery(SequenceQuery):
    status: DeliveryStatus | None = None
    image_id: str | None = Field(None, pattern=ID_PATTERN)


class Delivery(BaseModel):
    id: str = Field(description="The `webhook-id` header, the same on every attempt.")
    image_id: str
    revision: int
    outcome: Outcome
    status: DeliveryStatus = Field(description="`failed` after a day of attempts.")
    attempts: int
    result: str | None = Field(description="The last attempt's result.", examples=["status 204"])
    tried_at: datetime | None
    due_at: datetime | None = Field(description="The earliest time of the next attempt.")


class DeliveryPage(BaseModel):
    items: list[Delivery]
    next_cursor: NextCursor


@router.get("/v1/deliveries")
def list_deliveries(context: Context, query: Annotated[DeliveryQuery, Query()]) -> DeliveryPage:
    """Return the webhook deliveries that match every filter, newest first."""
    with context.database.read() as connection:
        rows = delivery_log.list_deliveries(
            connection,
            query.limit + 1,
            status=query.status,
            image_id=query.image_id,
            before=query.sequence_number,
        )
    page, next_cursor = query.split_page(rows, lambda delivery: delivery.change)
    items = [Delivery.model_validate(delivery, from_attributes=True) for delivery in page]
    return DeliveryPage(items=items, next_cursor=next_cursor)


@router.post("/v1/deliveries/resend-failed")
def resend_failed_deliveries(context: Context) -> Queued:
    """Requeue every failed delivery."""
    return Queued(queued=delivery_log.resend_failed_deliveries(context.database))


@router.post("/v1/deliveries/{id}/resend", responses=describe_errors({404: "No such delivery."}))
def resend_delivery(
    context: Context, delivery_id: Annotated[str, Path(alias="id", description="Its `webhook-id`.")]
) -> Queued:
    """Send one delivery immediately, whatever its status, with another day of attempts."""
    if not delivery_log.resend_delivery(context.database, delivery_id):
        raise Problem(404, "there is no such delivery")
    return Queued(queued=1)
