"""Builds findings and verdicts without running a detector."""

from figleaf.core.decision import Decision
from figleaf.core.findings import (
    SKIPPED,
    Detection,
    DetectorResult,
    Findings,
    ImageInfo,
    Reason,
    Thresholds,
)
from figleaf.core.hashes import Fingerprint
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.core.verdict import Analysis, Verdict
from figleaf.core.views import ViewLocation

THRESHOLDS = {
    "bare_skin": Thresholds(0.4, 0.2),
    "tattoos": Thresholds(0.5, 0.3),
    "sexual": Thresholds(0.5, 0.3, 0.9),
    "gore": Thresholds(0.6, 0.4),
}
NETWORK_SCORES = {"sexual", "gore"}
NO_COLOUR = Reason("no_colour", "The image is greyscale.")
ABSTAINED = Detection(coverage="unavailable", abstention=NO_COLOUR)


def build_findings(*frames, thresholds=THRESHOLDS, views=None, **scores):
    """Each of `frames`, or else `scores`, maps score names to a number, ABSTAINED or SKIPPED."""
    frames = frames or (scores,)
    results = {
        name: DetectorResult(
            "1",
            {name: thresholds[name]},
            tuple(build_detection(name, frame[name]) for frame in frames),
            is_skippable=name in NETWORK_SCORES,
        )
        for name in frames[0]
    }
    views = views or tuple(map(ViewLocation, range(len(frames))))
    return Findings(ImageInfo("PNG", 4, 3), ("m@1",), views, results)


def build_detection(name, value):
    if value in (ABSTAINED, SKIPPED):
        return value
    return Detection({name: value}, screening_score=value if name == "bare_skin" else None)


FINDINGS = build_findings(bare_skin=0.25)


def build_verdict(
    decision,
    findings=FINDINGS,
    policy=DEFAULT_POLICY,
    pdq=None,
    skin_map=None,
    preview=None,
    **rest,
):
    """`decision` is a `Decision` or an outcome. `rest` holds other fields of `Verdict`."""
    decision = Decision(decision) if isinstance(decision, str) else decision
    if findings is None:
        return Verdict(decision, **rest)
    views = findings.view, *decision.preview_views
    previews = {view.label: preview for view in views if preview}
    analysis = Analysis("decoder", findings, Fingerprint.from_bytes(pdq), skin_map, previews)
    return Verdict(decision, policy, analysis, **rest)
