"""Runs native code under a CPU time limit. Only a separate process can be stopped mid-call.

That process is kept for later calls, since forking a worker takes longer than decoding a web photo.
It exits when its standard input closes, and so with its parent.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

import numpy as np

from figleaf.runtime.heap import retain_freed_buffers

WALL_CLOCK_FACTOR = 50  # ends a child that blocks, and so uses no CPU time

_children: dict[int, subprocess.Popen[bytes]] = {}  # by the parent's id, which a fork changes
_lock = threading.Lock()


class CpuLimitError(Exception):
    """The function used more CPU time than its limit."""


def call_with_limit[Result](function: Callable[[], Result], seconds: float) -> Result:
    """Return the result of the picklable `function`, which may use `seconds` of CPU time.

    Raises `CpuLimitError`, `MemoryError`, or `RuntimeError` for any other failure.
    """
    with _lock:
        child = _ensure_child()
        try:
            _send_message((function, seconds), cast(IO[bytes], child.stdin))
            result = _receive_message(child.stdout)
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            raise _build_exit_error(child.wait()) from None
        except BaseException:  # its reply would otherwise answer the next call
            stop_child()
            raise
    if isinstance(result, Exception):
        raise result
    return cast(Result, result)


@atexit.register
def stop_child() -> None:
    """End the child of this process, if it has one."""
    if child := _children.pop(os.getpid(), None):
        with suppress(BrokenPipeError), child:
            child.kill()


def _ensure_child() -> subprocess.Popen[bytes]:
    """Return the child of this process, which is started if it is not running."""
    if (child := _children.get(os.getpid())) is None or child.poll() is not None:
        stop_child()
        child = _children[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # the parent handles Ctrl-C
        )
    return child


def _build_exit_error(exit_code: int) -> Exception:
    if exit_code in (-signal.SIGPROF, -signal.SIGALRM):
        return CpuLimitError()
    if exit_code == -signal.SIGKILL:  # the kernel's out-of-memory killer
        return MemoryError()
    return RuntimeError(f"the decoder exited with code {exit_code}")


def _send_message(message: object, pipe: IO[bytes]) -> None:
    """Write `message` to `pipe`, followed by the memory of its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    header = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=buffers.append)
    pickle.dump((header, [len(each.raw()) for each in buffers]), pipe)
    pipe.writelines(each.raw() for each in buffers)
    pipe.flush()


def _receive_message(pipe: Any) -> Any:
    header, sizes = pickle.load(pipe)
    buffers = [np.empty(size, np.uint8) for size in sizes]  # NumPy's huge pages take fewer faults
    if any(pipe.readinto(each) < len(each) for each in buffers):
        raise EOFError
    return pickle.loads(header, buffers=buffers)


def _run_call(function: Callable[[], object], seconds: float) -> object:
    """Return the result of `function`, or its exception. After `seconds`, a signal kills it."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    signal.setitimer(signal.ITIMER_REAL, WALL_CLOCK_FACTOR * seconds)
    try:
        return function()
    except Exception as error:  # a library's own class may not survive pickling
        return MemoryError() if isinstance(error, MemoryError) else RuntimeError(str(error))
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)


def _serve_calls() -> None:
    for number in (signal.SIGPROF, signal.SIGALRM, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    retain_freed_buffers()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints is read as a reply
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            _send_message(_run_call(*_receive_message(sys.stdin.buffer)), replies)


if __name__ == "__main__":
    _serve_calls()
