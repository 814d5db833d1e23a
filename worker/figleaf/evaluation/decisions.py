"""Reads moderators' final decisions, each with its automatic verdict, and exports them as CSV."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import batched

from sqlalchemy import select

from figleaf.core.policy import Outcome
from figleaf.database.clock import from_now
from figleaf.database.connection import Database
from figleaf.database.history import History, get_histories
from figleaf.database.records import Record
from figleaf.database.search import PAGE_SIZE, iter_newest_first
from figleaf.database.tables import IS_REVISION, changes, images
from figleaf.runtime.terminal import escape_formula


@dataclass(frozen=True, slots=True)
class ReviewedImage:
    """A row of the CSV export. The field names are its public columns, with one for each score."""

    id: str
    external_id: str | None
    sha256: str | None
    policy: str
    models: tuple[str, ...]
    machine_outcome: Outcome  # of the automatic verdict
    machine_reasons: tuple[str, ...]
    outcome: Outcome  # the moderator's: allow or block
    escalated: bool
    decided_by: str | None
    decided_at: datetime
    scores: dict[str, float]


def iter_reviewed_images(database: Database, days: float | None = None) -> Iterator[ReviewedImage]:
    """Yield the images that a moderator acted on in the last `days`, or ever, newest first.

    A decision that was undone or replaced is ignored.
    """
    actions = select(changes.c.seq).where(
        changes.c.image_seq == images.c.seq, changes.c.kind != "verdict", IS_REVISION
    )
    if days:
        actions = actions.where(changes.c.created_at > from_now(-days * 86400))
    rows = iter_newest_first(database, select(images).where(actions.exists()))
    for records in batched(map(Record.from_row, rows), PAGE_SIZE, strict=False):
        with database.read() as connection:
            histories = get_histories(connection, [record.seq for record in records])
        yield from filter(None, (_build_row(record, histories[record.seq]) for record in records))


def _build_row(record: Record, history: History) -> ReviewedImage | None:
    """Return `record` with the last decision in `history`, or None if no decision is in effect."""
    # A release is no decision about the content, and copies would count one decision many times.
    events = [event for event in history.effective_events if event.kind not in ("release", "copy")]
    if not (verdict := history.last_verdict) or (decision := events[-1]).kind == "verdict":
        return None
    return ReviewedImage(
        record.id,
        record.external_id,
        record.sha256,
        record.policy,
        record.findings.models if record.findings else (),
        verdict.outcome,
        tuple(dict.fromkeys(reason.code for reason in verdict.reasons)),
        decision.outcome,
        decision.kind == "escalate",
        decision.decided_by,
        decision.changed_at,
        record.findings.scores if record.findings else {},
    )


def encode_csv(rows: Sequence[ReviewedImage]) -> bytes:
    """Return `rows` as CSV, with the byte order mark that Excel needs to detect UTF-8."""
    columns = [field.name for field in fields(ReviewedImage) if field.name != "scores"]
    score_names = sorted({name for row in rows for name in row.scores})
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow([*columns, *score_names])
    for row in rows:
        cells = (_format_cell(getattr(row, column)) for column in columns)
        writer.writerow([*cells, *map(row.scores.get, score_names)])
    return buffer.getvalue().encode("utf-8-sig")


def _format_cell(value: str | bool | datetime | tuple[str, ...] | None) -> str:
    """Return `value` as text that a spreadsheet does not evaluate."""
    match value:
        case bool():
            return str(value).lower()
        case datetime():
            return value.isoformat(timespec="seconds")
    return escape_formula(" ".join(value) if isinstance(value, tuple) else value or "")
