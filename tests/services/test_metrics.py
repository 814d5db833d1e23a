import ast
import inspect
from pathlib import Path

import figleaf
from figleaf.database import counters
from figleaf.database.tables import counters as counters_table
from figleaf.database.tables import images
from figleaf.services.fetching.http_client import FetchError
from figleaf.services.metrics import RETRYABLE_ERROR_CODES, ServiceCollector
from tests.database.outbox import queue_deliveries
from tests.database.rows import (
    backdate_column,
    claim_batch,
    count_rows,
    enqueue_images,
    finish_batch,
)


def collect_samples(database):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in ServiceCollector(database).collect()
        for sample in family.samples
    }


def test_counts_and_histograms_add_up_before_and_after_compaction(database, intake):
    for seconds in (0.001, 0.002, 100):
        enqueue_images(intake, 2)
        finish_batch(database, claim_batch(database), stage_seconds={"decode": seconds})
    before = collect_samples(database)
    with database.write() as connection:
        counters.compact_counters(connection)
    assert count_rows(database, counters_table) == 1
    for samples in (before, collect_samples(database)):
        assert samples["figleaf_verdicts_total", "allow"] == 6
        assert samples["figleaf_verdicts_total", "block"] == 0
        assert samples["figleaf_stage_seconds_bucket", "decode", "0.001"] == 2
        assert samples["figleaf_stage_seconds_bucket", "decode", "10.0"] == 4
        assert samples["figleaf_stage_seconds_count", "decode"] == 6
        assert round(samples["figleaf_stage_seconds_sum", "decode"], 3) == 200.006
        assert samples["figleaf_score_bucket", "bare_skin", "0.3"] == 6


def test_the_backlog_counts_queued_and_running_jobs_by_lane(database, intake):
    enqueue_images(intake, 3)
    enqueue_images(intake, 5, "backfill")
    claim_batch(database, 1)
    backdate_column(database, images.c.updated_at, 600)
    samples = collect_samples(database)
    assert (samples["figleaf_backlog", "live"], samples["figleaf_backlog", "backfill"]) == (3, 5)
    assert 600 <= samples["figleaf_backlog_age_seconds", "live"] < 900


def test_a_sum_does_not_depend_on_the_order_of_its_parts():
    parts = [counters.Counters() for _ in range(3)]
    for part, seconds in zip(parts, (0.1, 0.2, 0.3), strict=True):
        part.observe(counters.STAGES, "decode", seconds)
    for order in (parts, parts[::-1]):
        total = counters.Counters(part.counts for part in order)
        assert total.get_value(counters.STAGES, "decode", counters.SUM) == 0.6


def test_pending_webhooks_are_counted_with_their_age(database, intake):
    queue_deliveries(intake, database, 2, seconds_ago=600)
    samples = collect_samples(database)
    assert samples["figleaf_webhook_deliveries", "pending"] == 2
    assert samples["figleaf_webhook_deliveries", "failed"] == 0
    assert 600 <= samples["figleaf_webhook_age_seconds",] < 900


def test_the_retryable_error_codes_match_those_that_the_source_raises():
    sources = [file for directory in figleaf.__path__ for file in Path(directory).rglob("*.py")]
    nodes = [node for file in sources for node in ast.walk(ast.parse(file.read_bytes()))]
    codes = {inspect.signature(FetchError).parameters["code"].default}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        name, keywords = ast.unparse(call.func), {item.arg: item.value for item in call.keywords}
        if name.endswith("ModerationError") and "is_retryable" in keywords:
            codes.add(ast.literal_eval(call.args[0]))
        elif name.endswith("FetchError") and "code" in keywords:
            codes.add(ast.literal_eval(keywords["code"]))
    assert codes == set(RETRYABLE_ERROR_CODES)
