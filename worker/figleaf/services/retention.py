"""Erasure: of an image or an uploader, of expired rows, and of uploads that no record needs."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from itertools import batched

from sqlalchemy import select

from figleaf.core.errors import FigleafError
from figleaf.database import (
    audit,
    complaints,
    deliveries,
    jobs,
    records,
    review_actions,
    standing_decisions,
    tables,
    uploaders,
)
from figleaf.database.clock import from_now
from figleaf.database.connection import BATCH_SIZE, Database
from figleaf.database.records import Record
from figleaf.database.tables import images, previews, skin_maps
from figleaf.registry.cache import delete_partial_uploads
from figleaf.settings import Settings
from figleaf.storage.blobs import UPLOADS, BlobStore, get_upload_key

ORPHAN_GRACE = timedelta(hours=1)  # intake stores an upload before it commits the row
SECONDS_PER_DAY = 86400
ERASURE_BATCH_SIZE = 100  # records in a transaction, which also waits for the storage


class ImageHeldError(FigleafError):
    """The image was escalated, and cannot be erased until an admin releases it."""


def erase_image(database: Database, blobs: BlobStore, image_id: str) -> bool:
    """Erase the record and upload of `image_id`. Return False if there is no such image.

    A worker that is moderating it loses its lease. Raises `ImageHeldError`.
    """
    erased_ids, held_ids = _erase_images(database, blobs, [image_id], "record.erase")
    database.purge_log()
    if held_ids:
        raise ImageHeldError("the image is held until an admin releases it")
    return bool(erased_ids)


def erase_uploader(database: Database, blobs: BlobStore, uploader_id: str) -> tuple[int, list[str]]:
    """Erase the records of `uploader_id`, and redact that account's reports of other images.

    Return the number of erased records, and the ids of the held ones that keep the account's data.
    """
    with database.write() as connection:
        held_ids = complaints.redact_reporter(connection, uploader_id)
    erased_count, before_seq = 0, None
    while True:
        with database.read() as connection:
            page = uploaders.list_uploads(connection, uploader_id, ERASURE_BATCH_SIZE, before_seq)
        if not page:
            database.purge_log()
            return erased_count, list(dict.fromkeys(held_ids))
        erased, held = _erase_images(
            database, blobs, [upload.id for upload in page], "uploader.erase"
        )
        erased_count, before_seq = erased_count + len(erased), page[-1].seq
        held_ids += held


def _erase_images(
    database: Database, blobs: BlobStore, ids: Sequence[str], action: audit.Action
) -> tuple[list[str], list[str]]:
    """Erase the images `ids` in one transaction. Return the erased ids, and the held ones."""
    with database.write() as connection:
        erased_ids, held_ids = records.delete_records(connection, ids)
        if erased_ids:
            standing_decisions.delete_orphaned_decisions(connection)
            audit.add_entries(connection, action, erased_ids)
            # Inside the transaction: if the storage is unavailable, the records stay for a retry.
            blobs.delete(list(map(get_upload_key, erased_ids)))
    return erased_ids, held_ids


def erase_expired(database: Database, settings: Settings) -> None:
    """Erase the thumbnails, records, deliveries and review actions that are past their lifetime."""
    for table, days in ((previews, settings.appeal_days), (skin_maps, settings.skin_map_days)):
        is_expired = table.c.finalized_at < from_now(-days * SECONDS_PER_DAY)
        is_expired &= ~complaints.has_open_complaint(table.c.image_seq)
        database.delete_in_batches(table.c.image_seq, is_expired)
    is_old = images.c.created_at < from_now(-settings.record_days * SECONDS_PER_DAY)
    # A late block gets its whole appeal period, unless records are kept for less than that.
    appeal_start = from_now(-min(settings.appeal_days, settings.record_days) * SECONDS_PER_DAY)
    is_late_block = (images.c.outcome == "block") & (images.c.revision > 1)
    is_appealable = is_late_block & (images.c.updated_at > appeal_start)
    is_contested = is_appealable | complaints.has_open_complaint(images.c.seq, "appeal")
    is_expired = is_old & (images.c.status == "done") & ~images.c.held & ~is_contested
    database.delete_in_batches(images.c.seq, is_expired, audit.count_expired_records)
    database.delete_in_batches(tables.deliveries.c.change, deliveries.EXPIRED)
    review_actions.expire_actions(database)
    with database.write() as connection:
        standing_decisions.delete_orphaned_decisions(connection)
        jobs.expire_retries(connection)  # their uploads become orphans
        # A complaint that an undo can still reopen keeps its text.
        min_age = max(settings.appeal_days * SECONDS_PER_DAY, review_actions.UNDO_SECONDS)
        redacted_count = complaints.redact_resolved(connection, min_age)
    if redacted_count:
        database.purge_log()


def delete_unneeded_upload(database: Database, blobs: BlobStore, record: Record) -> None:
    """Delete the upload of `record`, unless a job still has to decode it."""
    query = select(records.AWAITS_DECODING).where(images.c.seq == record.seq)
    with database.read() as connection:
        is_needed = connection.scalar(query)
    if not is_needed:
        blobs.delete([get_upload_key(record.id)])


def erase_orphans(database: Database, blobs: BlobStore) -> None:
    """Delete the files in `blobs` that a crash left behind, or whose retry window has ended."""
    cutoff = datetime.now(UTC) - ORPHAN_GRACE
    delete_partial_uploads(blobs, cutoff)
    installation_id = records.get_installation_id(database)
    uploads = (
        (name, written_at)
        for name, written_at in blobs.list(UPLOADS)
        if records.has_installation_id(installation_id, name)
    )
    for write_times in map(dict, batched(uploads, BATCH_SIZE, strict=False)):
        kept_names = {name for name, written_at in write_times.items() if written_at > cutoff}
        query = select(images.c.id, images.c.updated_at, records.NEEDS_UPLOAD)
        with database.read() as connection:
            rows = connection.execute(query.where(images.c.id.in_(write_times))).all()
        for image_id, updated_at, is_needed in rows:
            if is_needed:
                kept_names.add(image_id)
            # A later file came with a complaint or a backfill, whose job may not be committed yet.
            elif write_times[image_id] <= updated_at:
                kept_names.discard(image_id)
        blobs.delete([get_upload_key(name) for name in write_times.keys() - kept_names])
