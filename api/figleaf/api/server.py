"""Runs the application under uvicorn in this process, and prints the start-up message."""

import gc
import resource
import socket
import textwrap
from collections.abc import Callable
from ipaddress import ip_address

import uvicorn
from prometheus_client import disable_created_metrics
from starlette.types import ASGIApp

from figleaf.api.app import open_app
from figleaf.api.protocol import KEEP_ALIVE_SECONDS, BoundedHttpProtocol
from figleaf.client.address import register_address
from figleaf.database import keys
from figleaf.database.connection import Database
from figleaf.registry import catalog
from figleaf.settings import Settings

SHUTDOWN_TIMEOUT_SECONDS = 3  # for uploads in progress, after a stop signal
OPEN_FILE_LIMIT = 8192  # connections and temporary files together exceed the usual 1,024


def run_server(
    settings: Settings,
    database: Database,
    listener: socket.socket,
    wait_for_workers: Callable[[], None] = lambda: None,
) -> None:
    """Serve on `listener` until SIGINT or SIGTERM, which uvicorn then raises again.

    The application is built before `wait_for_workers`, so that the two overlap.
    """
    disable_created_metrics()  # type: ignore[no-untyped-call]
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit < OPEN_FILE_LIMIT:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(OPEN_FILE_LIMIT, hard_limit), hard_limit))
    url = _get_local_url(listener)
    with open_app(settings, database) as app, register_address(settings, url):
        wait_for_workers()
        print(build_startup_message(settings, database, url, listener.getsockname()[0]), flush=True)
        gc.freeze()  # otherwise each full collection traverses every imported object, mid-request
        _Server(create_config(app), app.state.context.verdict_poller.close).run([listener])


def create_config(app: ASGIApp) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        http=BoundedHttpProtocol,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,  # paths and queries identify images
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_SECONDS,
    )


def _get_local_url(listener: socket.socket) -> str:
    """Return the URL at which clients on this host reach `listener`."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Server(uvicorn.Server):
    """Calls `on_shutdown` first, so that long polls respond before their connections close."""

    def __init__(self, config: uvicorn.Config, on_shutdown: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_shutdown = on_shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        await super().shutdown(sockets)


def build_startup_message(settings: Settings, database: Database, url: str, host: str) -> str:
    """Return the start-up message, creating the first API key if there has never been one.

    The message goes to standard output and not to the log, because it may contain that key.
    """
    active_models = catalog.list_active(settings, database)
    warnings = [textwrap.fill(warning, 100) for warning in catalog.list_warnings(active_models)]
    other_addresses = ", and on every other address" if ip_address(host).is_unspecified else ""
    # Last, so that nothing can fail between creating the key and printing it.
    first_key = None if settings.api_key else keys.create_first_key(database)
    lines = [f"Figleaf is listening on {url}{other_addresses}. Ctrl-C stops it.", ""]
    if first_key:
        lines += ["Your key, shown this once:", f"  export FIGLEAF_API_KEY={first_key}"]
    elif not settings.api_key:
        lines += [
            "Use the key that you have, or make one:",
            "  export FIGLEAF_API_KEY=$(figleaf keys create NAME --scope admin)",
        ]
    lines += [
        "Send an image, in either way:",
        '  curl -H "Authorization: Bearer $FIGLEAF_API_KEY" -F file=@photo.jpg '
        f'"{url}/v1/images?wait=30"',
        "  figleaf submit photo.jpg --wait",
        f"Review images at {url}/review, and read the API at {url}/docs",
    ]
    return "\n".join([*lines, "", *warnings] if warnings else lines)
