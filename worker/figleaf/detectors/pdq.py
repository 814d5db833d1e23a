"""PDQ, Meta's perceptual hash: one bit for each of 256 low frequencies, set if above the median.

The published algorithm blurs the image with a tent filter, keeps 64 × 64 samples and takes their
discrete cosine transform (DCT). These steps are linear and separable, so here each is a matrix, and
they start from a view's reduced pixels.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, override

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.derived_hashes import (
    FREQUENCIES,
    GRID_BIAS,
    GRID_GAIN,
    SAMPLES,
    build_dct_matrix,
    build_grid_matrix,
)
from figleaf.core.findings import Detection
from figleaf.core.hashes import (
    HASH_BYTES,
    MIN_QUALITY,
    ORIENTATIONS,
    Fingerprint,
    LuminanceGrid,
    ViewHashes,
)
from figleaf.core.verdict import Analysis
from figleaf.detectors.bars import find_content_boxes
from figleaf.detectors.base import Detector, DetectorRun, ViewContext
from figleaf.media.kernels import inline_kernel, kernel
from figleaf.media.pixels import Floats, Rgb
from figleaf.media.views import View

BITS = FREQUENCIES**2
MIN_SIDE = 5
MAX_GRIDS = 2  # of the view, and of its most likely content


class PdqDetector(Detector[ViewHashes | None]):
    """Outputs a view's hashes for the hash lists. It offers no score."""

    name = stage = "pdq"
    is_costly = False

    @override
    def start_run(self, cached: Analysis | None) -> DetectorRun:
        return _FingerprintRecorder(self, cached)

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, ViewHashes | None]:
        return Detection(), hash_view(context.view.pixels)


class _FingerprintRecorder(DetectorRun):
    """Collects the hashes of a file's views."""

    def __init__(self, detector: PdqDetector, cached: Analysis | None) -> None:
        super().__init__(detector, cached)
        self._hashes: dict[str, ViewHashes] = {}

    @override
    def finish_view(self, context: ViewContext, *, is_only_view: bool) -> None:
        if hashes := context.run(self.detector)[1]:
            self._hashes[context.view.location.label] = hashes

    @override
    def get_analysis_fields(self) -> dict[str, Any]:
        return {"fingerprint": Fingerprint.from_views(self._hashes)}


def compute_fingerprint(views: Iterable[View]) -> Fingerprint:
    hashes = {view.location.label: hash_view(view.pixels) for view in views}
    return Fingerprint.from_views({label: each for label, each in hashes.items() if each})


def hash_view(pixels: Rgb) -> ViewHashes | None:
    """Hash `pixels` and its content inside any bars. Return None if all is featureless."""
    regions = b""
    grids: list[LuminanceGrid] = []
    for region in pixels, *(pixels[box.slices] for box in find_content_boxes(pixels)):
        samples = sample_luminance(region)
        if min(region.shape[:2]) >= MIN_SIDE and (hashes := hash_samples(samples)):
            regions += hashes
            if len(grids) < MAX_GRIDS:
                grids.append(LuminanceGrid(region.shape[1] / len(region), _reduce_samples(samples)))
    return ViewHashes(regions, tuple(grids)) if regions else None


def hash_samples(samples: Floats) -> bytes | None:
    """Return the hashes of `samples` in eight orientations, or None if they are featureless.

    Each has 32 bytes, and the upright one is first.
    """
    if compute_quality(samples) < MIN_QUALITY:
        return None
    # The samples are transposed, so the frequencies of their columns come first.
    spectra = _build_mirrored_dct_matrix() @ (_build_mirrored_dct_matrix() @ samples).T
    packed = np.empty((ORIENTATIONS, HASH_BYTES), np.uint8)
    return packed.tobytes() if _pack_bits(spectra, np.empty(BITS, np.float32), packed) else None


def _reduce_samples(samples: Floats) -> bytes:
    """Return the levels of a `LuminanceGrid` for the transposed `samples`."""
    grid = build_grid_matrix() @ (build_grid_matrix() @ samples).T
    return cv2.convertScaleAbs(grid, alpha=GRID_GAIN, beta=GRID_BIAS).tobytes()


def sample_luminance(pixels: Rgb) -> Floats:
    """Return 64 × 64 luminance samples of `pixels`, from 0 to 255, transposed."""
    return _sample_rows(cv2.transpose(_sample_rows(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY))))


@kernel
def compute_quality(samples: Floats) -> int:
    """Return PDQ's quality metric of `samples`, a sum of gradients, from 0 to 100."""
    percent, total = np.float32(100 / 255), 0
    for y in range(SAMPLES):
        row, above = samples[y], samples[max(y - 1, 0)]
        for x in range(SAMPLES):
            total += int(abs(row[x] - above[x]) * percent)
        for x in range(SAMPLES - 1):
            total += int(abs(row[x + 1] - row[x]) * percent)
        if total >= 90 * 100:
            return 100
    return total // 90


def _sample_rows(rows: NDArray[Any]) -> Floats:
    sums = np.zeros((SAMPLES, rows.shape[1]), np.float32)
    _add_rows(rows, *_build_tent_filters(len(rows)), sums)
    return sums


@kernel
def _add_rows(rows: NDArray[Any], starts: NDArray[np.intp], weights: Floats, sums: Floats) -> None:
    for index in range(SAMPLES):
        total = sums[index]
        for tap in range(weights.shape[1]):
            row, weight = rows[starts[index] + tap], weights[index, tap]
            for x in range(len(row)):
                total[x] += weight * row[x]


@kernel
def _pack_bits(spectra: Floats, values: Floats, packed: NDArray[np.uint8]) -> bool:
    """Write eight hashes to `packed`, and return whether `spectra` has any signal.

    Each quadrant of `spectra` is one mirroring, and yields a hash and that of its transpose.
    `values` is a scratch buffer.
    """
    peak = np.float32(0)
    for mirroring in range(4):
        top, left = mirroring // 2 * FREQUENCIES, mirroring % 2 * FREQUENCIES
        for bit in range(BITS):
            values[bit] = spectra[top + bit // FREQUENCIES, left + bit % FREQUENCIES]
            peak = max(peak, abs(values[bit]))
        median = _find_median(values)
        for byte in range(HASH_BYTES):
            plain = transposed = 0
            for bit in range(8 * byte, 8 * byte + 8):
                swapped = bit % FREQUENCIES * FREQUENCIES + bit // FREQUENCIES
                plain = 2 * plain + (values[bit] > median)
                transposed = 2 * transposed + (values[swapped] > median)
            packed[mirroring, byte], packed[4 + mirroring, byte] = plain, transposed
    # Stripes pass the quality test but have no energy at these frequencies, so their hash is
    # rounding noise.
    return bool(peak >= 1)


@inline_kernel
def _find_median(values: Floats) -> np.float32:
    """Return the lower median of `values`, by bisection on ranks, which are fast to count."""
    low, high = np.float32(-1e30), np.float32(1e30)
    for value in values:
        if (low < value) & (value < high):
            rank = 0
            for index in range(BITS):
                rank += values[index] <= value
            low, high = (low, value) if rank >= BITS // 2 else (value, high)
    return high


@cache
def _build_tent_filters(length: int) -> tuple[NDArray[np.intp], Floats]:
    """Return the first pixel and the weights of each sample in a line of `length` pixels.

    Each tent is as wide as the spacing of the samples.
    """
    taps, indices = min(length // SAMPLES + 2, length), np.arange(SAMPLES)
    starts = np.minimum(indices * length // SAMPLES, length - taps)
    edges = (starts[:, None] + np.arange(taps + 1)) * SAMPLES / length
    x = np.clip(2 * (edges - indices[:, None]) - 1, -1, 1)
    return starts, np.diff(x - x * np.abs(x) / 2).astype(np.float32)  # the integral over each pixel


@cache
def _build_mirrored_dct_matrix() -> Floats:
    """Return the matrix from a line of samples to its DCT and that of the reversed line."""
    return np.concatenate([build_dct_matrix(), build_dct_matrix()[:, ::-1]])
