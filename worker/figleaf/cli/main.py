"""The entry point of the `figleaf` command."""

import io
import os
import sys
from typing import Annotated

import typer

from figleaf.cli import (
    audit,
    categories,
    db,
    decide,
    evaluate,
    jobs,
    keys,
    lists,
    models,
    policies,
    reevaluate,
    scan,
    service,
    submit,
    train,
    transparency,
    webhooks,
)
from figleaf.core.errors import FigleafError
from figleaf.runtime.terminal import print_stderr

app = typer.Typer(
    help="Self-hosted image and video moderation. Start with `figleaf serve`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (service, scan, submit, decide, reevaluate, evaluate, audit, transparency):
    app.add_typer(module.app)
for module in (train, models, categories, keys, lists, policies, jobs, webhooks, db):
    app.add_typer(module.app, name=module.__name__.rpartition(".")[2], no_args_is_help=True)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print("figleaf", version("figleaf-moderation"))
        raise typer.Exit


@app.callback()
def declare_global_options(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command."""


def main() -> None:
    """Run the command. An expected error exits with status 2, without a traceback."""
    # Otherwise importing NumPy starts threads, and `runtime.parallel` cannot fork.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names outside the locale's encoding
    try:
        app()
    except FigleafError as error:
        for line in [f"figleaf: {error}", *getattr(error, "__notes__", ())]:
            print_stderr(line)
        sys.exit(2)
    except OSError as error:
        if error.filename is None:
            raise
        print_stderr(f"figleaf: {error.filename}: {error.strerror}")
        sys.exit(2)
