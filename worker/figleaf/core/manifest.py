"""The schema of `model.json`, which describes a model without its weights."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from figleaf.core.findings import Thresholds

MODELS_DIRECTORY = "models"  # in the blob store, and in the home directory

# Names are used as directory names, metric labels and policy keys.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"
SCORE_NAME_PATTERN = r"[a-z][a-z0-9_]{0,63}"
ModelName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
ScoreName = Annotated[str, Field(pattern=f"^{SCORE_NAME_PATTERN}$")]
ModelKind = Literal["skin", "classifier", "network", "embedding", "categories", "parts", "colour"]


class CategorySpec(BaseModel, frozen=True):
    """What a category's head was built from."""

    prompts: tuple[str, ...] = ()
    negatives: tuple[str, ...] = ()
    example_count: int = 0
    decision_count: int = 0

    def describe(self) -> str:
        parts = {
            ", ".join(self.prompts): self.prompts,
            f"not {', '.join(self.negatives)}": self.negatives,
            f"{self.example_count:,} examples": self.example_count,
            f"retrained on {self.decision_count:,} decisions": self.decision_count,
        }
        return "; ".join(text for text, is_present in parts.items() if is_present)


class Manifest(BaseModel, frozen=True, extra="allow"):
    """The contents of `model.json`. Keys that are not declared here are preserved."""

    kind: ModelKind
    name: ModelName
    version: ModelName  # changes whenever the weights do
    thresholds: dict[ScoreName, Thresholds]  # a skin model has none
    # Of a classifier: the id of the skin model that it was fitted on, and its ensemble.
    skin: str = Field("", pattern=f"^{NAME_PATTERN}@{NAME_PATTERN}$")
    members: list[str] = []
    needs_skin: bool = False  # whether an image without a skin region scores 0
    preset: dict[str, Any] = {}  # of a network; validated by `Preset` when it is loaded
    # The SHA-256 of each file that workers do not need. A host fetches it on first use.
    deferred_files: dict[str, str] = {}
    categories: dict[ScoreName, CategorySpec] = {}  # the scores that have a head in this model
    # Of the operator's categories: their embedding model's name, and its categories to hide.
    embedding: str = ""
    removed: list[ScoreName] = []

    @model_validator(mode="after")
    def check_members(self) -> Self:
        if self.kind == "classifier" and not self.members:
            raise ValueError("members: a classifier needs at least one")
        return self

    @property
    def id(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def score_names(self) -> set[str]:
        return set(self.thresholds)


class ModelEntry(Manifest, frozen=True):
    """A model in the catalog. Its files are in the blob store, keyed by checksum."""

    files: dict[str, str] = Field({}, exclude=True)  # file name to SHA-256; empty if bundled
    is_active: bool = Field(False, exclude=True)
