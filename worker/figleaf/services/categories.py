"""Builds a category from prompts, and tries a category on the embeddings of recent uploads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Thresholds
from figleaf.core.manifest import Manifest, ModelEntry
from figleaf.core.policy import Outcome
from figleaf.database import embeddings
from figleaf.database.connection import Database
from figleaf.detectors.categories import heads
from figleaf.detectors.categories.heads import Floats, Head
from figleaf.detectors.embedding.prompts import get_logit_scale
from figleaf.registry.cache import load_local_model
from figleaf.settings import Settings

DEFAULT_THRESHOLDS = Thresholds(review=0.5, strict=0.3)
MAX_PROMPTS = 32  # and as many negatives
PREVIEW_UPLOADS = 10_000
# A background prompt that is similar to a category's, as "a sports team" is to "football", matches
# the category's images too. Its logit is multiplied by a factor that falls with their cosine.
RELATED_COSINES, RELATED_FACTORS = (0.88, 0.94), (1, 0.7)  # "a cat" and "a dog" have 0.937
SYNONYM_COSINE = 0.97  # above this, it is omitted
PRIOR_LOGIT = 1.1  # so that a category is flagged from a quarter of the softmax on

type PromptEncoder = Callable[[Manifest, Sequence[str], Settings], Floats]


@dataclass(frozen=True)
class ScoredUpload:
    id: str
    external_id: str | None
    outcome: Outcome  # its current one
    score: float


@dataclass(frozen=True)
class Preview:
    threshold: float
    uploads: list[ScoredUpload]  # highest score first

    @property
    def flagged(self) -> list[ScoredUpload]:
        return [upload for upload in self.uploads if upload.score >= self.threshold]

    def summarize(self) -> str:
        """Return a sentence with the numbers of flagged and of all uploads."""
        if not self.uploads:
            return "No upload has an embedding yet. Uploads get one while the model is active."
        flagged, total = self.flagged, len(self.uploads)
        allowed_count = sum(upload.outcome == "allow" for upload in flagged)
        return (
            f"At {self.threshold:g} it would flag {len(flagged):,} of {total:,} recent uploads "
            f"({len(flagged) / total:.1%}), including {allowed_count:,} now allowed."
        )


def build_prompt_head(
    settings: Settings,
    model: ModelEntry,
    prompts: Sequence[str],
    negatives: Sequence[str],
    encode: PromptEncoder,
) -> Head:
    """Return a head in which `prompts` compete with `negatives` and with ordinary subjects."""
    if not prompts:
        raise FigleafError("give at least one prompt that describes the images, such as 'a dog'")
    if max(len(prompts), len(negatives)) > MAX_PROMPTS:
        raise FigleafError(f"a category has at most {MAX_PROMPTS} prompts, and as many negatives")
    vectors = encode(model, [*prompts, *negatives], settings)
    positive_vectors, negative_vectors = np.split(vectors, [len(prompts)])
    for text, vector in zip(negatives, negative_vectors, strict=True):
        if any(np.array_equal(vector, other) for other in positive_vectors):
            raise FigleafError(f"{text!r} is both a prompt and a negative")
    background = np.load(load_local_model(settings, model).directory / heads.BACKGROUND_PROMPTS)
    return combine_prompts(positive_vectors, negative_vectors, background, get_logit_scale(model))


def combine_prompts(positives: Floats, negatives: Floats, background: Floats, scale: float) -> Head:
    """Return a head of unit vectors, in which `background` counts less if it is related."""
    similarities = (background @ positives.T).max(axis=1)
    factors = np.interp(similarities, RELATED_COSINES, RELATED_FACTORS)
    is_kept = similarities <= max(SYNONYM_COSINE, np.median(similarities))
    competitors = (factors[:, np.newaxis] * background)[is_kept]
    return Head.from_prompts(
        scale * positives, scale * np.vstack([negatives, competitors]), PRIOR_LOGIT
    )


def preview_head(
    database: Database, model: str, head: Head, threshold: float, limit: int = PREVIEW_UPLOADS
) -> Preview:
    """Score the newest `limit` uploads that `model` embedded, each by its highest view."""
    uploads = []
    for rows in batched(embeddings.iter_recent(database, model, limit), 100, strict=False):
        scores, _ = heads.score_files(head, [row.content for row in rows])
        for row, score in zip(rows, scores.tolist(), strict=True):
            uploads.append(ScoredUpload(row.id, row.external_id, row.outcome, score))
    return Preview(threshold, sorted(uploads, key=lambda upload: -upload.score))
