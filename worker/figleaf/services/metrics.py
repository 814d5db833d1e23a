"""Prometheus collectors. They read shared state, so every API host reports the whole service."""

import logging
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any

from celery import Celery
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString
from sqlalchemy import Connection

from figleaf.broker.app import TIMEOUT_SECONDS, count_submit_tasks
from figleaf.core.cases import CASE_KINDS
from figleaf.core.errors import UnavailableError
from figleaf.core.policy import OUTCOMES
from figleaf.database import (
    backlog,
    complaints,
    counters,
    delivery_log,
    holds,
    review_queue,
    workers,
)
from figleaf.database.connection import Database
from figleaf.database.tables import LANES
from figleaf.registry import catalog

# The errors that `figleaf jobs retry` requeues.
RETRYABLE_ERROR_CODES = (
    "fetch_failed",
    "fetch_timeout",
    "internal_error",
    "memory_limit",
    "model_failed",
    "no_temporary_folder",
    "out_of_memory",
    "time_limit",
    "upload_missing",
    "url_refused",
    "worker_died",
)
# These are exported from the start, at zero, so that Prometheus sees their first increase.
_INITIAL_LABELS: dict[counters.Series, tuple[str, ...]] = {
    counters.VERDICTS: OUTCOMES,
    counters.REQUEUES: ("fault", "lease_expired"),
    counters.LATENCY: LANES,
    counters.ERRORS: RETRYABLE_ERROR_CODES,
    counters.DECISIONS: ("allow", "block", "escalate"),
    counters.BLOCKS: ("automatic", "human"),
    counters.REVERSALS: ("automatic", "human"),
    counters.COMPLAINTS: CASE_KINDS,
}

log = logging.getLogger(__name__)


class ServiceCollector(Collector):
    """Collects the metrics that the database stores."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def collect(self) -> Iterator[Metric]:
        try:
            metrics = list(self._read_metrics())
        except UnavailableError:
            metrics = []
        yield GaugeMetricFamily("figleaf_database_up", "Whether it responds.", int(bool(metrics)))
        yield from metrics

    def _read_metrics(self) -> Iterator[Metric]:
        with self._database.read() as connection:
            totals = counters.get_totals(connection)
            backlogs = {lane: backlog.get_backlog(connection, lane) for lane in LANES}
            review_age = backlog.get_review_age(connection)
            processes = workers.summarize_workers(connection)
            webhooks = delivery_log.summarize_deliveries(connection)
            yield from _read_review_metrics(connection)
        yield from (_build_series(series, totals) for series in counters.ALL_SERIES)
        sizes = {lane: backlogs[lane].size for lane in LANES}
        yield _build_gauge("figleaf_backlog", "Images with no verdict yet.", "lane", sizes)
        ages = {lane: backlogs[lane].age_seconds for lane in LANES}
        yield _build_gauge("figleaf_backlog_age_seconds", "Age of the oldest job.", "lane", ages)
        yield GaugeMetricFamily("figleaf_review_age_seconds", "Longest review wait.", review_age)
        states = {"ready": processes.ready_count, "failing": len(processes.problems)}
        yield _build_gauge("figleaf_workers", "Live worker processes.", "state", states)
        unsent = {"pending": webhooks.pending, "failed": webhooks.failed}
        yield _build_gauge("figleaf_webhook_deliveries", "Undelivered webhooks.", "status", unsent)
        webhook_age = webhooks.oldest_age_seconds
        yield GaugeMetricFamily("figleaf_webhook_age_seconds", "Longest time pending.", webhook_age)
        models = dict.fromkeys(catalog.get_active_ids(self._database), 1)
        yield _build_gauge("figleaf_model_info", "The active models.", "model", models)


class BrokerCollector(Collector):
    """Collects the number of submit tasks in Redis."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._executor = ThreadPoolExecutor(1)  # socket timeouts do not cover a DNS lookup
        self._is_up = True

    def collect(self) -> Iterator[Metric]:
        future = self._executor.submit(count_submit_tasks, self._app)
        try:
            counts = future.result(TIMEOUT_SECONDS)
        except (UnavailableError, TimeoutError) as error:
            future.cancel()
            counts = {}
            if self._is_up:
                log.warning("cannot count submit tasks: %s", str(error) or "Redis timed out")
        self._is_up = bool(counts)
        yield GaugeMetricFamily("figleaf_broker_up", "Whether Redis responds.", int(self._is_up))
        yield _build_gauge("figleaf_submit_tasks", "Queued or unacknowledged.", "queue", counts)


def _read_review_metrics(connection: Connection) -> Iterator[Metric]:
    queue_size, held_count = (
        review_queue.count_images(connection),
        holds.count_held_images(connection),
    )
    yield GaugeMetricFamily("figleaf_review_queue", "Images that await a moderator.", queue_size)
    yield GaugeMetricFamily("figleaf_held_images", "Images held for an admin.", held_count)
    summaries = {kind: complaints.summarize_open(connection, kind) for kind in CASE_KINDS}
    counts = {kind: count for kind, (count, _) in summaries.items()}
    yield _build_gauge("figleaf_open_complaints", "Open reports and appeals.", "kind", counts)
    ages = {kind: age_seconds for kind, (_, age_seconds) in summaries.items()}
    yield _build_gauge("figleaf_complaint_age_seconds", "Age of the oldest open one.", "kind", ages)


def _build_gauge(name: str, help_text: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(name, help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _build_series(series: counters.Series, totals: counters.Counters) -> Metric:
    """Return the counter or histogram `series` with its values from `totals`."""
    labels = sorted(totals.get_labels(series).union(_INITIAL_LABELS.get(series, ())))
    if not series.bounds:
        counter = CounterMetricFamily(series.name, series.help, labels=[series.label])
        for label in labels:
            counter.add_metric([label], totals.get_value(series, label))
        return counter
    histogram = HistogramMetricFamily(series.name, series.help, labels=[series.label])
    bounds = (*series.bounds, math.inf)
    for label in labels:
        counts = accumulate(totals.get_value(series, label, bound) for bound in bounds)
        buckets = list(zip(map(floatToGoString, bounds), counts, strict=True))
        histogram.add_metric([label], buckets, totals.get_value(series, label, counters.SUM))
    return histogram
