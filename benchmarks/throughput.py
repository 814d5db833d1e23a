"""Draining a backlog, beside `scan` and a plain service on the same cores.

Redis and PostgreSQL share those cores. Start-up is left out of every rate.
"""

import io
import os
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from statistics import median

import psycopg
from celery import Celery
from sqlalchemy import select

from benchmarks.harness import (
    create_image_directory,
    create_installation,
    create_production_installation,
    make_distinct,
    print_table,
    read_photos,
)
from figleaf.broker.app import create_app
from figleaf.broker.notifier import WorkerNotifier
from figleaf.database import backlog
from figleaf.database.schema import open_database
from figleaf.database.tables import images as rows
from figleaf.services.intake import Intake
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.storage.blobs import open_blob_store
from tests.service import FIGLEAF, Worker

COUNT = 3000
WORKER_COUNT = 2
ROUNDS = 3


def compute_rate(times):
    """Return images per second, leaving out the first tenth of the completion `times`."""
    times = sorted(times)
    start = times[len(times) // 10]
    return sum(each > start for each in times) / (times[-1] - start)


def measure_scan(directory, workers):
    command = [FIGLEAF, "scan", "--json", "--jobs", str(workers), directory]
    with (
        create_installation(),
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process,
    ):
        return compute_rate([time.monotonic() for _ in process.stdout])


def fill_backlog(database, image_files):
    settings = load_settings()
    with closing(WorkerNotifier(create_app(settings))) as notifier:
        intake = Intake(settings, database, open_blob_store(settings), notifier)
        while batch := list(islice(image_files, 100)):
            intake.accept([Submission(io.BytesIO(image_file)) for image_file in batch], "backfill")


def wait_for_drain(database):
    with database.read() as connection:
        while backlog.count_backlog(connection, "backfill"):
            time.sleep(1)


def measure_service(directory, workers, set_up):
    with set_up(), closing(open_database(load_settings())) as database:
        fill_backlog(database, (path.read_bytes() for path in sorted(directory.iterdir())))
        with Worker(workers=workers):
            wait_for_drain(database)
        with database.read() as connection:
            is_moderated = select(rows.c.updated_at).where(rows.c.outcome != "error")
            return compute_rate([each.timestamp() for each in connection.scalars(is_moderated)])


def measure_plain_service(directory, workers):
    paths = sorted(directory.iterdir())[: COUNT // 5]
    with (
        create_production_installation(),
        psycopg.connect(os.environ["FIGLEAF_DATABASE_URL"], autocommit=True) as db,
    ):
        db.execute("CREATE TABLE scores (path text PRIMARY KEY, score real, at timestamptz)")
        with Celery(broker=os.environ["FIGLEAF_BROKER_URL"]) as app:
            for path in paths:
                app.send_task("classify", [str(path)])
        options = ["-q", "-A", "benchmarks.plain_service", "worker", f"--concurrency={workers}"]
        with subprocess.Popen(
            [sys.executable, "-m", "celery", *options],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        ) as p:
            while db.execute("SELECT count(*) FROM scores").fetchone()[0] < len(paths):
                time.sleep(1)
            p.terminate()
        return compute_rate([at.timestamp() for (at,) in db.execute("SELECT at FROM scores")])


def run_benchmark(data):
    contenders = {
        "`scan`": measure_scan,
        "Service, defaults": lambda *how: measure_service(*how, create_installation),
        "Service, Redis and PostgreSQL": lambda *how: measure_service(
            *how, create_production_installation
        ),
        "Plain service": measure_plain_service,
    }
    with create_image_directory(make_distinct(read_photos(data, "everyday"), COUNT)) as directory:
        rounds = [
            {name: measure(directory, WORKER_COUNT) for name, measure in contenders.items()}
            for _ in range(ROUNDS)
        ]
    rates = {name: median(each[name] for each in rounds) for name in contenders}
    print_table(
        "Web photos a second, skin stack, two cores",
        ["", "Photos a second", "Fraction of `scan`", "÷ plain"],
        [
            [
                name,
                f"{rate:.0f}",
                f"{rate / rates['`scan`']:.0%}",
                f"{rate / rates['Plain service']:.1f}×",
            ]
            for name, rate in rates.items()
        ],
    )
