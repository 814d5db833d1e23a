"""Live uploads, while two workers drain a backfill of 20,000 with 12 MP photos among them."""

import http.client
import time
from contextlib import closing
from functools import partial
from statistics import median, quantiles

from benchmarks.harness import (
    create_installation,
    create_production_installation,
    make_distinct,
    print_table,
    read_photos,
)
from benchmarks.latency import measure_milliseconds, post_image
from benchmarks.throughput import fill_backlog
from figleaf.database import backlog
from figleaf.database.schema import open_database
from figleaf.settings import load_settings
from tests.service import Serve

BACKFILL, LIVE = 20_000, 100
# The large ones come in runs, so that a batch that was sized on small ones is full of them.
SMALL_RUN, LARGE_RUN = 490, 10


def measure_latency(data, set_up):
    small, large = read_photos(data, "everyday"), read_photos(data, "phone")
    pattern = [*make_distinct(small, SMALL_RUN), *make_distinct(large, LARGE_RUN)]
    with set_up(), closing(open_database(load_settings())) as database:
        fill_backlog(database, make_distinct(pattern, BACKFILL))
        with Serve(workers=2) as service, database.read() as connection:
            client = http.client.HTTPConnection("127.0.0.1", service.port)
            waits = []
            for image_file in make_distinct(small, LIVE):
                waits.append(measure_milliseconds(partial(post_image, client, image_file)))
                time.sleep(0.03)
            left = backlog.count_backlog(connection, "backfill")
    assert left, "the backfill ended before the measurement did"
    return [f"{each:.0f}" for each in (median(waits), quantiles(waits, n=20)[-1], max(waits), left)]


def run_benchmark(data):
    set_ups = {
        "Defaults": create_installation,
        "Redis and PostgreSQL": create_production_installation,
    }
    print_table(
        f"Milliseconds from sending a live upload to its verdict, behind {BACKFILL:,}",
        ["Set-up", "Median", "95th percentile", f"Worst of {LIVE}", "Backfill left at the end"],
        [[name, *measure_latency(data, set_up)] for name, set_up in set_ups.items()],
    )
