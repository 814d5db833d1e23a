"""`figleaf scan` and `figleaf explain`, and the scanner that they share with `evaluate`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import JobCount, JsonLines, PolicyName, load_settings, print_notes
from figleaf.core.errors import FigleafError
from figleaf.media import files
from figleaf.runtime.parallel import pause_gc
from figleaf.runtime.paths import write_output_file
from figleaf.runtime.terminal import escape_text

if TYPE_CHECKING:
    from figleaf.scanning.scanner import FileScanner

app = typer.Typer()

Caption = Annotated[
    str | None, typer.Option(help="The text posted with each image, for the policy's text rules.")
]


@app.command("scan")
def scan_paths(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Files or directories.", readable=False)
    ],
    as_json: JsonLines = False,
    maps: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each skin map here, as a PNG.")
    ] = None,
    job_count: JobCount = None,
    policy: PolicyName = "default",
    caption: Caption = None,
) -> None:
    """Moderate files and directories without a running service.

    Exits 0 if every image was allowed, 1 if one was flagged, 2 if one had an error.
    """
    from figleaf.scanning.scan import run_scan

    scanner = load_scanner(policy, caption=caption)
    status = run_scan(paths, scanner, as_json=as_json, maps_directory=maps, process_count=job_count)
    raise typer.Exit(status)


@pause_gc()
def load_scanner(
    policy: str, model: str | None = None, *, lists: bool = True, caption: str | None = None
) -> FileScanner:
    """Return a scanner for the named `policy`, with the named `model` or else the active models.

    It applies the limits in the settings, and the hash lists if `lists` is set.
    """
    from figleaf.core.hashes import NO_HASH_LISTS
    from figleaf.core.upload_options import check_caption
    from figleaf.registry import catalog
    from figleaf.scanning.scanner import FileScanner
    from figleaf.services.policy_cache import load_policy_cache

    check_caption(caption)
    settings = load_settings()
    cache = load_policy_cache(settings)
    resolved_policy = cache.get_policy(policy)
    hash_lists = cache.lists.bind_upload(policy) if lists else NO_HASH_LISTS
    if caption and not resolved_policy.text_rules:
        print_notes(f"the policy {policy} has no text rule, so the caption is not checked.")
    if model:
        models = catalog.load_named_models(settings, model)
    else:
        models = catalog.load_active_models(settings)
    return FileScanner(models, settings.limits, resolved_policy, hash_lists, caption=caption)


@app.command("explain")
def explain_image(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The file to analyze.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.png", help="The PNG to write.")
    ],
    photo: Annotated[bool, typer.Option(help="Show the image itself beside its map.")] = True,
    policy: PolicyName = "default",
    caption: Caption = None,
) -> None:
    """Draw an image's skin map, regions, ellipses and scores."""
    from figleaf.scanning.explanation import ViewLayers, draw_explanation

    if output.suffix.lower() != ".png":
        raise FigleafError("the drawing is a PNG, so the name after -o must end in .png")
    if output.exists() and image.exists() and output.samefile(image):
        raise FigleafError("the drawing would replace the image; name another file after -o")
    scanner = replace(load_scanner(policy, caption=caption), extract=ViewLayers.from_moderation)
    (result,) = scanner.scan_files([files.FoundFile(image, image)])
    if result.findings is None:
        raise FigleafError(f"{image}: {result.decision.reasons[0].detail}")
    png = draw_explanation(result, result.findings, scanner.policy, show_image=photo)
    write_output_file(output, png)
    print(escape_text(f"{image}: {result.decision.outcome}. Drawn in {output}."))
