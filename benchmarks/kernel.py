"""The TFOM kernel beside `cv2.calcBackProject`, a bare table look-up that is its floor."""

import time
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.harness import limit_cores, print_table, read_photos
from figleaf.detectors.models import BUNDLED
from figleaf.detectors.skin.model import MAX_DEPTH, SkinModel
from figleaf.detectors.skin.tfom import BINS
from figleaf.media.stream import decode_first_view

ROUNDS = 15
FLOOR = "`cv2.calcBackProject`"


def run_benchmark(data):
    cv2.setNumThreads(1)
    threadpool_limits(1)
    model = SkinModel.load(BUNDLED / "skin")
    image_files = [decode_first_view(file) for file in read_photos(data, "everyday")]
    # Unwrapped, or OpenCV would take the table for a flat one with 32 channels.
    histogram = cv2.Mat(model.colours.reshape(BINS, BINS, BINS), wrap_channels=False)
    steps = {
        FLOOR: lambda pixels: cv2.calcBackProject([pixels], [0, 1, 2], histogram, [0, 256] * 3, 1),
        **{
            f"TFOM, calibrated, depth {depth}": replace(model, depth=depth).compute_log_odds
            for depth in range(MAX_DEPTH + 1)
        },
        f"The whole map: depth {model.depth} and the coarse scale": model.compute_map,
    }
    timers = {name: partial(measure_nanoseconds, step, image_files) for name, step in steps.items()}
    with limit_cores(1):  # in turns, so that noise affects all contenders equally
        rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS)]
    ns = {name: np.median([each[name] for each in rounds]) for name in steps}
    rows = [(name, f"{each:.1f}", f"{each / ns[FLOOR]:.2f}×") for name, each in ns.items()]
    print_table(
        "The skin map of photos/everyday, one core", ("Step", "ns a pixel", "Times floor"), rows
    )


def measure_nanoseconds(step, image_files):
    start = time.thread_time_ns()
    for pixels in image_files:
        step(pixels)
    return (time.thread_time_ns() - start) / sum(pixels.size // 3 for pixels in image_files)
