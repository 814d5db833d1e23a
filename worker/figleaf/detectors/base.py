"""The detector interface, a detector's state in one file, and the context of one view."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any, ClassVar, Self

from figleaf.core.findings import SKIPPED, Detection, DetectorResult, Thresholds
from figleaf.core.policy import Policy
from figleaf.core.verdict import Analysis
from figleaf.detectors.models import Model, ModelSet
from figleaf.detectors.schedule import FrameSchedule
from figleaf.media.views import View


class Detector[Output](ABC):
    """Computes a `Detection`, which is stored, and a typed `Output`, which is not, for each view.

    To add a detector, subclass this and list the class in `detectors.loading.DETECTOR_TYPES`.
    """

    name: str  # unique among the active detectors; the key of its results in the findings
    stage: ClassVar[str]  # its label in the stage duration metric
    dependencies: ClassVar[tuple[type[Detector[Any]], ...]] = ()  # whose outputs it reads
    is_skippable: ClassVar[bool] = False  # whether `skip_network_below` applies to it
    is_costly: ClassVar[bool] = True  # whether it scores fewer of a video's frames (schedule.py)
    # Whether it reads a second pass over the file: whole frames at high resolution, including
    # those that differ from another in a small detail only (media/fine.py).
    needs_fine_views: ClassVar[bool] = False
    thresholds: Mapping[str, Thresholds] = {}  # of each score that it offers
    models: Sequence[Model] = ()  # their manifests determine its version
    min_side = 0  # the short side that it needs `View.detail` to have, in pixels

    @classmethod
    def load_all(cls, models: ModelSet) -> list[Self]:
        """Return the instances of this class that `models` calls for."""
        return [cls()]

    def is_needed(self, policy: Policy) -> bool:
        """Return whether to run under `policy`. If not, the findings get no result from it."""
        return True

    def start_run(self, cached: Analysis | None) -> DetectorRun:
        """Return the state for one file. `cached` is given if it has a current result of this."""
        return DetectorRun(self, cached)

    @abstractmethod
    def detect(self, context: ViewContext) -> tuple[Detection, Output]:
        """Analyze `context.view`. The result must depend on nothing else."""

    def summarize_view(self, context: ViewContext) -> Any:
        """Return what `combine_views` needs of one view. It must hold no pixels."""
        return None

    def combine_views(self, detections: list[Detection], summaries: list[Any]) -> list[Detection]:
        """Return `detections` adjusted for each other. Called only for a file of several views."""
        return detections


class DetectorRun:
    """One detector's state in one file. A subclass may store more than the detections."""

    def __init__(self, detector: Detector[Any], cached: Analysis | None) -> None:
        self.detector = detector
        self.cached_result = cached.findings.results[detector.name] if cached else None
        self.detections: list[Detection] = []
        self._summaries: list[Any] = []
        self._schedule = FrameSchedule() if detector.is_costly else None

    def add_view(
        self, context: ViewContext, screening_score: float | None, *, should_skip: bool
    ) -> Detection:
        """Record and return the detection of the next view: cached, substituted or computed."""
        if self.cached_result:
            detection = self.cached_result.detections[len(self.detections)]
        elif should_skip and self.detector.is_skippable:
            detection = SKIPPED
        else:
            detection = self.detect_view(context, screening_score)
        self.detections.append(detection)
        return detection

    def detect_view(self, context: ViewContext, screening_score: float | None) -> Detection:
        """Run the detector on `context`, unless its schedule omits the view."""
        substitute = self._schedule and self._schedule.check_view(context.view, screening_score)
        return substitute or context.run(self.detector)[0]

    def finish_view(self, context: ViewContext, *, is_only_view: bool) -> None:
        """Collect what is needed of `context`, after every detector has seen it."""
        if not (is_only_view or self.cached_result):
            self._summaries.append(self.detector.summarize_view(context))

    def build_result(self, version: str) -> DetectorResult:
        detector, detections = self.detector, self.detections
        if self._summaries:
            detections = detector.combine_views(detections, self._summaries)
        thresholds = dict(detector.thresholds)
        return DetectorResult(version, thresholds, tuple(detections), detector.is_skippable)

    def get_analysis_fields(self) -> dict[str, Any]:
        """Return the fields of `Analysis` that this detector supplies, by name."""
        return {}


class Stopwatch:
    """Accumulates elapsed seconds by stage."""

    def __init__(self) -> None:
        self.seconds = defaultdict[str, float](float)
        self._last_time = perf_counter()

    def finish_stage(self, stage: str) -> None:
        now = perf_counter()
        self.seconds[stage] += now - self._last_time
        self._last_time = now


class ViewContext:
    """One view and its detector results. Each detector runs on demand, at most once."""

    def __init__(self, view: View, detectors: Sequence[Detector[Any]], stopwatch: Stopwatch):
        self.view = view
        self.stopwatch = stopwatch
        self._detectors = detectors
        self._results: dict[str, tuple[Detection, Any]] = {}

    def run[Output](self, detector: Detector[Output]) -> tuple[Detection, Output]:
        if detector.name not in self._results:
            self._results[detector.name] = detector.detect(self)
            self.stopwatch.finish_stage(detector.stage)
        return self._results[detector.name]

    def set_result[Output](
        self, detector: Detector[Output], result: tuple[Detection, Output]
    ) -> None:
        """Supply a cached `result`, so that `detector` does not run."""
        self._results[detector.name] = result

    def has_result(self, detector: Detector[Any]) -> bool:
        return detector.name in self._results

    def get_detector[T](self, detector_type: type[T]) -> T:
        """Return the one active detector of `detector_type`."""
        (detector,) = (each for each in self._detectors if isinstance(each, detector_type))
        return detector

    def get_output[Output](self, detector_type: type[Detector[Output]]) -> Output:
        return self.run(self.get_detector(detector_type))[1]
