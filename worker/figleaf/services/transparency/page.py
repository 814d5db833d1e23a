"""The report as HTML with SVG charts, which needs no script and no other resource."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from figleaf.services.transparency.formats import label_values
from figleaf.services.transparency.report import TransparencyReport

REPORT_PACKAGE = "figleaf.services.transparency"
# A bar's unit, by the most days that it serves, with the length of its prefix of an ISO date.
_UNITS = {92: ("day", 10), 5 * 366: ("month", 7)}
_CHARTS = {  # the labels of the stacked fields of `DayTotals`, by title
    "Uploads": {"uploads": "Uploads"},
    "Actions": {"automatic_actions": "Automatic", "human_actions": "By a moderator"},
    "Reports and appeals": {"reports": "Reports", "appeals": "Appeals"},
}
_TEMPLATES = Environment(
    loader=PackageLoader(REPORT_PACKAGE),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"labelled": label_values, "thousands": "{:,}".format}


@dataclass(frozen=True)
class Chart:
    title: str
    series: list[str]
    bars: dict[str, list[int]]  # the value of each of `series`, by day, month or year

    @property
    def maximum(self) -> int:
        return max(map(sum, self.bars.values()))


def render_section(report: TransparencyReport) -> Markup:
    """Return `report` as an element for a page that has a heading and `transparency.css`."""
    template = _TEMPLATES.get_template("section.html")
    return Markup(template.render(report=report, charts=_build_charts(report)))


def render_document(report: TransparencyReport) -> str:
    style = Markup(files(REPORT_PACKAGE).joinpath("static/transparency.css").read_text("utf-8"))
    template = _TEMPLATES.get_template("document.html")
    return template.render(report=report, style=style, section=render_section(report))


def _build_charts(report: TransparencyReport) -> list[Chart]:
    day_count = (report.until - report.since).days + 1
    unit, length = next((_UNITS[limit] for limit in _UNITS if day_count <= limit), ("year", 4))
    days = (report.since + timedelta(offset) for offset in range(day_count))
    totals = {label: Counter[str]() for label in {str(day)[:length]: None for day in days}}
    for day in report.days:
        totals[str(day.day)[:length]].update(day.model_dump(exclude={"day"}))
    return [
        Chart(
            f"{title} per {unit}",
            list(series.values()),
            {label: [counts[name] for name in series] for label, counts in totals.items()},
        )
        for title, series in _CHARTS.items()
    ]
