import os
import threading
from unittest.mock import Mock

import pytest
import redis

from figleaf.broker.app import MODERATE, create_app
from figleaf.settings import load_settings
from tests.servers import wait_until


@pytest.mark.parametrize("method", ["ack", "reject", "requeue"])
def test_failed_acknowledgement_frees_its_prefetch_slot(redis_server, method):
    app = create_app(load_settings())
    app.send_task(MODERATE)
    with app.connection_for_read() as connection:
        channel = connection.default_channel
        channel.basic_qos(prefetch_count=1)
        message = channel.basic_get(MODERATE)
        assert not channel.qos.can_consume()
        redis_server.kill()
        with pytest.raises(redis.ConnectionError):
            getattr(message, method)()
        redis_server.start()
        assert channel.qos.can_consume()


def test_a_message_is_delivered_if_redis_fails_after_popping_it(redis_server):
    app = create_app(load_settings())
    app.send_task(MODERATE)
    with app.connection_for_read() as connection:
        channel = connection.default_channel
        message = channel.basic_get(MODERATE, no_ack=True)
        redis_server.kill()
        channel.qos.append(message, message.delivery_tag)
        redis_server.start()
        assert channel.qos.get(message.delivery_tag) is message


def test_a_filesystem_consumer_gets_a_message_without_waiting_for_its_next_poll():
    app, messages = create_app(load_settings()), []
    with app.connection_for_read(transport_options={"polling_interval": 3600}) as connection:
        connection.default_channel.queue_declare(MODERATE)
        connection.default_channel.basic_consume(MODERATE, True, messages.append, "tag")
        threading.Timer(0.1, app.send_task, [MODERATE]).start()
        threading.Thread(target=connection.drain_events, daemon=True).start()
        wait_until(lambda: messages)


def test_a_filesystem_consumer_polls_where_named_pipes_are_unsupported(monkeypatch):
    monkeypatch.setattr(os, "mkfifo", Mock(side_effect=PermissionError))
    app, messages = create_app(load_settings()), []
    with app.connection_for_read() as connection:
        connection.default_channel.queue_declare(MODERATE)
        connection.default_channel.basic_consume(MODERATE, True, messages.append, "tag")
        with pytest.raises(TimeoutError):
            connection.drain_events(timeout=0.02)
        threading.Timer(0.1, app.send_task, [MODERATE]).start()
        connection.drain_events(timeout=120)
    assert len(messages) == 1
