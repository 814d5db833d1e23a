from types import SimpleNamespace

import pytest

from figleaf.tasks import batch
from figleaf.tasks.batch import MAX_BATCH_SIZE, BatchSizer


@pytest.fixture
def run_batch(monkeypatch):
    """A function that simulates one batch on a fake clock, and returns the processed job count."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(batch, "time", clock)

    def simulate_batch(sizer, lane, seconds_per_job):
        sizer.start_batch(lane)
        processed_count = 0
        while processed_count < sizer.sizes[lane] and not sizer.should_commit():
            clock.now += seconds_per_job
            processed_count += 1
        sizer.finish_batch(processed_count)
        return processed_count

    return simulate_batch


def test_batch_size_doubles_up_to_the_target_duration(run_batch):
    sizer = BatchSizer(lambda: None)
    assert [run_batch(sizer, "live", 0.009) for _ in range(7)] == [1, 2, 4, 8, 16, 22, 22]
    assert [run_batch(sizer, "backfill", 0.009) for _ in range(9)][-3:] == [64, 88, 88]


def test_slow_images_end_a_batch_early_and_shrink_the_next(run_batch):
    sizer = BatchSizer(lambda: None)
    sizer.sizes["live"] = 100
    assert (run_batch(sizer, "live", 0.3), sizer.sizes["live"]) == (1, 1)


def test_batch_size_is_per_lane(run_batch):
    sizer = BatchSizer(lambda: "live")
    for _ in range(12):
        run_batch(sizer, "backfill", 0.0001)
    assert sizer.size == MAX_BATCH_SIZE
    assert sizer.select_next_lane() and sizer.size == 1
