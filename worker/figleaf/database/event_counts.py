"""What each event of an image's history adds to the daily totals, and to the metrics.

A total's key is one of these, joined by "|". None identifies an image or a person.

    uploads     outcome of the first verdict
    actions     decider, detector, rule         an image became blocked
    reversals   the block's decider, its rule   a blocked image became allowed
    decisions   action, previous outcome        by a moderator
    undone
    received    "report" or "appeal", rule
    resolved    "report" or "appeal", resolution, rule
    seconds     "verdict", "review", "report" or "appeal", then a bucket of `core.durations`
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from typing import Any

from sqlalchemy import Connection, Row, bindparam, select

from figleaf.core.decision import Decision
from figleaf.core.durations import find_bucket
from figleaf.core.verdict import build_public_statement
from figleaf.database import counters
from figleaf.database.counters import Counters
from figleaf.database.tables import changes

type _Key = tuple[str, ...]
type _Position = tuple[int, int, int]  # `image_seq`, `revision` and `ordinal`

_SERIES = {  # the second part of the key is the label
    "actions": counters.BLOCKS,
    "reversals": counters.REVERSALS,
    "decisions": counters.DECISIONS,
    "received": counters.COMPLAINTS,
}
# Of an image's many reports, only the new one is read.
_SELECT_EVENTS = (
    select(changes)
    .where(changes.c.image_seq.in_(bindparam("seqs", expanding=True)))
    .where((changes.c.kind != "case_received") | (changes.c.ordinal >= bindparam("ordinal")))
    .order_by(*changes.c["image_seq", "revision", "ordinal"])
)


def count_upload(
    counts: Counters, decision: Decision | Row[Any], accepted_at: datetime, decided_at: datetime
) -> None:
    """Add an image's first verdict `decision` to `counts`. It needs no query."""
    keys = [("uploads", decision.outcome), _build_time_key("verdict", accepted_at, decided_at)]
    if decision.outcome == "block":
        keys.append(_build_action_key(decision))
    _add_keys(counts, decided_at, keys)


def count_stored_events(connection: Connection, positions: Collection[_Position]) -> None:
    """Count the events at `positions`, which this transaction stored, and which follow others."""
    parameters = {
        "seqs": list({image_seq for image_seq, _, _ in positions}),
        "ordinal": min(ordinal or 2**31 - 1 for _, _, ordinal in positions),
    }
    histories, counts = defaultdict(list), Counters()
    for row in connection.execute(_SELECT_EVENTS, parameters):
        histories[row.image_seq].append(row)
    for events in histories.values():
        for event, counted_at, keys, sign in _replay_history(events):
            if (event.image_seq, event.revision, event.ordinal) in positions:
                _add_keys(counts, counted_at, keys, sign)
    counters.add_counters(connection, counts)


def count_history(counts: Counters, events: Sequence[Row[Any]], accepted_at: datetime) -> None:
    """Add all `events` of one image, oldest first, to `counts`."""
    count_upload(counts, events[0], accepted_at, events[0].created_at)
    for _, counted_at, keys, sign in _replay_history(events):
        _add_keys(counts, counted_at, keys, sign)


def _replay_history(
    events: Sequence[Row[Any]],
) -> Iterator[tuple[Row[Any], datetime, list[_Key], int]]:
    """Yield (event, time to count at, keys, +1 or −1) for `events` after the first verdict.

    An undo subtracts what its decision added, on that decision's day.
    """
    in_effect, resolutions = [events[0]], dict[tuple[str, ...], Row[Any]]()
    for event in events[1:]:
        if event.kind == "undo":
            undone = in_effect.pop()
            yield event, undone.created_at, list(_iter_revision_keys(undone, in_effect)), -1
            yield event, event.created_at, [("undone",)], 1
        elif event.kind == "case_received":
            keys: list[_Key] = [("received", event.case_event.kind, event.rule or "")]
            yield event, event.created_at, keys * len(event.case_event.ids), 1
        elif event.kind == "case_resolved":
            resolutions[event.case_event.ids] = event
            yield event, event.created_at, list(_iter_resolution_keys(event)), 1
        elif event.kind == "case_reopened":
            withdrawn = resolutions[event.case_event.ids]
            yield event, withdrawn.created_at, list(_iter_resolution_keys(withdrawn)), -1
        else:
            yield event, event.created_at, list(_iter_revision_keys(event, in_effect)), 1
            in_effect.append(event)


def _iter_revision_keys(event: Row[Any], earlier: Sequence[Row[Any]]) -> Iterator[_Key]:
    """Yield the keys of `event`, which follows the events `earlier` that were not undone."""
    previous = earlier[-1]
    if event.kind in ("allow", "block", "escalate"):
        yield "decisions", event.kind, previous.outcome
        if previous.outcome == "review":
            *_, queued = takewhile(lambda each: each.outcome == "review", reversed(earlier))
            yield _build_time_key("review", queued.created_at, event.created_at)
    # A block lasts until an allow: an image that returns to review is still not published.
    since_allowed = takewhile(lambda each: each.outcome != "allow", reversed(earlier))
    blocks = [each for each in since_allowed if each.outcome == "block"]
    if event.outcome == "block" and not blocks:
        yield _build_action_key(event)
    elif event.outcome == "allow" and blocks:
        yield "reversals", _name_method(not blocks[-1].by_moderator), blocks[-1].rule or ""


def _iter_resolution_keys(event: Row[Any]) -> Iterator[_Key]:
    case = event.case_event
    for received_at in case.received_at:
        yield "resolved", case.kind, case.resolution, event.rule or ""
        yield _build_time_key(case.kind, received_at, event.created_at)


def _build_action_key(block: Decision | Row[Any]) -> _Key:
    statement = build_public_statement(block.outcome, block.reasons, block.rule, block.by_moderator)
    methods = statement["automated_decision"], statement["automated_detection"]
    return "actions", *map(_name_method, methods), block.rule or ""


def _build_time_key(name: str, start: datetime, end: datetime) -> _Key:
    return "seconds", name, str(find_bucket((end - start).total_seconds()))


def _name_method(is_automatic: bool | None) -> str:
    return "automatic" if is_automatic else "human"


def _add_keys(counts: Counters, time: datetime, keys: Sequence[_Key], sign: int = 1) -> None:
    day_counts = counts.daily[time.date().isoformat()]
    for key in keys:
        day_counts["|".join(key)] += sign
        if sign > 0 and (series := _SERIES.get(key[0])):  # a metric must not decrease
            counts.increment(series, key[1])
