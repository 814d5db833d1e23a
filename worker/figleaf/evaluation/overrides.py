"""`figleaf evaluate --from-reviews`: how often moderators overrode automatic verdicts.

`--json` prints these dataclasses field for field, so the field names are public.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN
from figleaf.core.policy import FLAGGED, ScoreRule
from figleaf.database.connection import Database
from figleaf.evaluation.decisions import ReviewedImage, encode_csv, iter_reviewed_images
from figleaf.evaluation.measurement import Targets
from figleaf.evaluation.rendering import Printer
from figleaf.evaluation.tables import Table, format_percent
from figleaf.runtime.paths import write_output_file
from figleaf.runtime.terminal import print_stderr
from figleaf.training.measures import Estimate, estimate_proportion, find_recall_threshold

BIN_COUNT = 10
MIN_BLOCK_COUNT = 20  # with fewer, a threshold would depend on one or two images
SELECTION_BIAS_NOTE = (
    "This cannot see what was never flagged: nobody reviews the images that were allowed. So it "
    "measures no recall, and never suggests a lower review threshold. For those, label a random "
    "sample of uploads and run `figleaf evaluate DIR`."
)


@dataclass(frozen=True)
class DecisionCounts:
    """Moderators' decisions on the flagged images of one score bin or reason code."""

    name: str
    allowed: int
    blocked: int
    overruled: Estimate  # the fraction that moderators allowed


@dataclass(frozen=True)
class Suggestion:
    """A threshold, and the decisions on the images that the score would no longer queue."""

    level: str  # "review" or "block"
    aim: str
    threshold: float
    allowed: int
    blocked: int


@dataclass(frozen=True)
class ScoreResults:
    """Results for the images that `score` flagged under `models`. Other models' scales differ."""

    score: str
    models: tuple[str, ...]
    bands: list[DecisionCounts]
    suggestions: list[Suggestion]


@dataclass(frozen=True)
class OverrideResults:
    decisions: int
    scores: list[ScoreResults]
    other_reasons: list[DecisionCounts]
    allowed_then_blocked: int  # allowed automatically, then blocked by a moderator
    note: str = SELECTION_BIAS_NOTE


def run_review_evaluation(
    database: Database, targets: Targets, days: float | None, *, as_json: bool, export: Path | None
) -> None:
    """Print the results for the decisions of the last `days`, and write them as CSV to `export`."""
    if export and export.is_file():
        _check_overwrite(export)
    images = list(iter_reviewed_images(database, days))
    if export:
        write_output_file(export, encode_csv(images))
        print_stderr(f"The decisions are in {export}.")
    results = measure_overrides(images, targets)
    if as_json:
        print(json.dumps(asdict(results)))
    else:
        _print_results(results)


def _check_overwrite(path: Path) -> None:
    """Raise `FigleafError` unless `path` is empty or an earlier export.

    `--csv` is easily mistaken for the option that names an input file of labels.
    """
    header = encode_csv([]).rstrip()
    with path.open("rb") as file:
        if file.read(len(header)) not in (header, b""):
            raise FigleafError(f"--csv writes decisions, and would replace {path}; name a new file")


def measure_overrides(images: Sequence[ReviewedImage], targets: Targets) -> OverrideResults:
    """Count the decisions on `images` by the reason that flagged each, and suggest thresholds."""
    by_score, by_reason = defaultdict(list), defaultdict(list)
    for image in images:
        for code in image.machine_reasons if image.machine_outcome in FLAGGED else ():
            if code in image.scores:
                by_score[code, image.models].append(image)
            else:
                by_reason[code].append(image)
    scores = [
        ScoreResults(name, models, _count_bins(name, group), _suggest_rules(name, group, targets))
        for (name, models), group in sorted(by_score.items(), key=lambda item: item[0][0])
    ]
    reasons = [_summarize_group(code, group) for code, group in sorted(by_reason.items())]
    missed = sum(image.machine_outcome == "allow" and image.outcome == "block" for image in images)
    return OverrideResults(len(images), scores, reasons, missed)


def _summarize_group(name: str, images: Sequence[ReviewedImage]) -> DecisionCounts:
    allowed, blocked = _count_decisions(images)
    return DecisionCounts(name, allowed, blocked, estimate_proportion(allowed, len(images)))


def _count_decisions(images: Iterable[ReviewedImage]) -> tuple[int, int]:
    """Return how many of `images` moderators allowed, and how many they blocked."""
    outcomes = [image.outcome for image in images]
    return outcomes.count("allow"), outcomes.count("block")


def _count_bins(score: str, images: Sequence[ReviewedImage]) -> list[DecisionCounts]:
    """Count the decisions on `images` in each non-empty bin of `score`."""
    bins = defaultdict(list)
    for image in images:
        bins[min(int(image.scores[score] * BIN_COUNT), BIN_COUNT - 1)].append(image)
    return [
        _summarize_group(f"{index / BIN_COUNT:.1f}–{(index + 1) / BIN_COUNT:.1f}", group)
        for index, group in sorted(bins.items())
    ]


def _suggest_rules(score: str, images: list[ReviewedImage], targets: Targets) -> list[Suggestion]:
    """Suggest review thresholds of `score` for full and target recall, and a block threshold."""
    # An automatic block reaches a moderator only on appeal, which is a biased sample.
    queued = [image for image in images if image.machine_outcome == "review"]
    positives = [image.scores[score] for image in queued if image.outcome == "block"]
    if len(positives) < MIN_BLOCK_COUNT:
        return []

    def count_unqueued(rule: ScoreRule) -> tuple[int, int]:
        """Count the decisions on the images that `rule` would allow or block automatically."""
        unqueued = (image for image in queued if rule.classify(image.scores[score]) != "review")
        return _count_decisions(unqueued)

    suggestions = []
    for recall in dict.fromkeys((1, targets.recall)):
        review = _floor_score(find_recall_threshold(positives, recall))
        aim = f"keeps {recall:.0%} of the blocks"
        suggestions.append(Suggestion("review", aim, review, *count_unqueued(ScoreRule(review))))
    block = None if score == BARE_SKIN else _find_block_threshold(score, queued, targets.budget)
    if block is not None:
        aim = f"at most {100 * targets.budget:g}% overruled"
        suggestions.append(Suggestion("block", aim, block, *count_unqueued(ScoreRule(0, block))))
    return suggestions


def _find_block_threshold(score: str, images: list[ReviewedImage], budget: float) -> float | None:
    """Return the lowest block threshold whose override rate has its whole interval in `budget`."""
    ranked = sorted((_floor_score(image.scores[score]), image.outcome) for image in images)
    allowed, candidates = 0, {}
    for count, (threshold, outcome) in enumerate(reversed(ranked), 1):
        allowed += outcome == "allow"
        candidates[threshold] = (allowed, count) if outcome == "block" else None
    for threshold, counts in reversed(candidates.items()):
        if counts and estimate_proportion(*counts).high <= budget:
            return threshold
    return None


def _floor_score(score: float) -> float:
    """Round `score` down to three decimals: short enough for a policy, and still flagging it."""
    return math.floor(score * 1000) / 1000


def _print_results(results: OverrideResults) -> None:
    printer = Printer()
    printer.print_heading(f"Images that moderators have decided: {results.decisions:,}")
    for result in results.scores:
        printer.print_heading(f"Flagged by {result.score}")
        printer.print_line(", ".join(result.models), "dim")
        printer.print_table(_build_table("Score", result.bands))
        _print_suggestions(printer, result)
    if results.other_reasons:
        printer.print_heading("Flagged for other reasons")
        printer.print_table(_build_table("Reason", results.other_reasons))
    if count := results.allowed_then_blocked:
        printer.print_heading(f"Allowed automatically, then blocked by a moderator: {count:,}", "")
    printer.print_footer((), [results.note])


def _build_table(title: str, groups: Sequence[DecisionCounts]) -> Table:
    rows = [
        (group.name, f"{group.allowed:,}", f"{group.blocked:,}", format_percent(group.overruled))
        for group in groups
    ]
    return Table((title, "Allowed", "Blocked", "Overruled"), rows)


def _print_suggestions(printer: Printer, results: ScoreResults) -> None:
    if not results.suggestions:
        printer.print_heading(f"Suggestions need {MIN_BLOCK_COUNT} blocks from the queue.", "")
        return
    printer.print_heading(f"Suggested for [scores.{results.score}] in a policy:", "")
    for suggestion in results.suggestions:
        cost = f"passes {suggestion.blocked:,} that moderators blocked"
        if suggestion.level == "block":
            cost = f"blocks {suggestion.allowed:,} that moderators allowed"
        benefit = f"saves {suggestion.allowed + suggestion.blocked:,} of these reviews"
        setting = f"{suggestion.level} = {suggestion.threshold:.3f}"
        printer.print_line(f"  {setting:14}  # {suggestion.aim}: {benefit}, {cost}")
