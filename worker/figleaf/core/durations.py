"""Logarithmic histograms of durations. They can be summed, and give a median within 5%."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from itertools import accumulate

# Stored counts depend on both values. A bucket's centre is within 4.4% of all its durations.
MIN_SECONDS = 0.001
BUCKET_RATIO = 1.09


def find_bucket(seconds: float) -> int:
    """Return the index of the bucket for `seconds`, which is negative if the clock was set back."""
    return round(math.log(max(seconds / MIN_SECONDS, 1), BUCKET_RATIO))


def estimate_median(counts: Mapping[int, int]) -> float | None:
    """Return the median seconds of `counts`, which are by bucket, or None if they are all 0."""
    buckets = sorted(counts)
    ranks = list(accumulate(counts[bucket] for bucket in buckets))
    if not ranks or ranks[-1] <= 0:
        return None
    middle = (buckets[bisect_right(ranks, rank // 2)] for rank in (ranks[-1] - 1, ranks[-1]))
    seconds = sum(MIN_SECONDS * BUCKET_RATIO**bucket for bucket in middle) / 2
    return float(f"{seconds:.3g}")
