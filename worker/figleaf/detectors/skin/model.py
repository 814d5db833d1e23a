"""A fitted skin model: colour lookup, belief propagation, calibration, then the coarse scale."""

import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from numpy.typing import ArrayLike

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import WEIGHTS
from figleaf.detectors.skin import context, segmenter, tfom
from figleaf.detectors.skin.convnet import ConvNet
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import Layers
from figleaf.detectors.skin.tfom import BINS
from figleaf.media.pixels import Floats, Rgb, SkinMap, reduce_image

MAX_DEPTH = 5

# With table values in these ranges, no product in the kernel can overflow a float32.
COLOUR_RANGE = (1e-6, 1e6)
PAIR_RANGE = (1e-3, 1e3)


@dataclass(frozen=True, eq=False)
class SkinModel:
    """The tables of the TFOM and the coarse scale. Invalid ones raise ValueError."""

    colours: Floats  # (BINS³,) the odds of skin, by colour
    pairs: Floats  # (BINS³, 3) the pair term, by gradient
    calibration: Floats  # (MAX_DEPTH + 1, 2) a slope and an offset for the log odds, by depth
    depth: int  # sweeps; 0 is the per-pixel baseline, which uses no neighbours at any scale
    coarse: Layers | None = None  # maps a cell's features to a shift of its log odds
    network: ConvNet | None = None  # the segmenter, which replaces `coarse` and halves the size

    def __post_init__(self) -> None:
        _validate_array("colour table", self.colours, (BINS**3,), COLOUR_RANGE)
        _validate_array("pair table", self.pairs, (BINS**3, 3), PAIR_RANGE)
        _validate_array("row for no edge", self.pairs[tfom.NO_EDGE], (3,), (1, 1))
        _validate_array("calibration", self.calibration, (MAX_DEPTH + 1, 2))
        if self.coarse:
            shift = self.coarse(np.ones(context.FEATURE_COUNT, np.float32))
            _validate_array("coarse scale", shift, (1,))
        if self.network:
            inputs = np.ones((segmenter.BLOCK_SIDE, segmenter.BLOCK_SIDE, 4), np.float32)
            outputs = self.network.compute_activations(inputs)[-1]
            _validate_array("segmenter", outputs, (4, 4, 1 + len(segmenter.PARTS)))
        if not 0 <= self.depth <= MAX_DEPTH:
            raise ValueError(f"its depth is {self.depth}, not 0 to {MAX_DEPTH}")

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the skin model in `directory`. Raises FigleafError if it is invalid."""
        try:
            with (directory / WEIGHTS).open("rb") as file, np.load(file) as archive:
                arrays = {key: np.asarray(archive[key], np.float32, order="C") for key in archive}
            tables = arrays["colours"], arrays["pairs"], arrays["calibration"]
            coarse = Layers.from_arrays(arrays, "coarse") if "coarse.0" in arrays else None
            network = ConvNet.from_arrays(arrays, "network") if "network.0" in arrays else None
            return cls(*tables, int(arrays["depth"]), coarse, network)
        except KeyError as error:
            raise FigleafError(f"the skin model in {directory} lacks the array {error}") from None
        except (OSError, EOFError, ValueError, TypeError, zipfile.BadZipFile, zlib.error) as error:
            raise FigleafError(f"the skin model in {directory} cannot be loaded: {error}") from None

    def to_arrays(self) -> dict[str, ArrayLike]:
        """Return the arrays that `load` reads, by their keys in `weights.npz`."""
        tables = {"colours": self.colours, "pairs": self.pairs, "calibration": self.calibration}
        coarse = self.coarse.to_arrays("coarse") if self.coarse else {}
        network = self.network.to_arrays("network") if self.network else {}
        return {**tables, **coarse, **network, "depth": self.depth}

    def compute_features(self, pixels: Rgb) -> SkinFeatures:
        """Return the classifiers' input for `pixels`, at this model's working size."""
        if not (self.network and self.depth):
            return SkinFeatures.from_map(pixels, self.compute_map(pixels))
        return SkinFeatures.from_map(*self._segment_image(self.network, pixels))

    def compute_map(self, pixels: Rgb) -> SkinMap:
        """Return the skin probability of `pixels`, scaled to 0–255, shape (height, width)."""
        pixels = as_kernel_input(pixels)
        if self.network and self.depth:
            return resize_map(self._segment_image(self.network, pixels)[1], pixels)
        log_odds = self.compute_log_odds(pixels)
        if self.coarse and self.depth:
            cells = context.compute_features(pixels, log_odds)
            shifts = self.coarse(cells.reshape(context.FEATURE_COUNT, -1).T)
            context.add_shifts(log_odds, shifts.reshape(cells.shape[1:]))
        return context.to_skin_map(log_odds)

    def compute_log_odds(self, pixels: Rgb) -> Floats:
        """Return the TFOM's calibrated log odds, (height, width), before the coarse scale."""
        odds = tfom.propagate_beliefs(as_kernel_input(pixels), self.colours, self._psi, self.depth)
        return tfom.calibrate_odds(odds, *self.calibration[self.depth].tolist())

    def _segment_image(
        self, network: ConvNet, pixels: Rgb
    ) -> tuple[Rgb, SkinMap, segmenter.Segmentation]:
        """Return `pixels` at the segmenter's size, their skin map, and the parts."""
        pixels = as_kernel_input(segmenter.resize_to_working_side(reduce_image(pixels)))
        log_odds, parts = segmenter.segment_image(network, pixels, self.compute_log_odds(pixels))
        return pixels, context.to_skin_map(log_odds), parts

    @cached_property
    def _psi(self) -> Floats:
        return tfom.expand_pair_table(self.pairs)


def resize_map(skin_map: SkinMap, pixels: Rgb) -> SkinMap:
    """Return `skin_map` at the size of `pixels`."""
    return np.asarray(cv2.resize(skin_map, pixels.shape[1::-1]), np.uint8)


def as_kernel_input(pixels: Rgb) -> Rgb:
    """Validate `pixels` and return them as a read-only, C-contiguous array.

    numba would otherwise recompile each kernel for every layout, and for writable arrays.
    """
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
        raise ValueError(f"expected 8-bit RGB pixels, got {pixels.dtype} {pixels.shape}")
    view = np.ascontiguousarray(pixels).view()
    view.flags.writeable = False
    return view


def _validate_array(
    name: str, array: Floats, shape: tuple[int, ...], limits: tuple[float, float] = (-1e6, 1e6)
) -> None:
    if array.shape != shape:
        raise ValueError(f"its {name} has the shape {array.shape}, not {shape}")
    if not limits[0] <= array.min() <= array.max() <= limits[1]:
        raise ValueError(f"its {name} has values outside {limits[0]:g} to {limits[1]:g}")
