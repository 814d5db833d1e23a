"""Creates webhook deliveries without a sender."""

from figleaf.database import deliveries, tables
from tests.database.rows import backdate_column, claim_batch, enqueue_images, finish_batch


def queue_deliveries(intake, database, count, *, seconds_ago):
    with database.write() as connection:
        deliveries.initialize_cursor(connection)
    enqueue_images(intake, count)
    finish_batch(database, claim_batch(database))
    with database.write() as connection:
        deliveries.create_deliveries(connection, count)
    backdate_column(database, tables.deliveries.c.queued_at, seconds_ago)
