"""What the detectors found in a file, independent of any policy."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NotRequired, TypedDict

from figleaf.core.views import WHOLE, ViewLocation

BARE_SKIN = "bare_skin"
SEXUAL = "sexual"
NETWORKS_ONLY = frozenset({SEXUAL, "gore"})  # decisions assume that these do not need colour
OCR, QR_CODE = "ocr", "qr_code"  # the names of the detectors of text

type Coverage = Literal["scored", "skipped_by_policy", "not_applicable", "unavailable"]


class PublicReason(TypedDict):
    """A reason in public JSON: a stable code for programs, and a human-readable sentence."""

    code: str
    detail: str
    timestamp_seconds: NotRequired[float]  # in a video or an animation


@dataclass(frozen=True)
class Reason:
    """A cause of an outcome: a stable code, a sentence, and the views that show it."""

    code: str
    detail: str
    view: ViewLocation | None = None
    other_views: tuple[ViewLocation, ...] = ()  # to which the reason also applies
    is_in_caption: bool = False  # a text rule matched the caption, and maybe the image too

    @property
    def views(self) -> tuple[ViewLocation, ...]:
        return (self.view, *self.other_views) if self.view else ()

    def to_public_json(self, *, has_duration: bool = False) -> PublicReason:
        """Return the JSON fields. A timestamp of 0 is included only if the file `has_duration`."""
        reason: PublicReason = {"code": self.code, "detail": self.detail}
        if self.view and (has_duration or self.view.timestamp_seconds):
            reason["timestamp_seconds"] = self.view.timestamp_seconds
        return reason


@dataclass(frozen=True)
class ImageInfo:
    """The file's format, and its upright size in pixels."""

    format: str
    width: int
    height: int
    duration_seconds: float | None = None  # of a video or an animation


@dataclass(frozen=True)
class Thresholds:
    """A model's default thresholds for one score."""

    review: float | None  # None: only the strict policy reviews by this score
    strict: float  # the review threshold of the strict policy
    block: float | None = None  # None: the built-in policies never block by this score

    @property
    def nominal(self) -> float:
        """The review threshold, or the strict one if the default policy ignores the score."""
        return self.strict if self.review is None else self.review

    def describe(self) -> str:
        """Return the thresholds as a phrase for an operator."""
        review = f"review at {self.nominal:.3g} "
        review += "if strict" if self.review is None else f"({self.strict:.3g} if strict)"
        block = "no block threshold" if self.block is None else f"block at {self.block:.3g}"
        return f"{review}, {block}"


@dataclass(frozen=True)
class Ellipse:
    """An ellipse in skin map pixels. `angle` rotates the major axis from x to y, in radians."""

    x: float
    y: float
    semi_major: float
    semi_minor: float
    angle: float


@dataclass(frozen=True)
class TextLine:
    """A line of text in a view, or the content of a QR code."""

    text: str = field(repr=False)
    corners: tuple[tuple[int, int], ...]  # x and y, in pixels of `Detection.size`


@dataclass(frozen=True)
class Detection:
    """One detector's result for one view. `coverage` applies to all of the detector's scores."""

    scores: dict[str, float] = field(default_factory=dict)
    coverage: Coverage = "scored"
    abstention: Reason | None = None  # why the coverage is "unavailable"
    screening_score: float | None = None  # compared with a policy's `skip_network_below`
    lines: tuple[TextLine, ...] = ()  # in reading order
    size: tuple[int, int] | None = None  # the width and height at which `lines` were read

    @property
    def has_content(self) -> bool:
        return bool(self.scores or self.lines or self.abstention)


SKIPPED = Detection(coverage="skipped_by_policy")


@dataclass(frozen=True)
class DetectorResult:
    """One detector's results for a file: the unit of the result cache."""

    version: str  # empty if migrated from schema 0001, which kept only each score's maximum
    thresholds: dict[str, Thresholds]  # of each score that the detector offers
    detections: tuple[Detection, ...]  # pair them with views by `Findings.iter_detections`
    is_skippable: bool = False
    views: tuple[ViewLocation, ...] | None = None  # of a fine pass; None for `Findings.views`


@dataclass(frozen=True)
class Findings:
    """Everything that is needed to apply any policy later, without the file."""

    image: ImageInfo
    models: tuple[str, ...]
    views: tuple[ViewLocation, ...]
    results: dict[str, DetectorResult]  # by detector name
    gaps: tuple[Reason, ...] = ()  # content that no view covers; such a file is never allowed
    # The primary view of the stored decision, and the geometry of its skin map.
    view: ViewLocation = WHOLE
    features: dict[str, float] = field(default_factory=dict)
    ellipses: dict[str, Ellipse] = field(default_factory=dict)  # "global" and "local"

    @property
    def thresholds(self) -> dict[str, Thresholds]:
        """The default thresholds of every offered score, computed or not."""
        results = self.results.values()
        return {name: each for result in results for name, each in result.thresholds.items()}

    @property
    def scores(self) -> dict[str, float]:
        """The maximum of each computed score over all views."""
        return {name: score for name, (score, _) in self.get_maxima().items()}

    @property
    def all_views(self) -> list[ViewLocation]:
        """`views`, and those that only a fine pass found, in file order."""
        fine = [view for result in self.results.values() for view in result.views or ()]
        views = list(dict.fromkeys([*self.views, *fine]))
        tracks = list(dict.fromkeys(view.track for view in views))
        return sorted(views, key=lambda view: (tracks.index(view.track), view.frame_index))

    def iter_detections(self, result: DetectorResult) -> Iterator[tuple[ViewLocation, Detection]]:
        """Yield each detection of `result` with its view."""
        views = self.views if result.views is None else result.views
        return zip(views, result.detections, strict=True)

    @property
    def has_text(self) -> bool:
        """Whether the file was searched for text and QR codes, with or without a result."""
        return OCR in self.results and QR_CODE in self.results

    def list_texts(self, detector_name: str) -> list[str]:
        """Return the text of each line of `detector_name`, without those of an earlier view."""
        texts, earlier = list[str](), set[str]()
        for detection in self.results[detector_name].detections:
            texts += (line.text for line in detection.lines if line.text not in earlier)
            earlier.update(line.text for line in detection.lines)
        return texts

    def get_maxima(self) -> dict[str, tuple[float, ViewLocation]]:
        """Return each computed score's maximum, with the first view that has it."""
        maxima: dict[str, tuple[float, ViewLocation]] = {}
        for result in self.results.values():
            for view, detection in self.iter_detections(result):
                for name, score in detection.scores.items():
                    if name not in maxima or score > maxima[name][0]:
                        maxima[name] = score, view
        return maxima

    def get_view_scores(self, score_name: str) -> dict[ViewLocation, float]:
        """Return the value of `score_name` in each view that has one."""
        return {
            view: detection.scores[score_name]
            for result in self.results.values()
            for view, detection in self.iter_detections(result)
            if score_name in detection.scores
        }

    def find_unavailable(self, score_name: str) -> dict[ViewLocation, Reason | None]:
        """Return each view where `score_name` is unavailable, with the abstention if any.

        A score is also unavailable if no detector offers it, or if its detector omitted it.
        """
        for result in self.results.values():
            if score_name in result.thresholds:
                return {
                    view: detection.abstention
                    for view, detection in self.iter_detections(result)
                    if detection.coverage in ("scored", "unavailable")
                    and score_name not in detection.scores
                }
        return {WHOLE: None}

    def get_screening_score(self, view_index: int) -> float | None:
        results = (result for result in self.results.values() if result.views is None)
        scores = (result.detections[view_index].screening_score for result in results)
        return next((score for score in scores if score is not None), None)
