"""Models on the local disk. A model is a directory of data files with a `model.json`."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from figleaf import models as bundled
from figleaf.core.manifest import Manifest

MANIFEST = "model.json"
CARD = "CARD.md"
WEIGHTS = "weights.npz"
BUNDLED = Path(bundled.__file__).parent


class Model(Manifest, frozen=True):
    """A manifest with the directory that contains it."""

    directory: Path

    @classmethod
    def read(cls, directory: Path) -> Self:
        """Parse the manifest in `directory`. The weights are not loaded."""
        return cls(**json.loads((directory / MANIFEST).read_bytes()) | {"directory": directory})


@dataclass(frozen=True)
class ModelSet:
    """The models that analyze an image together."""

    skin: Model
    classifiers: tuple[Model, ...]
    networks: tuple[Model, ...] = ()
    embedding: Model | None = None
    categories: Model | None = None  # the operator's changes to the categories of `embedding`

    @property
    def members(self) -> tuple[Model, ...]:
        embeddings = filter(None, (self.embedding, self.categories))
        return (self.skin, *self.classifiers, *self.networks, *embeddings)

    def get_skin_model(self, classifier: Model) -> Model:
        """Return the skin model of `classifier` if that is bundled, else the active one."""
        return load_bundled_skin_models().get(classifier.skin, self.skin)

    @classmethod
    def load_bundled(cls) -> Self:
        return cls(Model.read(BUNDLED / "skin"), (Model.read(BUNDLED / "bare_skin"),))


@cache
def load_bundled_skin_models() -> dict[str, Model]:
    """Return the default skin model and that of earlier releases, by id."""
    models = (Model.read(BUNDLED / name) for name in ("skin", "skin_v1"))
    return {model.id: model for model in models}
