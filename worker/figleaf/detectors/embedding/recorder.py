"""Collects a file's embeddings for storage, and supplies stored ones instead of computing them."""

from collections.abc import Iterator
from typing import Any, override

from figleaf.core.findings import Detection
from figleaf.core.verdict import Analysis, Embeddings
from figleaf.detectors.base import Detector, DetectorRun, ViewContext
from figleaf.detectors.categories.heads import quantise_embedding, restore_embeddings


class EmbeddingRecorder(DetectorRun):
    """The embeddings of one file: one for each view whose coverage is "scored", in order."""

    def __init__(self, detector: Detector[Any], cached: Analysis | None) -> None:
        super().__init__(detector, cached)
        self._contents: list[bytes] = []
        self._stored_rows: Iterator[Any] | None = None
        if self.cached_result and cached and (stored := cached.embeddings):
            count = sum(each.coverage == "scored" for each in self.cached_result.detections)
            size = len(stored.content) // max(count, 1)
            self._stored_rows = iter(restore_embeddings(stored.content, size))

    @override
    def add_view(
        self, context: ViewContext, screening_score: float | None, *, should_skip: bool
    ) -> Detection:
        detection = super().add_view(context, screening_score, should_skip=should_skip)
        if self._stored_rows and detection.coverage == "scored":
            context.set_result(self.detector, (detection, next(self._stored_rows)))
        return detection

    @override
    def finish_view(self, context: ViewContext, *, is_only_view: bool) -> None:
        if self._stored_rows and self.detections[-1].coverage != "scored":
            return
        if context.has_result(self.detector):
            self._contents.append(quantise_embedding(context.run(self.detector)[1]))

    @override
    def get_analysis_fields(self) -> dict[str, Any]:
        embeddings = Embeddings(self.detector.models[0].name, b"".join(self._contents))
        return {"embeddings": embeddings} if self._contents else {}
