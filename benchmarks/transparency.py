"""A year of daily totals and decisions for `million`, and the queries that read them."""

import random
from datetime import UTC, datetime, timedelta
from functools import cache
from types import SimpleNamespace

from sqlalchemy import Text, cast, insert, literal, select

from figleaf.core.cases import CaseEvent
from figleaf.core.periods import parse_period
from figleaf.database import counters, event_counts
from figleaf.database.tables import changes, images
from figleaf.services.transparency.report import build_report

YEAR_START = datetime(2026, 1, 1, tzinfo=UTC)


def generate_history(generator, accepted_at):
    """Return one image's events: 5% are reviewed, 2% are blocked, a fifth of blocks appealed."""
    events = []

    def add_event(kind, outcome, median_seconds, case_event=None):
        start = events[-1].created_at if events else accepted_at
        time = start + timedelta(seconds=median_seconds * generator.lognormvariate(0, 1))
        rule = f"rule_{generator.randrange(5)}" if outcome == "block" else None
        values = {"kind": kind, "outcome": outcome, "rule": rule, "case_event": case_event}
        values |= {"created_at": time, "reasons": (), "by_moderator": kind != "verdict"}
        events.append(SimpleNamespace(**values))

    add_event("verdict", *generator.choices(["allow", "review", "block"], [93, 5, 2]), 0.1)
    if events[-1].outcome == "review":
        add_event(*[generator.choice(["allow", "block"])] * 2, 3600)
    if events[-1].outcome == "block" and generator.random() < 0.2:
        add_event("case_received", "block", 86400, CaseEvent("appeal", ("id",), ()))
        resolved = CaseEvent("appeal", ("id",), (events[-1].created_at,), "reversed")
        add_event("allow", "allow", 7200)
        add_event("case_resolved", "allow", 0, resolved)
    return events


@cache  # both backends use the same counts, which take a quarter of a minute for a million
def count_uploads(size):
    """Return the counts of `size` uploads over 2026."""
    generator, counts = random.Random(0), counters.Counters()
    for index in range(size):
        accepted_at = YEAR_START + timedelta(days=365 * index / size)
        event_counts.count_history(counts, generate_history(generator, accepted_at), accepted_at)
    return counts


def fill_history(database, size):
    """Store the counts of `size` uploads, and a decision on each block by one of five keys."""
    counts = count_uploads(size)
    values = {
        "image_seq": images.c.seq,
        "revision": literal(2),
        "outcome": images.c.outcome,
        "reasons": literal((), changes.c.reasons.type),
        "kind": literal("block"),
        "actor_id": "key-" + cast(images.c.seq % 5, Text),
    }
    rows = select(*values.values()).where(images.c.outcome == "block")
    with database.write() as connection:
        counters.add_counters(connection, counts)
        counters.compact_counters(connection)
        connection.execute(insert(changes).from_select(values, rows))


def read_report(period, database):
    with database.read() as connection:
        assert build_report(connection, parse_period(period, period)).uploads.total
