"""`figleaf serve`, `api` and `worker`: the long-running processes."""

import logging
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import load_settings
from figleaf.detectors.compiler_process import compile_in_background

if TYPE_CHECKING:
    from figleaf.database.connection import Database
    from figleaf.settings import Settings
    from figleaf.tasks.supervisor import Supervisor

app = typer.Typer()

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
Workers = Annotated[
    int | None, typer.Option(min=1, help="Images moderated in parallel.", show_default="all cores")
]


@app.command("serve")
def run_service(host: Host = "127.0.0.1", port: Port = 8000, workers: Workers = None) -> None:
    """Run the whole service on this host."""
    from figleaf.api.listener import open_listener
    from figleaf.runtime.parallel import count_cpus, pause_gc

    print("Starting Figleaf.", flush=True)
    with (
        compile_in_background(),
        _open_service() as (settings, database),
        open_listener(host, port) as listener,
        _create_supervisor(settings, database, workers or count_cpus()) as supervisor,
    ):
        with pause_gc():
            from figleaf.api import server  # while the workers start
        server.run_server(settings, database, listener, supervisor.wait_until_started)


@app.command("api")
def run_api(host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Run the HTTP API alone."""
    from figleaf.api import server
    from figleaf.api.listener import open_listener

    with _open_service() as (settings, database), open_listener(host, port) as listener:
        server.run_server(settings, database, listener)


@app.command("worker")
def run_workers(workers: Workers = None) -> None:
    """Run the workers and the sweeper alone."""
    from figleaf.runtime.parallel import count_cpus

    worker_count = workers or count_cpus()
    with (
        compile_in_background(),
        _open_service() as (settings, database),
        _create_supervisor(settings, database, worker_count),
    ):
        print(f"Figleaf is starting {worker_count} worker(s). Ctrl-C stops them.", flush=True)
        while True:
            time.sleep(0.2)  # `signal.pause` would miss a signal delivered to another thread


def _create_supervisor(settings: Settings, database: Database, worker_count: int) -> Supervisor:
    from figleaf.runtime.parallel import pause_gc

    with pause_gc():
        from figleaf.tasks.supervisor import Supervisor
    return Supervisor(settings, database, worker_count)


@contextmanager
def _open_service() -> Iterator[tuple[Settings, Database]]:
    """Yield the settings and the database. SIGINT or SIGTERM ends the block, with status 0."""
    from figleaf.runtime import logs
    from figleaf.runtime.parallel import pause_gc

    with pause_gc():
        from figleaf.database import schema
        from figleaf.settings import list_misspelt_variables
    logs.configure_logging()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    settings = load_settings()
    for warning in list_misspelt_variables():
        logging.getLogger(__name__).warning("%s", warning)
    with (
        suppress(KeyboardInterrupt),
        closing(schema.open_database(settings)) as database,
        schema.watch_schema(database),
    ):
        yield settings, database
