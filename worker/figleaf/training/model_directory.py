"""Writes a model directory atomically."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Thresholds
from figleaf.core.manifest import NAME_PATTERN, ModelKind
from figleaf.detectors.models import CARD, MANIFEST, WEIGHTS, Model
from figleaf.registry.catalog import BUNDLED_STACK
from figleaf.runtime.paths import create_temp_directory


def validate_destination(directory: Path, name: str) -> None:
    """Raise FigleafError if `name` is invalid, or `directory` is in use or not writable.

    Call it before a long training run.
    """
    if not re.fullmatch(NAME_PATTERN, name) or name.lower() == BUNDLED_STACK:
        raise FigleafError(
            f"a model cannot be called {name!r}: give a --name of up to 64 letters from a to z, "
            f"digits, dots, dashes and underscores, other than {BUNDLED_STACK!r}"
        )
    ancestor = next(filter(os.path.lexists, directory.resolve().parents), directory)
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK | os.X_OK):
        raise FigleafError(f"cannot write to {directory}: {ancestor} is not a writable directory")
    if not directory.exists():
        return
    if directory.resolve() == Path.cwd():
        raise FigleafError("the output is replaced, so it cannot be the working directory")
    if not directory.is_dir():
        raise FigleafError(f"{directory} is a file, not a model directory")
    if extra_names := {path.name for path in directory.iterdir()} - {MANIFEST, CARD, WEIGHTS}:
        raise FigleafError(
            f"{directory} contains {min(extra_names)}, which is no part of a trained model; "
            "choose a new or empty directory"
        )


def write_model(
    directory: Path,
    *,
    kind: ModelKind,
    name: str,
    weights: Mapping[str, ArrayLike],
    card: str,
    thresholds: Mapping[str, Thresholds] | None = None,
    details: Mapping[str, Any] | None = None,
) -> Model:
    """Write `weights`, `card` and the manifest to `directory`, and return the model.

    The manifest includes the keys of `details`. An existing model is replaced only once the new one
    is complete.
    """
    validate_destination(directory, name)
    arrays: dict[str, Any] = {key: np.asarray(weights[key]) for key in sorted(weights)}
    by_score = {score: asdict(levels) for score, levels in (thresholds or {}).items()}
    metadata = {"thresholds": by_score, **(details or {})}
    version = _compute_version(arrays, metadata)
    manifest = {"kind": kind, "name": name, "version": version, **metadata}
    target = directory.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with create_temp_directory(target.parent) as staging:
            np.savez_compressed(staging / WEIGHTS, allow_pickle=False, **arrays)
            (staging / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
            (staging / CARD).write_text(card, encoding="utf-8")
            _replace_directory(staging, target)
    except OSError as error:
        raise FigleafError(f"cannot write the model to {directory}: {error.strerror}") from error
    return Model.read(directory)


def _compute_version(arrays: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    """Hash `arrays` and `metadata`, not the files, whose bytes depend on the zlib version."""
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for key, array in arrays.items():
        digest.update(f"{key} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()[:12]


def _replace_directory(staging: Path, target: Path) -> None:
    """Rename `staging` to `target`, restoring the previous `target` if that fails."""
    backup = staging.with_name(f"{staging.name}.backup")
    try:
        if target.exists():
            target.rename(backup)
        staging.rename(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
