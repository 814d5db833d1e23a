"""The queries that must not slow down as records pile up, at 100,000 and at a million.

The older half is moderated, one a second. The newer half is a backfill that still waits.
"""

import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from functools import partial
from statistics import median

from sqlalchemy import BigInteger, Text, case, cast, insert, literal, select

from benchmarks.harness import create_installation, measure_call, print_table
from benchmarks.transparency import fill_history, read_report
from figleaf.api.pages.auth import PageSession
from figleaf.api.pages.cards import build_cards
from figleaf.database import jobs, records, search
from figleaf.database.clock import NOW, from_now
from figleaf.database.keys import ApiKey
from figleaf.database.schema import open_database
from figleaf.database.search import Filters
from figleaf.database.tables import images
from figleaf.services.metrics import ServiceCollector
from figleaf.settings import Settings
from tests.findings import FINDINGS
from tests.servers import Postgres

SIZES = (100_000, 1_000_000)
ROUNDS = 41
PAGE = 50


def fill_database(database, size):
    numbers = select(cast(literal(1), BigInteger).label("n")).cte(recursive=True)
    n = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n < size)).c.n
    is_moderated, created = n <= size // 2, from_now(n - size)
    outcome = case((n % 100 < 5, "review"), (n % 100 < 7, "block"), (n % 100 < 8, "error"))
    values = {
        "id": cast(n + 10**9, Text),
        "external_id": "post-" + cast(n, Text),
        "uploader_id": case((n % 11 == 0, "busy"), else_="user-" + cast(n // 50, Text)),
        "sha256": cast(n * 2654435761 % 2**32, Text),
        "policy": literal("default"),
        "lane": case((is_moderated, 0), else_=1),
        "status": case((is_moderated, "done"), else_="queued"),
        "due_at": case((~is_moderated, created)),
        "outcome": case((is_moderated & outcome.is_(None), "allow"), (is_moderated, outcome)),
        "findings": case((is_moderated, literal(FINDINGS, images.c.findings.type))),
        "created_at": created,
        "updated_at": case((is_moderated, created), else_=NOW),
    }
    with database.write() as connection:
        connection.execute(insert(images).from_select(values, select(*values.values())))
    fill_history(database, size)
    if not database.is_sqlite:
        with database.read() as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")  # as autovacuum would have by now


def claim_batch(database):
    with database.write() as connection:
        assert jobs.claim_jobs(connection, 16)


def list_page(filters, database):
    with database.read() as connection:
        assert search.find_records(connection, filters, PAGE)


def build_card(database):
    session = PageSession("", ApiKey("moderator", ("review",), ""), "")
    with database.read() as connection:
        record = records.get_record(connection, str(10**9 + 1100))
        assert build_cards(connection, session, record)[0].recent_uploads


def scrape_metrics(database):
    assert len(list(ServiceCollector(database).collect())) > 1


def build_queries():
    long_ago = datetime.now(UTC) - timedelta(seconds=SIZES[0] * 0.9)
    filters = {
        "no filter": Filters(),
        "`status=done`": Filters("done"),
        "`status=queued`": Filters("queued"),
        "`status=running`": Filters("running"),
        "`outcome=error`": Filters(outcomes=("error",)),
        "`outcome=review&outcome=block`": Filters(outcomes=("review", "block")),
        "`since`": Filters(since=long_ago),
        "`until`": Filters(until=long_ago),
        "`outcome=block&until`": Filters(outcomes=("block",), until=long_ago),
        "`decided_by`": Filters(decider_id="key-0"),
        "`sha256`": Filters(sha256="2654435761"),
        "`external_id`": Filters(external_id="post-777"),
        "`uploader_id`": Filters(uploader_id="user-7"),
        "`uploader_id`, with 9% of all records": Filters(uploader_id="busy"),
        "that `uploader_id`, `outcome=block`": Filters(outcomes=("block",), uploader_id="busy"),
    }
    lists = {f"List, {name}": partial(list_page, each) for name, each in filters.items()}
    reports = {f"Report on {each}": partial(read_report, each) for each in ("2026-Q2", "2026")}
    return {
        "Claim 16": claim_batch,
        **lists,
        **reports,
        "The card of that uploader's image": build_card,
        "`/metrics`": scrape_metrics,
    }


def measure_queries(urls):
    with ExitStack() as stack:
        databases = [
            stack.enter_context(closing(open_database(Settings(database_url=url)))) for url in urls
        ]
        for database, size in zip(databases, SIZES, strict=True):
            fill_database(database, size)
        for name, query in build_queries().items():
            rounds = [
                [measure_milliseconds(query, each) for each in databases] for _ in range(ROUNDS)
            ]
            few, many = map(median, zip(*rounds, strict=True))
            yield [name, f"{few:.2f}", f"{many:.2f}", f"{many / few:.2f}×"]


def measure_milliseconds(query, database):
    return 1000 * measure_call(query, database, clock=time.perf_counter)[0]


def run_benchmark(_data):
    header = ["Query", *(f"{size:,} records" for size in SIZES), "Ratio"]
    with create_installation() as home, Postgres() as postgres:
        for kind, urls in {
            "SQLite": [f"sqlite:///{home}/{size}.db" for size in SIZES],
            "PostgreSQL": [postgres.create_database() for _ in SIZES],
        }.items():
            print_table(f"Median milliseconds on {kind}", header, list(measure_queries(urls)))
