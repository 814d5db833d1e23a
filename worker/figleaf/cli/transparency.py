"""`figleaf transparency-report`: the totals of a period."""

import sys
from typing import Annotated

import typer

from figleaf.cli.common import connect_database
from figleaf.core.errors import FigleafError
from figleaf.core.periods import parse_period

app = typer.Typer()

SINCE_HELP = "The first day, such as 2027-01-31, or the start of 2027-01, 2027-Q1 or 2027."
UNTIL_HELP = "The last day, which is included, or the end of a month, quarter or year."


@app.command("transparency-report")
def print_transparency_report(
    since: Annotated[str, typer.Option(metavar="DATE", help=SINCE_HELP)],
    until: Annotated[str, typer.Option(metavar="DATE", help=UNTIL_HELP)] = "today",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_html: Annotated[bool, typer.Option("--html", help="Print a page with charts.")] = False,
) -> None:
    """Total a period's uploads, actions, reports, appeals and reversals. Days are in UTC."""
    from figleaf.services.transparency import formats
    from figleaf.services.transparency.report import build_report

    if as_json + as_csv + as_html > 1:
        raise FigleafError("give at most one of --json, --csv and --html")
    period = parse_period(since, until)
    with connect_database().read() as connection:
        report = build_report(connection, period)
    if as_json:
        print(report.model_dump_json())
    elif as_html:
        from figleaf.services.transparency.page import render_document

        print(render_document(report))
    else:
        sys.stdout.write(formats.format_csv(report) if as_csv else formats.format_text(report))
