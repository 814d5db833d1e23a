"""The pinned source and the architecture of the embedding model."""

from pydantic import Field

from figleaf.core.manifest import ModelName
from figleaf.detectors.models import BUNDLED
from figleaf.detectors.onnx_classifier.preset import Section
from figleaf.runtime.parsing import read_toml

PRESET_PATH = BUNDLED / "siglip2" / "preset.toml"
CHECKPOINT = "model.safetensors"


class PinnedFile(Section):
    size: int
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")


class EmbeddingPreset(Section):
    name: ModelName
    description: str
    repo: str
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")
    head_count: int
    merges: tuple[int, ...]  # the number of image tokens that each layer removes
    registers: tuple[int, ...]  # the indices of the patches that are never merged
    files: dict[str, PinnedFile]


def load_embedding_preset() -> EmbeddingPreset:
    return EmbeddingPreset.model_validate(read_toml(PRESET_PATH))
