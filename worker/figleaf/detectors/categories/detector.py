"""All category heads, as one detector."""

from typing import Self, override

from figleaf.core.categories import find_category_models
from figleaf.core.findings import Detection
from figleaf.detectors.base import Detector, ViewContext
from figleaf.detectors.categories import heads
from figleaf.detectors.embedding.detector import EmbeddingDetector
from figleaf.detectors.models import ModelSet


class CategoryDetector(Detector[None]):
    """Scores every category from the embedding of a view, with one matrix product."""

    name = stage = "categories"
    dependencies = (EmbeddingDetector,)

    def __init__(self, models: ModelSet) -> None:
        sources = find_category_models(models.members)
        self.models = models.members  # any of them may take over a category's score name
        self.thresholds = {name: model.thresholds[name] for name, model in sources.items()}
        self._stack = heads.HeadStack.from_heads(heads.load_heads(sources))

    @classmethod
    @override
    def load_all(cls, models: ModelSet) -> list[Self]:
        return [cls(models)] if find_category_models(models.members) else []

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, None]:
        embedding = context.get_output(EmbeddingDetector)
        # Scoring the stored form makes a preview and a cached embedding give the same scores.
        stored = heads.restore_embeddings(heads.quantise_embedding(embedding), len(embedding))
        return Detection(self.compute_scores(stored)[0]), None

    def compute_scores(self, embeddings: heads.Floats) -> list[dict[str, float]]:
        """Return the scores by name for each row of `embeddings`."""
        rows = heads.convert_to_scores(self._stack.compute_logits(embeddings)).tolist()
        return [dict(zip(self.thresholds, row, strict=True)) for row in rows]
