"""The admin page that lists the audit trail."""

from typing import Annotated

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from figleaf.api.dependencies import Context
from figleaf.api.pages.auth import REQUIRE_ADMIN, REQUIRE_SESSION
from figleaf.api.pages.rendering import FilterText, build_page_url, create_router, render_page
from figleaf.core.periods import parse_period
from figleaf.database import audit

router = create_router(REQUIRE_SESSION, REQUIRE_ADMIN)

PAGE_SIZE = 50


class AuditFields(BaseModel):
    """The form's fields. An empty one filters nothing."""

    action: FilterText = ""
    actor: FilterText = ""
    subject: FilterText = ""
    since: FilterText = ""
    until: FilterText = ""
    before: int = Field(0, ge=0, lt=2**63)

    def build_url(self, **overrides: str | int) -> str:
        """Return the URL of the first page under these filters, with `overrides`."""
        return build_page_url("/review/audit", self.model_dump(exclude={"before"}) | overrides)


@router.get("/audit")
def show_audit(
    request: Request, context: Context, query: Annotated[AuditFields, Query()]
) -> Response:
    period = parse_period(query.since or None, query.until or None)
    filters = audit.AuditFilters(
        query.action, query.actor.strip(), query.subject.strip(), period.start_time, period.end_time
    )
    with context.database.read() as connection:
        entries = audit.list_entries(connection, filters, PAGE_SIZE + 1, query.before)
    has_more = len(entries) > PAGE_SIZE
    values = {
        "entries": entries[:PAGE_SIZE],
        "next_url": query.build_url(before=entries[PAGE_SIZE - 1].seq) if has_more else None,
        "actions": sorted((*audit.ACTION_GROUPS, *audit.ACTIONS)),
    }
    return render_page(request, "audit", None, query=query, **values)
