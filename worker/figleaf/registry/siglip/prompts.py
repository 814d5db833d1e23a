"""Encodes prompts with the text tower of an installed embedding model."""

from collections.abc import Sequence

from figleaf.core.manifest import Manifest
from figleaf.detectors.embedding.prompts import Vectors
from figleaf.detectors.embedding.text import TEXT_GRAPH, TOKENIZER, TextEncoder, format_prompt
from figleaf.registry.cache import fetch_deferred_files
from figleaf.settings import Settings, load_settings


def encode_prompts(
    model: Manifest, prompts: Sequence[str], settings: Settings | None = None
) -> Vectors:
    """Return a unit vector for each of `prompts`. Raises `FigleafError` for an invalid prompt.

    Each call loads the text tower, which takes seconds and about 1 GB. Workers must not call it.
    """
    for prompt in prompts:
        format_prompt(prompt)  # fails before anything is loaded
    directory = fetch_deferred_files(settings or load_settings(), model)
    return TextEncoder(directory / TEXT_GRAPH, (directory / TOKENIZER).read_bytes()).encode(prompts)
