"""Prepares a model's files for installation, and validates them by running the model."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Thresholds
from figleaf.detectors.models import MANIFEST, Model, ModelSet
from figleaf.detectors.onnx_classifier.network import Network, create_probe_image
from figleaf.detectors.onnx_classifier.preset import (
    GRAPH,
    QUANTISED_GRAPH,
    Preset,
    load_bundled_presets,
)
from figleaf.registry import directories, graphs
from figleaf.registry.cache import ModelFiles, compute_checksum
from figleaf.registry.quantisation.conversion import QuantisationError, quantise_network
from figleaf.runtime.paths import create_temp_directory
from figleaf.runtime.terminal import print_stderr

MAX_GRAPH_BYTES = 2**31 - 1  # protobuf's own limit


def find_pinning_preset(graph: bytes) -> Preset:
    """Return the bundled preset that pins the checksum of `graph`. Raises if there is none."""
    presets, digest = load_bundled_presets(), compute_checksum(graph)
    for preset in presets.values():
        if preset.sha256 == digest:
            return preset
    raise FigleafError(
        f"specify this file's preset, with --preset {', '.join(presets)} or a TOML file of your own"
    )


def pack_network(graph: bytes, preset: Preset) -> tuple[ModelFiles, list[str]]:
    """Validate and optimize `graph` for `preset`. Return its files and a list of warnings."""
    model, source_sha256, warnings = graphs.parse_graph(graph), compute_checksum(graph), []
    Network(preset, graph)
    if preset.sha256 not in (None, source_sha256):
        warnings.append(
            f"This is not the file that the preset {preset.name} was written for "
            f"(SHA-256 {source_sha256}), so check that its labels and thresholds hold."
        )
    files = {GRAPH: graph}
    if preset.quantise:
        print_stderr(f"Converting {preset.name} to 8 bits and checking the result.")
        try:
            if quantised_graph := quantise_network(model, preset):
                files[QUANTISED_GRAPH] = quantised_graph
        except QuantisationError as error:
            warnings.append(f"{preset.name} runs in float32, since in 8 bits {error}.")
    # A default block threshold is kept only for the weights and the preprocessing that Figleaf
    # measured.
    is_measured = source_sha256 == preset.sha256 and preset in load_bundled_presets().values()
    if not is_measured and any(score.block is not None for score in preset.scores.values()):
        warnings.append(
            "The preset's block threshold is not used, since Figleaf has not measured this "
            "network. To block by its scores, write a policy of your own."
        )
    thresholds = {
        name: asdict(Thresholds(score.review, score.strict, score.block if is_measured else None))
        for name, score in preset.scores.items()
    }
    # The version is a hash of this JSON text, so the order of its keys must not change.
    fields = {
        "thresholds": thresholds,
        "source_sha256": source_sha256,
        "preset": preset.model_dump(mode="json", exclude={"origin"}),
    }
    checksums = " ".join(map(compute_checksum, files.values()))
    version = compute_checksum(f"{checksums} {json.dumps(fields)}".encode())[:12]
    manifest = {"kind": "network", "name": preset.name, "version": version, **fields}
    return {MANIFEST: json.dumps(manifest, indent=2).encode(), **files}, warnings


def pack_trained_model(directory: Path) -> ModelFiles:
    """Return the files of the model in `directory`, after running it on a probe image."""
    files = directories.read_model_files(directory)
    with create_temp_directory() as copy:  # validate exactly the bytes that will be installed
        for name, content in files.items():
            (copy / name).write_bytes(content)
        try:
            _validate_model(Model.read(copy))
        except Exception as error:  # invalid arrays can raise any exception
            raise FigleafError(f"the model in {directory} does not run: {error}") from error
    return files


def _validate_model(model: Model) -> None:
    """Run `model` on a probe image. Imports are deferred, since networks do not need them."""
    from figleaf.detectors.skin.classifier import Classifier
    from figleaf.detectors.skin.model import SkinModel

    pixels = np.array(create_probe_image())
    skin = model if model.kind == "skin" else ModelSet.load_bundled().skin
    features = SkinModel.load(skin.directory).compute_features(pixels)
    if model.kind == "classifier":
        scores = Classifier.load(model.directory).compute_scores(features)
        if set(scores) != set(model.thresholds) or not all(0 <= p <= 1 for p in scores.values()):
            raise ValueError(f"it should score {sorted(model.thresholds)}, and gives {scores}")
