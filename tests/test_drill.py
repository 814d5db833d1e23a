"""The short form of `python -m benchmarks DATA drill`."""

from pathlib import Path

import pytest
from skimage.data import data_dir

from benchmarks.drill import run_drill
from benchmarks.drill.cluster import SET_UPS


@pytest.mark.timeout(900)
@pytest.mark.parametrize("set_up", SET_UPS)
def test_through_every_fault_each_upload_gets_the_verdict_of_a_run_without_faults(set_up):
    sources = [Path(data_dir, name).read_bytes() for name in ("rocket.jpg", "text.png")]
    report = run_drill(set_up, sources, uploads=200, rounds=1, rate=4)
    assert report.violations == []
    assert report.outcomes.keys() == {"allow", "review", "error"}
    assert all(injection.affected_count for injection in report.injections)
