"""`python -m figleaf.training.categories.bundled DATA` refits the bundled background."""

import sys
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage

from figleaf.detectors.categories.heads import Floats
from figleaf.media.files import list_images
from figleaf.registry import catalog, categories
from figleaf.settings import load_settings
from figleaf.training.categories.background import DIRECTORY, Background
from figleaf.training.categories.examples import embed_files

CLUSTER_COUNT = 40
# The narrow sets are sampled at a stride, so that they do not dominate.
STRIDES = {"everyday": 1, "nature": 1, "food": 3, "portraits": 5}


def list_background_photos(data: Path) -> list[Path]:
    """Return the photos under `data` to fit on. Every fourth one of a set is for testing only."""
    paths = []
    for name, stride in STRIDES.items():
        numbered = enumerate(list_images(data / "photos" / name), 1)
        paths += [path for number, path in numbered if number % 4][::stride]
    return paths


def fit_background(embeddings: Floats) -> Background:
    """Cluster `embeddings` by Ward's method, and return the mixture of the clusters."""
    labels = fcluster(linkage(embeddings, "ward"), CLUSTER_COUNT, "maxclust") - 1
    centres = np.array([embeddings[labels == label].mean(axis=0) for label in np.unique(labels)])
    offsets = embeddings - centres[labels]
    return Background(centres, np.bincount(labels).astype(float), offsets.T @ offsets)


if __name__ == "__main__":
    settings = load_settings()
    model = categories.get_embedding_model(catalog.list_active(settings))
    embeddings = embed_files(settings, model, list_background_photos(Path(sys.argv[1])))
    fit_background(embeddings).save(DIRECTORY / f"{model.name}.npz")
