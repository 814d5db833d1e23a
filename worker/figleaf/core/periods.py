"""Dates as users type them, and periods of whole days in UTC."""

import calendar
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta

from figleaf.core.errors import FigleafError

MIN_YEAR, MAX_YEAR = 1970, 2999

_FORMS = "write a day as 2027-01-31, or a month, quarter or year as 2027-01, 2027-Q1 or 2027"
_NAMED_DAYS = "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y"
_NAMED_MONTHS = "%B %Y", "%b %Y"


@dataclass(frozen=True)
class Period:
    """The days from `since` to `until`, both included."""

    since: date
    until: date

    @property
    def day_count(self) -> int:
        return (self.until - self.since).days + 1

    @property
    def start_time(self) -> datetime:
        return datetime.combine(self.since, time(), UTC)

    @property
    def end_time(self) -> datetime:
        """The first instant after the period."""
        return self.start_time + timedelta(days=self.day_count)


def parse_period(since: str | None, until: str | None) -> Period:
    """Return the period from the start of `since` to the end of `until`. None is no bound."""
    first_day = parse_date(since).since if since is not None else date(MIN_YEAR, 1, 1)
    last_day = parse_date(until).until if until is not None else date(MAX_YEAR, 12, 31)
    if last_day < first_day:
        raise FigleafError(f"the period ends on {last_day}, before it starts on {first_day}")
    return Period(first_day, last_day)


def parse_date(text: str) -> Period:
    """Return the day, month, quarter or year that `text` names. Raises `FigleafError`."""
    try:
        period = _parse_words(" ".join(text.lower().replace(",", " ").split()))
    except ValueError, OverflowError:
        raise FigleafError(f"{text[:80]!r} is not a date: {_FORMS}") from None
    if not MIN_YEAR <= period.since.year <= MAX_YEAR:
        raise FigleafError(f"{text[:80]!r} is not in the years {MIN_YEAR} to {MAX_YEAR}")
    return period


def _parse_words(text: str) -> Period:
    if text in ("today", "now", "yesterday"):
        day = datetime.now(UTC).date() - timedelta(days=text == "yesterday")
    elif match := re.fullmatch(r"(\d{4})(?:[-/. ]?q([1-4]))?", text):
        return _span_months(int(match[1]), 3 * int(match[2] or 1) - 2, 3 if match[2] else 12)
    elif match := re.fullmatch(r"q([1-4])[-/. ]?(\d{4})", text):
        return _span_months(int(match[2]), 3 * int(match[1]) - 2, 3)
    elif match := re.fullmatch(r"(\d{4})[-/.](\d\d?)", text):
        return _span_months(int(match[1]), int(match[2]), 1)
    elif match := re.fullmatch(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)", text):
        day = date(*map(int, match.groups()))
    elif match := re.fullmatch(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})", text):
        day = _resolve_order(*map(int, match.groups()))
    elif month := _match_formats(text, _NAMED_MONTHS):
        return _span_months(month.year, month.month, 1)
    elif re.search(r"\d:\d\d", text):
        raise FigleafError(f"{text[:80]!r} has a time, but a period is whole days in UTC: {_FORMS}")
    else:
        without_ordinal = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text)
        day = _match_formats(without_ordinal, _NAMED_DAYS) or date.fromisoformat(text)
    return Period(day, day)


def _resolve_order(first: int, second: int, year: int) -> date:
    """Return the date whose day and month are `first` and `second`, if only one order is valid."""
    month, day = sorted((first, second))
    result = date(year, month, day)
    if month < day <= 12:
        raise FigleafError(f"the date is ambiguous: write {result} or {date(year, day, month)}")
    return result


def _match_formats(text: str, formats: tuple[str, ...]) -> date | None:
    for date_format in formats:
        try:
            return date.strptime(text, date_format)
        except ValueError:
            continue
    return None


def _span_months(year: int, month: int, month_count: int) -> Period:
    last_month = month + month_count - 1
    last_day = calendar.monthrange(year, last_month)[1]
    return Period(date(year, month, 1), date(year, last_month, last_day))
