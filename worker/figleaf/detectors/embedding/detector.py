"""The image tower of an embedding model, as a detector."""

from pathlib import Path
from typing import Self, override

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Detection
from figleaf.core.verdict import Analysis
from figleaf.detectors.base import Detector, DetectorRun, ViewContext
from figleaf.detectors.embedding.recorder import EmbeddingRecorder
from figleaf.detectors.models import Model, ModelSet
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.runtime.terminal import escape_text

IMAGE_GRAPH = "image.onnx"

type Embedding = NDArray[np.float32]  # of unit length


class ImageEncoder:
    """An inference session of an image tower. Create it after any fork."""

    def __init__(self, graph: Path | bytes) -> None:
        self._session = create_session(graph)
        self.side: int = self._session.get_inputs()[0].shape[0]

    def encode(self, image: Image.Image) -> Embedding:
        """Return the embedding of the RGB `image`, stretched to a square."""
        pixels = np.asarray(image.resize((self.side, self.side), Image.Resampling.BILINEAR))
        embedding: Embedding = self._session.run(None, {"pixels": pixels})[0][0]
        if not np.isfinite(embedding).all():  # NaN would pass every threshold
            raise FigleafError("the image embedding is not finite")
        return embedding


class EmbeddingDetector(Detector[Embedding]):
    """Outputs the embedding of each view, for other detectors. It offers no score.

    `skip_network_below` does not apply to it, since most categories show no skin.
    """

    name = stage = "embedding"

    def __init__(self, model: Model) -> None:
        try:
            self.encoder = ImageEncoder(model.directory / IMAGE_GRAPH)
        except Exception as error:  # onnxruntime's errors have no common base class
            raise FigleafError(f"{model.id} cannot be loaded: {escape_text(error)}") from error
        self.models, self.min_side = [model], self.encoder.side

    @classmethod
    @override
    def load_all(cls, models: ModelSet) -> list[Self]:
        return [cls(models.embedding)] if models.embedding else []

    @override
    def start_run(self, cached: Analysis | None) -> DetectorRun:
        return EmbeddingRecorder(self, cached)

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, Embedding]:
        return Detection(), self.encoder.encode(context.view.detail)
