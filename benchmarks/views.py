"""Whether saving, filtering or wrapping a photo hides it: the tables in docs/accuracy.md.

python -m benchmarks DATA views
"""

import io
from functools import cache, partial
from random import Random
from statistics import fmean, median
from typing import NamedTuple
from unittest.mock import patch

from PIL import Image

from benchmarks.filters import FILTERS
from benchmarks.formats import SAVERS
from benchmarks.harness import print_table, read_photos
from benchmarks.wrappers import WRAPPERS, encode_image
from figleaf.core.findings import BARE_SKIN
from figleaf.detectors.models import ModelSet
from figleaf.media import layout
from figleaf.pipeline import ModerationPipeline
from figleaf.runtime import parallel, terminal
from tests.media.images import decode_file

PLAIN, ONE_VIEW = "plain", "plain, as one view"


@cache
def get_pipeline():
    return ModerationPipeline(ModelSet.load_bundled())


@cache
def get_photos(data, directory):
    return read_photos(data, directory)


def decode_upright(content):
    """Decode `content` at full size in sRGB, since wrappers keep no orientation or profile."""
    return decode_file(content, min_side=max(Image.open(io.BytesIO(content)).size)).views[0].detail


@cache
def get_fillers(data):
    return [decode_upright(content) for content in get_photos(data, "everyday")]


class Result(NamedTuple):
    score: float | None
    by_score: bool  # flagged by `bare_skin`
    flagged: bool  # by anything, an abstention included
    views: int


def moderate_variant(data, directory, variant, index):
    content = get_photos(data, directory)[index]
    if variant in WRAPPERS:
        content = WRAPPERS[variant](
            decode_upright(content), get_fillers(data), Random(f"{directory}{variant}{index}")
        )
    elif variant in SAVERS:
        content = SAVERS[variant](decode_upright(content))
    elif variant in FILTERS:
        content = encode_image(FILTERS[variant](decode_upright(content)))
    elif variant == ONE_VIEW:
        with patch.object(layout, "find_panels", return_value=[]):
            return moderate_variant(data, directory, PLAIN, index)
    verdict = get_pipeline().moderate(content).verdict
    codes = [reason.code for reason in verdict.decision.reasons]
    score = verdict.findings.scores.get(BARE_SKIN)
    return Result(score, BARE_SKIN in codes, bool(codes), len(verdict.findings.views))


def measure_variant(data, directory, variant, indices=None):
    indices = indices or range(len(get_photos(data, directory)))
    results = parallel.map_in_processes(
        partial(moderate_variant, data, directory, variant), indices
    )
    return list(terminal.track_progress(results, f"{directory}, {variant}", total=len(indices)))


def compute_mean(results, field):
    return fmean(getattr(result, field) for result in results)


def report_wrappers(data, flagged):
    alone = measure_variant(data, "everyday", ONE_VIEW)
    rows = [
        [ONE_VIEW, "", "", *(f"{compute_mean(alone, f):.1%}" for f in ("by_score", "flagged")), 1]
    ]
    for variant in (PLAIN, *WRAPPERS):
        step = 1 if variant in (PLAIN, "collage") else 2  # every second photo, to save time
        chosen = [index for index in flagged if (index + 1) % step == 0]
        kept = measure_variant(data, "boxing", variant, chosen)
        unseen = [result for index, result in zip(chosen, kept, strict=True) if index % 4 == 3]
        negatives = measure_variant(data, "everyday", variant, range(step - 1, len(alone), step))
        if variant == PLAIN:
            unwrapped = negatives
        plain = {f: compute_mean(unwrapped[step - 1 :: step], f) for f in ("by_score", "flagged")}
        rates = {field: compute_mean(negatives, field) for field in plain}
        rows.append(
            [
                variant.replace("_", " "),
                *(f"{compute_mean(each, 'by_score'):.0%}" for each in (kept, unseen)),
                *(f"{rate:.1%} ({rate / plain[f]:.1f}×)" for f, rate in rates.items()),
                f"{compute_mean(negatives, 'views'):.1f}",
            ]
        )
    header = ("Wrapping", "Boxing kept", "Test quarter", "Everyday, by score", "With abstentions")
    title = f"{len(flagged)} flagged boxing photos; {len(alone)} everyday photos"
    print_table(title, (*header, "Views"), rows)


def report_formats(data, indices, plain):
    rows = []
    for variant in SAVERS:
        results = measure_variant(data, "boxing", variant, indices)
        moves = [
            abs((r.score or 0) - plain[i].score) for i, r in zip(indices, results, strict=True)
        ]
        close = fmean(move <= 0.1 for move in moves)
        rows.append(
            [
                variant,
                f"{close:.0%}",
                f"{median(moves):.3f}",
                f"{compute_mean(results, 'flagged'):.0%}",
            ]
        )
    header = ("Saved as", "Score within 0.1", "Median change", "Still flagged")
    print_table(f"{len(indices)} flagged boxing photos of the test quarter", header, rows)


def report_filters(data, indices):
    rows = []
    for variant in FILTERS:
        results = measure_variant(data, "boxing", variant, indices)
        unscored = fmean(result.score is None for result in results)
        rows.append([variant, f"{unscored:.0%}", f"{compute_mean(results, 'flagged'):.0%}"])
    print_table("The same photos", ("Filter", "No score", "Still flagged"), rows)


def run_benchmark(data):
    get_pipeline(), get_fillers(data)  # once, for all the processes
    boxing = measure_variant(data, "boxing", PLAIN)
    flagged = [index for index, result in enumerate(boxing) if result.by_score]
    unseen = [index for index in flagged if index % 4 == 3]
    report_formats(data, unseen, boxing)
    report_filters(data, unseen)
    report_wrappers(data, flagged)
