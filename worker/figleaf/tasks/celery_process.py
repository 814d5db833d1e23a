"""Runs a Celery worker in a subprocess that exits when its supervisor does.

Celery forks to replace a child, so its process must hold no database connection and no lock.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress

import psutil
from celery import Celery, signals
from celery.exceptions import SecurityWarning

from figleaf.runtime import logs

GRACE_SECONDS = 8  # between SIGTERM and SIGKILL; Docker allows 10
REAP_SECONDS = 5  # for Celery to replace a child that has exited

log = logging.getLogger(__name__)


class CeleryProcess:
    """The supervisor's handle on a Celery worker that runs as `python -m module *arguments`."""

    def __init__(self, module: str, *arguments: str) -> None:
        # -P: modules in the current directory must not shadow Figleaf's.
        self._command = [sys.executable, "-P", "-m", module, *arguments]
        self._process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        self._zombies: set[psutil.Process] = set()  # at the last check
        self._check_at = time.monotonic() + REAP_SECONDS
        self._kill_deadline: float | None = None
        return subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,  # Celery's status output; the log is on standard error
            start_new_session=True,  # only the supervisor receives Ctrl-C
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )

    def keep_alive(self) -> None:
        """Restart Celery if it has exited, or has not replaced a dead child in `REAP_SECONDS`."""
        if (status := self._process.poll()) is not None:
            log.error("Celery exited with status %d; restarting it", status)
        elif not self._has_unreaped_child():
            return
        else:
            # Celery maintains its pool in an event loop that stops while the broker is down.
            log.error("Celery has not replaced a dead child in %d s; restarting it", REAP_SECONDS)
        self.close()
        self._process = self._start()

    def _has_unreaped_child(self) -> bool:
        """Return whether a child was a zombie at two checks, which are `REAP_SECONDS` apart."""
        if time.monotonic() < self._check_at:  # listing the children reads every process's status
            return False
        self._check_at = time.monotonic() + REAP_SECONDS
        previous, self._zombies = self._zombies, set()
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._process.pid).children()
            self._zombies = {child for child in children if child.status() == psutil.STATUS_ZOMBIE}
        return bool(previous & self._zombies)

    def request_stop(self) -> None:
        """Send SIGTERM once, which starts the grace period."""
        if self._kill_deadline is None:
            self._kill_deadline = time.monotonic() + GRACE_SECONDS
            self._process.terminate()

    def close(self) -> None:
        """Stop Celery, and kill its process group once it exits or the grace period ends."""
        self.request_stop()
        assert self._kill_deadline is not None
        with self._process as process:
            with suppress(subprocess.TimeoutExpired):
                process.wait(self._kill_deadline - time.monotonic())
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run_celery(app: Celery, *options: str) -> None:
    """Run a Celery worker for `app` in this process, with the command-line `options`."""
    threading.Thread(target=_kill_on_supervisor_exit, daemon=True).start()
    # Celery warns about running as root because of pickle, which `app` does not accept.
    warnings.simplefilter("ignore", SecurityWarning)
    signals.setup_logging.connect(lambda **_: logs.configure_logging(), weak=False)
    disabled_features = "--without-mingle", "--without-gossip", "--without-heartbeat"
    app.start(["--quiet", "worker", *disabled_features, *options])


def _kill_on_supervisor_exit() -> None:
    os.read(0, 1)  # returns when the supervisor's end of the pipe closes, however it died
    os.killpg(0, signal.SIGKILL)
