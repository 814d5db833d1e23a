"""`figleaf reevaluate`: applies the current policies, lists and categories to stored findings."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import JsonLines, connect_database, load_settings, print_notes
from figleaf.core.periods import parse_date
from figleaf.runtime.terminal import escape_text, print_stderr

if TYPE_CHECKING:
    from figleaf.services.reevaluation import Revision

app = typer.Typer()


@app.command("reevaluate")
def reevaluate_records(
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only uploads from this day on, in UTC.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would change, and change nothing.")
    ] = False,
    as_json: JsonLines = False,
) -> None:
    """Apply the current policies, lists and categories to earlier uploads.

    Prints each record whose outcome changes. Moderators' decisions stand. Reruns resume.
    """
    from figleaf.services.reevaluation import Reevaluation

    start_time = None if since is None else parse_date(since).start_time
    reevaluation = Reevaluation(load_settings(), connect_database(), start_time, dry_run=dry_run)
    if reevaluation.is_resumed:
        print_stderr("Resuming an interrupted run.")
    for revision in reevaluation.run():
        print(_format_revision(revision, as_json=as_json))
    changed = f"{reevaluation.outcomes.total():,} {'would change' if dry_run else 'changed'}"
    print_stderr(f"Re-evaluated {reevaluation.record_count:,} records: {changed}.")
    for (before, after), count in reevaluation.outcomes.most_common():
        print_stderr(f"  {before} -> {after}: {count:,}")
    if count := reevaluation.incomplete_count:
        print_notes(
            f"{count:,} records lack a score or text that a new upload would get, so none gets a "
            "milder outcome. `figleaf submit --backfill` moderates their files again."
        )


def _format_revision(revision: Revision, *, as_json: bool) -> str:
    record, decision = revision.record, revision.decision
    codes = [reason.code for reason in decision.reasons]
    if as_json:
        outcomes = {"previous_outcome": record.outcome, "outcome": decision.outcome}
        ids = {"id": record.id, "external_id": record.external_id}
        return json.dumps(ids | outcomes | {"reason_codes": codes})
    fields = record.id, record.outcome, decision.outcome, ",".join(codes), record.external_id
    return "\t".join(escape_text(field or "-") for field in fields)
