"""The Celery app that producers and workers share, and the lengths of its submit queues."""

import json
import os
import ssl
from collections import Counter
from typing import Any
from urllib.parse import parse_qs

from celery import Celery

from figleaf.broker import transports
from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.runtime.tls import find_tls_error
from figleaf.settings import Settings

MODERATE = "figleaf.judge"  # the name of the task and of its queue
SUBMIT = "figleaf.submit"  # the name of the task and of its queue
BACKFILL = "figleaf.backfill"  # a second queue for `SUBMIT`; the two are read round-robin
TIMEOUT_SECONDS = 1  # for `count_submit_tasks`


def create_app(settings: Settings) -> Celery:
    """Return the app for `settings`, and remove `CELERY_*` from this process's environment."""
    # They are meant for the platform's app, and Celery prefers them to `app.conf` at every access.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        os.environ.pop(name, None)
    # The default fixup would import the project that DJANGO_SETTINGS_MODULE names.
    app = Celery("figleaf", set_as_current=False, fixups=[])
    app.conf.update(
        _build_broker_config(settings),
        accept_content=["json"],
        task_ignore_result=True,
        task_default_queue=MODERATE,
        task_publish_retry=False,  # the sweeper replaces any lost message
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_channel_error_retry=True,  # an exit would kill the pool, which still polls
        worker_enable_remote_control=False,
        worker_prefetch_multiplier=1,
        worker_proc_alive_timeout=600,  # a new pool process may have a model to fetch and load
    )
    return app


def wrap_broker_error(error: Exception) -> UnavailableError:
    """Convert `error` to an `UnavailableError`, with a hint if a certificate was rejected."""
    message = f"the broker is unavailable: {error}"
    if isinstance(find_tls_error(error), ssl.SSLCertVerificationError):
        message += (
            " The host in FIGLEAF_BROKER_URL must match Redis's certificate. For a private CA, "
            "add ?ssl_ca_certs=/path/to/ca.pem to that URL."
        )
    return UnavailableError(message)


def _build_broker_config(settings: Settings) -> dict[str, Any]:
    """Return Celery's broker options: for Redis, or for a directory if `broker_url` is unset."""
    if settings.broker_url is None:
        directory = str(settings.ensure_directory("queue"))
        return {
            "broker_url": "filesystem://localhost",
            "broker_transport": "figleaf.broker.transports:Transport",
            "broker_transport_options": {
                "data_folder_in": directory,
                "data_folder_out": directory,
                "control_folder": str(settings.ensure_directory("queue-control")),
                "polling_interval": 0.01,
            },
        }
    transports.install_redis_qos()
    url = settings.broker_url.get_secret_value()
    if not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise FigleafError(
            "FIGLEAF_BROKER_URL must start with redis://, rediss:// or redis+socket://"
        )
    for ca_file in parse_qs(url.partition("?")[2]).get("ssl_ca_certs", ()):
        try:
            ssl.create_default_context(cafile=ca_file)
        except OSError as error:  # redis-py would report a failed connection, without the path
            raise FigleafError(
                f"FIGLEAF_BROKER_URL: cannot load ssl_ca_certs={ca_file}: {error.strerror}"
            ) from None
    return {
        "broker_url": url,
        # Without TLS options, kombu disables verification. `ssl_*` parameters in the URL replace
        # this value, and redis-py's defaults then verify the certificate and the host name.
        "broker_use_ssl": url.startswith("rediss://") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
        "broker_transport_options": {
            "socket_timeout": 5,
            "socket_connect_timeout": 5,
            "visibility_timeout": 60,
            # kombu's own keys are shared by every app on a Redis, so with them this short
            # timeout would redeliver a platform's long tasks.
            "unacked_key": "figleaf.unacked",
            "unacked_index_key": "figleaf.unacked_index",
            "unacked_mutex_key": "figleaf.unacked_mutex",
        },
    }


def count_submit_tasks(app: Celery) -> dict[str, int]:
    """Return the number of queued and unacknowledged `figleaf.submit` tasks, by queue.

    They exist only in Redis, and have no database row yet. Raises `UnavailableError`.
    """
    queues = (SUBMIT, BACKFILL)
    timeouts = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), TIMEOUT_SECONDS)
    try:
        with app.connection_for_read(transport_options=timeouts) as connection:
            if connection.transport.driver_type != "redis":
                return dict.fromkeys(queues, 0)
            channel = connection.ensure_connection(max_retries=0).default_channel
            # Each value is [message, exchange, routing key].
            unacknowledged = Counter(
                json.loads(value)[2] for _, value in channel.client.hscan_iter(channel.unacked_key)
            )
            return {
                queue: channel.queue_declare(queue).message_count + unacknowledged[queue]
                for queue in queues
            }
    except Exception as error:  # kombu and redis-py have no common base class
        raise wrap_broker_error(error) from error
