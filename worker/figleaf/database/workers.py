"""Heartbeats of worker processes, and the reason why any of them claims no jobs."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, select

from figleaf.database.clock import NOW, from_now
from figleaf.database.connection import build_upsert
from figleaf.database.tables import LEASE_SECONDS, workers

# A heartbeat in the future dates from before the clock was set back.
_IS_LIVE = workers.c.seen_at.between(from_now(-LEASE_SECONDS), from_now(LEASE_SECONDS))
_LIVE_WORKERS = select(workers.c.name, workers.c.problem).where(_IS_LIVE).order_by(workers.c.name)
_DELETE_STALE = delete(workers).where(~_IS_LIVE)


@dataclass(frozen=True)
class WorkerSummary:
    ready_count: int
    problems: tuple[str, ...]  # one for each process that claims no jobs


def record_heartbeat(connection: Connection, name: str, problem: str | None) -> None:
    """Mark the process `name` as live. `problem` is why it claims no jobs, or None."""
    values = {"problem": problem, "seen_at": NOW}
    statement = build_upsert(connection, workers).values(name=name, **values)
    connection.execute(statement.on_conflict_do_update(index_elements=["name"], set_=values))


def get_live_workers(connection: Connection) -> dict[str, str | None]:
    """Return each live process's problem by its name, which is `supervisor@host/process`."""
    return dict(connection.execute(_LIVE_WORKERS).all())


def summarize_workers(connection: Connection, prefix: str = "") -> WorkerSummary:
    """Summarize the live processes whose name starts with `prefix`."""
    live_workers = get_live_workers(connection)
    problems = [problem for name, problem in live_workers.items() if name.startswith(prefix)]
    return WorkerSummary(problems.count(None), tuple(filter(None, problems)))


def delete_workers(connection: Connection, prefix: str) -> None:
    connection.execute(delete(workers).where(workers.c.name.startswith(prefix)))


def delete_stale_workers(connection: Connection) -> None:
    connection.execute(_DELETE_STALE)
