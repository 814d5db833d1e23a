"""The options, resources and output helpers that several commands share."""

import atexit
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.runtime.terminal import print_stderr

if TYPE_CHECKING:
    from figleaf.database.connection import Database
    from figleaf.settings import Settings

LABELS_HELP = "One directory per category and one named harmless, or a CSV of paths and labels."

PolicyName = Annotated[
    str, typer.Option("--policy", metavar="NAME", help="The policy that maps scores to outcomes.")
]
JobCount = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Processes.", show_default="all cores"),
]
NegativeLabels = Annotated[
    list[str] | None,
    typer.Option("--harmless", metavar="NAME", help="A negative label or directory. Repeatable."),
]
JsonLines = Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")]


def load_settings() -> Settings:
    """Return the settings. The import is deferred because pydantic is slow to load."""
    from figleaf import settings

    return settings.load_settings()


def connect_database() -> Database:
    """Open the configured database, and close it when the process exits."""
    from figleaf.database.schema import open_database

    database = open_database(load_settings())
    atexit.register(database.close)
    return database


def print_notes(*notes: str) -> None:
    for note in notes:
        print_stderr(f"Note: {note}")
