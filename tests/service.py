"""The `figleaf` command as a real process."""

import os
import signal
import sys
from pathlib import Path

import httpx

from tests.servers import HANG_TIMEOUT, Server

FIGLEAF = Path(sys.executable).with_name("figleaf")
KEY = "a-key-for-tests-0123456789abcdef"


class Worker(Server):
    """Runs `figleaf worker` with the current environment, plus `variables`."""

    starting_errors = (httpx.TransportError,)
    stop_signal = signal.SIGTERM

    def __init__(self, *, workers=1, program=FIGLEAF, **variables):
        super().__init__()
        self.workers = workers
        self.program = program
        self.environment = os.environ | {"FIGLEAF_API_KEY": KEY} | variables

    def build_command(self):
        return [self.program, "worker", "--workers", str(self.workers)]

    def is_ready(self):
        return "Figleaf is" in self.read_log()

    def list_worker_processes(self):
        """Return the Celery pool processes that moderate."""
        return [each for each in self.list_processes()[1:] if each.ppid() != self.process.pid]


class Api(Worker):
    def __init__(self, **options):
        super().__init__(**options)
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=2 * HANG_TIMEOUT
        )

    def build_command(self):
        return [self.program, "api", "--port", str(self.port)]

    def is_ready(self):
        return self.client.get("/healthz").is_success


class Serve(Api):
    def build_command(self):
        return [self.program, "serve", "--port", str(self.port), "--workers", str(self.workers)]
