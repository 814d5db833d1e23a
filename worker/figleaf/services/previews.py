"""Turns the file that came with a complaint into previews, and deletes it."""

import logging
import math
from collections.abc import Sequence
from typing import IO

from figleaf.core.errors import ModerationError
from figleaf.core.findings import Findings, Reason
from figleaf.core.limits import Limits
from figleaf.core.views import WHOLE
from figleaf.database import preview_jobs
from figleaf.database.connection import Database
from figleaf.database.records import Record
from figleaf.media.content import compute_sha256
from figleaf.media.stream import ViewStream
from figleaf.media.thumbnails import PREVIEW_SIDE, encode_preview
from figleaf.services.retention import delete_unneeded_upload
from figleaf.settings import Settings
from figleaf.storage.blobs import BlobStore, get_upload_key

MAX_ATTEMPTS = 2  # a file that kills the process that often is dropped
MAX_FRAMES = 16  # a report may concern any frame, so they are sampled evenly

log = logging.getLogger(__name__)


def get_timeout_seconds(settings: Settings) -> float:
    return max(settings.picture_seconds, settings.video_timeout_seconds)


def run_next_job(settings: Settings, database: Database, blobs: BlobStore) -> bool:
    """Make the previews of the oldest due job. Return False if no job is due."""
    with database.write() as connection:
        job = preview_jobs.claim_job(connection, get_timeout_seconds(settings))
    if job is None:
        return False
    (record, attempts), jpegs = job, {}
    if attempts < MAX_ATTEMPTS and (file := blobs.open(get_upload_key(record.id))):
        with file:
            jpegs = _render_previews(file, record, settings.limits)
    with database.write() as connection:
        preview_jobs.finish_job(connection, record.seq, jpegs)
    delete_unneeded_upload(database, blobs, record)
    return True


def _render_previews(file: IO[bytes], record: Record, limits: Limits) -> dict[str, bytes]:
    """Return JPEGs by view label. They are fewer or none if `file` does not decode."""
    if record.findings is None or compute_sha256(file) != record.sha256:
        return {}
    labels, jpegs = _select_labels(record.findings, record.reasons), {}
    try:
        for view in ViewStream(file, limits, PREVIEW_SIDE):
            if view.location.label in labels:
                jpegs[view.location.label] = encode_preview(view)
            if len(jpegs) == len(labels):
                break
    except ModerationError as error:
        log.warning("a complaint's file did not decode: %s", error, extra={"picture": record.id})
    return jpegs


def _select_labels(findings: Findings, reasons: Sequence[Reason]) -> set[str]:
    """Return the labels of the views that `reasons` name, of the riskiest, and of some frames."""
    frames = [view for view in findings.views if not view.box]
    named = [findings.view, *(view for reason in reasons for view in reason.views)]
    sampled = frames[:: math.ceil(len(frames) / MAX_FRAMES) or 1]
    return {view.label for view in (WHOLE, *named, *(x.whole_frame for x in named), *sampled)}
