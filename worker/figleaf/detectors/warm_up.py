"""Compiles the numba kernels before the first image needs them. It also runs as a program."""

import fcntl
import logging
from operator import call
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.core.views import WHOLE
from figleaf.detectors.base import Detector, Stopwatch, ViewContext
from figleaf.detectors.compiler_process import COMPILING_MESSAGE
from figleaf.detectors.models import ModelSet
from figleaf.detectors.pdq import compute_fingerprint
from figleaf.detectors.skin.colour import find_abstention
from figleaf.detectors.skin.detector import SkinDetector
from figleaf.media import kernels
from figleaf.media.stream import ViewStream, decode_first_view
from figleaf.media.views import View
from figleaf.runtime.logs import configure_logging
from figleaf.runtime.parallel import count_cpus, map_in_processes, pause_gc

log = logging.getLogger(__package__)


def create_warm_up_image() -> bytes:
    """Return a JPEG of noise with a skin-coloured patch, which makes every kernel run."""
    noise = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8)
    noise[2:10, 3:13] = noise[2:10, 3:13] // 32 + np.array((205, 150, 125), np.uint8)
    jpeg: bytes = simplejpeg.encode_jpeg(cv2.resize(noise, (64, 48)))
    return jpeg


def compile_kernels() -> None:
    """Fill numba's cache unless it is complete, or wait for the process that is filling it.

    Two processes share the work, since numba's compiler uses only one core.
    """
    kernels.disable_blas()
    # The marker outlasts an interrupted compilation, after which the cache is no longer cold.
    marker = kernels.get_cache_directory() / "compiling"
    with Path(__file__).open("rb") as file, pause_gc():  # forked processes inherit the pause
        if kernels.is_cache_cold():  # this initializes numba, so it precedes the wait for the lock
            marker.touch()
        fcntl.flock(file, fcntl.LOCK_EX)
        if marker.exists():
            log.info(COMPILING_MESSAGE)
            stages = [_run_view_kernels, _run_skin_kernels]
            list(map_in_processes(call, stages, min(count_cpus(), len(stages))))
            marker.unlink()


def _run_view_kernels() -> None:
    jpeg = create_warm_up_image()
    pixels = simplejpeg.decode_jpeg(jpeg)
    # A part of the skin stack, which takes longer. Its process then finds it in the cache.
    find_abstention(pixels, pixels)
    compute_fingerprint(ViewStream(jpeg, DEFAULT_LIMITS, Detector.min_side))
    # Only a larger file is read by `jpeg_baseline.py`.
    decode_first_view(simplejpeg.encode_jpeg(cv2.resize(pixels, (512, 384)), quality=100))


def _run_skin_kernels() -> None:
    pixels = simplejpeg.decode_jpeg(create_warm_up_image())
    detector = SkinDetector(ModelSet.load_bundled())
    detector.detect(ViewContext(View(WHOLE, pixels, pixels), [detector], Stopwatch()))


if __name__ == "__main__":
    configure_logging()
    compile_kernels()
