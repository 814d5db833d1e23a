"""These tests simulate setting the clock back by moving stored timestamps one hour ahead."""

from sqlalchemy import select

from figleaf.database import backlog, deliveries, jobs, tables, workers
from figleaf.database.clock import from_now
from figleaf.database.tables import images
from figleaf.database.tables import workers as workers_table
from figleaf.services import verdicts
from figleaf.services.clock_monitor import ClockMonitor
from tests.database.outbox import queue_deliveries
from tests.database.rows import backdate_column, claim_batch, enqueue_images

HOUR_AHEAD = -3600


def test_a_queued_job_is_claimed_and_has_an_age(database, intake):
    enqueue_images(intake)
    for column in images.c["due_at", "updated_at"]:
        backdate_column(database, column, HOUR_AHEAD)
    with database.read() as connection:
        assert backlog.get_backlog(connection, "live").age_seconds > 0
    assert claim_batch(database)


def test_a_lease_and_a_heartbeat_still_expire(database, intake):
    enqueue_images(intake)
    claim_batch(database)
    with database.write() as connection:
        workers.record_heartbeat(connection, "dead", None)
    for column in (images.c.due_at, workers_table.c.seen_at):
        backdate_column(database, column, HOUR_AHEAD)
    with database.write() as connection:
        assert verdicts.expire_leases(connection) == []
        assert connection.scalar(select(images.c.due_at <= from_now(jobs.LEASE_SECONDS)))
        assert workers.get_live_workers(connection) == {}


def test_retries_become_due_once_for_each_step(database, intake):
    def defer_job():
        lease = claim_batch(database)
        with database.write() as connection:
            jobs.defer_job(connection, lease, lease.jobs[0], 3600)

    queue_deliveries(intake, database, 1, seconds_ago=0)
    enqueue_images(intake)
    defer_job()
    monitor = ClockMonitor(database)
    monitor.check_clock()
    assert claim_batch(database) is None

    for column in (images.c.created_at, tables.deliveries.c.due_at):
        backdate_column(database, column, HOUR_AHEAD)
    monitor.check_clock()
    with database.read() as connection:
        assert deliveries.has_work(connection)
    defer_job()
    monitor.check_clock()
    assert claim_batch(database) is None


def test_a_webhook_that_was_claimed_and_not_sent_is_due_again(database, intake):
    queue_deliveries(intake, database, 1, seconds_ago=HOUR_AHEAD)
    with database.write() as connection:
        deliveries.record_attempts(
            connection, deliveries.claim_deliveries(connection, 1, 30), [], 60
        )
        assert deliveries.has_work(connection)
