"""Runs an ONNX image classifier as its preset describes."""

from collections.abc import Iterable
from typing import Any, Self, override

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.core.findings import Detection
from figleaf.detectors.base import Detector, ViewContext
from figleaf.detectors.models import Model, ModelSet
from figleaf.detectors.onnx_classifier.preset import GRAPH, QUANTISED_GRAPH, InputSpec, Preset
from figleaf.detectors.onnx_classifier.resizing import resize_and_crop
from figleaf.detectors.onnx_classifier.sessions import (
    QuantisedSession,
    create_session,
    should_split,
)
from figleaf.media.pixels import Rgb
from figleaf.runtime.terminal import escape_text

# A JPEG decoded directly at the network's input size is sharper than a resized one, and scores
# differently. Decoding it larger by this factor leaves the last step to the preset's filter.
HEADROOM = 1.4
TOLERANCE = 0.01  # the rounding error allowed in half-precision probabilities
# 8 bits can change the odds of a score by about this factor, and must not decide a block.
BLOCK_ODDS_MARGIN = 3
PIXELS_INPUT = "int8/pixels"  # of a quantised graph: the result of `Preprocessor.to_pixels`

type RgbImage = Image.Image | NDArray[np.uint8]


class Preprocessor:
    """Converts an image to the input tensor that a network was trained on."""

    def __init__(self, spec: InputSpec) -> None:
        self._spec, self.side = spec, spec.size
        # A channel has only 256 values, so one lookup table does all the arithmetic.
        levels = np.linspace(0, spec.range, 256)[:, np.newaxis]
        self._table = ((levels - spec.mean) / spec.std).astype(np.float32)[np.newaxis]

    def to_pixels(self, image: RgbImage) -> Rgb:
        """Return `image` resized, and with its channels in the network's order."""
        spec = self._spec
        rgb = resize_and_crop(np.asarray(image), spec.resized_side, spec.size, spec.filter)
        if spec.jpeg_quality is not None:  # the same pixels as from Pillow or OpenCV, in less time
            jpeg = imagecodecs.jpeg8_encode(rgb, spec.jpeg_quality, subsampling="420")
            rgb = imagecodecs.jpeg8_decode(jpeg)
        pixels = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR) if spec.channels == "BGR" else rgb
        return np.asarray(pixels, np.uint8)

    def to_tensor(self, pixels: Rgb) -> NDArray[np.float32]:
        """Return `pixels`, from `to_pixels`, normalised and as a batch of size 1."""
        values = cv2.LUT(pixels, self._table)
        if self._spec.layout == "NCHW":
            values = values.transpose(2, 0, 1)
        return np.ascontiguousarray(values[np.newaxis], np.float32)

    def build_inputs(self, names: Iterable[str], pixels: Rgb) -> dict[str, NDArray[Any]]:
        """Return the value of each of a graph's inputs `names` for `pixels`, from `to_pixels`."""
        return {
            x: pixels[np.newaxis] if x == PIXELS_INPUT else self.to_tensor(pixels) for x in names
        }


class Network:
    """An inference session with the preprocessing and the labels of its preset."""

    def __init__(self, preset: Preset, graph: bytes, quantised_graph: bytes | None = None) -> None:
        """Load `graph` and validate it against `preset` on a probe image. Call after any fork.

        With `quantised_graph`, `graph` runs only for an image that saturates the former, or that
        scores near a block threshold of `preset`.
        """
        self.min_side = round(HEADROOM * preset.input.resized_side)
        self._preset = preset
        self._preprocessor = Preprocessor(preset.input)
        try:
            self._session = create_session(graph)
            self._quantised_session = (
                QuantisedSession(quantised_graph, is_split=should_split())
                if quantised_graph
                else None
            )
            self._input = self._validate_input()
            self._output = self._select_output()
            self._compute_scores(create_probe_image())
        except Exception as error:  # onnxruntime's errors have no common base class
            raise self._build_error("cannot be used", error) from error

    @classmethod
    def load(cls, model: Model) -> Self:
        try:
            preset = Preset(**model.preset)
            graph = (model.directory / GRAPH).read_bytes()
            path = model.directory / QUANTISED_GRAPH
            quantised_graph = path.read_bytes() if path.exists() else None
        except (OSError, ValueError) as error:
            raise FigleafError(f"the network {model.id} cannot be read: {error}") from error
        return cls(preset, graph, quantised_graph)

    def predict_scores(self, image: RgbImage) -> dict[str, float]:
        """Return each of the preset's scores for `image`, from 0 to 1."""
        try:
            return self._compute_scores(image)
        except Exception as error:
            raise self._build_error("failed", error) from error

    def _build_error(self, problem: str, cause: Exception) -> FigleafError:
        return FigleafError(f"the network {self._preset.name} {problem}: {escape_text(cause)}")

    def _compute_scores(self, image: RgbImage) -> dict[str, float]:
        pixels = self._preprocessor.to_pixels(image)
        if session := self._quantised_session:
            inputs = self._preprocessor.build_inputs(session.input_names, pixels)
            raw = session.run(self._output, inputs)
            if raw is not None and not self._is_near_block(scores := self._to_scores(raw)):
                return scores
        inputs = self._preprocessor.build_inputs([self._input], pixels)
        return self._to_scores(self._session.run([self._output], inputs)[0])

    def _is_near_block(self, scores: dict[str, float]) -> bool:
        """Return whether the odds of any of `scores` are within the margin of its block's odds."""
        for name, score in scores.items():
            if (block := self._preset.scores[name].block) is not None:
                low, high = sorted([score * (1 - block), block * (1 - score)])
                if high < BLOCK_ODDS_MARGIN * low:
                    return True
        return False

    def _to_scores(self, raw: Any) -> dict[str, float]:
        probabilities = self._to_probabilities(raw)
        combine = sum if self._preset.output.exclusive else max
        return {
            name: min(1.0, max(0.0, combine([probabilities[label] for label in set(score.labels)])))
            for name, score in self._preset.scores.items()
        }

    def _to_probabilities(self, raw: Any) -> dict[str, float]:
        output, values = self._preset.output, np.asarray(raw, np.float64).ravel()
        if len(values) != len(output.labels):
            raise ValueError(
                f"it gives {len(values)} values, and the preset has {len(output.labels)} labels"
            )
        if not np.isfinite(values).all():
            raise ValueError("its output is not finite")
        values = _apply_activation(values, output.activation)
        if values.min() < -TOLERANCE or values.max() > 1 + TOLERANCE:
            raise ValueError("its output is not between 0 and 1 (see output.activation)")
        if output.exclusive and abs(values.sum() - 1) > TOLERANCE:
            raise ValueError("its output does not add up to 1 (see output.exclusive)")
        return dict(zip(output.labels, values.tolist(), strict=True))

    def _validate_input(self) -> str:
        """Return the name of the graph's input. Raises `ValueError` if it mismatches the preset."""
        size, inputs = self._preset.input.size, self._session.get_inputs()
        expected = [1, 3, size, size] if self._preset.input.layout == "NCHW" else [1, size, size, 3]
        if len(inputs) != 1 or not _can_accept(inputs[0], expected):
            actual = " and ".join(f"{node.type} of shape {node.shape}" for node in inputs)
            raise ValueError(
                f"it takes {actual or 'nothing'}, "
                f"and the preset gives tensor(float) of shape {expected}"
            )
        return str(inputs[0].name)

    def _select_output(self) -> str:
        names = [str(node.name) for node in self._session.get_outputs()]
        expected = self._preset.output.name
        if expected is None and len(names) == 1:
            return names[0]
        if expected not in names:
            raise ValueError(
                f"its outputs are {names}, and the preset's output.name is {expected!r}"
            )
        return str(expected)


def create_probe_image() -> Image.Image:
    """Return a skin-coloured image with a blue gradient, which every model can score."""
    image = Image.new("RGB", (256, 256), (205, 150, 125))
    image.paste((30, 60, 200), (40, 24, 136, 184), Image.linear_gradient("L").resize((96, 160)))
    return image


def _can_accept(declared: Any, shape: list[int]) -> bool:
    """Return whether the input `declared` takes floats of `shape`. Symbolic sizes match any."""
    return (declared.type, len(declared.shape)) == ("tensor(float)", len(shape)) and all(
        length == expected or not isinstance(length, int)
        for length, expected in zip(declared.shape, shape, strict=True)
    )


def _apply_activation(values: NDArray[np.float64], activation: str) -> NDArray[np.float64]:
    if activation == "softmax":
        values = np.exp(values - np.logaddexp.reduce(values))
    elif activation == "sigmoid":
        values = np.exp(-np.logaddexp(0, -values))
    return values


class OnnxClassifier(Detector[None]):
    """An installed network as a detector."""

    stage = "network"
    is_skippable = True

    def __init__(self, model: Model) -> None:
        self._network = Network.load(model)
        self.name, self.models, self.thresholds = model.id, [model], model.thresholds
        self.min_side = self._network.min_side

    @classmethod
    @override
    def load_all(cls, models: ModelSet) -> list[Self]:
        return [cls(model) for model in models.networks]

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, None]:
        return Detection(self._network.predict_scores(context.view.detail_pixels)), None
