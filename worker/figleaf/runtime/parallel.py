"""An ordered, streaming map over processes, in which a crash or a hang fails only its own item.

`concurrent.futures` cannot tell which item killed a process, and can kill only all processes at
once. Pebble can do both, but replaces a process from a thread, so it is safe only with a start
method that repeats the imports. With "spawn", `figleaf scan` took 0.26 s more CPU time for one
image (1.38 s against 1.12 s), and 8% more for 1,000 web photos.
"""

import gc
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from figleaf.core.errors import FigleafError

MAX_READ_AHEAD = 64  # items per process past the oldest unfinished one; bounds the memory
POLL_SECONDS = 0.5  # between checks for a timeout
QUEUE_SECONDS = 0.4  # of work that a process may be sent; more would unbalance the processes
# The parent sleeps for this fraction of the time that the busy processes' queues take, not counting
# the items in reserve. The estimate gives this weight to the latest item's time.
SLEEP_FRACTION, RESERVE_ITEM_COUNT, LATEST_WEIGHT = 1 / 3, 2, 1 / 4

type Initializer = Callable[[], object] | None


@contextmanager
def pause_gc() -> Iterator[None]:
    """Disable garbage collection in the block, then freeze the objects that exist.

    Imports create many objects and no garbage, so scanning them, now or at exit, wastes time.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def count_cpus() -> int:
    """Return the number of CPUs that this process may use, within a container's quota."""
    cpu_count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cpu_count = min(cpu_count, math.ceil(int(quota) / int(period)))
    return cpu_count


def map_in_processes[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    process_count: int | None = None,
    initializer: Initializer = None,
    *,
    on_crash: Callable[[Item, str], Result] | None = None,
    timeout: float = math.inf,
    get_extended_timeout: Callable[[Item], float] = lambda _: 0,
    queue_depth: int = 1,
) -> Generator[Result]:
    """Yield `function(item)` for each of `items`, in order, using up to `process_count` processes.

    `process_count` defaults to the CPU count. `initializer` runs first in each process; it and
    `function` must be picklable. An exception is raised after the results that precede it.
    If a process dies, or spends over `timeout` seconds on one item, that item's result is
    `on_crash(item, cause)`; without `on_crash`, `FigleafError` is raised. With one process and no
    `on_crash`, everything runs in the calling process. Closing the generator kills all processes.

    While items are quick, each process is sent up to `queue_depth` of them, and their results are
    collected in batches. Above 1, that many items must fit in a pipe's buffer.
    """
    process_count = process_count or count_cpus()
    if process_count == 1 and on_crash is None:
        if initializer:
            initializer()
        yield from map(function, items)
        return

    source = map(_Task, items)
    tasks: deque[_Task] = deque()  # in the order of `items`, until yielded
    unassigned: deque[_Task] = deque()  # new, or queued behind an item that crashed
    workers: list[_Worker] = []
    try:
        while True:
            while len(tasks) < MAX_READ_AHEAD * process_count or unassigned:
                worker = min(workers, key=lambda each: len(each.tasks), default=None)
                should_start = len(workers) < process_count and (worker is None or worker.tasks)
                if worker and not should_start and worker.is_full(queue_depth):
                    break
                if not unassigned:
                    unassigned.extend(islice(source, 1))
                    tasks.extend(unassigned)
                if not unassigned:
                    break
                if worker is None or should_start:
                    workers.append(worker := _Worker(function, initializer))
                worker.submit(unassigned.popleft())
            if not tasks:
                return
            if not tasks[0].is_done:
                for worker in _poll_workers(workers, timeout, get_extended_timeout):
                    workers.remove(worker)
                    unassigned += worker.tasks
            elif (task := tasks.popleft()).error:
                raise task.error
            elif not task.crash_cause:
                yield task.result
            elif on_crash:
                yield on_crash(task.item, task.crash_cause)
            else:
                raise FigleafError(f"the process for {task.item!s:.300} {task.crash_cause}")
    finally:
        for worker in workers:  # all first, so that they exit concurrently
            worker.process.kill()
        for worker in workers:
            worker.close()


@dataclass
class _Task:
    """One item and its outcome: a result, an error, or the cause of its process's death."""

    item: Any
    is_done: bool = False
    result: Any = None
    error: Exception | None = None
    crash_cause: str = ""
    elapsed_seconds: float = 0.0
    timeout: float | None = None  # set once the common timeout has passed


class _Worker:
    """A process that runs its tasks in order, so that a crash identifies its item."""

    def __init__(self, function: Callable[[Any], Any], initializer: Initializer) -> None:
        self.tasks: deque[_Task] = deque()  # sent once `initializer` has returned
        self.is_ready = False
        self.item_seconds = QUEUE_SECONDS  # a moving average
        self.pipe, child_pipe = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context(select_start_method())
        arguments = child_pipe, function, initializer
        self.process = context.Process(target=_run_worker, args=arguments, daemon=True)
        with child_pipe:
            self.process.start()

    def is_full(self, queue_depth: int) -> bool:
        count = len(self.tasks)
        return count >= queue_depth or (count > 1 and count * self.item_seconds > QUEUE_SECONDS)

    def submit(self, task: _Task) -> None:
        self.tasks.append(task)
        if self.is_ready:
            self._send_item(task)

    def _send_item(self, task: _Task) -> None:
        with suppress(ConnectionError):  # the process died, which `receive` detects
            self.pipe.send(task.item)

    def receive(self) -> str | None:
        """Handle one message. If the process has died instead, return the cause."""
        try:
            result, error, seconds = self.pipe.recv()
        except EOFError, OSError:
            self.close()
            code = self.process.exitcode
            return f"died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})"
        if self.is_ready:
            task = self.tasks.popleft()
            task.result, task.error, task.is_done = result, error, True
            self.item_seconds += LATEST_WEIGHT * (seconds - self.item_seconds)
        elif error:
            raise error
        else:
            self.is_ready = True
            for task in self.tasks:
                self._send_item(task)
        return None

    def close(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def select_start_method() -> str:
    """Return "fork" if this process runs on Linux and has one thread, else "spawn".

    A fork takes a millisecond and inherits the imports, but also the locks that other threads hold.
    """
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(1)  # stops its thread pool
    # Unlike `threading`, /proc also lists the threads of native libraries.
    can_fork = sys.platform == "linux" and len(list(Path("/proc/self/task").glob("*"))) == 1
    return "fork" if can_fork else "spawn"


def _poll_workers(
    workers: list[_Worker], timeout: float, get_extended_timeout: Callable[[Any], float]
) -> list[_Worker]:
    """Wait for a message from any of `workers`. Return those that died or timed out.

    An item that exceeds `timeout` may continue until its `get_extended_timeout`.
    """
    start = time.monotonic()
    # Waking for each result, with cold caches, would cost a tenth of a small photo's time.
    backlog_seconds = min(
        max(len(x.tasks) - RESERVE_ITEM_COUNT, 0) * x.item_seconds for x in workers
    )
    time.sleep(SLEEP_FRACTION * min(backlog_seconds, QUEUE_SECONDS))
    readable = wait([worker.pipe for worker in workers], POLL_SECONDS)
    waited = min(time.monotonic() - start, POLL_SECONDS)  # excludes suspension by Ctrl-Z
    dead = []
    for worker in workers:
        cause = None
        if worker.pipe in readable:
            while not (cause := worker.receive()) and worker.pipe.poll():
                pass
        elif worker.is_ready and worker.tasks:
            task = worker.tasks[0]
            task.elapsed_seconds += waited
            if task.elapsed_seconds > timeout and task.timeout is None:
                task.timeout = max(timeout, get_extended_timeout(task.item))
            if task.timeout is not None and task.elapsed_seconds > task.timeout:
                worker.close()
                cause = f"was stopped after {task.timeout:g} seconds"
        if cause and not worker.is_ready:
            raise FigleafError(f"a process {cause} while it was starting")
        if cause:
            dead.append(worker)
        if cause and worker.tasks:
            task = worker.tasks.popleft()
            task.crash_cause, task.is_done = cause, True
    return dead


def _run_worker(pipe: Connection, function: Callable[[Any], Any], initializer: Initializer) -> None:
    """Send the outcome of `initializer`, then of `function` for each item read from `pipe`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and kills its workers
    threading.Thread(target=_watch_parent, daemon=True).start()
    # The parallelism is across items. Libraries that are not loaded yet read these variables.
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ[name] = "1"
    if cv2 := sys.modules.get("cv2"):
        cv2.setNumThreads(1)
    if "numpy" in sys.modules:
        from threadpoolctl import threadpool_limits

        threadpool_limits(1)
    with suppress(EOFError, ConnectionError):
        pipe.send((None, _call_safely(initializer)[1] if initializer else None, 0))
        while True:
            item, start = pipe.recv(), time.monotonic()
            pipe.send((*_call_safely(function, item), time.monotonic() - start))


def _call_safely(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Exception | None]:
    """Return `(result, None)`, or `(None, error)` with an error that can be pickled."""
    try:
        return function(*arguments), None
    except Exception as error:
        try:
            copy = pickle.loads(pickle.dumps(error))
        except Exception:
            copy = RuntimeError(repr(error))
        if not isinstance(error, FigleafError):  # whose notes are shown to the user
            copy.add_note(traceback.format_exc())
        return None, copy


def _watch_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
