import pytest
from sqlalchemy import select

from figleaf.core.findings import Reason
from figleaf.database import bulk
from figleaf.database.tables import changes, images
from tests.database.rows import enqueue_images

REASONS = [(Reason("a", 'a "quote", a \\ and {é}'), Reason("b", "")), (), (Reason("c", "NULL"),)]


@pytest.mark.parametrize("row_count", [0, 1, 3])
def test_inserted_rows_keep_their_order_and_values_and_get_defaults(database, intake, row_count):
    enqueue_images(intake)
    rows = [
        {"image_seq": 1, "revision": 2**16 - index, "outcome": "allow", "reasons": x, "note": None}
        for index, x in enumerate(REASONS[:row_count])
    ]
    with database.write() as connection:
        bulk.insert_rows(connection, changes, rows)
        stored = connection.execute(select(changes).order_by(changes.c.seq)).all()
    assert all(row.items() <= x._asdict().items() for row, x in zip(rows, stored, strict=True))
    assert all(x.created_at and x.kind == "verdict" for x in stored)


@pytest.mark.parametrize("row_count", [1, 3])
def test_an_update_changes_only_its_rows_and_stores_none_as_null(database, intake, row_count):
    enqueue_images(intake, 4)
    values = [(3, b"\0\\", REASONS[0]), (1, None, None), (2, b"", ())][:row_count]
    names = "seq", "pdq", "reasons"
    with database.write() as connection:
        bulk.update_rows(connection, images, [dict(zip(names, x, strict=True)) for x in values])
        stored = connection.execute(select(*images.c[names]).where(images.c.reasons.is_not(None)))
        assert set(stored) == {x for x in values if x[2] is not None}
