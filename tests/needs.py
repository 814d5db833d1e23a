"""External test requirements. A missing one skips the test, or fails it under CI=true."""

import os
import shutil
from pathlib import Path

import pytest

DATA = Path(os.environ.get("FIGLEAF_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
IS_CI = os.environ.get("CI") == "true"

allows_servers = True  # pytest sets it from `--servers`; the benchmarks leave it


def skip_or_fail(what):
    if IS_CI:
        pytest.fail(f"CI must provide {what}")
    pytest.skip(f"needs {what}")


def require_program(name):
    return shutil.which(name) or skip_or_fail(f"{name} on PATH")


def require_servers():
    """Skip a test that starts a server or a browser. Those take most of the suite's time."""
    if not allows_servers:
        pytest.skip("starts a server or a browser; pass --servers to run it")


def require_chromium():
    require_servers()
    return require_program("chromium")


def require_data_directory():
    return DATA if DATA.is_dir() else skip_or_fail("the image sets (FIGLEAF_TEST_DATA)")
