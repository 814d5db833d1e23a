"""`train classifier` against `scan`, on the same 10,000 web photos."""

import io
import subprocess
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.harness import create_installation, print_table
from figleaf.runtime import parallel
from tests.service import FIGLEAF

COUNTS = {"boxing": 4000, "everyday": 3000, "nature": 3000}


def run_benchmark(data):
    with create_installation(), tempfile.TemporaryDirectory() as scratch:
        image_files, model = Path(scratch, "pictures"), Path(scratch, "model")
        for kind, count in COUNTS.items():
            directory = image_files / ("torsos" if kind == "boxing" else f"harmless/{kind}")
            directory.mkdir(parents=True)
            make = partial(crop_photo, sorted((data / "photos" / kind).iterdir()))
            for number, file in enumerate(parallel.map_in_processes(make, range(count))):
                (directory / f"{number}.jpg").write_bytes(file)
        measure_command("scan", directory / "0.jpg")  # compiles the kernels
        scan = measure_command("scan", image_files, "--json")
        training = measure_command("train", "classifier", image_files, "-o", model)
        rows = [("scan", *scan), ("train classifier", *training)]
        assert (model / "model.json").exists()
    print_table(
        f"Training on {sum(COUNTS.values()):,} images",
        ("Command", "Seconds", "CPU seconds", "Times scan", "Peak MiB, all processes"),
        [(c, f"{s:.1f}", f"{cpu:.1f}", f"{s / scan[0]:.2f}", mib) for c, s, cpu, mib in rows],
    )


def crop_photo(paths, number):
    """Return a different crop for each `number`, so that few are near-duplicates."""
    random = np.random.default_rng(number)
    with Image.open(paths[number % len(paths)]) as image:
        corner = random.uniform(0, 0.4, 2) * image.size
        box = (*corner, *(corner + 0.6 * np.array(image.size)))
        file = io.BytesIO()
        image.convert("RGB").resize(image.size, box=box).save(file, "JPEG", quality=90)
    return file.getvalue()


def measure_command(*arguments):
    """Return a command's seconds, CPU seconds and peak MiB, with shared pages counted once."""
    start, used, peak = time.perf_counter(), sum(psutil.Process().cpu_times()[2:4]), 0
    baseline = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    with psutil.Popen([FIGLEAF, *arguments], **baseline) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in processes))
            time.sleep(0.2)
    cpu = sum(psutil.Process().cpu_times()[2:4]) - used
    return time.perf_counter() - start, cpu, peak // 2**20
