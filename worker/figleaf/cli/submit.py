"""`figleaf submit`: the command-line client of a running service."""

from pathlib import Path
from typing import Annotated

import typer

from figleaf.cli.common import JsonLines, PolicyName, load_settings
from figleaf.core.errors import FigleafError

app = typer.Typer()

URLS_HELP = (
    "One URL per line, or a CSV with the column `url` and optionally `external_id`, `caption`, "
    "`uploader_id` and `metadata`."
)


@app.command("submit")
def submit_paths(
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Images, directories, URLs and s3:// prefixes."),
    ] = None,
    urls: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", exists=True, dir_okay=False, help=URLS_HELP)
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the verdicts.")] = False,
    backfill: Annotated[
        bool,
        typer.Option("--backfill", help="Queue behind live uploads. A rerun keeps the records."),
    ] = False,
    policy: PolicyName = "default",
    caption: Annotated[str | None, typer.Option(help="The text posted with each image.")] = None,
    uploader_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Your id for the uploader's account.")
    ] = None,
    metadata: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object to store with each record.")
    ] = None,
    as_json: JsonLines = False,
    url: Annotated[
        str | None,
        typer.Option(help="The service's URL.", show_default="FIGLEAF_URL, or the local service"),
    ] = None,
) -> None:
    """Send images to a running service, with the key in FIGLEAF_API_KEY.

    Exits 2 if an image was rejected or had an error, else 1 if --wait found one flagged, else 0.
    """
    from figleaf.client import address
    from figleaf.client.sources import format_options
    from figleaf.client.submit import SubmitOptions, submit_images

    if not paths and not urls:
        raise FigleafError("name images or directories, or a list of URLs with --urls FILE")
    settings = load_settings()
    fields = format_options({"caption": caption, "uploader_id": uploader_id, "metadata": metadata})
    options = SubmitOptions(
        paths or [], urls or [], policy, backfill, wait, as_json, settings.limits, fields
    )
    with address.resolve_address(settings, url) as service:
        exit_status = submit_images(options, service)
    raise typer.Exit(exit_status)
