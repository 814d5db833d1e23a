from collections import Counter
from statistics import median

import pytest
from hypothesis import given
from hypothesis import strategies as st

from figleaf.core.durations import MIN_SECONDS, estimate_median, find_bucket


@given(st.lists(st.floats(MIN_SECONDS, 1e9), min_size=1))
def test_the_median_is_within_five_percent(durations):
    counts = Counter(map(find_bucket, durations))
    assert estimate_median(counts) == pytest.approx(median(durations), rel=0.05)


def test_emptied_buckets_and_negative_durations():
    assert estimate_median({3: 0}) is None
    assert estimate_median({find_bucket(-5): 1, 7: 0}) == MIN_SECONDS
