"""Renders an evaluation on the terminal, or as one HTML file without scripts or external files."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

import rich.table
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from rich import box
from rich.console import Console
from rich.text import Text

from figleaf.evaluation import tables
from figleaf.evaluation.results import Evaluation
from figleaf.evaluation.skin import SkinResults
from figleaf.runtime.terminal import escape_text
from figleaf.training.datasets import SkippedImage

MAX_PRINTED_DIRECTORIES = 20  # with more, only the report and the JSON list them
MAX_PRINTED_ERRORS = 3  # false negatives, and false positives


def print_summary(evaluation: Evaluation) -> None:
    printer = Printer()
    printer.print_heading(f"{evaluation.source}, under the policy {evaluation.policy}")
    printer.print_line(", ".join(evaluation.models), "dim")
    printer.print_table(tables.build_outcome_table(evaluation.labels))
    if len(evaluation.labels) < len(evaluation.folders) <= MAX_PRINTED_DIRECTORIES:
        printer.print_table(tables.build_outcome_table(evaluation.folders))
    for measurement in evaluation.measurements:
        printer.print_heading(tables.format_title(measurement))
        printer.print_line(tables.format_counts(measurement), "dim")
        printer.print_table(tables.build_ranking_table(measurement))
        printer.print_table(tables.build_threshold_table(measurement))
        worst = {"negatives": measurement.misses, "positives": measurement.false_alarms}
        for kind, images in worst.items():
            if images:
                printer.print_heading(f"Worst false {kind}", "")
            for image in images[:MAX_PRINTED_ERRORS]:
                printer.print_line(f"  {image.score:.3f}  {image.name}")
    printer.print_footer(evaluation.errors, evaluation.notes)


def print_skin_summary(results: SkinResults) -> None:
    printer = Printer()
    printer.print_heading(f"{results.source}, with the skin model {results.models[0]}")
    printer.print_line(results.format_caption(), "dim")
    printer.print_table(results.build_method_table())
    printer.print_table(results.build_tone_table())
    printer.print_footer(results.skin.skipped, ())


class Printer:
    """Prints literal text to stdout: markup and control characters are never interpreted."""

    def __init__(self) -> None:
        self._console = Console()
        if not self._console.is_terminal:
            self._console.width = 200

    def print_line(self, text: str = "", style: str = "") -> None:
        self._console.print(Text(escape_text(text), style), soft_wrap=True)

    def print_heading(self, text: str, style: str = "bold") -> None:
        self.print_line()
        self.print_line(text, style)

    def print_table(self, table: tables.Table) -> None:
        output = rich.table.Table(
            box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for index, name in enumerate(table.header):
            output.add_column(Text(name), justify="right" if index else "left", overflow="fold")
        for row in table.rows:
            output.add_row(*map(_render_cell, row))
        self.print_line()
        self._console.print(output)

    def print_footer(self, skipped: Sequence[SkippedImage], notes: Sequence[str]) -> None:
        if skipped:
            self.print_heading(f"Skipped, and excluded from all metrics: {len(skipped):,}")
        for image in skipped:
            self.print_line(f"  {image.name}: {image.cause}")
        self.print_line()
        for note in notes:
            self.print_line(note, "yellow")


def _render_cell(cell: tables.Cell) -> Text:
    if isinstance(cell, str):
        return Text(escape_text(cell))
    return Text.assemble(cell[0], (f" ({cell[1]})", "dim"))


def render_report(evaluation: Evaluation, skin_maps: Mapping[str, bytes]) -> str:
    """Return the HTML report. `skin_maps` has PNGs of misclassified images' maps, by image name."""
    maps = {name: b64encode(png).decode() for name, png in skin_maps.items()}
    context = {"errors": evaluation.errors, "notes": evaluation.notes, "maps": maps}
    return _render_template("images.html", evaluation=evaluation, **context)


def render_skin_report(results: SkinResults) -> str:
    series = [
        {"name": name, "roc": list(zip(roc.false_positives, roc.recall, strict=True))}
        for name, roc in results.curves.items()
    ]
    errors = results.skin.skipped
    return _render_template("skin.html", evaluation=results, errors=errors, notes=(), series=series)


def _render_template(name: str, **context: object) -> str:
    environment = Environment(
        loader=PackageLoader("figleaf.evaluation"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else escape_text(value),
    )
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
    return environment.get_template(name).render(context, tables=tables, zip=zip, created_at=now)
