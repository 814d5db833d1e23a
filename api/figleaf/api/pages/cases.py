"""The reports and appeals that a card displays."""

from dataclasses import dataclass, field

from sqlalchemy import Connection

from figleaf.database import complaints, preview_jobs
from figleaf.database.complaints import Complaint
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.services.review import access

MAX_DISPLAYED = 20  # of each kind


@dataclass(frozen=True)
class Case:
    reports: list[Complaint] = field(default_factory=list)  # newest first, resolved ones included
    appeals: list[Complaint] = field(default_factory=list)
    open_report_count: int = 0
    has_open_appeal: bool = False
    is_own_appeal: bool = False  # so another moderator must decide
    is_preview_pending: bool = False  # a worker has yet to decode the file that came with it

    @property
    def is_open(self) -> bool:
        return self.has_open_appeal or self.open_report_count > 0


def build_case(connection: Connection, record: Record, key: ApiKey) -> Case:
    """Return the case of `record` as `key` sees it. Without complaints, it costs one query."""
    if not complaints.has_complaints(connection, record.seq):
        return Case()
    counts = complaints.count_open(connection, [record.seq]).get(record.seq, {})
    return Case(
        complaints.list_complaints(connection, record.seq, "report", MAX_DISPLAYED),
        complaints.list_complaints(connection, record.seq, "appeal", MAX_DISPLAYED),
        counts.get("report", 0),
        "appeal" in counts,
        access.is_own_appeal(connection, record, key),
        preview_jobs.is_pending(connection, record.seq),
    )
