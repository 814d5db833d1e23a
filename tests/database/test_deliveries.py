import pytest

from figleaf.core.errors import ModerationError
from figleaf.database import deliveries, delivery_log, jobs, tables
from figleaf.database.jobs import JobResult
from figleaf.database.tables import changes
from figleaf.services import retention, verdicts
from figleaf.settings import Settings
from tests.database.rows import (
    backdate_column,
    claim_batch,
    count_rows,
    enqueue_images,
    finish_batch,
)

TABLE = tables.deliveries


@pytest.fixture
def ids(intake, database):
    with database.write() as connection:
        deliveries.initialize_cursor(connection)
    return enqueue_images(intake, 3)


def record_due_attempts(database, retry_delay):
    with database.write() as connection:
        deliveries.create_deliveries(connection, 100)
        claimed = deliveries.claim_deliveries(connection, 100, 30)
        attempts = [deliveries.Attempt(message, "status 500", retry_delay) for message in claimed]
        deliveries.record_attempts(connection, claimed, attempts, 86400)
    return claimed


def get_summary(database):
    with database.read() as connection:
        return delivery_log.summarize_deliveries(connection)


def test_a_delivery_fails_after_the_retry_window_and_can_be_resent(ids, database):
    finish_batch(database, claim_batch(database))
    record_due_attempts(database, 0)
    backdate_column(database, TABLE.c.queued_at, 86000)
    record_due_attempts(database, 0)
    assert get_summary(database).pending == 3
    assert get_summary(database).oldest_age_seconds >= 86000
    backdate_column(database, TABLE.c.queued_at, 86401)
    record_due_attempts(database, 0)
    assert get_summary(database) == delivery_log.DeliverySummary(0, 3, 0)
    assert record_due_attempts(database, 0) == []
    assert delivery_log.resend_failed_deliveries(database) == 3
    assert [message.record.id for message in record_due_attempts(database, 600)] == ids
    assert (get_summary(database).pending, record_due_attempts(database, 0)) == (3, [])


def test_an_expired_claim_becomes_due_again(ids, database):
    finish_batch(database, claim_batch(database))
    with database.write() as connection:
        deliveries.create_deliveries(connection, 100)
        deliveries.claim_deliveries(connection, 100, 30)
        assert not deliveries.has_work(connection)
    backdate_column(database, TABLE.c.due_at, 1)
    assert len(record_due_attempts(database, None)) == 3


def test_an_error_is_delivered_unchanged_after_its_job_is_retried(ids, database):
    lease = claim_batch(database, 1)
    failed = JobResult.from_error(
        lease.jobs[0], ModerationError("time_limit", "", is_retryable=True)
    )
    with database.write() as connection:
        verdicts.finish_jobs(connection, lease, [failed])
        jobs.retry_jobs(connection)
    finish_batch(database, claim_batch(database, 1))
    payloads = [message.record.to_public_dict() for message in record_due_attempts(database, None)]
    assert [
        (payload["revision"], payload["outcome"], bool(payload["scores"])) for payload in payloads
    ] == [
        (1, "error", False),
        (2, "allow", True),
    ]


def test_deliveries_are_deleted_with_their_image_or_after_thirty_days(ids, database, blobs):
    finish_batch(database, claim_batch(database))
    record_due_attempts(database, None)
    retention.erase_image(database, blobs, ids[0])
    retention.erase_expired(database, Settings())
    assert count_rows(database, TABLE) == 2
    backdate_column(database, TABLE.c.queued_at, deliveries.RETENTION_SECONDS + 1)
    retention.erase_expired(database, Settings())
    assert count_rows(database, TABLE) == 0


def test_changes_older_than_the_retention_period_get_no_delivery(ids, database):
    finish_batch(database, claim_batch(database, 2))
    backdate_column(database, changes.c.created_at, deliveries.RETENTION_SECONDS + 1)
    finish_batch(database, claim_batch(database))
    assert [message.record.id for message in record_due_attempts(database, None)] == ids[2:]
