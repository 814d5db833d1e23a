"""The prompts and thresholds of the built-in categories."""

import tomllib
from functools import cache

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from figleaf.core.findings import Thresholds
from figleaf.core.manifest import Manifest, ScoreName
from figleaf.detectors.models import BUNDLED

CATEGORIES_PATH = BUNDLED / "siglip2" / "categories.toml"

type Vectors = NDArray[np.float32]  # one unit vector in each row


class BuiltInCategory(BaseModel, frozen=True, extra="forbid"):
    name: ScoreName
    prompts: tuple[str, ...]
    negatives: tuple[str, ...] = ()  # look-alikes, in addition to the background prompts
    thresholds: Thresholds
    is_reviewed_by_default: bool  # the strict policy reviews every category


class BuiltInCategories(BaseModel, frozen=True, extra="forbid"):
    background: tuple[str, ...]  # ordinary subjects, with which every category competes
    categories: tuple[BuiltInCategory, ...]

    def list_prompts(self) -> list[str]:
        """Return every distinct prompt, including the negatives and the background."""
        own = (text for each in self.categories for text in (*each.prompts, *each.negatives))
        return list(dict.fromkeys((*self.background, *own)))


@cache
def load_built_in_categories() -> BuiltInCategories:
    text = CATEGORIES_PATH.read_text(encoding="utf-8")
    return BuiltInCategories.model_validate(tomllib.loads(text))


def get_logit_scale(model: Manifest) -> float:
    """Return the factor by which the embedding `model` turns a cosine into a logit."""
    return float(model.preset["logit_scale"])
