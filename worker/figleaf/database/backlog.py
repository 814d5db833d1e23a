"""The size and age of the queues. They are computed from the rows, so they cannot drift."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

from sqlalchemy import Connection, Select, bindparam, func, select, text

from figleaf.database.clock import NOW, get_age_seconds
from figleaf.database.tables import IN_REVIEW, UNFINISHED_STATES, Lane, images, match_indexed

# Neither database can count rows without reading them. A queue beyond this limit is divided into
# equal ranges of `seq`, and the density of each is estimated from its first `SAMPLE_SIZE` rows.
EXACT_COUNT_LIMIT = 20_000
SEGMENT_COUNT, SAMPLE_SIZE = 10, 1000

_image = images.c
_OLDEST_REVIEW = select(NOW, _image.updated_at).where(text(IN_REVIEW)).order_by(_image.updated_at)
_MAX_SEQ = 2**63 - 1


@dataclass(frozen=True)
class Backlog:
    size: int
    age_seconds: float  # of the oldest job


def count_backlog(connection: Connection, lane: Lane) -> int:
    """Return the number of unfinished jobs in `lane`, estimated beyond `EXACT_COUNT_LIMIT`."""
    return sum(_count_jobs(connection, state, lane) for state in UNFINISHED_STATES)


def get_backlog(connection: Connection, lane: Lane) -> Backlog:
    queries = (_build_oldest_query(state, lane) for state in UNFINISHED_STATES)
    age_seconds = max(get_age_seconds(connection, query) for query in queries)
    return Backlog(count_backlog(connection, lane), age_seconds)


def get_review_age(connection: Connection) -> float:
    """Return the longest time, in seconds, that an image has awaited review."""
    return get_age_seconds(connection, _OLDEST_REVIEW.limit(1))


def _count_jobs(connection: Connection, state: str, lane: Lane) -> int:
    def count_range(start: int, end: int, limit: int) -> tuple[int, int]:
        """Return the count and last `seq` of the first `limit` jobs in (`start`, `end`]."""
        parameters = {"start": start, "end": end, "limit": limit}
        return connection.execute(_build_count_query(state, lane), parameters).one()

    total, offset = count_range(0, _MAX_SEQ, EXACT_COUNT_LIMIT)
    if total < EXACT_COUNT_LIMIT:
        return total
    newest = _select_jobs(state, lane).order_by(_image.lane.desc(), _image.seq.desc()).limit(1)
    length = (connection.scalar(newest) or offset) - offset
    bounds = (offset + length * index // SEGMENT_COUNT for index in range(SEGMENT_COUNT + 1))
    for start, end in pairwise(bounds):
        count, last_seq = count_range(start, end, SAMPLE_SIZE)
        total += count if count < SAMPLE_SIZE else count * (end - start) // (last_seq - start)
    return total


# Statements are built once, since building one costs more than executing it.
@cache
def _select_jobs(state: str, lane: Lane) -> Select[Any]:
    return select(_image.seq).where(text(state), match_indexed(_image.lane, lane))


@cache
def _build_count_query(state: str, lane: Lane) -> Select[int, Any]:
    query = _select_jobs(state, lane).order_by(_image.lane, _image.seq).limit(bindparam("limit"))
    sample = query.where(_image.seq > bindparam("start"), _image.seq <= bindparam("end")).subquery()
    return select(func.count(), func.max(sample.c.seq))


@cache
def _build_oldest_query(state: str, lane: Lane) -> Select[Any, Any]:
    query = _select_jobs(state, lane).order_by(_image.lane, _image.seq).limit(1)
    return query.with_only_columns(NOW, _image.updated_at)
