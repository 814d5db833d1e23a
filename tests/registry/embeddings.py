"""A tiny SigLIP checkpoint with random weights, which installs like the real one."""

import hashlib
import tempfile
from functools import cache
from pathlib import Path
from string import ascii_lowercase

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Padding, Tokenizer, models, processors

from figleaf.detectors.embedding.text import TOKENIZER
from figleaf.registry import catalog, changes
from figleaf.registry.siglip.packing import pack_embedding
from figleaf.registry.siglip.preset import CHECKPOINT, EmbeddingPreset, load_embedding_preset
from figleaf.settings import load_settings

WIDTH = 32
HEAD_COUNT = 2
MERGES = (63, 40)


def create_tensors(seed=0):
    """Return random tensors under the names of the real checkpoint."""
    random = np.random.default_rng(seed)
    tensors = {"logit_scale": np.log([112.7])}

    def add_linear(name, *shape, separator="."):
        tensors[f"{name}{separator}weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        tensors[f"{name}{separator}bias"] = random.normal(0, 0.02, shape[0])

    def add_norm(name):
        tensors[f"{name}.weight"] = random.normal(1, 0.1, WIDTH)
        tensors[f"{name}.bias"] = random.normal(0, 0.02, WIDTH)

    def add_mlp(name):
        add_linear(f"{name}.fc1", 4 * WIDTH, WIDTH)
        add_linear(f"{name}.fc2", WIDTH, 4 * WIDTH)

    for tower, length in (("vision_model", 196), ("text_model", 64)):
        positions = random.normal(0, 0.1, (length, WIDTH))
        tensors[f"{tower}.embeddings.position_embedding.weight"] = positions
        for layer in (f"{tower}.encoder.layers.{index}" for index in range(len(MERGES))):
            for part in ("q", "k", "v", "out"):
                add_linear(f"{layer}.self_attn.{part}_proj", WIDTH, WIDTH)
            add_norm(f"{layer}.layer_norm1")
            add_norm(f"{layer}.layer_norm2")
            add_mlp(f"{layer}.mlp")
    tensors["text_model.embeddings.token_embedding.weight"] = random.normal(0, 1, (64, WIDTH))
    add_norm("text_model.final_layer_norm")
    add_linear("text_model.head", WIDTH, WIDTH)
    add_linear("vision_model.embeddings.patch_embedding", WIDTH, 3, 16, 16)
    add_norm("vision_model.post_layernorm")
    tensors["vision_model.head.probe"] = random.normal(0, 1, (1, 1, WIDTH))
    add_linear("vision_model.head.attention.in_proj", 3 * WIDTH, WIDTH, separator="_")
    add_linear("vision_model.head.attention.out_proj", WIDTH, WIDTH)
    add_norm("vision_model.head.layernorm")
    add_mlp("vision_model.head.mlp")
    return {name: np.float32(tensor) for name, tensor in tensors.items()}


def create_tokenizer():
    """Return a tokenizer of letters, in which the prompt template takes few tokens."""
    prefix = "this is a photo of "
    merges = [(prefix[:length], prefix[length]) for length in range(1, len(prefix))]
    tokens = ["<pad>", "<eos>", "<unk>", " ", *ascii_lowercase, *map("".join, merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing([{"seq": "A"}, {"ids": [1]}])
    tokenizer.padding = Padding(pad_token="<pad>", length=64)
    return tokenizer


def write_checkpoint(directory, seed=0):
    """Write the source files of a tiny model to `directory`, and return a preset that pins them."""
    directory.mkdir(parents=True, exist_ok=True)
    save_file(create_tensors(seed), directory / CHECKPOINT)
    create_tokenizer().save(directory / TOKENIZER)
    contents = {name: (directory / name).read_bytes() for name in (CHECKPOINT, TOKENIZER)}
    files = {
        name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in contents.items()
    }
    overrides = {"head_count": HEAD_COUNT, "merges": MERGES, "files": files}
    return EmbeddingPreset(**load_embedding_preset().model_dump() | overrides)


@cache
def pack_tiny_embedding(seed=0):
    with tempfile.TemporaryDirectory() as directory:
        return pack_embedding(Path(directory), write_checkpoint(Path(directory), seed))


def install_embedding(seed=0):
    """Install and activate a tiny embedding model in the configured home, and return it."""
    changes.add_model(load_settings(), pack_tiny_embedding(seed))
    return catalog.load_active_models(load_settings()).embedding
