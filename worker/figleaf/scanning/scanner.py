"""Runs the pipeline over files, in processes that a bad file may crash.

Only those processes import the pipeline, so the command itself starts and exits quickly.
"""

from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from figleaf.core.decision import Decision, decide_outcome
from figleaf.core.errors import ModerationError
from figleaf.core.findings import Findings, Reason
from figleaf.core.hashes import NO_HASH_LISTS, HashLists
from figleaf.core.limits import Limits
from figleaf.core.policy import Policy
from figleaf.core.views import WHOLE
from figleaf.detectors.compiler_process import compile_in_foreground
from figleaf.detectors.models import ModelSet
from figleaf.media import files
from figleaf.media.containers import contains_video
from figleaf.media.content import compute_sha256, open_content
from figleaf.runtime import parallel
from figleaf.runtime.parallel import pause_gc
from figleaf.runtime.paths import open_regular_file

if TYPE_CHECKING:
    from figleaf.pipeline import Moderation, ModerationPipeline

TIMEOUT_SECONDS = 120  # for one file; far more than any file within the default limits takes
VIDEO_TIMEOUT_SECONDS = 1200

MemberScores = dict[str, dict[str, float]]  # by score name, then by member name


@dataclass(frozen=True)
class ScanResult:
    """The decision for one file, and the value that `FileScanner.extract` returned for it."""

    file: files.FoundFile
    decision: Decision
    sha256: str | None = None  # None if the file was not read
    findings: Findings | None = None  # None if it could not be analyzed
    extract: Any = None


@dataclass(frozen=True)
class FileScanner:
    """Moderates files with `models` under `policy`, in worker processes."""

    models: ModelSet
    limits: Limits
    policy: Policy
    hash_lists: HashLists = NO_HASH_LISTS
    extract: Callable[[Moderation], object] | None = None  # for callers that need pixels
    caption: str | None = None  # of every file

    def scan_files(
        self, entries: Iterable[files.FoundFile], process_count: int | None = None
    ) -> Generator[ScanResult]:
        """Yield one result for each of `entries`, in order, using `process_count` processes."""
        return self.map_results(_keep_result, entries, process_count)

    def map_results[T](
        self,
        convert: Callable[[ScanResult], T],
        entries: Iterable[files.FoundFile],
        process_count: int | None,
    ) -> Generator[T]:
        """Like `scan_files`, but `convert` each result before it is pickled, which can be slow."""
        compile_in_foreground()
        return parallel.map_in_processes(
            partial(self._scan_and_convert, convert),
            entries,
            process_count,
            self._load_pipeline,
            on_crash=lambda file, cause: convert(_handle_worker_crash(file, cause)),
            timeout=TIMEOUT_SECONDS,
            get_extended_timeout=_get_extended_timeout,
            queue_depth=32,
        )

    @cached_property
    def _pipeline(self) -> ModerationPipeline:
        from figleaf.pipeline import ModerationPipeline

        return ModerationPipeline(self.models, self.limits)

    def _load_pipeline(self) -> ModerationPipeline:
        """Initialize a worker process. The two shortcuts save a third of a small scan's time."""
        with pause_gc():
            from figleaf.media.kernels import disable_blas

            disable_blas()
            return self._pipeline

    def _scan_and_convert[T](self, convert: Callable[[ScanResult], T], file: files.FoundFile) -> T:
        return convert(self._scan_file(file))

    def _scan_file(self, file: files.FoundFile) -> ScanResult:
        try:
            with open_content(file.path, self.limits) as data:
                sha256 = compute_sha256(data)
                moderation = self._pipeline.moderate(
                    data, self.policy, self.hash_lists, sha256, caption=self.caption
                )
        except ModerationError as error:
            return ScanResult(file, decide_outcome(error.reason))
        verdict = moderation.verdict
        extract = self.extract(moderation) if self.extract and verdict.findings else None
        return ScanResult(file, verdict.decision, sha256, verdict.findings, extract)


def extract_skin_map_png(moderation: Moderation) -> bytes:
    """Return the skin map of the whole first frame, as a PNG."""
    from figleaf.detectors.skin.model import resize_map
    from figleaf.media.thumbnails import encode_map

    pixels = moderation.contexts[WHOLE].view.pixels
    return encode_map(resize_map(moderation.get_skin_features(WHOLE).skin_map, pixels))


def extract_member_scores(moderation: Moderation) -> MemberScores:
    """Return each ensemble member's score for the primary view, which a verdict omits."""
    from figleaf.detectors.skin.detector import SkinDetector

    decision, findings = moderation.verdict.decision, moderation.verdict.findings
    context, features = (
        moderation.contexts[decision.view],
        moderation.get_skin_features(decision.view),
    )
    classifiers = context.get_detector(SkinDetector).iter_classifiers(context.view.pixels, features)
    return {
        name: scores
        for classifier, inputs in classifiers
        if findings and classifier.ensembles.keys() & findings.scores.keys()
        for name, scores in classifier.compute_member_scores(inputs).items()
    }


def _keep_result(result: ScanResult) -> ScanResult:
    return result


def _get_extended_timeout(file: files.FoundFile) -> float:
    with suppress(ModerationError), open_regular_file(file.path) as content:
        if contains_video(content):
            return VIDEO_TIMEOUT_SECONDS
    return 0


def _handle_worker_crash(file: files.FoundFile, cause: str) -> ScanResult:
    reason = Reason("crashed", f"The process that analyzed this file {cause}.")
    return ScanResult(file, decide_outcome(reason))
