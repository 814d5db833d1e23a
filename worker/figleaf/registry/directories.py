"""Reads and validates a model directory written by `figleaf train`. Its contents are untrusted."""

from io import BytesIO
from pathlib import Path
from typing import Self
from zipfile import BadZipFile, ZipFile

from pydantic import ValidationError, model_validator

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.findings import NETWORKS_ONLY
from figleaf.core.manifest import Manifest, ScoreName
from figleaf.detectors.models import CARD, MANIFEST, WEIGHTS
from figleaf.detectors.onnx_classifier.preset import ThresholdSpec
from figleaf.runtime.parsing import format_validation_errors
from figleaf.runtime.paths import get_file_mode, read_regular_file

MAX_WEIGHTS_BYTES = 256 * 2**20  # both compressed and uncompressed
MAX_TEXT_BYTES = 2**20


class _InstallableManifest(Manifest, frozen=True):
    """A manifest with the additional checks for installing it from a directory."""

    thresholds: dict[ScoreName, ThresholdSpec]  # type: ignore[assignment]

    @model_validator(mode="after")
    def check_kind(self) -> Self:
        if self.kind == "parts":
            raise ValueError(
                "kind: a parts model computes no score by itself. Give it to "
                "`figleaf train classifier --parts DIR`, and add the result"
            )
        if self.kind == "colour":
            raise ValueError("kind: the colour model is always the bundled one")
        if self.kind == "network":
            raise ValueError("kind: a network is added as its original ONNX file, with --preset")
        if self.kind == "embedding" or self.deferred_files:
            raise ValueError("kind: an embedding model is installed by `figleaf models pull`")
        if self.kind == "categories":
            raise ValueError("kind: categories are added by `figleaf categories add`")
        if bool(self.thresholds) != (self.kind == "classifier"):
            raise ValueError("thresholds: a classifier needs them, and a skin model has none")
        if reserved := sorted(NETWORKS_ONLY & self.score_names):
            raise ValueError(f"thresholds.{reserved[0]}: only a network may offer that score")
        return self


def read_model_files(directory: Path) -> dict[str, bytes]:
    """Return the manifest, the weights and the card in `directory`. No other file is opened."""
    manifest_path, weights_path = directory / MANIFEST, directory / WEIGHTS
    if not get_file_mode(manifest_path):
        raise FigleafError(
            f"{directory} has no {MANIFEST}. Name a directory that `figleaf train` wrote, "
            "or an ONNX file and its --preset"
        )
    files = {MANIFEST: _read_contained_file(manifest_path, MAX_TEXT_BYTES)}
    try:
        _InstallableManifest.model_validate_json(files[MANIFEST], strict=True)
    except ValidationError as error:
        raise FigleafError(f"{manifest_path}: {format_validation_errors(error.errors())}") from None
    files[WEIGHTS] = _read_contained_file(weights_path, MAX_WEIGHTS_BYTES)
    try:
        size = sum(member.file_size for member in ZipFile(BytesIO(files[WEIGHTS])).infolist())
    except BadZipFile:
        raise FigleafError(f"{weights_path} is damaged, or is not an npz file") from None
    if size > MAX_WEIGHTS_BYTES:
        raise FigleafError(f"{weights_path} unpacks to more than {MAX_WEIGHTS_BYTES:,} bytes")
    if get_file_mode(directory / CARD):
        files[CARD] = _read_contained_file(directory / CARD, MAX_TEXT_BYTES)
    return files


def read_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`. Raises `FigleafError` if it is unreadable or too large."""
    try:
        return read_regular_file(path, max_bytes)
    except ModerationError as error:
        raise FigleafError(f"{path}: {error}") from None


def _read_contained_file(path: Path, max_bytes: int) -> bytes:
    """Return the content of `path`, unless it is a symbolic link out of its directory."""
    content = read_file(path, max_bytes)
    if not path.resolve().is_relative_to(path.parent.resolve()):
        raise FigleafError(f"{path} is a link that leads out of the model's directory")
    return content
