"""The registered detector types, and the versions that key the result cache."""

import hashlib
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2

from figleaf.core.findings import Thresholds
from figleaf.core.limits import Limits
from figleaf.detectors.base import Detector
from figleaf.detectors.categories.detector import CategoryDetector
from figleaf.detectors.embedding.detector import EmbeddingDetector
from figleaf.detectors.models import MANIFEST, ModelSet
from figleaf.detectors.onnx_classifier.network import OnnxClassifier
from figleaf.detectors.pdq import PdqDetector
from figleaf.detectors.skin.detector import SkinDetector
from figleaf.detectors.text.detector import OcrDetector, QrCodeDetector

# The skin detector is first, since its screening score decides which later detectors are skipped.
DETECTOR_TYPES: list[type[Detector[Any]]] = [
    SkinDetector,
    OnnxClassifier,
    EmbeddingDetector,
    CategoryDetector,
    PdqDetector,
    OcrDetector,
    QrCodeDetector,
]

_LIBRARIES = (
    "av imagecodecs numba numpy onnxruntime pillow pillow-heif rapidocr simplejpeg zxing-cpp"
)
# Read on import, because an upgrade may replace the files under a running worker.
_CODE_DIGEST = hashlib.sha256(
    b"\0".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
).hexdigest()


def load_detectors(models: ModelSet) -> list[Detector[Any]]:
    return [detector for each in DETECTOR_TYPES for detector in each.load_all(models)]


def get_built_in_thresholds() -> dict[str, Thresholds]:
    """Return the default thresholds of the scores that detectors offer without a model."""
    return {name: levels for each in DETECTOR_TYPES for name, levels in each.thresholds.items()}


def compute_decoder_version(limits: Limits, min_side: int) -> str:
    """Hash what all detectors' results depend on: the code, the libraries and the decoding."""
    libraries = cv2.__version__, *map(version, _LIBRARIES.split())
    return _hash_values(_CODE_DIGEST, libraries, limits, min_side)


def compute_detector_version(detector: Detector[Any], detectors: Sequence[Detector[Any]]) -> str:
    """Hash the manifests of the models of `detector` and of its dependencies in `detectors`."""
    # A manifest holds the thresholds, and a version that changes with the weights.
    manifests = [(model.directory / MANIFEST).read_bytes() for model in detector.models]
    dependencies = (each for each in detectors if isinstance(each, detector.dependencies))
    return _hash_values(manifests, [compute_detector_version(x, detectors) for x in dependencies])


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
