"""Helpers that run the command line in this process, and write its input images."""

import warnings
from unittest.mock import patch

from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from figleaf.runtime import parallel
from figleaf.runtime.paths import write_output_file
from tests import shapes


def run_cli(*arguments, start_method="fork"):
    """Run `figleaf *arguments`, starting its worker processes with `start_method`.

    The real command has one thread, and forks. pytest has several, so it would spawn: workers
    would take seconds to load the vision libraries, and would not inherit monkeypatches.
    """
    ModerationPipeline(ModelSet.load_bundled()).moderate(shapes.create_png(shapes.BLUE))
    with (
        patch.object(parallel, "select_start_method", return_value=start_method),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def save_image(path, colours=shapes.BLUE, size=(320, 240)):
    write_output_file(path, shapes.create_png(colours, size))
    return path
