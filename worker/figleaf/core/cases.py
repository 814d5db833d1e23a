"""The types of cases: users' reports of an image, and its uploader's appeal against a block."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, get_args

CaseKind = Literal["report", "appeal"]
CASE_KINDS: tuple[CaseKind, ...] = get_args(CaseKind)
# A report is actioned or dismissed. The block that an appeal contests is upheld or reversed.
Resolution = Literal["actioned", "dismissed", "upheld", "reversed"]
# An undo reopens the cases that its decision resolved.
CaseEventKind = Literal["case_received", "case_resolved", "case_reopened"]


@dataclass(frozen=True)
class CaseEvent:
    """The details of an event that has a `CaseEventKind`. They contain no user's text or id."""

    kind: CaseKind
    ids: tuple[str, ...]  # of the reports, or of the appeal
    received_at: tuple[datetime, ...]  # of each of `ids`
    resolution: Resolution | None = None  # for "case_reopened", the one that is withdrawn
