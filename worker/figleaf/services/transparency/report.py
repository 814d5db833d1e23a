"""Builds the report from the daily totals, whose keys `database.event_counts` lists."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Literal

from pydantic import BaseModel, Field
from sqlalchemy import Connection

from figleaf.core.durations import estimate_median
from figleaf.core.periods import Period
from figleaf.core.policy import OUTCOMES
from figleaf.database import counters

Median = Annotated[
    float | None, Field(title="Median time", description="Within 5%. Null if there was none.")
]


class Uploads(BaseModel):
    """Images, by their first automatic verdict. The time is from the upload to that verdict."""

    total: int = Field(title="Total")
    allow: int = Field(title="Allowed")
    review: int = Field(title="Sent to review")
    block: int = Field(title="Blocked")
    error: int = Field(title="Not analyzed")
    median_seconds: Median


class Actions(BaseModel):
    """Images that became blocked. Confirming a block is no new action."""

    total: int = Field(title="Total")
    automatic: int = Field(title="Decided automatically")
    human: int = Field(title="Decided by a moderator")
    automated_detection: int = Field(title="Detected automatically")


class Decisions(BaseModel):
    """Moderators' decisions on any image. One that was undone counts only as undone."""

    total: int = Field(title="Total")
    allow: int = Field(title="Allowed")
    block: int = Field(title="Blocked")
    escalate: int = Field(title="Escalated")
    undone: int = Field(title="Undone")


class Reviews(BaseModel):
    """Decisions on images that Figleaf sent to review, and how long those images waited."""

    allowed: int = Field(title="Allowed")
    blocked: int = Field(title="Blocked or escalated")
    median_seconds: Median


class Reports(BaseModel):
    """Users' reports. The time is from the receipt to the decision."""

    received: int = Field(title="Received")
    actioned: int = Field(title="Actioned")
    dismissed: int = Field(title="Dismissed")
    median_seconds: Median


class Appeals(BaseModel):
    """Uploaders' appeals against a block. The time is from the receipt to the decision."""

    received: int = Field(title="Received")
    upheld: int = Field(title="Block upheld")
    reversed: int = Field(title="Block reversed")
    median_seconds: Median


class Reversals(BaseModel):
    """Blocked images that became allowed, with or without an appeal."""

    total: int = Field(title="Total")
    of_automatic: int = Field(title="Of automatic actions")
    of_human: int = Field(title="Of moderators' actions")


class RuleTotals(BaseModel):
    rule: str | None = Field(title="Rule", description="Null if a moderator named none.")
    actions: int = Field(title="Actions")
    automatic: int = Field(title="Automatic")
    human: int = Field(title="By a moderator")
    automated_detection: int = Field(title="Detected automatically")
    reports_actioned: int = Field(title="Reports actioned")
    appeals: int = Field(title="Appeals")
    reversals: int = Field(title="Reversals")


class DayTotals(BaseModel):
    day: date
    uploads: int
    automatic_actions: int
    human_actions: int
    reports: int
    appeals: int


class TransparencyReport(BaseModel):
    """The totals of a period. Each event counts on the day on which it happened."""

    since: date = Field(description="The first day.")
    until: date = Field(description="The last day, which is included.")
    time_zone: Literal["UTC"] = "UTC"
    uploads: Uploads
    actions: Actions
    decisions: Decisions
    reviews: Reviews
    reports: Reports
    appeals: Appeals
    reversals: Reversals
    rules: list[RuleTotals] = Field(description="Most actions first.")
    days: list[DayTotals] = Field(description="Those with any event, oldest first.")

    @property
    def sections(self) -> dict[str, BaseModel]:
        """The groups of totals, by field name."""
        return {name: value for name, value in self if isinstance(value, BaseModel)}


_DAY_PREFIXES = {
    "uploads": "uploads|",
    "automatic_actions": "actions|automatic|",
    "human_actions": "actions|human|",
    "reports": "received|report|",
    "appeals": "received|appeal|",
}
# The leading parts of the keys behind each field of `RuleTotals`. The rule is the last part.
_RULE_PREFIXES = {
    "actions": ("actions|",),
    "automatic": ("actions|automatic|",),
    "human": ("actions|human|",),
    "automated_detection": ("actions|automatic|automatic|", "actions|human|automatic|"),
    "reports_actioned": ("resolved|report|actioned|",),
    "appeals": ("received|appeal|",),
    "reversals": ("reversals|",),
}


def build_report(connection: Connection, period: Period) -> TransparencyReport:
    """Return the report on `period`. It reads one row a day, however many records there are."""
    daily = counters.get_daily_totals(connection, period)
    totals = defaultdict[str, int](int)
    for day_counts in daily.values():
        for key, count in day_counts.items():
            totals[key] += count

    def sum_keys(*prefixes: str) -> int:
        return sum(count for key, count in totals.items() if key.startswith(prefixes))

    def get_median(name: str) -> float | None:
        prefix = f"seconds|{name}|"
        keys = (key for key in totals if key.startswith(prefix))
        return estimate_median({int(key.removeprefix(prefix)): totals[key] for key in keys})

    return TransparencyReport(
        since=period.since,
        until=period.until,
        uploads=Uploads(
            total=sum_keys("uploads|"),
            **{outcome: sum_keys(f"uploads|{outcome}") for outcome in OUTCOMES},
            median_seconds=get_median("verdict"),
        ),
        actions=Actions(
            total=sum_keys("actions|"),
            automatic=sum_keys("actions|automatic|"),
            human=sum_keys("actions|human|"),
            automated_detection=sum_keys(*_RULE_PREFIXES["automated_detection"]),
        ),
        decisions=Decisions(
            total=sum_keys("decisions|"),
            allow=sum_keys("decisions|allow|"),
            block=sum_keys("decisions|block|"),
            escalate=sum_keys("decisions|escalate|"),
            undone=sum_keys("undone"),
        ),
        reviews=Reviews(
            allowed=sum_keys("decisions|allow|review"),
            blocked=sum_keys("decisions|block|review", "decisions|escalate|review"),
            median_seconds=get_median("review"),
        ),
        reports=Reports(
            received=sum_keys("received|report|"),
            actioned=sum_keys("resolved|report|actioned|"),
            dismissed=sum_keys("resolved|report|dismissed|"),
            median_seconds=get_median("report"),
        ),
        appeals=Appeals(
            received=sum_keys("received|appeal|"),
            upheld=sum_keys("resolved|appeal|upheld|"),
            reversed=sum_keys("resolved|appeal|reversed|"),
            median_seconds=get_median("appeal"),
        ),
        reversals=Reversals(
            total=sum_keys("reversals|"),
            of_automatic=sum_keys("reversals|automatic|"),
            of_human=sum_keys("reversals|human|"),
        ),
        rules=_list_rules(totals),
        days=_list_days(daily, totals),
    )


def _list_rules(totals: Mapping[str, int]) -> list[RuleTotals]:
    by_rule = defaultdict[str, Counter[str]](Counter)
    for key, count in totals.items():
        for name, prefixes in _RULE_PREFIXES.items():
            if count and key.startswith(prefixes):
                by_rule[key.rpartition("|")[2]][name] += count
    return [
        RuleTotals(rule=rule or None, **{name: by_rule[rule][name] for name in _RULE_PREFIXES})
        for rule in sorted(by_rule, key=lambda rule: (-by_rule[rule]["actions"], rule))
    ]


def _list_days(
    daily: Mapping[str, Mapping[str, int]], totals: Mapping[str, int]
) -> list[DayTotals]:
    keys_by_field = {
        name: [key for key in totals if key.startswith(prefix)]
        for name, prefix in _DAY_PREFIXES.items()
    }
    return [
        DayTotals(
            day=date.fromisoformat(day),
            **{
                name: sum(counts.get(key, 0) for key in keys)
                for name, keys in keys_by_field.items()
            },
        )
        for day, counts in sorted(daily.items())
    ]
