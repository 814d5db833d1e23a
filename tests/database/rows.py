"""Helpers that put rows into a given state."""

import io
from contextlib import contextmanager

from sqlalchemy import event, func, select, update

from figleaf.database import jobs, records
from figleaf.database.clock import from_now
from figleaf.database.jobs import JobResult
from figleaf.database.tables import images
from figleaf.services import verdicts
from figleaf.services.submissions import Submission
from tests.findings import build_verdict


def enqueue_images(intake, count=1, lane="live", content=b"bytes"):
    submissions = [Submission(io.BytesIO(content)) for _ in range(count)]
    return [record.id for record in intake.accept(submissions, lane)]


def claim_batch(database, limit=64):
    with database.write() as connection:
        return jobs.claim_jobs(connection, limit)


def finish_batch(database, lease, outcome="allow", **fields):
    results = [JobResult(job, build_verdict(outcome, **fields)) for job in lease.jobs]
    with database.write() as connection:
        return verdicts.finish_jobs(connection, lease, results)


def backdate_column(database, column, seconds):
    """Set every non-null value of `column` to `seconds` ago."""
    statement = update(column.table).where(column.is_not(None)).values({column: from_now(-seconds)})
    with database.write() as connection:
        connection.execute(statement)


def expire_all_leases(database):
    backdate_column(database, images.c.due_at, 1)
    with database.write() as connection:
        return verdicts.expire_leases(connection)


def read_record(database, image_id):
    with database.read() as connection:
        return records.get_record(connection, image_id)


def count_rows(database, table):
    with database.read() as connection:
        return connection.scalar(select(func.count()).select_from(table))


@contextmanager
def record_statements(database):
    """Yield a list that receives the SQL of each statement on `database`."""
    statements = []
    listener = database.engine, "before_cursor_execute", lambda *args: statements.append(args[2])
    event.listen(*listener)
    try:
        yield statements
    finally:
        event.remove(*listener)
