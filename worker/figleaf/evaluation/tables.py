"""Formats an evaluation's tables and captions, for both the terminal and the HTML report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from figleaf.evaluation.results import Measurement, OutcomeCounts
from figleaf.training.measures import Estimate

type Cell = str | tuple[str, str]  # a pair is a value and its interval, shown less prominently


@dataclass(frozen=True)
class Table:
    header: Sequence[str]  # the first column labels the row; the others are numeric
    rows: Sequence[Sequence[Cell]]


def format_percent(estimate: Estimate | None) -> Cell:
    if estimate is None:
        return "-"
    return f"{estimate.value:.1%}", f"{100 * estimate.low:.1f}–{100 * estimate.high:.1f}"


def format_auc(estimate: Estimate) -> Cell:
    return f"{estimate.value:.3f}", f"{estimate.low:.3f}–{estimate.high:.3f}"


def build_outcome_table(groups: Sequence[OutcomeCounts]) -> Table:
    """Return one row for each of `groups`, which are either all labels or all directories."""
    label_counts = Counter(group.folder for group in groups)
    rows = []
    for group in groups:
        name = group.folder or group.label
        if group.folder and label_counts[group.folder] > 1:  # a CSV can mix labels in a directory
            name += f" ({group.label})"
        counts = group.allowed, group.flagged, group.abstained, group.errors
        rows.append((name, *(f"{n:,}" for n in counts), format_percent(group.flagged_share)))
    title = "Directory" if groups[0].folder else "Label"
    return Table((title, "Allowed", "Flagged", "Abstained", "Errors", "Share flagged"), rows)


def build_threshold_table(measurement: Measurement) -> Table:
    """Return one row for each operating point."""
    rows = []
    for point in measurement.points:
        threshold = _format_threshold(point.threshold)
        rates = map(format_percent, (point.recall, point.false_alarms))
        precision = "-" if point.precision is None else f"{point.precision:.1%}"
        rows.append((point.title, threshold, *rates, precision))
    return Table(("", "Threshold", "Caught", "Harmless flagged", "Precision"), rows)


def build_sweep_table(measurement: Measurement) -> Table:
    """Return one row for each threshold of the sweep, with the line that sets it in a policy."""
    rows: list[Sequence[Cell]] = []
    for point in measurement.sweep:
        threshold = _format_threshold(point.threshold)
        is_current = point.threshold == measurement.points[0].threshold
        rates = (f"{rate:.1%}" for rate in (point.recall, point.false_positive_rate))
        load = f"{point.review_load:.1%}", f"{point.abstention_load:.1%} abstained"
        line = f"scores.{measurement.score}.review = {threshold}"
        title = f"{threshold} (current)" if is_current else threshold
        rows.append((title, *rates, load, f"{point.negative_review_load:.1%}", line))
    header = "Threshold", "Caught", "Harmless flagged", "Review load", "Of harmless", "Policy line"
    return Table(header, rows)


def _format_threshold(value: float) -> str:
    """Return `value` with all its digits, and at least two."""
    return f"{value:.2f}" if round(value, 2) == value else repr(value)


def build_ranking_table(measurement: Measurement) -> Table:
    """Return one row for the score of `measurement`, and one for each member of its ensemble."""
    rows = []
    for ranking in (measurement.whole, *measurement.members):
        suffix = ", the ensemble" if ranking is measurement.whole and measurement.members else ""
        precision = f"{ranking.average_precision:.3f}"
        rows.append((ranking.name + suffix, format_auc(ranking.auc), precision))
    return Table(("", "AUC", "Average precision"), rows)


def build_directory_table(measurement: Measurement) -> Table:
    rows = [
        (row.folder, row.label, f"{row.scored:,}", format_percent(row.flagged), format_auc(row.auc))
        for row in measurement.folders
    ]
    return Table(("Directory", "Label", "Scored", "Flagged", "AUC"), rows)


def format_counts(result: Measurement) -> str:
    """Return a caption with the numbers of scored and unscored images in `result`."""
    text = f"{result.positives:,} {result.category} against {result.negatives:,} harmless images."
    if result.unscored_positives or result.unscored_negatives:
        text += f" Excluded, with no {result.score} score: {result.unscored_positives:,} "
        text += f"{result.category} and {result.unscored_negatives:,} harmless."
    return text


def format_title(measurement: Measurement) -> str:
    suffix = "" if measurement.score == measurement.category else f" on {measurement.category}"
    return f"The {measurement.score} score{suffix}"
