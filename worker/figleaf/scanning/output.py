"""Prints verdicts as JSON lines or as a table, with a progress bar and a summary."""

import json
import os
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN, NETWORKS_ONLY
from figleaf.core.policy import FLAGGED, OUTCOMES
from figleaf.media import files
from figleaf.runtime import terminal
from figleaf.runtime.terminal import escape_text

if TYPE_CHECKING:
    from rich.console import Console

type PublicVerdict = Mapping[str, Any]  # from `build_public_verdict`, or parsed from a response

COLOURS = {"allow": "32", "review": "33", "block": "1;31", "error": "35"}  # ANSI
BOLD, DIM = "1", "2"
MAX_SCORE_COLUMNS = 5
SHARED_COLUMN = "highest other"
COUNT_TIMEOUT_SECONDS = 1.0  # if counting the files takes longer, the progress bar has no total


class JsonLinesWriter:
    """Prints each verdict as one line of JSON."""

    console = None

    def add(self, source: Path | str, verdict: PublicVerdict) -> None:
        print(json.dumps({"source": str(source), **verdict}), flush=True)

    def flush(self) -> None:
        """Do nothing, because `add` does not buffer."""


class TableWriter:
    """Prints each verdict as a table row. Column widths are fixed, so that rows can stream.

    Above `MAX_SCORE_COLUMNS` scores, all but the skin stack's and the networks' share one column,
    which shows the highest.
    """

    def __init__(self, scores: Iterable[str] = ()) -> None:
        self.console: Console | None = None
        if sys.stdout.isatty():
            import rich

            self.console = rich.get_console()
        self._scores = dict.fromkeys(scores)
        self._columns: dict[str, list[str]] = {}  # each heading with its score names
        self._rows: list[str] = []
        self._flushed_at = 0.0

    def add(self, source: Path | str, verdict: PublicVerdict) -> None:
        if not self._flushed_at or verdict["scores"].keys() - self._scores:
            self._scores |= dict.fromkeys(verdict["scores"])
            self._columns = _group_scores(list(self._scores))
            header = "  ".join(["outcome", *self._columns, "file"])
            self._rows.append(self._apply_style(header, BOLD))
        self._rows.append(self._format_row(source, verdict))
        # Each print redraws the progress bar, which takes as long as moderating a small image.
        if not self.console or time.monotonic() - self._flushed_at >= terminal.REDRAW_SECONDS:
            self.flush()

    def flush(self) -> None:
        text, self._rows = "\n".join(self._rows), []
        self._flushed_at = time.monotonic()
        if text and self.console:
            from rich.text import Text

            self.console.print(Text.from_ansi(text), soft_wrap=True)
        elif text:
            print(text, flush=True)

    def _format_row(self, source: Path | str, verdict: PublicVerdict) -> str:
        outcome, scores, reasons = verdict["outcome"], verdict["scores"], verdict["reasons"]
        cells = [self._apply_style(f"{outcome:7}", COLOURS[outcome])]
        for heading, names in self._columns.items():
            name = max(filter(scores.__contains__, names), key=scores.get, default=None)
            label = f"{escape_text(name)} " if name and len(names) > 1 else ""
            cell = (f"{label}{scores[name]:.2f}" if name else "-").rjust(len(heading))
            is_flagged = any(reason["code"] == name for reason in reasons)
            cells.append(self._apply_style(cell, COLOURS[outcome] if is_flagged else DIM))
        cells.append(escape_text(source))
        row = "  ".join(cells)
        details = escape_text("; ".join(reason["detail"] for reason in reasons))
        if not details:
            return row
        indent = 9 + sum(len(heading) + 2 for heading in self._columns)
        if self.console and indent + len(cells[-1]) + len(details) + 2 > self.console.width:
            margin = " " * (indent + 2)
            lines = textwrap.wrap(details, max(self.console.width - len(margin), 20))
            return "\n".join([row, *(margin + self._apply_style(line, DIM) for line in lines)])
        return f"{row}  {self._apply_style(details, DIM)}"

    def _apply_style(self, text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self.console else text


def _group_scores(names: list[str]) -> dict[str, list[str]]:
    """Return the heading of each column, padded to its width, with those of `names` in it."""
    separate = {BARE_SKIN, *NETWORKS_ONLY} if len(names) > MAX_SCORE_COLUMNS else set(names)
    shared = [name for name in names if name not in separate]
    columns = {f"{escape_text(name):>5}": [name] for name in names if name in separate}
    if shared:
        columns[SHARED_COLUMN.rjust(max(map(len, shared)) + len(" 0.00"))] = shared
    return columns


type VerdictWriter = JsonLinesWriter | TableWriter


class VerdictReporter:
    """Walks `paths` except `exclude`, writes verdicts to `output`, and counts their outcomes."""

    def __init__(
        self, paths: Sequence[Path], output: VerdictWriter, exclude: Path | None = None
    ) -> None:
        self.outcomes = Counter[str]()
        self.skipped_count = 0
        self._paths, self._output, self._exclude = paths, output, exclude
        self._advance: Callable[[], None] = lambda: None
        self._started_at = time.monotonic()

    def iter_images(self) -> Iterator[files.FoundFile]:
        """Yield the files to moderate, and count the others in `skipped_count`."""
        for file in files.walk_paths(self._paths, self._exclude):
            if file.is_skipped:
                self.skipped_count += 1
            else:
                yield file

    @contextmanager
    def show_progress(self, description: str) -> Iterator[None]:
        """Show a progress bar that `add` advances, and flush the output after the block."""
        json_on_terminal = sys.stdout.isatty() and self._output.console is None
        bar = (
            terminal.show_progress(description, self._count_images(), self._output.console)
            if sys.stderr.isatty() and not json_on_terminal
            else nullcontext(self._advance)
        )
        with bar as self._advance:
            try:
                yield
            finally:
                self._output.flush()

    def add(self, source: Path | str, verdict: PublicVerdict) -> None:
        try:
            self._output.add(source, verdict)
        except OSError as error:
            # Otherwise Python flushes the buffer again at exit, and prints that error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            if isinstance(error, BrokenPipeError):
                raise typer.Exit(141) from None  # as if by SIGPIPE; 1 would mean flagged
            raise FigleafError(f"cannot print the verdicts: {error.strerror}") from None
        self.outcomes[verdict["outcome"]] += 1
        self._advance()

    def format_summary(self, verb: str) -> str:
        """Return a line that starts with `verb` and gives the counts and the elapsed time."""
        counts = ", ".join(
            f"{count:,} {name}" for name in OUTCOMES if (count := self.outcomes[name])
        )
        total, seconds = self.outcomes.total(), time.monotonic() - self._started_at
        summary = f"{verb} {_format_file_count(total)} in {seconds:.1f} s: {counts}."
        skipped = f" Skipped {_format_file_count(self.skipped_count)} with no image."
        return (summary if total else "Found no images.") + (skipped if self.skipped_count else "")

    @property
    def exit_code(self) -> int:
        """2 after an error or with no images, 1 if an image was flagged, else 0."""
        if self.outcomes["error"] or not self.outcomes.total():
            return 2
        return int(any(self.outcomes[outcome] for outcome in FLAGGED))

    def _count_images(self) -> int | None:
        """Return the number of images, or None if there are none or counting times out."""
        count, deadline = 0, time.monotonic() + COUNT_TIMEOUT_SECONDS
        for file in files.walk_paths(self._paths, self._exclude):
            count += not file.is_skipped
            if time.monotonic() > deadline:
                return None
        return count or None


def _format_file_count(count: int) -> str:
    return f"{count:,} file{'' if count == 1 else 's'}"
