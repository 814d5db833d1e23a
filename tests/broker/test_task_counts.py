import pytest
from prometheus_client import CollectorRegistry
from typer.testing import CliRunner

from figleaf.broker.app import BACKFILL, MODERATE, SUBMIT, create_app
from figleaf.cli.main import app as cli
from figleaf.services.metrics import BrokerCollector
from figleaf.settings import load_settings
from tests.servers import HANG_TIMEOUT, wait_until

pytestmark = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def create_registry():
    registry = CollectorRegistry()
    registry.register(BrokerCollector(create_app(load_settings())))
    return registry


def get_status_output():
    result = CliRunner().invoke(cli, ["jobs", "status"])
    assert result.exit_code == 0
    return result.stdout


def test_queued_and_unacknowledged_tasks_are_counted_by_queue(redis_server, database, monkeypatch):
    monkeypatch.setattr("figleaf.broker.app.TIMEOUT_SECONDS", HANG_TIMEOUT)
    app, registry = create_app(load_settings()), create_registry()
    for queue, priority in ((SUBMIT, 0), (SUBMIT, 0), (SUBMIT, 9), (BACKFILL, 0), (MODERATE, 0)):
        app.send_task(SUBMIT, queue=queue, priority=priority)
    with app.connection_for_read() as connection:
        for queue in (SUBMIT, MODERATE):
            connection.default_channel.basic_get(queue)
        for queue, expected in ((SUBMIT, 3), (BACKFILL, 1)):
            assert registry.get_sample_value("figleaf_submit_tasks", {"queue": queue}) == expected
            assert f"{queue}: {expected} waiting in Redis" in get_status_output()


def test_a_frozen_or_stopped_redis_is_reported_as_down(redis_server, database):
    def assert_down():
        assert registry.get_sample_value("figleaf_broker_up") == 0
        assert "submit tasks: unknown, the broker is unavailable" in get_status_output()

    registry = create_registry()
    with redis_server.freeze_processes():
        assert_down()
    redis_server.kill()
    assert_down()
    redis_server.start()
    wait_until(lambda: registry.get_sample_value("figleaf_broker_up") == 1)
