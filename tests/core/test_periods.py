from datetime import UTC, datetime

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.periods import parse_date, parse_period


@pytest.mark.parametrize(
    "text",
    [
        *("2027-01-31", " 2027/1/31", "2027.01.31", "20270131", "31.01.2027", "1/31/2027"),
        *("31 Jan 2027", "January 31st, 2027"),
    ],
)
def test_a_day_is_read_in_any_unambiguous_form(text):
    period = parse_date(text)
    assert (str(period.since), period.day_count) == ("2027-01-31", 1)


@pytest.mark.parametrize(
    ("text", "since", "until"),
    [
        ("2028", "2028-01-01", "2028-12-31"),
        ("2028-02", "2028-02-01", "2028-02-29"),
        ("feb 2027", "2027-02-01", "2027-02-28"),
        ("2027-Q4", "2027-10-01", "2027-12-31"),
        ("Q2 2027", "2027-04-01", "2027-06-30"),
        ("03/03/2027", "2027-03-03", "2027-03-03"),
    ],
)
def test_a_period_includes_all_of_both_ends(text, since, until):
    period = parse_period(text, text)
    assert (str(period.since), str(period.until)) == (since, until)


def test_relative_days_are_in_utc():
    period = parse_period("Yesterday", "today")
    assert period.day_count == 2
    assert period.start_time < datetime.now(UTC) < period.end_time


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("03/04/2027", "ambiguous: write 2027-03-04 or 2027-04-03"),
        ("2027-01-31T18:00:00+02:00", "whole days in UTC"),
        ("0001-01-01", "not in the years"),
        ("2031", "ends on 2030-12-31, before it starts"),
        *((text, "not a date") for text in ("", "2027-02-30", "2027-13", "1/2/27", "0/5/2027")),
    ],
)
def test_an_unusable_date_gets_a_message(text, message):
    with pytest.raises(FigleafError, match=message):
        parse_period(text, "2030")
