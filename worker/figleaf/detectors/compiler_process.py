"""Compiles the image kernels in a subprocess, for a command that has not imported numba."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from figleaf.runtime.terminal import print_stderr

COMPILING_MESSAGE = "Compiling the image kernels. Only the first start does this."
_COMMAND = sys.executable, "-P", "-m", "figleaf.detectors.warm_up"
_KERNELS_SOURCE = Path(__file__).parents[1] / "media" / "kernels.py"


@contextmanager
def compile_in_background() -> Iterator[None]:
    """Run `compile_kernels` in a subprocess if the cache is cold. The end of the block kills it.

    The workers call it too, so they wait for this process, and take over if it fails.
    """
    if _has_cached_kernels():
        yield
        return
    # In its own session, it receives no Ctrl-C, and so prints no traceback.
    process = subprocess.Popen(_COMMAND, stdin=subprocess.DEVNULL, start_new_session=True)
    threading.Thread(target=process.wait, daemon=True).start()  # leaves no zombie
    try:
        yield
    finally:
        process.kill()


def compile_in_foreground() -> None:
    """Run `compile_kernels` in a subprocess if the cache is cold, and wait for it.

    What it fails to compile is compiled on first use, on one core.
    """
    # Otherwise numba caches in the user's directory, and the guess would always be "cold".
    is_writable = "NUMBA_CACHE_DIR" in os.environ or os.access(_KERNELS_SOURCE.parent, os.W_OK)
    if is_writable and not _has_cached_kernels():
        if sys.stderr.isatty():
            print_stderr(COMPILING_MESSAGE)
        subprocess.run(_COMMAND, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def _has_cached_kernels() -> bool:
    """Guess from numba's index files, since only importing numba gives a certain answer.

    After a wrong True, the workers compile the kernels themselves, a few seconds later.
    """
    directory = Path(os.environ.get("NUMBA_CACHE_DIR") or _KERNELS_SOURCE.parent)
    source_time = _KERNELS_SOURCE.stat().st_mtime
    return any(path.stat().st_mtime >= source_time for path in directory.glob("*/kernels.*.nbi"))
