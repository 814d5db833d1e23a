import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from figleaf.media import memory_limiter
from tests.servers import HANG_TIMEOUT

GIB = 2**30


@pytest.fixture(autouse=True)
def small_cgroup(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(memory_limiter, "CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text(str(GIB))
    (tmp_path / "memory.current").write_text("1000")
    (tmp_path / "memory.stat").write_text("anon 600\ninactive_file 400\n")


def test_available_memory_respects_the_cgroup_limit_and_excludes_cache():
    assert memory_limiter.get_available_memory() == GIB - 600


def test_a_decode_that_does_not_fit_beside_another_waits_for_it(monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(memory_limiter.time, "sleep", lambda _: waiting.set())

    def acquire_half():
        with memory_limiter.acquire_memory(GIB // 2):
            return True

    with ThreadPoolExecutor() as pool, ExitStack() as first:
        # The only reservation may have any size.
        first.enter_context(memory_limiter.acquire_memory(2 * GIB))
        second = pool.submit(acquire_half)
        assert waiting.wait(HANG_TIMEOUT) and not second.done()
        first.close()
        assert second.result(HANG_TIMEOUT)


def test_reservation_of_a_dead_process_does_not_block(tmp_path):
    with memory_limiter.acquire_memory(GIB // 2):
        (reservation,) = tmp_path.glob("*/*.claim")
    reservation.touch()
    with memory_limiter.acquire_memory(GIB):
        assert not reservation.exists()
