"""The admin page with the transparency report, and its downloads."""

from collections.abc import Callable
from datetime import timedelta
from typing import Literal

from fastapi import Request, Response

from figleaf.api.dependencies import Context
from figleaf.api.pages.auth import REQUIRE_ADMIN, REQUIRE_SESSION
from figleaf.api.pages.rendering import Notice, create_router, render_page
from figleaf.core.errors import FigleafError
from figleaf.core.periods import parse_date, parse_period
from figleaf.services.transparency.formats import format_csv
from figleaf.services.transparency.page import render_document, render_section
from figleaf.services.transparency.report import TransparencyReport, build_report

router = create_router(REQUIRE_SESSION, REQUIRE_ADMIN)

DEFAULT_DAYS = 30
_DOWNLOADS: dict[str, tuple[Callable[[TransparencyReport], str], str]] = {
    "csv": (format_csv, "text/csv"),
    "json": (TransparencyReport.model_dump_json, "application/json"),
    "html": (render_document, "text/html"),
}


@router.get("/transparency")
def show_transparency_report(
    request: Request,
    context: Context,
    since: str = "",
    until: str = "",
    download: Literal["csv", "json", "html"] | None = None,
) -> Response:
    """Render the report, by default on the last `DEFAULT_DAYS`, or return it as a file."""
    try:
        last_day = parse_date(until or "today").until
        period = parse_period(since or str(last_day - timedelta(DEFAULT_DAYS - 1)), str(last_day))
    except FigleafError as error:
        notice = Notice(f"There is no report: {error}.", 422)
        return render_page(request, "transparency", notice, since=since, until=until, section="")
    with context.database.read() as connection:
        report = build_report(connection, period)
    if download:
        format_report, media_type = _DOWNLOADS[download]
        name = f"transparency-{period.since}-to-{period.until}.{download}"
        headers = {"Content-Disposition": f'attachment; filename="{name}"'}
        return Response(format_report(report), headers=headers, media_type=media_type)
    values = {"since": period.since, "until": period.until, "section": render_section(report)}
    return render_page(request, "transparency", None, **values)
