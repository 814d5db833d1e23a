"""The route that lists the audit trail."""

from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from figleaf.api.auth import ADMIN_SCOPE
from figleaf.api.dependencies import Context
from figleaf.api.routing import create_router
from figleaf.api.v1.images import Time
from figleaf.api.v1.schemas import Name, NextCursor, SequenceQuery
from figleaf.database import audit

router = create_router("Audit", ADMIN_SCOPE)


class AuditQuery(SequenceQuery):
    action: str | None = Field(
        None,
        min_length=1,
        description="An action, or a group of them such as `key`.",
        json_schema_extra={"enum": [*audit.ACTION_GROUPS, *audit.ACTIONS]},
    )
    actor: Name | None = Field(None, description="An `actor_id`, or a name for all who had it.")
    subject: Name | None = None
    since: Time | None = Field(None, description="At or after. UTC unless it has a zone.")
    until: Time | None = Field(None, description="Before.")


class AuditPage(BaseModel):
    items: list[audit.AuditEntry]
    next_cursor: NextCursor


@router.get("/v1/audit")
def list_audit_entries(context: Context, query: Annotated[AuditQuery, Query()]) -> AuditPage:
    """Return the erasures and administrative changes that match every filter, newest first."""
    filters = audit.AuditFilters(query.action, query.actor, query.subject, query.since, query.until)
    with context.database.read() as connection:
        entries = audit.list_entries(connection, filters, query.limit + 1, query.sequence_number)
    page, next_cursor = query.split_page(entries, lambda entry: entry.seq)
    return AuditPage(items=list(page), next_cursor=next_cursor)
