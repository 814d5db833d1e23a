"""The route that returns the transparency report."""

from typing import Annotated, Literal

from fastapi import Query, Response
from pydantic import Field

from figleaf.api.auth import ADMIN_SCOPE
from figleaf.api.dependencies import Context
from figleaf.api.routing import create_router
from figleaf.api.v1.schemas import StrictModel
from figleaf.core.periods import parse_period
from figleaf.services.transparency.formats import format_csv
from figleaf.services.transparency.report import TransparencyReport, build_report

router = create_router("Audit", ADMIN_SCOPE)


class ReportQuery(StrictModel):
    since: str = Field(
        description="The first day in UTC, or a month, quarter or year.", examples=["2027-01-01"]
    )
    until: str = Field("today", description="The last one, which is included.")
    format: Literal["json", "csv"] = "json"


@router.get(
    "/v1/transparency-report",
    response_model=TransparencyReport,
    responses={200: {"content": {"text/csv": {"schema": {"type": "string"}}}}},
)
def read_transparency_report(context: Context, query: Annotated[ReportQuery, Query()]) -> Response:
    """Return the totals of a period. Erasure and retention do not change them."""
    with context.database.read() as connection:
        report = build_report(connection, parse_period(query.since, query.until))
    if query.format == "csv":
        return Response(format_csv(report), media_type="text/csv")
    return Response(report.model_dump_json(), media_type="application/json")
