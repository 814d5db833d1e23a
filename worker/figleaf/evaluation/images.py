"""Evaluates the models that score whole images: classifiers and networks."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Thresholds
from figleaf.evaluation.measurement import ScoredImage, Targets, group_by_directory, measure_score
from figleaf.evaluation.results import Evaluation, OutcomeCounts
from figleaf.media.files import FoundFile
from figleaf.runtime.terminal import track_progress
from figleaf.scanning.scanner import FileScanner, extract_member_scores, extract_skin_map_png
from figleaf.training.datasets import SkippedImage
from figleaf.training.labels import NEGATIVE_LABEL, LabelledImage, list_categories
from figleaf.training.measures import estimate_proportion

MIN_SAMPLE_SIZE = 30  # with fewer scored images in a class, the results include a warning


def evaluate_images(
    images: Sequence[LabelledImage],
    source: str,
    scanner: FileScanner,
    targets: Targets,
    jobs: int | None,
) -> Evaluation:
    """Scan `images`, and measure each score on each category. `source` is the report's heading.

    Raises `FigleafError` if no score can be measured.
    """
    scored, defaults = _score_images(images, scanner, jobs)
    errors = [
        SkippedImage(item.image.name, item.decision.reasons[0].detail)
        for item in scored
        if item.decision.outcome == "error"
    ]
    rules, categories = scanner.policy.resolve_rules(defaults), list_categories(images)
    score_names = sorted(defaults, key=lambda name: rules[name].review is None)  # ignored ones last
    measurements, notes = [], []
    for category in categories:
        for score in _select_scores(category, score_names, categories):
            is_ignored = (rule := rules[score]).review is None
            rule = replace(rule, review=defaults[score].nominal) if is_ignored else rule
            if not (result := measure_score(scored, category, score, rule, targets)):
                notes.append(f"{category} or {NEGATIVE_LABEL} has no image with a {score} score.")
                continue
            measurements.append(result)
            sizes = {category: result.positives, NEGATIVE_LABEL: result.negatives}
            notes += [
                f"The label {label} has fewer than {MIN_SAMPLE_SIZE} scored images: rely on the "
                "intervals, and do not set a threshold from so few."
                for label, size in sizes.items()
                if size < MIN_SAMPLE_SIZE
            ]
            if is_ignored:
                notes.append(f"The policy ignores {score}, so its default threshold is shown.")
    if not measurements:
        causes = [*notes[:1], *(f"{error.name}: {error.cause}" for error in errors[:1])]
        if any(not item.scores and item.decision.outcome != "error" for item in scored):
            causes.append("Colour classifiers do not score greyscale or strongly tinted images.")
        raise FigleafError(" ".join([f"{source}: nothing can be measured.", *causes]))

    by_label, by_directory = [], []
    for label in [*categories, None]:
        items = [item for item in scored if item.image.category == label]
        by_label.append(_count_outcomes(items, None))
        for directory, group in group_by_directory(items).items():
            by_directory.append(_count_outcomes(group, directory))
    models, policy = [model.id for model in scanner.models.members], scanner.policy.id
    notes = list(dict.fromkeys([*notes, *_check_duplicates(scored)]))
    return Evaluation(source, models, policy, by_label, by_directory, measurements, errors, notes)


def _score_images(
    images: Sequence[LabelledImage], scanner: FileScanner, jobs: int | None
) -> tuple[list[ScoredImage], dict[str, Thresholds]]:
    """Scan `images`. Also return the default thresholds of each score that the detectors offer."""
    files = (FoundFile(image.path, image.path) for image in images)
    results = replace(scanner, extract=extract_member_scores).scan_files(files, jobs)
    scored, defaults = [], dict[str, Thresholds]()
    for image, result in zip(images, track_progress(results, "Scoring", len(images)), strict=True):
        if result.findings and not defaults:
            defaults = result.findings.thresholds
        scores, members = result.findings.scores if result.findings else {}, result.extract or {}
        findings = result.findings
        unavailable = frozenset(filter(findings.find_unavailable, defaults) if findings else ())
        scored.append(
            ScoredImage(image, result.decision, result.sha256, scores, members, unavailable)
        )
    return scored, defaults


def render_skin_maps(
    images: Collection[LabelledImage], scanner: FileScanner, jobs: int | None
) -> dict[str, bytes]:
    """Return the skin map of each of `images` as a PNG, by name.

    Scanning a few images again is cheaper than retaining every image's map.
    """
    files = (FoundFile(image.path, image.path) for image in images)
    results = replace(scanner, extract=extract_skin_map_png).scan_files(files, jobs)
    pairs = zip(images, results, strict=True)
    return {image.name: result.extract for image, result in pairs if result.extract}


def _select_scores(category: str, score_names: list[str], categories: list[str]) -> list[str]:
    """Return the scores to measure on `category`.

    A score that is named after one of `categories` is measured only on that one.
    """
    unmatched = [name for name in score_names if name not in categories]
    return [category, *unmatched] if category in score_names else unmatched or score_names


def _count_outcomes(images: list[ScoredImage], directory: str | None) -> OutcomeCounts:
    """Count the outcomes of `images`, which all have one label.

    An image is flagged if a score reached a threshold. If it has only other reasons for review,
    such as `no_colour` or `score_unavailable`, it counts as abstained.
    """
    outcomes = Counter(item.decision.outcome for item in images)
    flagged = sum(any(r.code in item.scores for r in item.decision.reasons) for item in images)
    allowed, errors = outcomes["allow"], outcomes["error"]
    abstained = outcomes["review"] + outcomes["block"] - flagged
    rate = estimate_proportion(flagged, allowed + flagged) if allowed + flagged else None
    label = images[0].image.category or NEGATIVE_LABEL
    return OutcomeCounts(label, directory, len(images), allowed, flagged, abstained, errors, rate)


def _check_duplicates(images: Sequence[ScoredImage]) -> Iterator[str]:
    """Yield warnings about identical files, which narrow intervals and may differ in label."""
    originals: dict[str, LabelledImage] = {}
    count, conflicts = 0, []
    for item in images:
        original = originals.setdefault(item.sha256, item.image) if item.sha256 else item.image
        if original.path != item.image.path:
            count += 1
            if (original.category is None) != (item.image.category is None):
                conflicts.append(f"{original.name} and {item.image.name}")
    if count > len(images) / 100:
        yield f"Exact copies of other files: {count:,}. Each counts, so intervals are too narrow."
    if conflicts:
        yield f"Copies labelled both harmless and not: {len(conflicts):,}, such as {conflicts[0]}."
