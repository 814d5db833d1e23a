"""`figleaf webhooks`: the signing secret and the delivery log."""

import base64
import secrets
from typing import Annotated, Literal

import typer

from figleaf.cli.common import connect_database
from figleaf.core.errors import FigleafError
from figleaf.runtime.terminal import print_stderr

app = typer.Typer(help="Inspect webhook deliveries, and resend them.")


@app.command("secret")
def generate_secret() -> None:
    """Print a new value for FIGLEAF_WEBHOOK_SECRET."""
    print("whsec_" + base64.b64encode(secrets.token_bytes(32)).decode())


@app.command("list")
def list_deliveries(
    status: Annotated[
        Literal["pending", "delivered", "failed"] | None,
        typer.Option(case_sensitive=False, help="Filter by status."),
    ] = None,
    image: Annotated[str | None, typer.Option(help="Filter by image id.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**6, help="The maximum row count.")] = 50,
) -> None:
    """List deliveries, newest first: id, outcome, status, attempts, last attempt and its result."""
    from figleaf.database import delivery_log

    with connect_database().read() as connection:
        rows = delivery_log.list_deliveries(connection, limit, status=status, image_id=image)
        summary = delivery_log.summarize_deliveries(connection)
    for row in rows:
        tried_at = row.tried_at.isoformat(timespec="seconds") if row.tried_at else "-"
        print(row.id, row.outcome, row.status, row.attempts, tried_at, row.result or "-", sep="\t")
    print_stderr(f"In all, {summary.pending} pending and {summary.failed} failed.")


@app.command("resend")
def resend_deliveries(
    ids: Annotated[list[str] | None, typer.Argument(help="Ids from `webhooks list`.")] = None,
    failed: Annotated[bool, typer.Option("--failed", help="All failed deliveries.")] = False,
) -> None:
    """Requeue deliveries. A running worker sends them."""
    from figleaf.database import delivery_log

    if bool(ids) == failed:
        raise FigleafError("give either ids or --failed")
    database = connect_database()
    unknown = [id_ for id_ in ids or () if not delivery_log.resend_delivery(database, id_)]
    queued = len(ids) - len(unknown) if ids else delivery_log.resend_failed_deliveries(database)
    print(f"Queued {queued} again.")
    if unknown:
        raise FigleafError(f"there is no delivery {', '.join(unknown)}")
