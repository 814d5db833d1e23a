"""Builds the heads of the built-in categories, which are installed with the embedding model."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from io import BytesIO
from typing import Any

import numpy as np

from figleaf.detectors.categories.heads import BACKGROUND_PROMPTS, HEADS, Floats, Head, HeadStack
from figleaf.detectors.embedding.prompts import load_built_in_categories
from figleaf.registry.cache import ModelFiles


def pack_built_in_heads(
    encode: Callable[[Sequence[str]], Floats], logit_scale: float
) -> tuple[ModelFiles, dict[str, Any]]:
    """Return the files of the built-in categories, and their keys of the manifest."""
    built_in = load_built_in_categories()
    prompts = built_in.list_prompts()
    vectors = dict(zip(prompts, encode(prompts), strict=True))

    def stack_vectors(*texts: str) -> Floats:
        return np.array([vectors[text] for text in texts])

    heads, thresholds, specs = {}, {}, {}
    for each in built_in.categories:
        heads[each.name] = Head.from_prompts(
            logit_scale * stack_vectors(*each.prompts),
            logit_scale * stack_vectors(*each.negatives, *built_in.background),
        )
        review = each.thresholds.review if each.is_reviewed_by_default else None
        thresholds[each.name] = asdict(replace(each.thresholds, review=review))
        specs[each.name] = {"prompts": each.prompts, "negatives": each.negatives}
    background = BytesIO()
    np.save(background, stack_vectors(*built_in.background))
    files = {HEADS: HeadStack.from_heads(heads).encode(), BACKGROUND_PROMPTS: background.getvalue()}
    return files, {"thresholds": thresholds, "categories": specs}
