import io
from contextlib import closing
from datetime import timedelta
from functools import partial

from sqlalchemy import update

from figleaf.database import records
from figleaf.database.schema import open_database
from figleaf.database.tables import changes, images, previews, skin_maps
from figleaf.services import retention
from figleaf.settings import Settings, load_settings
from figleaf.storage.blobs import UPLOADS, get_upload_key
from tests.database.rows import (
    backdate_column,
    claim_batch,
    count_rows,
    enqueue_images,
    finish_batch,
    read_record,
)

SECONDS_PER_DAY = 86400


def create_record(database, intake, outcome, **fields):
    (image_id,) = enqueue_images(intake)
    finish_batch(database, claim_batch(database), outcome, **fields)
    return image_id


def test_thumbnails_expire_unless_the_image_awaits_review(database, intake):
    for outcome in ("block", "review"):
        create_record(database, intake, outcome, skin_map=b"map", preview=b"preview")
    for days, expected_counts in ((29, (2, 2)), (31, (2, 1)), (191, (1, 1))):
        for table in (previews, skin_maps):
            backdate_column(database, table.c.finalized_at, days * SECONDS_PER_DAY)
        retention.erase_expired(database, load_settings())
        assert (count_rows(database, previews), count_rows(database, skin_maps)) == expected_counts


def test_old_records_are_erased_unless_held_or_unfinished(database, intake, monkeypatch):
    monkeypatch.setattr("figleaf.database.connection.BATCH_SIZE", 2)
    old = [create_record(database, intake, "allow") for _ in range(5)]
    held = create_record(database, intake, "block")
    (queued,) = enqueue_images(intake)
    with database.write() as connection:
        connection.execute(update(images).where(images.c.id == held).values(held=True))
    backdate_column(database, images.c.created_at, 366 * SECONDS_PER_DAY)
    retention.erase_expired(database, load_settings())
    assert list(filter(partial(read_record, database), (*old, held, queued))) == [held, queued]
    assert count_rows(database, changes) == 1


def test_an_upload_stays_only_while_a_record_needs_it(database, blobs, intake, monkeypatch):
    def sweep_uploads():
        retention.erase_expired(database, load_settings())
        retention.erase_orphans(database, blobs)
        return {name for name, _ in blobs.list(UPLOADS)}

    create_record(database, intake, "allow")
    retryable = create_record(database, intake, "allow", is_retryable=True)
    (queued,) = enqueue_images(intake)
    no_row_yet = records.generate_image_id(records.get_installation_id(database))
    blobs.put(get_upload_key(no_row_yet), io.BytesIO(b"bytes"))
    assert sweep_uploads() == {retryable, queued, no_row_yet}
    monkeypatch.setattr(retention, "ORPHAN_GRACE", timedelta(seconds=-5))
    backdate_column(database, images.c.retry_until, 1)
    assert sweep_uploads() == {queued}


def test_a_file_that_is_sent_again_outlives_a_sweep_before_its_job_commits(
    database, blobs, intake, monkeypatch
):
    image_id = create_record(database, intake, "allow")
    backdate_column(database, images.c.updated_at, 60)
    blobs.put(get_upload_key(image_id), io.BytesIO(b"bytes"))
    for grace_seconds, expected in ((3600, [image_id]), (-5, [])):
        monkeypatch.setattr(retention, "ORPHAN_GRACE", timedelta(seconds=grace_seconds))
        retention.erase_orphans(database, blobs)
        assert [name for name, _ in blobs.list(UPLOADS)] == expected


def test_foreign_files_in_the_same_storage_are_never_deleted(
    database, blobs, tmp_path, monkeypatch
):
    monkeypatch.setattr(retention, "ORPHAN_GRACE", timedelta(seconds=-5))
    with closing(open_database(Settings(database_url=f"sqlite:///{tmp_path}/other.db"))) as other:
        foreign = {
            records.generate_image_id(records.get_installation_id(other)),
            "avatar.jpg",
            "0123456789abcdef" * 2,
        }
    partial_upload = f"{records.generate_image_id(records.get_installation_id(database))}.k2v9"
    for name in (*foreign, partial_upload):
        blobs.put(get_upload_key(name), io.BytesIO(b"bytes"))
    retention.erase_orphans(database, blobs)
    assert {name for name, _ in blobs.list(UPLOADS)} == foreign


def test_a_held_image_keeps_its_upload(database, blobs, intake):
    held = create_record(database, intake, "block")
    with database.write() as connection:
        connection.execute(update(images).values(held=True))
    retention.erase_orphans(database, blobs)
    assert [name for name, _ in blobs.list(UPLOADS)] == [held]
