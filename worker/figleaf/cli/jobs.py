"""`figleaf jobs`: the state of the queue, and retries."""

import socket
from typing import Annotated

import typer

from figleaf.cli.common import connect_database, load_settings
from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.runtime.terminal import escape_text, print_stderr

app = typer.Typer(help="Inspect the queue, and retry errors that the file did not cause.")


@app.command("status")
def show_status(
    check: Annotated[
        bool, typer.Option("--check", help="Fail unless a worker on this host takes jobs.")
    ] = False,
) -> None:
    """Show the backlog of each lane and of Redis, and the live workers."""
    from figleaf.database import backlog, workers
    from figleaf.database.tables import LANES

    with connect_database().read() as connection:
        for lane in LANES:
            lane_backlog = backlog.get_backlog(connection, lane)
            age = f", the oldest for {lane_backlog.age_seconds:.0f} s" if lane_backlog.size else ""
            print(f"{lane}: {lane_backlog.size} waiting{age}")
        problems = workers.get_live_workers(connection)
    _print_submit_tasks()
    for name, problem in problems.items():
        print(f"worker {name}: {escape_text(problem or 'ready')}")
    if not problems:
        print("No worker is running.")
    host_part = f"@{socket.gethostname()}/"
    if check and not any(host_part in name and not problem for name, problem in problems.items()):
        raise FigleafError("no worker on this host takes jobs")


def _print_submit_tasks() -> None:
    """Print the number of submit tasks in each Redis queue, if Redis is the broker."""
    settings = load_settings()
    if settings.broker_url is None:
        return
    from figleaf.broker.app import count_submit_tasks, create_app

    try:
        for queue, task_count in count_submit_tasks(create_app(settings)).items():
            print(f"{queue}: {task_count} waiting in Redis")
    except UnavailableError as error:  # `--check` still passes, because the workers poll
        print(f"submit tasks: unknown, {escape_text(str(error))}")


@app.command("list")
def list_errors() -> None:
    """List the errors whose upload is kept for a retry: id, time, code and detail."""
    from figleaf.database import records

    error_count = 0
    with connect_database().read() as connection:
        for record in records.iter_retriable(connection):
            reason = record.reasons[0]
            timestamp = record.updated_at.isoformat(timespec="seconds")
            print(record.id, timestamp, reason.code, escape_text(reason.detail), sep="\t")
            error_count += 1
    print_stderr(f"{error_count} to retry.")


@app.command("retry")
def retry_errors(
    ids: Annotated[list[str] | None, typer.Argument(help="Ids from `jobs list`.")] = None,
    retry_all: Annotated[bool, typer.Option("--all", help="Retry every such error.")] = False,
) -> None:
    """Requeue images whose error is retryable."""
    from figleaf.database import jobs

    if bool(ids) == retry_all:
        raise FigleafError("give either ids or --all")
    with connect_database().write() as connection:
        queued_ids = jobs.retry_jobs(connection, ids or None)
    print(f"Queued {len(queued_ids)} again.")
    if unknown_ids := set(ids or ()).difference(queued_ids):
        raise FigleafError(f"no upload is kept for a retry of {', '.join(sorted(unknown_ids))}")
