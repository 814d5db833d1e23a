"""`figleaf reevaluate` against `figleaf scan`, in CPU time for each record or image.

The records are copies of the everyday photos' real findings and hashes, in SQLite. Each rate is
the difference between a small and a large run, which excludes the start-up of both commands.
"""

import os
import resource
from contextlib import closing

from sqlalchemy import Text, cast, func, insert, select

from benchmarks.growth import measure_command
from benchmarks.harness import (
    create_image_directory,
    create_installation,
    make_distinct,
    print_table,
    read_photos,
)
from benchmarks.throughput import fill_backlog
from figleaf.broker.app import create_app
from figleaf.broker.notifier import WorkerNotifier
from figleaf.core.hashes import Hash
from figleaf.core.policy import Policy
from figleaf.database.schema import open_database
from figleaf.database.tables import changes, images
from figleaf.services import hash_lists
from figleaf.services.policy_file import apply_policy
from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess

RECORD_COUNTS = 4_000, 24_000
IMAGE_COUNTS = 100, 800
LIST_SIZE = 10_000


def measure_cpu(*arguments):
    """Return the CPU seconds and the peak megabytes of the command `arguments`."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    _, megabytes = measure_command(*arguments)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, megabytes


def measure_scan_rate(image_files):
    seconds = []
    for count in IMAGE_COUNTS:
        with create_image_directory(make_distinct(image_files, count)) as directory:
            seconds.append(measure_cpu("scan", "--json", "--jobs", "1", directory)[0])
    return (IMAGE_COUNTS[1] - IMAGE_COUNTS[0]) / (seconds[1] - seconds[0])


def count_rows(database, table):
    with database.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


def fill_database(database, image_files, size):
    """Moderate `image_files`, and copy their records until there are `size`."""
    fill_backlog(database, iter(image_files))
    with (
        closing(WorkerNotifier(create_app(load_settings()))) as notifier,
        closing(WorkerProcess(load_settings(), "benchmark", notifier)) as worker,
    ):
        while count_rows(database, changes) < len(image_files):  # one call has a time limit
            worker.drain()
    while (count := count_rows(database, images)) < size:
        seq = images.c.seq + count
        unique = {"seq": seq, "id": cast(seq, Text), "sha256": func.printf("%064x", seq)}
        history = {x.name: x for x in changes.c if x.name != "seq"}
        history["image_seq"] = changes.c.image_seq + count
        with database.write() as connection:
            for table, values, key in (
                (images, dict(images.c.items()) | unique, images.c.seq),
                (changes, history, changes.c.image_seq),
            ):
                rows = select(*values.values()).where(key <= size - count)
                connection.execute(insert(table).from_select(values, rows))


def measure_cases(image_files, size):
    """Yield the name, the revised fraction, the CPU seconds and the megabytes of each case."""
    hashes = [Hash("pdq", os.urandom(32)) for _ in range(LIST_SIZE)]
    strict, default = Policy("default", strict=True), Policy("default")
    with create_installation(), closing(open_database(load_settings())) as database:
        fill_database(database, image_files, size)
        for name, policy, new_hashes in (
            ("A new policy that changes no outcome", Policy("default", recent_days=1), []),
            ("From `default` to `strict`", strict, []),
            (f"Back again, with {LIST_SIZE:,} PDQ hashes on the block list", default, hashes),
        ):
            apply_policy(database, policy)
            hash_lists.import_hashes(database, "block", new_hashes)
            change_count = count_rows(database, changes)
            figures = measure_cpu("reevaluate")
            yield name, (count_rows(database, changes) - change_count) / size, *figures


def run_benchmark(data):
    image_files = read_photos(data, "everyday")
    small = list(measure_cases(image_files, RECORD_COUNTS[0]))
    with create_installation():
        scan_rate = measure_scan_rate(image_files)
    large = list(measure_cases(image_files, RECORD_COUNTS[1]))
    rows = []
    for (name, _, few_seconds, few_mb), (_, fraction, seconds, mb) in zip(
        small, large, strict=True
    ):
        rate = (RECORD_COUNTS[1] - RECORD_COUNTS[0]) / (seconds - few_seconds)
        memory = f"{few_mb:.0f} MB", f"{mb:.0f} MB"
        rows.append([name, f"{fraction:.1%}", f"{rate:,.0f}", f"{rate / scan_rate:.0f}×", *memory])
    header = ["Case", "Revised", "Records a second", "÷ `scan`", *map("{:,}".format, RECORD_COUNTS)]
    print_table(f"`scan` reads {scan_rate:.0f} images a second", header, rows)
