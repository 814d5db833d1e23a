"""The distribution of ordinary images' embeddings. It stands in for negative examples."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from figleaf.database import embeddings
from figleaf.database.connection import Database
from figleaf.database.tables import images
from figleaf.detectors.categories.heads import Floats, restore_embeddings
from figleaf.detectors.models import BUNDLED

DIRECTORY = BUNDLED / "backgrounds"  # an npz file for each embedding model
FACTOR_COUNT = 128  # of the scatter in a file; the rest is stored as isotropic variance
MAX_UPLOADS = 1000


@dataclass(frozen=True)
class Background:
    """A Gaussian mixture. The components are clusters of bundled photos, and single uploads."""

    centres: Floats
    counts: Floats  # of the images in each component
    scatter: Floats  # the sum of the outer products of the images' offsets from their centres

    @cached_property
    def mean(self) -> Floats:
        return np.asarray(np.average(self.centres, axis=0, weights=self.counts))

    @cached_property
    def covariance(self) -> Floats:
        offsets = self.centres - self.mean
        return np.asarray((self.scatter + (offsets.T * self.counts) @ offsets) / self.counts.sum())

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            factors = arrays["factors"].astype(float)
            scatter = factors.T @ factors + arrays["residual"] * np.eye(factors.shape[1])
            return cls(arrays["centres"].astype(float), arrays["counts"], scatter)

    def save(self, path: Path) -> None:
        """Write the mixture, with only the principal components of `scatter`."""
        variances, axes = np.linalg.eigh(self.scatter)
        residual = variances[:-FACTOR_COUNT].mean()
        factors = (axes * np.sqrt(np.maximum(variances - residual, 0))).T[-FACTOR_COUNT:]
        centres, factors = self.centres.astype(np.float16), factors.astype(np.float16)
        np.savez_compressed(
            path, centres=centres, counts=self.counts, factors=factors, residual=residual
        )

    def select_components(self, is_kept: NDArray[np.bool_]) -> Background:
        return Background(self.centres[is_kept], self.counts[is_kept], self.scatter)


def read_allowed_uploads(database: Database, model: str, dimension: int) -> Floats:
    """Return the first view's embedding of recent distinct uploads that were allowed unreviewed."""
    conditions = images.c.outcome == "allow", images.c.revision == 1
    rows = embeddings.iter_recent(database, model, MAX_UPLOADS, *conditions)
    contents = dict.fromkeys(row.content[:dimension] for row in rows)
    return restore_embeddings(b"".join(contents), dimension)


def build_background(model: str, uploads: Floats) -> Background:
    """Merge `uploads` with the bundled background of `model`, or else with a uniform one."""
    path, dimension = DIRECTORY / f"{model}.npz", uploads.shape[1]
    prior = Background.load(path) if path.exists() else None
    if prior is None or prior.centres.shape[1] != dimension:
        prior = Background(np.zeros((1, dimension)), np.ones(1), np.eye(dimension) / dimension)
    counts = np.append(prior.counts, np.ones(len(uploads)))
    return Background(np.vstack([prior.centres, uploads]), counts, prior.scatter)
