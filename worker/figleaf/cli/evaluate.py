"""`figleaf evaluate`: measures models on labelled images or on moderators' decisions."""

from pathlib import Path
from typing import Annotated

import typer

from figleaf.cli.common import (
    LABELS_HELP,
    JobCount,
    NegativeLabels,
    PolicyName,
    connect_database,
)
from figleaf.cli.scan import load_scanner
from figleaf.core.errors import FigleafError

app = typer.Typer()

SOURCE_HELP = f"{LABELS_HELP} For a skin model, a directory with images/ and masks/."


@app.command("evaluate")
def evaluate_models(
    source: Annotated[Path | None, typer.Argument(metavar="DIR|CSV", help=SOURCE_HELP)] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME|DIR", help="The model.", show_default="the active ones"),
    ] = None,
    report: Annotated[
        Path | None,
        typer.Option("--report", "-o", metavar="FILE.html", help="Write an HTML report."),
    ] = None,
    maps: Annotated[
        bool, typer.Option("--maps", help="Show the worst errors' skin maps in the report.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a summary.")] = False,
    recall: Annotated[
        float, typer.Option(min=0, max=1, metavar="FRACTION", help="The target recall.")
    ] = 0.9,
    budget: Annotated[
        float, typer.Option(min=0, max=1, metavar="FRACTION", help="The false-positive rate limit.")
    ] = 0.05,
    negative_labels: NegativeLabels = None,
    policy: PolicyName = "default",
    job_count: JobCount = None,
    from_reviews: Annotated[
        bool, typer.Option("--from-reviews", help="Use the moderators' decisions as labels.")
    ] = False,
    days: Annotated[
        float | None,
        typer.Option(min=0.01, max=36500, metavar="N", help="Only decisions of the last N days."),
    ] = None,
    export: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Export the decisions.")
    ] = None,
) -> None:
    """Measure models on your own labelled images, or on moderators' decisions."""
    from figleaf.evaluation.measurement import Targets

    targets = Targets(recall, budget)
    if from_reviews:
        from figleaf.evaluation.overrides import run_review_evaluation

        if source or model or report or maps or negative_labels or job_count or policy != "default":
            supported = "--days, --csv, --json, --recall and --budget"
            raise FigleafError(f"--from-reviews reads the database, and takes only {supported}")
        database = connect_database()
        return run_review_evaluation(database, targets, days, as_json=as_json, export=export)
    if days or export:
        raise FigleafError("--days and --csv require --from-reviews")
    if source is None:
        raise FigleafError("name a directory or a CSV of labelled images, or use --from-reviews")

    from figleaf.evaluation import runs
    from figleaf.training.labels import read_labels
    from figleaf.training.skin import dataset

    output = runs.OutputOptions(as_json, report, maps)
    scanner = load_scanner(policy, model, lists=False)
    if dataset.is_skin_dataset(source):
        if model:
            runs.check_skin_model(model, scanner.models.skin)
        runs.run_skin_evaluation(source, scanner.models.skin, output, job_count)
    else:
        images = read_labels(source, negative_labels or ())
        runs.run_image_evaluation(images, str(source), scanner, targets, output, job_count)
