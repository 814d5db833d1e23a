from contextlib import closing
from types import SimpleNamespace

import pytest

from figleaf.broker.app import MODERATE, create_app
from figleaf.broker.notifier import LINGER_SECONDS, MAX_QUEUED_MESSAGES, WorkerNotifier
from figleaf.core.errors import FigleafError
from figleaf.settings import load_settings
from tests.servers import wait_until


def test_notifications_queue_a_bounded_number_of_complete_messages(notifier, home):
    def notify_and_list_messages():
        notifier.notify_workers()
        return list((home / "queue").glob("*.msg"))

    wait_until(lambda: len(notify_and_list_messages()) == MAX_QUEUED_MESSAGES)
    for _ in range(1000):
        notifier.notify_workers()
    assert len(notify_and_list_messages()) == MAX_QUEUED_MESSAGES
    with create_app(load_settings()).connection_for_read() as connection:
        assert connection.default_channel.basic_get(MODERATE).headers["task"] == MODERATE


def test_a_notification_follows_every_commit_that_a_lingering_worker_could_miss(
    notifier, monkeypatch
):
    clock, events = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr("figleaf.broker.notifier.time", clock)
    monkeypatch.setattr(notifier, "notify_workers", lambda: events.append("notify"))

    def list_events(seconds):
        events.clear()
        with notifier.announce_jobs():
            clock.now += seconds
            events.append("commit")
        return events

    fast, slow = LINGER_SECONDS / 2, 2 * LINGER_SECONDS
    assert list_events(fast) == ["commit", "notify"]
    assert list_events(fast) == ["notify", "commit"]
    assert list_events(slow) == ["notify", "commit", "notify"]
    assert list_events(slow) == ["commit", "notify"]


def test_notifier_reconnects_after_a_redis_outage(redis_server, caplog):
    with closing(WorkerNotifier(create_app(load_settings()))) as notifier:
        redis_server.kill()
        notifier.notify_workers()
        wait_until(lambda: "the broker is unavailable" in caplog.text)
        redis_server.start()
        client = redis_server.create_client()
        assert wait_until(lambda: notifier.notify_workers() or client.llen(MODERATE)) >= 1


def test_repeated_write_failures_have_one_message_that_names_the_directory(home):
    app = create_app(load_settings())
    (home / "queue").rmdir()
    with app.connection_for_write() as connection, pytest.raises(OSError, match=r"/queue'$"):
        connection.Producer().publish([], routing_key=MODERATE)


def test_unsupported_broker_scheme_is_rejected(monkeypatch):
    monkeypatch.setenv("FIGLEAF_BROKER_URL", "amqp://localhost")
    with pytest.raises(FigleafError, match="redis://"):
        create_app(load_settings())


def test_messages_are_read_without_a_temporary_directory(monkeypatch, tmp_path):
    app = create_app(load_settings())
    app.send_task(MODERATE)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing" / "tmp"))
    with app.connection_for_read() as connection:
        assert connection.default_channel.basic_get(MODERATE).headers["task"] == MODERATE
        assert connection.default_channel.basic_get(MODERATE) is None
