"""`figleaf audit`: the trail of erasures and administrative changes."""

import json
from itertools import islice
from typing import Annotated

import typer

from figleaf.cli.common import JsonLines, connect_database
from figleaf.core.periods import parse_period
from figleaf.runtime.terminal import escape_text, print_stderr

app = typer.Typer()


@app.command("audit")
def list_audit_entries(
    action: Annotated[
        str | None, typer.Option(help="An action such as key.revoke, or a group such as key.")
    ] = None,
    actor: Annotated[str | None, typer.Option(help="An actor's id or name.")] = None,
    subject: Annotated[
        str | None, typer.Option(help="A record's id, or the name of what was changed.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="The first day, in UTC.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="The last day, in UTC. It is included.")
    ] = None,
    before: Annotated[
        int, typer.Option(min=0, max=2**62, metavar="N", help="Only entries numbered below N.")
    ] = 0,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The maximum entry count.")] = 50,
    as_json: JsonLines = False,
) -> None:
    """List erasures, and changes to keys, policies, models, categories, lists and holds."""
    from figleaf.database import audit

    period = parse_period(since, until)
    actor, subject = (text and escape_text(text) for text in (actor, subject))
    filters = audit.AuditFilters(action, actor, subject, period.start_time, period.end_time)
    entries, entry = audit.iter_entries(connect_database(), filters, before), None
    for entry in islice(entries, limit):
        if as_json:
            print(json.dumps(vars(entry), default=lambda time: time.isoformat()))
        else:
            timestamp = entry.created_at.isoformat(timespec="seconds")
            change = entry.action, entry.subject or "-", entry.format_details() or "-"
            print(entry.seq, timestamp, entry.actor, entry.actor_id, *change, sep="\t")
    if entry is None:
        print_stderr("No entry matches.")
    elif next(entries, None):
        print_stderr(f"There are older entries: add --before {entry.seq}")
