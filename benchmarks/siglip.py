"""What the benchmarks of SigLIP 2 share. The model and the embeddings are cached between runs."""

import os
import subprocess
from functools import cache
from unittest.mock import patch

import numpy as np
from platformdirs import user_cache_path

from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.detectors.categories.heads import quantise_embedding, restore_embeddings
from figleaf.detectors.embedding.detector import IMAGE_GRAPH, EmbeddingDetector
from figleaf.media.stream import ViewStream
from figleaf.registry import catalog
from figleaf.registry.cache import compute_checksum
from figleaf.runtime.terminal import track_progress
from figleaf.settings import Settings
from tests.service import FIGLEAF

CACHE = user_cache_path("figleaf-benchmarks")
HOME = CACHE / "siglip2"


@cache
def load_models():
    """Return the bundled models with SigLIP 2, which is pulled if it is not current."""
    with patch.dict(os.environ, FIGLEAF_HOME=str(HOME)):
        for arguments in (["db", "upgrade"], ["models", "pull", "siglip2"]):
            subprocess.run([FIGLEAF, *arguments], check=True, stdout=subprocess.PIPE)
    return catalog.load_active_models(Settings(home=HOME))


def embed_directories(data, directories):
    """Return the stored embeddings of all views of each file, by its path relative to `data`."""
    model = load_models().embedding
    detector, embeddings = EmbeddingDetector(model), {}
    graph_checksum = compute_checksum((model.directory / IMAGE_GRAPH).read_bytes())
    for directory in directories:
        path = CACHE / graph_checksum[:12] / f"{directory}.npz"
        if not path.exists():
            files = track_progress(sorted((data / directory).iterdir()), directory)
            arrays = {file.name: embed_views(detector, file.read_bytes()) for file in files}
            path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(path, **arrays)
        with np.load(path) as arrays:
            for name, rows in arrays.items():
                content = b"".join(map(quantise_embedding, rows))
                embeddings[f"{directory}/{name}"] = restore_embeddings(content, rows.shape[1])
    return embeddings


def embed_views(detector, image_file):
    views = ViewStream(image_file, DEFAULT_LIMITS, detector.min_side)
    return np.array([detector.encoder.encode(view.detail) for view in views])
