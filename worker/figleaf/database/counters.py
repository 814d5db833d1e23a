"""The counters and histograms of the metrics, and the daily totals of the transparency report.

They commit with the verdicts that they count, so they are exact over any number of hosts and
after any crash. Writers only append rows, and so never block each other; the sweeper compacts them.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, null, select

from figleaf.core.periods import Period
from figleaf.database.tables import counters, daily_totals


@dataclass(frozen=True)
class Series:
    """A metric with one label: a histogram if it has `bounds`, and otherwise a counter."""

    name: str
    help: str
    label: str
    bounds: tuple[float, ...] = ()


VERDICTS = Series("figleaf_verdicts", "Automatic verdicts.", "outcome")
ERRORS = Series("figleaf_errors", "Error verdicts, by reason code.", "code")
REQUEUES = Series("figleaf_setbacks", "Requeued jobs.", "cause")
STAGES = Series(
    "figleaf_stage_seconds",
    "Time spent on one image in each stage.",
    "stage",
    (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2, 10),
)
LATENCY = Series(
    "figleaf_latency_seconds",
    "Time from accepting an image to its verdict.",
    "lane",
    (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30, 120, 600, 3600, 86400),
)
SCORES = Series("figleaf_score", "Computed scores.", "score", tuple(i / 10 for i in range(1, 11)))
DECISIONS = Series("figleaf_decisions", "Moderators' decisions.", "action")
BLOCKS = Series("figleaf_blocks", "Images that became blocked.", "decided")
REVERSALS = Series("figleaf_reversals", "Blocked images that became allowed.", "decided")
COMPLAINTS = Series("figleaf_complaints", "Received reports and appeals.", "kind")
ALL_SERIES: tuple[Series, ...] = (VERDICTS, ERRORS, REQUEUES, STAGES, LATENCY, SCORES)
ALL_SERIES += (DECISIONS, BLOCKS, REVERSALS, COMPLAINTS)

SUM = "sum"
_INSERT = insert(counters).inline()
_NEEDS_COMPACTION = select(func.count() > 10).select_from(counters)
# Sums are integers, in millionths. A sum of floats can decrease with the order of addition, which
# Prometheus would interpret as a counter reset.
_MILLION = 10**6


class Counters:
    """The sum of `parts`, which are the `counts` of other instances.

    Keys are `series|label` for a counter, and `series|label|bound or sum` for a histogram.
    `daily` has the additions to the daily totals, by day.
    """

    def __init__(self, parts: Iterable[dict[str, int]] = ()) -> None:
        self.counts: defaultdict[str, int] = defaultdict(int)
        self.daily = defaultdict[str, Counter[str]](Counter)
        for part in parts:
            for key, count in part.items():
                self.counts[key] += count

    def increment(self, series: Series, label: str, amount: int = 1) -> None:
        self.counts[f"{series.name}|{label}"] += amount

    def observe(self, series: Series, label: str, value: float) -> None:
        index = bisect_left(series.bounds, value)
        bound = series.bounds[index] if index < len(series.bounds) else "inf"
        self.counts[f"{series.name}|{label}|{bound}"] += 1
        self.counts[f"{series.name}|{label}|{SUM}"] += round(value * _MILLION)

    def add_daily(self, daily: Mapping[str, Mapping[str, int]]) -> None:
        for day, counts in daily.items():
            self.daily[day].update(counts)

    def get_labels(self, series: Series) -> set[str]:
        return {key.split("|")[1] for key in self.counts if key.startswith(f"{series.name}|")}

    def get_value(self, series: Series, *path: object) -> float:
        """Return the value of `series` at `path`: a label, then a histogram's bound or `SUM`."""
        count = self.counts.get("|".join(map(str, (series.name, *path))), 0)
        return count / _MILLION if path[1:] == (SUM,) else count


def add_counters(connection: Connection, counts: Counters) -> None:
    if counts.counts or counts.daily:
        connection.execute(_INSERT, {"counts": counts.counts, "daily_counts": counts.daily or None})


def count_requeues(connection: Connection, cause: str, job_count: int) -> None:
    if job_count:
        counts = Counters()
        counts.increment(REQUEUES, cause, job_count)
        add_counters(connection, counts)


def get_totals(connection: Connection) -> Counters:
    return Counters(connection.scalars(select(counters.c.counts)))


def get_daily_totals(connection: Connection, period: Period) -> Mapping[str, Mapping[str, int]]:
    """Return the totals of each day of `period` that has any."""
    first_day, last_day = period.since.isoformat(), period.until.isoformat()
    # One statement, so that a concurrent compaction neither hides a count nor repeats it.
    compacted = select(*daily_totals.c["day", "counts"])
    compacted = compacted.where(daily_totals.c.day.between(first_day, last_day))
    recent = select(null(), counters.c.daily_counts).where(counters.c.daily_counts.is_not(None))
    totals = Counters()
    for day, counts in connection.execute(compacted.union_all(recent)):
        totals.add_daily({day: counts} if day else counts)
    return {day: counts for day, counts in totals.daily.items() if first_day <= day <= last_day}


def needs_compaction(connection: Connection) -> bool:
    return connection.scalar(_NEEDS_COMPACTION) or False


def compact_counters(connection: Connection) -> None:
    """Replace all rows with one that holds their sum, and merge their daily counts by day."""
    rows = connection.execute(delete(counters).returning(counters)).all()
    add_counters(connection, Counters(row.counts for row in rows))
    totals = Counters()
    for row in rows:
        totals.add_daily(row.daily_counts or {})
    if totals.daily:
        statement = delete(daily_totals).where(daily_totals.c.day.in_(totals.daily))
        for row in connection.execute(statement.returning(daily_totals)).all():
            totals.add_daily({row.day: row.counts})
        new_rows = [{"day": day, "counts": counts} for day, counts in totals.daily.items()]
        connection.execute(insert(daily_totals), new_rows)
