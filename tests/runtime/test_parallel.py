import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from itertools import count, islice

import pytest

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.runtime import parallel
from tests.servers import HANG_TIMEOUT

LOCK = threading.Lock()
START_METHOD_SCRIPT = """
import _thread, time
from figleaf.runtime.parallel import select_start_method
print(select_start_method())
_thread.start_new_thread(time.sleep, (60,))  # unknown to `threading`, like a native thread
print(select_start_method())
"""


def compute_square(number):
    time.sleep(0.02 if number % 7 == 0 else 0)
    return number * number


def run_command(command):
    if command == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if command == "hang":
        time.sleep(600)
    if command == "raise":
        raise FigleafError("rejected")
    if command == "unpicklable":
        raise ModerationError("code", "its class cannot be rebuilt")
    return command


def get_process_id(_):
    time.sleep(0.01)
    return os.getpid()


def fail_to_start():
    raise FigleafError("no model")


@pytest.mark.parametrize("process_count", [1, 3])
def test_results_come_in_the_order_of_the_items(process_count):
    assert list(parallel.map_in_processes(compute_square, range(40), process_count)) == [
        n * n for n in range(40)
    ]


def test_items_are_distributed_over_process_count_processes():
    process_ids = set(parallel.map_in_processes(get_process_id, range(60), 2))
    assert len(process_ids) == 2
    assert os.getpid() not in process_ids


def test_one_item_starts_one_process():
    results = parallel.map_in_processes(compute_square, [3], 8)
    assert next(results) == 9
    assert len(multiprocessing.active_children()) == 1
    results.close()


def test_read_ahead_is_bounded_and_closing_kills_the_processes():
    numbers = count()
    results = parallel.map_in_processes(compute_square, numbers, 2)
    assert list(islice(results, 3)) == [0, 1, 4]
    results.close()
    assert next(numbers) <= 3 + 2 * parallel.MAX_READ_AHEAD
    assert not multiprocessing.active_children()


def test_large_items_and_results_do_not_deadlock():
    items = [bytes([n]) * 3_000_000 for n in range(6)]
    assert list(parallel.map_in_processes(run_command, items, 2)) == items


@pytest.mark.parametrize("queue_depth", [1, 2, 32])
@pytest.mark.parametrize("process_count", [1, 2])
def test_crash_or_timeout_fails_only_its_own_item(process_count, queue_depth):
    commands = ["a", "crash", "b", "hang", "crash", "c"]
    results = parallel.map_in_processes(
        run_command,
        commands,
        process_count,
        on_crash=lambda _, cause: cause,
        timeout=0.1,
        get_extended_timeout=lambda command: 0 if command == "hang" else HANG_TIMEOUT,
        queue_depth=queue_depth,
    )
    died = f"died ({signal.strsignal(signal.SIGKILL)})"
    assert list(results) == ["a", died, "b", "was stopped after 0.1 seconds", died, "c"]


def test_crash_behind_uncollected_results_fails_only_its_own_item():
    commands = ["a"] * 100 + ["crash"] + ["b"] * 100
    results = parallel.map_in_processes(
        run_command, commands, 1, on_crash=lambda item, _: item, queue_depth=32
    )
    assert list(results) == commands


def test_slow_items_are_not_queued_deeply(monkeypatch):
    monkeypatch.setattr(parallel, "QUEUE_SECONDS", 0.001)
    numbers = count()
    results = parallel.map_in_processes(get_process_id, numbers, 1, on_crash=max, queue_depth=32)
    assert len(list(islice(results, 20))) == 20
    results.close()
    assert next(numbers) <= 20 + 4


def test_crash_without_on_crash_raises_and_names_the_item():
    with pytest.raises(FigleafError, match="process for crash died"):
        list(parallel.map_in_processes(run_command, ["a", "crash"], 2))


def test_exception_is_raised_after_the_preceding_results():
    results = parallel.map_in_processes(run_command, ["a", "raise", "b"], 2)
    assert next(results) == "a"
    with pytest.raises(FigleafError, match="rejected"):
        next(results)
    assert not multiprocessing.active_children()


def test_unpicklable_exception_is_raised_as_runtime_error():
    with pytest.raises(RuntimeError, match="cannot be rebuilt"):
        list(parallel.map_in_processes(run_command, ["unpicklable"], 2))


@pytest.mark.parametrize(
    ("initializer", "message"),
    [(fail_to_start, "no model"), (partial(os._exit, 3), "status 3.* while it was starting")],
)
def test_initializer_failure_is_raised_instead_of_calling_on_crash(initializer, message):
    with pytest.raises(FigleafError, match=message):
        list(
            parallel.map_in_processes(
                compute_square, range(5), 2, initializer, on_crash=lambda *_: None
            )
        )


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms never fork")
def test_only_a_single_threaded_process_is_forked():
    output = subprocess.check_output([sys.executable, "-c", START_METHOD_SCRIPT], text=True)
    assert output.split() == ["fork", "spawn"]


def is_lock_held(_):
    return LOCK.locked()


def test_worker_does_not_inherit_a_lock_from_a_threaded_parent():
    with LOCK:
        thread = threading.Thread(target=lambda: (LOCK.acquire(), LOCK.release()))
        thread.start()
        results = list(parallel.map_in_processes(is_lock_held, [0], 2))
    thread.join()
    assert results == [False]
