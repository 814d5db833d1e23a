"""Presets: TOML files that describe the input and the output of an ONNX classifier."""

from collections.abc import Sequence
from pathlib import Path
from stat import S_ISREG
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN
from figleaf.core.manifest import ModelName, ScoreName
from figleaf.detectors.models import BUNDLED
from figleaf.runtime.parsing import format_validation_errors, read_toml
from figleaf.runtime.paths import get_file_mode
from figleaf.runtime.terminal import escape_text

PRESETS = BUNDLED / "presets"
RECOMMENDED = "image-safety-xs"
GRAPH = "network.onnx"  # in a network's model directory, whose manifest contains the preset
QUANTISED_GRAPH = "network.int8.onnx"  # beside it, if it passed the checks at installation

Probability = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=8, le=2048)]
Positive = Annotated[float, Field(gt=0)]
Upper = BeforeValidator(lambda value: str(value).upper())
Lower = BeforeValidator(lambda value: str(value).lower())


class Section(BaseModel):
    """A table of a preset file. Unknown keys are rejected, so that typos are reported."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class HubFile(Section):
    repo: str
    revision: str = Field(pattern=r"^[0-9a-f]{40}$")  # a branch could move
    file: str


class InputSpec(Section):
    """The preprocessing steps, in the order in which they are applied."""

    resize: Side | None = None  # resize to this square, then centre-crop; default: `size`
    size: Side
    filter: Annotated[Literal["bilinear", "bicubic"], Lower] = "bilinear"
    jpeg_quality: int | None = Field(None, ge=1, le=100)
    channels: Annotated[Literal["RGB", "BGR"], Upper] = "RGB"
    range: Literal[1, 255]  # the value of white
    mean: tuple[float, float, float] = (0, 0, 0)
    std: tuple[Positive, Positive, Positive] = (1, 1, 1)
    layout: Annotated[Literal["NCHW", "NHWC"], Upper]

    @property
    def resized_side(self) -> int:
        return self.resize or self.size

    @model_validator(mode="after")
    def check_crop(self) -> Self:
        if self.resized_side < self.size:
            raise ValueError("resize must not be less than size")
        return self


class OutputSpec(Section):
    name: str | None = None  # required if the graph has several outputs
    labels: tuple[str, ...] = Field(min_length=1)
    activation: Annotated[Literal["none", "softmax", "sigmoid"], Lower] = "none"
    exclusive: bool = True  # the labels' probabilities add up to 1

    @model_validator(mode="after")
    def check_labels(self) -> Self:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("labels must differ from each other")
        if self.exclusive and len(self.labels) == 1:
            raise ValueError("a single label needs exclusive = false")
        return self


class ThresholdSpec(Section):
    review: Probability
    strict: Probability
    block: Probability | None = None

    @model_validator(mode="after")
    def check_order(self) -> Self:
        if not self.strict <= self.review <= (1 if self.block is None else self.block):
            raise ValueError("thresholds must rise from strict to review to block")
        return self


class ScoreSpec(ThresholdSpec):
    labels: tuple[str, ...] = Field(min_length=1)


class Preset(Section):
    name: ModelName
    description: str = ""
    origin: str = ""  # where to get the file, for a preset with no hub
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), Lower] | None = None
    quantise_up_to: int = Field(0, ge=0)  # ignored; installed models and older presets have it
    quantise: bool = Field(True, exclude=True)  # only installation reads it
    hub: HubFile | None = None
    input: InputSpec
    output: OutputSpec
    scores: dict[ScoreName, ScoreSpec] = Field(min_length=1)

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if self.hub and not self.sha256:
            raise ValueError("sha256: a preset with a [hub] must pin its file")
        if BARE_SKIN in self.scores:
            raise ValueError(f"scores.{BARE_SKIN}: that name belongs to the skin stack")
        for name, score in self.scores.items():
            if unknown := sorted(set(score.labels) - set(self.output.labels)):
                raise ValueError(f"scores.{name}.labels: {unknown} not among output.labels")
        return self


def load_bundled_presets() -> dict[str, Preset]:
    """Return the presets that ship with Figleaf, by name."""
    return {file.stem: read_preset(file) for file in sorted(PRESETS.glob("*.toml"))}


def find_preset(name_or_file: str, other_names: Sequence[str] = ()) -> Preset:
    """Return the bundled preset named `name_or_file`, or else read the TOML file at that path.

    The error for an unknown name also suggests `other_names`.
    """
    bundled = load_bundled_presets()
    if name_or_file.lower() in bundled:
        return bundled[name_or_file.lower()]
    if S_ISREG(get_file_mode(Path(name_or_file))):
        return read_preset(Path(name_or_file))
    names = ", ".join([*bundled, *other_names])
    raise FigleafError(f"{name_or_file!r} is neither a TOML file nor one of the presets: {names}")


def read_preset(file: Path) -> Preset:
    """Parse and validate `file`. The preset's name defaults to the stem of the file name."""
    try:
        return Preset.model_validate({"name": file.stem} | read_toml(file))
    except ValidationError as error:
        cause = format_validation_errors(error.errors())
    except ValueError as error:
        cause = str(error)
    raise FigleafError(escape_text(f"{file}: {cause}"))
