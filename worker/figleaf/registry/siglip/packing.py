"""Converts a SigLIP checkpoint to the files of an embedding model."""

import json
from pathlib import Path

import numpy as np
from safetensors import safe_open

from figleaf.core.manifest import Manifest
from figleaf.detectors.embedding.detector import IMAGE_GRAPH, ImageEncoder
from figleaf.detectors.embedding.prompts import load_built_in_categories
from figleaf.detectors.embedding.text import TEXT_GRAPH, TOKENIZER, TextEncoder
from figleaf.detectors.models import MANIFEST
from figleaf.detectors.onnx_classifier.network import create_probe_image
from figleaf.registry.cache import ModelFiles, compute_checksum
from figleaf.registry.siglip import towers
from figleaf.registry.siglip.heads import pack_built_in_heads
from figleaf.registry.siglip.preset import CHECKPOINT, EmbeddingPreset


def is_conversion_of(model: Manifest, preset: EmbeddingPreset) -> bool:
    """Return whether packing `preset` again would only reproduce `model`."""
    return model.kind == "embedding" and model.preset.get("recipe") == _hash_recipe(preset)


def _hash_recipe(preset: EmbeddingPreset) -> str:
    """Hash what a conversion depends on: `preset`, the built-in categories and this package."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    return compute_checksum(repr((preset, load_built_in_categories(), sources)).encode())[:12]


def open_checkpoint(directory: Path) -> towers.TensorReader:
    """Return a function that reads one tensor of the checkpoint in `directory`."""

    def read_tensor(name: str) -> towers.Array:
        # The file is mapped anew for each tensor, so that the pages read do not stay resident.
        with safe_open(directory / CHECKPOINT, "numpy") as checkpoint:
            return np.asarray(checkpoint.get_tensor(name), np.float32)

    return read_tensor


def pack_embedding(directory: Path, preset: EmbeddingPreset) -> ModelFiles:
    """Convert the verified files of `preset` in `directory`, and run the image tower once."""
    read_tensor, head_count, merges = open_checkpoint(directory), preset.head_count, preset.merges
    files = {
        TEXT_GRAPH: towers.build_text_tower(
            read_tensor, head_count, len(merges), "float16"
        ).SerializeToString(),
        IMAGE_GRAPH: towers.build_image_tower(
            read_tensor, head_count, merges, "int8", preset.registers
        ).SerializeToString(),
        TOKENIZER: (directory / TOKENIZER).read_bytes(),
    }
    ImageEncoder(files[IMAGE_GRAPH]).encode(create_probe_image())
    logit_scale = round(float(np.exp(read_tensor("logit_scale")[0])), 3)
    encoder = TextEncoder(files[TEXT_GRAPH], files[TOKENIZER])
    head_files, head_fields = pack_built_in_heads(encoder.encode, logit_scale)
    files |= head_files
    checksums = {name: compute_checksum(content) for name, content in files.items()}
    source = {"repo": preset.repo, "revision": preset.revision, "recipe": _hash_recipe(preset)}
    manifest = {
        "kind": "embedding",
        "name": preset.name,
        "version": compute_checksum(f"{checksums} {source} {head_fields}".encode())[:12],
        **head_fields,
        "preset": source | {"logit_scale": logit_scale},
        "deferred_files": {name: checksums[name] for name in (TEXT_GRAPH, TOKENIZER)},
    }
    return {MANIFEST: json.dumps(manifest, indent=2).encode(), **files}
