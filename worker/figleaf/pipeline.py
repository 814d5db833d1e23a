"""From a file's bytes to a verdict, for the worker and for every command."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import cv2
from threadpoolctl import threadpool_limits

from figleaf.core.decision import decide_outcome
from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.findings import SKIPPED, Detection, DetectorResult, Findings
from figleaf.core.hashes import NO_HASH_LISTS, HashLists
from figleaf.core.limits import DEFAULT_LIMITS, Limits
from figleaf.core.policy import DEFAULT_POLICY, Policy
from figleaf.core.verdict import Analysis, Verdict
from figleaf.core.views import ViewLocation
from figleaf.detectors import loading
from figleaf.detectors.base import Detector, DetectorRun, Stopwatch, ViewContext
from figleaf.detectors.evidence import EvidenceCandidates
from figleaf.detectors.models import ModelSet
from figleaf.detectors.skin.detector import SkinDetector
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.warm_up import create_warm_up_image
from figleaf.media import thumbnails
from figleaf.media.content import Content
from figleaf.media.stream import ViewStream, build_memory_error, is_out_of_memory
from figleaf.media.views import View
from figleaf.runtime.heap import retain_freed_buffers, trim_heap


@dataclass(frozen=True)
class Moderation:
    """A verdict, and the pixels behind it."""

    verdict: Verdict
    # The whole first frame and each evidence view. Empty after an error or a cache hit.
    contexts: dict[ViewLocation, ViewContext] = field(default_factory=dict)
    exception: Exception | None = None  # the unexpected exception behind an `error` verdict
    filmstrip: Sequence[View] = ()  # evenly spaced frames of a video
    stream: ViewStream | None = None  # the source of `contexts`

    def get_skin_features(self, view: ViewLocation) -> SkinFeatures:
        return self.contexts[view].get_output(SkinDetector)

    def attach_thumbnails(self) -> Verdict:
        """Return the verdict with its skin map, and with its previews if it is flagged."""
        if (analysis := self.verdict.analysis) is None:
            return self.verdict
        skin_map, previews = analysis.skin_map, {}
        if self.contexts:
            features = self.get_skin_features(self.verdict.decision.view)
            skin_map = thumbnails.encode_map_thumbnail(features.skin_map)
        if locations := self.verdict.decision.preview_views:
            missing = [x for x in locations if x.label not in analysis.previews]
            available = analysis.previews | self._encode_previews(missing)
            previews = {x.label: available[x.label] for x in locations}
        if previews and analysis.findings.image.duration_seconds:
            frames = {x.location.label: thumbnails.encode_preview(x) for x in self.filmstrip}
            previews = analysis.previews | frames | previews  # a cache hit has its filmstrip
        analysis = replace(analysis, skin_map=skin_map, previews=previews)
        return replace(self.verdict, analysis=analysis)

    def _encode_previews(self, locations: Sequence[ViewLocation]) -> dict[str, bytes]:
        """Return the preview of each of `locations`, by label."""
        views = {x: self.contexts[x].view for x in locations}
        if self.stream:
            with suppress(ModerationError):  # the pixels that were scored still make a preview
                enlarged = self.stream.enlarge_views(views.values(), thumbnails.PREVIEW_SIDE)
                views |= {view.location: view for view in enlarged}
        return {x.label: thumbnails.encode_preview(view) for x, view in views.items()}


class ModerationPipeline:
    """Runs the detectors of `models`. Create it after any fork, and use it from one thread."""

    def __init__(self, models: ModelSet, limits: Limits = DEFAULT_LIMITS) -> None:
        cv2.setNumThreads(1)
        threadpool_limits(1)
        retain_freed_buffers()
        self.model_ids = tuple(model.id for model in models.members)
        self.detectors = loading.load_detectors(models)
        self._limits = limits
        self._min_side = max(detector.min_side for detector in self.detectors)
        self.decoder_version = loading.compute_decoder_version(limits, self._min_side)
        self._versions = {
            detector.name: loading.compute_detector_version(detector, self.detectors)
            for detector in self.detectors
        }
        try:
            stream = ViewStream(create_warm_up_image(), DEFAULT_LIMITS, self._min_side)
            self._analyze_file(stream, DEFAULT_POLICY, None, Stopwatch())
        except Exception as error:
            names = ", ".join(self.model_ids)
            raise FigleafError(f"The models {names} do not run: {error}") from error
        trim_heap()

    def moderate(
        self,
        data: Content,
        policy: Policy = DEFAULT_POLICY,
        hash_lists: HashLists = NO_HASH_LISTS,
        sha256: str | None = None,
        cached: Analysis | None = None,
        caption: str | None = None,
    ) -> Moderation:
        """Moderate `data` with its `caption`. A failure is returned as a verdict, never raised.

        `cached` is an earlier analysis of the same bytes under `decoder_version`.
        """

        def decide_verdict(analysis: Analysis, seconds: dict[str, float]) -> Verdict:
            matches = hash_lists.match(sha256, analysis.fingerprint)
            decision = decide_outcome(analysis.findings, policy, matches, caption)
            return Verdict(
                decision, policy, analysis, matches, caption=caption, stage_seconds=seconds
            )

        try:
            if cached:
                cached = self._select_results(cached, policy)
                if len(cached.findings.results) == len(self._select_detectors(policy)):
                    verdict = decide_verdict(cached, {})
                    if verdict.has_evidence and not policy.needs_skipped_view(cached.findings):
                        return Moderation(verdict)
            stream, stopwatch = ViewStream(data, self._limits, self._min_side), Stopwatch()
            analysis, candidates = self._analyze_file(stream, policy, cached, stopwatch)
            verdict = decide_verdict(analysis, dict(stopwatch.seconds))
            return self._collect_evidence(verdict, analysis, stream, candidates)
        except ModerationError as error:
            return Moderation(Verdict.from_error(error, hash_lists.match(sha256)))
        except Exception as error:
            cause = error if isinstance(error, FigleafError) else type(error).__name__
            detail = f"A model failed on this image: {cause}"
            failure = ModerationError("model_failed", detail, is_retryable=True)
            failure = build_memory_error() if is_out_of_memory(error) else failure
            verdict = Verdict.from_error(failure, hash_lists.match(sha256))
            return Moderation(verdict, exception=error)

    def _select_detectors(self, policy: Policy) -> list[Detector[Any]]:
        return [detector for detector in self.detectors if detector.is_needed(policy)]

    def _select_results(self, cached: Analysis, policy: Policy) -> Analysis:
        """Return `cached` with only the results that are current, and that `policy` needs."""
        stored = cached.findings.results
        results = {
            name: stored[name]
            for name in (detector.name for detector in self._select_detectors(policy))
            if name in stored and stored[name].version == self._versions[name]
        }
        findings = replace(cached.findings, models=self.model_ids, results=results)
        return replace(cached, findings=findings)

    def _analyze_file(
        self, stream: ViewStream, policy: Policy, cached: Analysis | None, stopwatch: Stopwatch
    ) -> tuple[Analysis, EvidenceCandidates]:
        """Run the detectors whose results `cached` lacks. Also return the evidence candidates."""
        stored = cached.findings.results if cached else {}
        # A detector's results depend on each other across views, so it reruns on all or none.
        stored = {name: x for name, x in stored.items() if SKIPPED not in x.detections}
        detectors = self._select_detectors(policy)
        runs = [
            each.start_run(cached if each.name in stored else None)
            for each in detectors
            if not each.needs_fine_views
        ]
        candidates = EvidenceCandidates()
        views = self._run_pass(stream, runs, policy, stopwatch, candidates)
        results = {x.detector.name: x.build_result(self._versions[x.detector.name]) for x in runs}
        findings = Findings(stream.image, self.model_ids, views, stored | results, stream.gaps)
        if missing := [x for x in detectors if x.name not in findings.results]:
            fine_results = self._run_fine_pass(stream, missing, policy, stopwatch, findings)
            findings = replace(findings, results=findings.results | fine_results)
        fields = {name: x for run in runs for name, x in run.get_analysis_fields().items()}
        return Analysis(self.decoder_version, findings, **fields), candidates

    def _run_pass(
        self,
        stream: ViewStream,
        runs: Sequence[DetectorRun],
        policy: Policy,
        stopwatch: Stopwatch,
        candidates: EvidenceCandidates | None = None,
    ) -> tuple[ViewLocation, ...]:
        """Give each view of `stream` to `runs` and to `candidates`, and return the locations."""
        locations = []
        with closing(iter(stream)) as views:
            first_views = list(islice(views, 2))
            for view in chain(first_views, views):
                stopwatch.finish_stage("decode")
                context = ViewContext(view, self.detectors, stopwatch)
                screening_score, should_skip = None, False
                for run in runs:
                    detection = run.add_view(context, screening_score, should_skip=should_skip)
                    screening_score = screening_score or detection.screening_score
                    should_skip |= policy.should_skip(detection.screening_score)
                    if candidates:
                        candidates.add(context, detection)
                for run in runs:
                    run.finish_view(context, is_only_view=len(first_views) == 1)
                if candidates:
                    candidates.filmstrip.add(view)
                locations.append(view.location)
        return tuple(locations)

    def _run_fine_pass(
        self,
        stream: ViewStream,
        detectors: Sequence[Detector[Any]],
        policy: Policy,
        stopwatch: Stopwatch,
        findings: Findings,
    ) -> dict[str, DetectorResult]:
        """Return the results of `detectors`, by name, each with the views where it found any."""
        fine_stream, runs = stream.create_fine_stream(), [x.start_run(None) for x in detectors]
        known = {view.label: view for view in findings.views}  # the passes number shots differently
        views = [
            known.get(x.label, x) for x in self._run_pass(fine_stream, runs, policy, stopwatch)
        ]
        gaps = [
            (views[-1], Detection(coverage="unavailable", abstention=gap))
            for gap in fine_stream.gaps
            if gap not in findings.gaps
        ]
        results = {}
        for run in runs:
            result = run.build_result(self._versions[run.detector.name])
            pairs = [x for x in zip(views, result.detections, strict=True) if x[1].has_content]
            pairs += gaps
            locations, detections = zip(*pairs, strict=True) if pairs else ((), ())
            result = replace(result, views=locations, detections=detections)
            results[run.detector.name] = result
        return results

    def _collect_evidence(
        self,
        verdict: Verdict,
        analysis: Analysis,
        stream: ViewStream,
        candidates: EvidenceCandidates,
    ) -> Moderation:
        """Find the views that `verdict` names, and record the primary one in its findings."""
        contexts = candidates.get_contexts(self.detectors)
        # Any other view is decoded again, such as one that only a hash match singles out.
        if missing := {verdict.decision.view, *verdict.decision.preview_views} - contexts.keys():
            regular = missing.intersection(analysis.findings.views)
            views = stream.find_views(regular)
            views += stream.create_fine_stream().find_views(missing - regular)
            contexts |= {x.location: ViewContext(x, self.detectors, Stopwatch()) for x in views}
        location = verdict.decision.view
        skin = contexts[location].get_output(SkinDetector)
        findings = replace(
            analysis.findings, view=location, features=skin.features, ellipses=skin.ellipses
        )
        verdict = replace(verdict, analysis=replace(analysis, findings=findings))
        return Moderation(verdict, contexts, filmstrip=candidates.filmstrip.views, stream=stream)
