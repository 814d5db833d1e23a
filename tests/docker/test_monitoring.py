import json
import math
import re
import subprocess
import uuid

import pytest
import yaml

from figleaf.services.metrics import RETRYABLE_ERROR_CODES
from tests import needs
from tests.docker.paths import DOCKER, ROOT
from tests.servers import Prometheus, wait_until
from tests.service import Api, Serve
from tests.shapes import BLUE, GREY, create_png

ALERTS = DOCKER / "prometheus/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
PANELS = json.loads((DOCKER / "grafana/dashboards/figleaf.json").read_text())["panels"]
QUERIES = [
    target["expr"].replace("$__rate_interval", "1m")
    for panel in PANELS
    for target in panel["targets"]
]


def create_prometheus(*hosts):
    """Return a Prometheus with the shipped configuration that scrapes `hosts` every 500 ms."""
    configuration = yaml.safe_load((DOCKER / "prometheus/prometheus.yml").read_text())
    configuration["global"]["scrape_interval"] = "500ms"
    configuration["rule_files"] = [str(ALERTS)]
    (job,) = configuration["scrape_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{host.port}" for host in hosts]}]
    return Prometheus(configuration)


def test_every_query_has_data_and_two_api_hosts_count_each_verdict_once():
    def upload_images(host):
        for image in (create_png(BLUE), create_png(GREY), b"no image"):
            response = host.client.post("/v1/images?wait=120", content=image + uuid.uuid4().bytes)
            assert response.status_code == 200

    def find_empty_queries(queries):
        return [
            query
            for query in queries
            if not any(map(math.isfinite, prometheus.query_values(query)))
        ]

    with (
        Serve() as first_host,
        Api() as second_host,
        create_prometheus(first_host, second_host) as prometheus,
    ):
        for round_count in (1, 2):  # a rate needs two samples
            upload_images(first_host)
            upload_images(second_host)
            reported = f'figleaf_verdicts_total{{outcome="error"}} == {2 * round_count}'
            wait_until(lambda query=reported: len(prometheus.query_values(query)) == 2)
        upload_images(first_host)
        wait_until(
            lambda: (
                prometheus.query_values(
                    "sum(figleaf_http_requests_total{status='200', method='POST'})"
                )
                == [15]
            )
        )
        assert find_empty_queries(QUERIES) == []
        assert prometheus.query_values("sum(max by (outcome) (figleaf_verdicts_total))") == [15]
        alert_metrics = {
            name for rule in RULES for name in re.findall(r"figleaf_\w+", rule["expr"])
        }
        assert find_empty_queries(alert_metrics) == []


def test_no_query_sums_a_service_wide_metric_over_hosts():
    for query in (*QUERIES, *(rule["expr"] for rule in RULES)):
        assert not re.search(r"sum( by \(\w+\) )?\(((rate|increase)\()?figleaf_(?!http)", query)


def test_the_alerts_pass_their_tests_and_each_is_tested():
    cases = ALERTS.with_name("alerts_test.yml")
    result = subprocess.run(
        [needs.require_program("promtool"), "test", "rules", cases], capture_output=True
    )
    assert result.returncode == 0, result
    assert set(re.findall(r"Figleaf\w+", cases.read_text())) == {rule["alert"] for rule in RULES}


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule["alert"])
def test_alert_has_an_action_and_is_documented(rule):
    assert rule["annotations"].keys() == {"summary", "action"}
    assert f"`{rule['alert']}`" in (ROOT / "docs/monitoring.md").read_text()


def test_retry_alert_lists_the_retryable_error_codes():
    assert f'code=~"{"|".join(RETRYABLE_ERROR_CODES)}"' in ALERTS.read_text()
