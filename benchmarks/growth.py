"""Time and peak memory of `scan`, `submit` and the workers, at 10,000 and 100,000 images."""

import io
import subprocess
import time
from contextlib import closing, suppress

import psutil
from PIL import Image

from benchmarks.harness import (
    create_image_directory,
    create_installation,
    make_distinct,
    print_table,
    read_photos,
)
from benchmarks.throughput import fill_backlog
from figleaf.database import backlog
from figleaf.database.schema import open_database
from figleaf.settings import load_settings
from tests.service import FIGLEAF, Api, Worker


def watch_memory(processes, busy):
    """Return the seconds until `busy` is false, and the peak megabytes of any one process."""
    start, peak = time.monotonic(), 0
    while busy():
        with suppress(psutil.NoSuchProcess):
            peak = max([peak, *(process.memory_info().rss for process in processes())])
        time.sleep(0.5)
    return time.monotonic() - start, peak / 2**20


def measure_command(*arguments, **options):
    process = psutil.Popen(
        [FIGLEAF, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **options
    )
    figures = watch_memory(lambda: [process, *process.children()], lambda: process.poll() is None)
    assert process.returncode in (0, 1)
    return figures


def drain_backlog(database):
    with Worker(workers=2) as worker, database.read() as connection:
        return watch_memory(
            worker.list_processes, lambda: backlog.count_backlog(connection, "backfill")
        )


def measure_commands(image_files, count):
    with (
        create_image_directory(make_distinct(image_files, count)) as directory,
        create_installation(),
    ):
        yield "`scan`", measure_command("scan", "--json", directory)
        with Api() as api:
            options = ("--backfill", "--url", api.url)
            yield "`submit`", measure_command("submit", *options, directory, env=api.environment)
        with closing(open_database(load_settings())) as database:
            yield "Workers", drain_backlog(database)


def downscale_image(image_file):
    """Return a 320 px JPEG, so that two copies of 100,000 fit on a small disk."""
    image, file = Image.open(io.BytesIO(image_file)), io.BytesIO()
    image.thumbnail((320, 320))
    image.save(file, "JPEG")
    return file.getvalue()


def run_benchmark(data):
    report_growth(read_photos(data, "everyday"))
    report_worker_memory(read_photos(data, "everyday"))


def report_growth(image_files):
    small = list(map(downscale_image, image_files))
    few, many = (dict(measure_commands(small, count)) for count in (10_000, 100_000))
    print_table(
        "Seconds, and peak megabytes of the largest process",
        ["", "Time, 10,000", "Time, 100,000", "Memory, 10,000", "Memory, 100,000"],
        [[name, *(f"{run[name][i]:.0f}" for i in (0, 1) for run in (few, many))] for name in few],
    )


def report_worker_memory(image_files):
    rows = []
    for network in (False, True):
        with (
            create_installation(network=network),
            closing(open_database(load_settings())) as database,
        ):
            peaks = []
            with Worker(workers=2) as worker, database.read() as connection:
                for count in (1_000, 9_000):
                    fill_backlog(database, make_distinct(image_files, count))
                    peaks.append(
                        watch_memory(
                            worker.list_worker_processes,
                            lambda: backlog.count_backlog(connection, "backfill"),
                        )
                    )
        rows.append(["With network" if network else "Skin stack", *(f"{p[1]:.0f}" for p in peaks)])
    print_table(
        "Megabytes of a worker child on web photos", ["", "After 1,000", "After 10,000"], rows
    )
