import pytest
from sqlalchemy import update

from figleaf.database import backlog
from figleaf.database.clock import from_now
from figleaf.database.tables import images
from tests.database.rows import claim_batch, enqueue_images, finish_batch


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(backlog, "EXACT_COUNT_LIMIT", 50)
    monkeypatch.setattr(backlog, "SAMPLE_SIZE", 20)


def count_backlog(database, lane):
    with database.read() as connection:
        return backlog.count_backlog(connection, lane)


def insert_jobs(database, lanes):
    rows = [{"id": str(index), "lane": lane} for index, lane in enumerate(lanes)]
    with database.write() as connection:
        connection.execute(
            images.insert().values(status="queued", due_at=from_now(0), policy="default"), rows
        )


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("length", [50, 1234])
def test_a_contiguous_queue_is_counted_exactly_at_any_length(database, length):
    insert_jobs(database, ["live"] * 3 + ["backfill"] * length)
    assert (count_backlog(database, "live"), count_backlog(database, "backfill")) == (3, length)


@pytest.mark.usefixtures("small_limits")
def test_a_long_queue_among_other_records_is_estimated_closely(database):
    insert_jobs(database, ["backfill"] + ["live"] * 500 + ["backfill", "backfill", "live"] * 1000)
    assert count_backlog(database, "backfill") == pytest.approx(2001, rel=0.05)


def test_the_oldest_review_is_ordered_by_verdict_time_not_upload_time(database, intake):
    _, later_upload = enqueue_images(intake, 2)
    finish_batch(database, claim_batch(database), "review")
    with database.write() as connection:
        statement = update(images).where(images.c.id == later_upload)
        connection.execute(statement.values(updated_at=from_now(-5000)))
        assert 5000 <= backlog.get_review_age(connection) < 6000
