"""Messages and progress bars on standard error, and the escaping of text for display."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


REDRAW_SECONDS = 0.1
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # also full-width


def print_stderr(message: str) -> None:
    print(escape_text(message), file=sys.stderr)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yield `items` while a progress bar counts them. `total` defaults to their length."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with show_progress(description, total) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def show_progress(
    description: str, total: int | None, console: Console | None = None
) -> Iterator[Callable[[], None]]:
    """Show a transient progress bar on a terminal, and yield a function that advances it by one.

    Lines printed through `console` appear above the bar.
    """
    if not (console.is_terminal if console else sys.stderr.isatty()):
        yield lambda: None
        return

    from rich import progress
    from rich.console import Console

    display = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        console=console or Console(stderr=True),
        transient=True,
        auto_refresh=False,  # it starts a thread, which would keep callers from forking
        redirect_stdout=sys.stdout.isatty(),
    )
    task = display.add_task(description, total=total)
    completed, drawn_at = 0, 0.0

    def advance_bar() -> None:
        nonlocal completed, drawn_at
        completed += 1
        if time.monotonic() - drawn_at >= REDRAW_SECONDS:
            display.update(task, completed=completed, refresh=True)
            drawn_at = time.monotonic()

    with display:
        yield advance_bar


def escape_text(text: object) -> str:
    """Return `text` with control characters and undecodable bytes as backslash escapes."""
    text = str(text).encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_formula(text: str) -> str:
    """Return the CSV cell `text`, prefixed with an apostrophe if a spreadsheet would evaluate it.

    Text that starts with an apostrophe is prefixed too, so that the escaping is reversible.
    """
    return f"'{text}" if text.lstrip().startswith((*_FORMULA_PREFIXES, "'")) else text
