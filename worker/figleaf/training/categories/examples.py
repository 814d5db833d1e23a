"""Builds a category head from a directory of example images."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.limits import Limits
from figleaf.core.manifest import ModelEntry
from figleaf.database.connection import Database
from figleaf.detectors.categories import heads
from figleaf.detectors.categories.heads import Floats, Head
from figleaf.detectors.embedding.detector import EmbeddingDetector
from figleaf.media.files import list_images
from figleaf.media.stream import ViewStream
from figleaf.registry.cache import load_local_model
from figleaf.runtime.paths import read_regular_file
from figleaf.runtime.terminal import track_progress
from figleaf.settings import Settings
from figleaf.training.categories.background import build_background, read_allowed_uploads
from figleaf.training.categories.fitting import fit_example_term

MIN_EXAMPLES = 5
MAX_EXAMPLES = 2000


def embed_examples(settings: Settings, model: ModelEntry, directory: Path) -> Floats:
    """Return the distinct embeddings of the images below `directory`. Raises if too few."""
    paths = list_images(directory)
    _check_count(directory, len(paths), "images")
    examples = np.unique(embed_files(settings, model, paths), axis=0)
    _check_count(directory, len(examples), "distinct images")
    return examples


def embed_files(settings: Settings, model: ModelEntry, paths: Sequence[Path]) -> Floats:
    """Return the embedding of the first view of each of `paths`, which must not be empty."""
    detector = EmbeddingDetector(load_local_model(settings, model))
    tracked = track_progress(paths, "Embedding")
    contents = [_embed_file(detector, path, settings.limits) for path in tracked]
    return heads.restore_embeddings(b"".join(contents), len(contents[0]))


def build_example_head(
    database: Database, model: str, examples: Floats, prompt_head: Head | None
) -> tuple[Head, Floats]:
    """Return a head for `examples`, and each one's score under a head that was fitted without it.

    With `prompt_head`, the logit is the mean of both heads' logits.
    """
    background = build_background(model, read_allowed_uploads(database, model, examples.shape[1]))
    term, logits = fit_example_term(examples, background)
    if prompt_head is None:
        return Head.from_example_term(term), heads.convert_to_scores(logits)
    logits = (logits + prompt_head.compute_logits(examples)) / 2
    head = replace(
        prompt_head, prompt_weight=0.5, example_term=(term + prompt_head.example_term) / 2
    )
    return head, heads.convert_to_scores(logits)


def _embed_file(detector: EmbeddingDetector, path: Path, limits: Limits) -> bytes:
    """Return the stored form of the embedding of the first view of `path`."""
    try:
        stream = ViewStream(read_regular_file(path, limits.max_bytes), limits, detector.min_side)
        with closing(iter(stream)) as views:
            return heads.quantise_embedding(detector.encoder.encode(next(views).detail))
    except ModerationError as error:
        raise FigleafError(f"the example {path} cannot be used: {error}") from None


def _check_count(directory: Path, count: int, noun: str) -> None:
    if not MIN_EXAMPLES <= count <= MAX_EXAMPLES:
        raise FigleafError(
            f"too {'few' if count < MIN_EXAMPLES else 'many'} examples: the number of {noun} in "
            f"{directory} is {count:,}. Give from {MIN_EXAMPLES} to {MAX_EXAMPLES:,}; about ten "
            "are usually enough"
        )
