"""Queries on the records of one uploader. Each reads an index of that uploader's rows only."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, select, text

from figleaf.core.policy import OUTCOMES, Outcome, Policy
from figleaf.database.clock import from_now
from figleaf.database.records import Record
from figleaf.database.tables import changes, images, match_indexed

type _StoredRecord = Record | Row[Any]

_image = images.c
_block = changes.alias("block")
_SELECT_EVENTS = select(changes).where(changes.c.image_seq == _image.seq).correlate(images)
_IS_FIRST_VERDICT = (changes.c.revision == 1) & (changes.c.ordinal == 0)
_LAST_ALLOW = (
    _SELECT_EVENTS.with_only_columns(func.coalesce(func.max(changes.c.revision), 0))
    .where(changes.c.outcome == "allow")
    .scalar_subquery()
)
_FIRST_BLOCK = (
    _SELECT_EVENTS.with_only_columns(func.min(changes.c.revision))
    .where(changes.c.outcome == "block", changes.c.revision > _LAST_ALLOW)
    .scalar_subquery()
)
# Each blocked image, with the event that began its current block.
_BLOCKS = images.join(
    _block,
    (_block.c.image_seq == _image.seq)
    & (_block.c.revision == _FIRST_BLOCK)
    & (_block.c.ordinal == 0),
)


@dataclass(frozen=True)
class UploaderCounts:
    uploads: int
    outcomes: dict[Outcome, int]
    pending: int  # without a verdict
    held: int


@dataclass(frozen=True)
class Upload:
    """The few columns of a record that a summary needs."""

    seq: int
    id: str
    status: str
    outcome: Outcome | None
    held: bool
    created_at: datetime


def count_uploads(connection: Connection, uploader_id: str) -> UploaderCounts:
    """Return the numbers of stored records of `uploader_id`."""
    is_own = _image.uploader_id == uploader_id
    query = select(_image.outcome, func.count()).where(is_own).group_by(_image.outcome)
    counts = dict(connection.execute(query).all())
    held_count = connection.scalar(select(func.count()).where(is_own, text("held"))) or 0
    outcomes = {outcome: counts.get(outcome, 0) for outcome in OUTCOMES}
    return UploaderCounts(sum(counts.values()), outcomes, counts.get(None, 0), held_count)


def list_uploads(
    connection: Connection, uploader_id: str, limit: int, before_seq: int | None = None
) -> list[Upload]:
    """Return the newest `limit` records of `uploader_id` below `before_seq`, newest first."""
    query = select(*_image["seq", "id", "status", "outcome", "held", "created_at"])
    query = query.where(match_indexed(_image.uploader_id, uploader_id))
    query = query.where(_image.seq < before_seq) if before_seq else query
    query = query.order_by(_image.uploader_id.desc(), _image.seq.desc()).limit(limit)
    return [Upload(*row) for row in connection.execute(query)]


def count_recent_blocks(connection: Connection, uploader_id: str | None, policy: Policy) -> int:
    """Return how many records of `uploader_id` were blocked within the window of `policy`.

    The count stops at `policy.review_after_blocks`, and costs no query without that key.
    """
    if not (uploader_id and policy.review_after_blocks):
        return 0
    window_start = from_now(-timedelta(policy.recent_days).total_seconds())
    return _count_blocks(connection, uploader_id, policy, window_start)


def count_earlier_blocks(
    connection: Connection, pairs: Iterable[tuple[_StoredRecord, Policy]]
) -> defaultdict[int, int]:
    """Return `count_recent_blocks` as of the first verdict of each record of `pairs`, by `seq`.

    Blocks that were reversed or erased since then do not count.
    """
    groups = defaultdict(list)
    for record, policy in pairs:
        if record.uploader_id and policy.review_after_blocks:
            key = record.uploader_id, policy.review_after_blocks, policy.recent_days
            groups[key].append((record, policy))
    counts = defaultdict[int, int](int)
    for (uploader_id, _, _), group in groups.items():
        counts |= _count_for_group(connection, uploader_id, group[0][1], [x for x, _ in group])
    return counts


def _count_for_group(
    connection: Connection, uploader_id: str, policy: Policy, group: Sequence[_StoredRecord]
) -> dict[int, int]:
    """Return the earlier blocks for each of `group`, which is bisected until its bounds agree.

    A query may scan all of the uploader's blocks, so one for each record would be quadratic.
    """
    seqs, times = [each.seq for each in group], [each.created_at for each in group]

    def count_blocks(last_seq: int, verdict_seq: ColumnElement[int], time: datetime) -> int:
        query = select(verdict_seq).where(changes.c.image_seq.in_(seqs), _IS_FIRST_VERDICT)
        is_earlier = (_image.seq < last_seq) & (_block.c.seq < query.scalar_subquery())
        window_start = time - timedelta(policy.recent_days)
        return _count_blocks(connection, uploader_id, policy, window_start, is_earlier)

    upper_bound = count_blocks(max(seqs), func.max(changes.c.seq), min(times))
    if (
        len(group) == 1
        or upper_bound == 0
        or upper_bound == count_blocks(min(seqs), func.min(changes.c.seq), max(times))
    ):
        return dict.fromkeys(seqs, upper_bound)
    first, second = (
        _count_for_group(connection, uploader_id, policy, half)
        for half in (group[: len(group) // 2], group[len(group) // 2 :])
    )
    return first | second


def _count_blocks(
    connection: Connection,
    uploader_id: str,
    policy: Policy,
    window_start: datetime | ColumnElement[datetime],
    *conditions: ColumnElement[bool],
) -> int:
    """Count the blocks that began after `window_start`. Confirming a block does not renew it."""
    query = select(_image.seq).select_from(_BLOCKS)
    query = query.where(_image.uploader_id == uploader_id, _image.outcome == "block")
    query = query.where(_image.updated_at > window_start)  # in the index, so old blocks cost less
    query = query.where(_block.c.created_at > window_start, *conditions)
    return len(connection.execute(query.limit(policy.review_after_blocks)).all())
