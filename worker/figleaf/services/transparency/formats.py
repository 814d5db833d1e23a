"""The report as text and as CSV, and the labels that the HTML page shares with the text."""

import csv
import io

from pydantic import BaseModel

from figleaf.runtime.terminal import escape_formula, escape_text
from figleaf.services.transparency.report import RuleTotals, TransparencyReport

NO_RULE = "(no rule named)"
_UNIT_SECONDS = {"days": 86400, "h": 3600, "min": 60, "s": 1}


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "none"
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if (amount := seconds / unit_seconds) >= 2:
            return f"{amount:.1f} {unit}" if amount < 100 else f"{amount:.0f} {unit}"
    return f"{1000 * seconds:.0f} ms"


def label_values(totals: BaseModel) -> dict[str, str]:
    """Return the formatted values of `totals`, by the titles of their fields."""
    values = {}
    for name, field in type(totals).model_fields.items():
        value = getattr(totals, name)
        if name == "rule":
            text = escape_text(value or NO_RULE)
        else:
            text = format_duration(value) if name == "median_seconds" else f"{value:,}"
        values[field.title or name] = text
    return values


def format_text(report: TransparencyReport) -> str:
    lines = [f"Transparency report: {report.since} to {report.until}, both included, in UTC"]
    for name, section in report.sections.items():
        lines += ["", f"{name.capitalize()}: {section.__doc__}"]
        lines += (f"  {title:24}{text:>12}" for title, text in label_values(section).items())
    if rules := [label_values(rule) for rule in report.rules]:
        table = [list(rules[0]), *(list(rule.values()) for rule in rules)]
        rule_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines.append("")
        for rule, *cells in table:
            lines.append(
                "  ".join([rule.ljust(rule_width), *map(str.rjust, cells, widths, strict=True)])
            )
    return "\n".join([*lines, "", "Medians are within 5%.", ""])


def format_csv(report: TransparencyReport) -> str:
    """Return one row for each total, and for each total of each rule."""
    rows = [
        (f"{section_name}.{name}", "", value)
        for section_name, section in report.sections.items()
        for name, value in section
    ]
    rows += [
        (f"rules.{name}", escape_formula(rule.rule or NO_RULE), getattr(rule, name))
        for rule in report.rules
        for name in RuleTotals.model_fields
        if name != "rule"
    ]
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(["since", "until", "metric", "rule", "value"])
    writer.writerows((report.since, report.until, *row) for row in rows)
    return file.getvalue()
