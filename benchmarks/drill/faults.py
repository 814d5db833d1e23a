"""The faults. Each returns the ids of the affected uploads, once its target runs again."""

import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial

import psutil

from figleaf.broker.app import SUBMIT, count_submit_tasks, create_app
from figleaf.core.errors import UnavailableError
from figleaf.database.jobs import LEASE_SECONDS
from figleaf.settings import load_settings
from tests.servers import wait_until

OUTAGE_SECONDS = 2
FREEZE_SECONDS = 12  # longer than the timeouts of the database and broker clients
TASK_COUNT = 20
STUCK_SECONDS = 1  # a batch that stays running this long belongs to a paused process


@dataclass(frozen=True)
class Injection:
    fault: str
    affected_count: int
    recovery_seconds: float  # seconds from the end of the fault to the last of those verdicts


def list_faults(service, producer):
    faults = [
        ("Kill the worker processes", kill_worker_processes),
        ("Kill the whole workers", kill_workers),
        ("Pause a worker past its lease", pause_worker),
        ("Kill the API", partial(restart_server, service.api)),
    ]
    if redis := service.servers.get("Redis"):
        faults += [
            ("Flush Redis", partial(flush_redis, redis)),
            ("Freeze Redis", partial(freeze_server, redis)),
            ("Freeze PostgreSQL", partial(freeze_server, service.servers["PostgreSQL"])),
            ("Restart Redis with submit tasks", partial(restart_with_tasks, redis, producer)),
        ]
    return faults + [
        (f"Kill and restart {name}", partial(restart_server, server))
        for name, server in service.servers.items()
    ]


def inject_fault(named_fault, service):
    name, fault = named_fault
    affected = fault(service)
    back = time.monotonic()
    try:
        wait_until(lambda: not affected & service.get_unfinished_jobs().keys())
    except TimeoutError:
        logs = "\n".join(host.read_log()[-3000:] for host in service.hosts)
        raise AssertionError(f"{name}: no recovery. The workers' logs end in:\n{logs}") from None
    recovery = time.monotonic() - back
    wait_until(service.is_ready, ignored_errors=[UnavailableError, psutil.NoSuchProcess])
    return Injection(name, len(affected), recovery)


def kill_worker_processes(service):
    children = [child for host in service.hosts for child in host.list_worker_processes()]
    with _pause_with_jobs(service, children) as held:
        _apply_to_processes(children, psutil.Process.kill)
    return held


def kill_workers(service):
    processes = [process for host in service.hosts for process in host.list_processes()]
    with _pause_with_jobs(service, processes) as held:
        for host in service.hosts:
            host.kill()
    for host in service.hosts:
        host.start()
    return held


def pause_worker(service):
    with _pause_with_jobs(service, service.hosts[0].list_processes()) as held:
        time.sleep(LEASE_SECONDS + 3)
    return held


def flush_redis(redis, service):
    affected = _wait_for_jobs(service)
    redis.create_client().flushall()
    return affected


def restart_server(server, service):
    affected = _wait_for_jobs(service)
    server.kill()
    time.sleep(OUTAGE_SECONDS)
    server.start()
    return affected | service.get_unfinished_jobs().keys()


def freeze_server(server, service):
    affected = _wait_for_jobs(service)
    with server.freeze_processes():
        time.sleep(FREEZE_SECONDS)
    return affected | service.get_unfinished_jobs().keys()


def restart_with_tasks(redis, producer, service):
    """Restart Redis while the workers are stopped, so that the tasks exist only in Redis."""
    for host in service.hosts:
        host.stop()
    producer.send_tasks(TASK_COUNT)
    app = create_app(load_settings())
    assert (
        wait_until(lambda: count_submit_tasks(app), ignored_errors=[UnavailableError])[SUBMIT]
        == TASK_COUNT
    )
    affected = restart_server(redis, service)
    for host in service.hosts:
        host.start()
    wait_until(lambda: not count_submit_tasks(app)[SUBMIT], ignored_errors=[UnavailableError])
    return affected | service.get_unfinished_jobs().keys()


def _wait_for_jobs(service, statuses=("queued", "running")):
    """Return the ids of unfinished jobs. It polls quickly, since a job takes milliseconds."""
    return set(wait_until(lambda: service.get_unfinished_jobs(statuses), interval=0.005))


@contextmanager
def _pause_with_jobs(service, processes):
    """Suspend `processes` while they hold leases, and yield the ids of those jobs."""

    def try_pause():
        _wait_for_jobs(service, ["running"])
        _apply_to_processes(processes, psutil.Process.suspend)
        before = service.get_unfinished_jobs(["running"])
        time.sleep(STUCK_SECONDS if before else 0)
        held = {
            image_file for image_file, _ in before.items() & service.get_unfinished_jobs().items()
        }
        if not held:
            _apply_to_processes(processes, psutil.Process.resume)
        return held

    try:
        yield wait_until(try_pause, interval=0)
    finally:
        _apply_to_processes(processes, psutil.Process.resume)


def _apply_to_processes(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)
