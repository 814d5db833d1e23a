"""Brings stored findings up to date with the active categories, without the file."""

from dataclasses import replace

from figleaf.core.findings import Detection, DetectorResult, Findings
from figleaf.detectors.categories.detector import CategoryDetector
from figleaf.detectors.categories.heads import restore_embeddings
from figleaf.detectors.embedding.detector import EmbeddingDetector
from figleaf.detectors.models import ModelSet
from figleaf.registry.categories import MODEL_NAME

RESCORED_VERSION = "rescored"  # no detector has it, so the result cache never reuses the result


class CategoryRescorer:
    """Scores the categories of `models` from stored embeddings. It loads no network."""

    def __init__(self, models: ModelSet) -> None:
        self.model_ids = tuple(model.id for model in models.members)
        self.embedding_name = models.embedding.name if models.embedding else None
        self._detector = next(iter(CategoryDetector.load_all(models)), None)
        self._category_ids = [x.id for x in (models.embedding, models.categories) if x]

    def rescore_findings(self, findings: Findings, content: bytes | None) -> Findings:
        """Return `findings` with the active categories. `content` has its embeddings, if any."""
        if not content or findings.models == self.model_ids:
            return findings
        results = {name: x for name, x in findings.results.items() if name != CategoryDetector.name}
        if self._detector:
            results[CategoryDetector.name] = _score_views(self._detector, results, content)
        replaced_names = self.embedding_name, MODEL_NAME
        kept_ids = [x for x in findings.models if x.partition("@")[0] not in replaced_names]
        return replace(findings, results=results, models=(*kept_ids, *self._category_ids))


def _score_views(
    detector: CategoryDetector, results: dict[str, DetectorResult], content: bytes
) -> DetectorResult:
    """Return the result of `detector` for the scores that none of the other `results` offers."""
    offered = {name for result in results.values() for name in result.thresholds}
    thresholds = {name: x for name, x in detector.thresholds.items() if name not in offered}
    detections = list(results[EmbeddingDetector.name].detections)
    indexes = [index for index, each in enumerate(detections) if each.coverage == "scored"]
    rows = restore_embeddings(content, len(content) // len(indexes))
    for index, scores in zip(indexes, detector.compute_scores(rows), strict=True):
        detections[index] = Detection({name: scores[name] for name in thresholds})
    return DetectorResult(RESCORED_VERSION, thresholds, tuple(detections))
