"""Reads lines of text with the PP-OCRv6 networks that the RapidOCR package ships.

RapidOCR's own code is not imported. It enlarges every image to 736 pixels and pads every line to
320, which takes most of its time, and it downloads any model that is missing.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import cv2
import numpy as np

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.detectors.text import lines
from figleaf.detectors.text.lines import LINE_HEIGHT, Quad
from figleaf.media.pixels import Floats, Rgb

# Lines are found in an image of `BASE_PIXELS`, or of `AREA_FRACTION` of a larger one's pixels.
BASE_PIXELS, AREA_FRACTION = 180_000, 0.3
MAX_ENLARGEMENT = 2
# The mean and deviation of PaddleOCR's own detection pipeline. With RapidOCR's range of -1 to 1,
# the network misses nearly twice as many lines on photos.
FINDER_NORMALIZATION = (123.7, 116.3, 103.5), 57.6
# An image with this many pixels above this chroma is searched again, at this relative scale.
MIN_SATURATED_PIXELS, MIN_CHROMA, CHROMA_SCALE = 100, 140, 0.7
KNOWN_OVERLAP = 0.85  # that search omits a line of which a known line covers this fraction
FRAGMENT_OVERLAP = 0.5  # a known line is a fragment of a new one that covers this fraction of it
MIN_FOUND_HEIGHT = 9  # pixels; if a line is lower, the search is repeated at twice the scale
STRIDE = 32  # the sides of the network's input are multiples of this
TILE_PIXELS, TILE_OVERLAP = 1_000_000, 64  # bound the network's memory
ORIENTATION_WIDTH = 192
MIN_CONFIDENCE = 0.5
SPACE_PROBABILITY = 0.03
SURE_CONFIDENCE = 0.9  # a line below it is also read upside down
MAX_REUSE_LEVELS = 48  # a line that differs less from the previous frame's keeps its text
# The cost of one input pixel, which makes the budget independent of the machine and its load.
SEARCH_SECONDS, RECOGNITION_SECONDS = 0.6e-6, 2.6e-6


@dataclass(frozen=True, eq=False)
class Line:
    quad: Quad  # starts at the top left of the text
    text: str  # empty if it is illegible
    pixels: Rgb


class LineIndex:
    """Finds lines by their bounding boxes, so that a page's lines are not compared in pairs."""

    def __init__(self, indexed_lines: Sequence[Line] = ()) -> None:
        self._lines = indexed_lines
        corners = np.reshape([line.quad for line in indexed_lines], (-1, 4, 2))
        self._left, self._top = corners.min(axis=1).T
        self._right, self._bottom = corners.max(axis=1).T

    def find_lines(self, quad: Quad) -> list[Line]:
        """Return the lines whose bounding box intersects that of `quad`, in their order."""
        (left, top), (right, bottom) = quad.min(axis=0), quad.max(axis=0)
        intersects = (self._left <= right) & (self._right >= left)
        intersects &= (self._top <= bottom) & (self._bottom >= top)
        return [self._lines[index] for index in np.flatnonzero(intersects).tolist()]


@dataclass
class ReadingState:
    """What the frames of one file share."""

    max_seconds: float
    estimated_seconds: float = 0
    previous_lines: LineIndex = field(default_factory=LineIndex)

    @property
    def is_over_budget(self) -> bool:
        return self.estimated_seconds > self.max_seconds


class TextReader:
    """The sessions that find, orient and recognize lines. Create it after any fork."""

    def __init__(self) -> None:
        self._finder = _load_network("PP-OCRv6_det_small")
        self._orienter = _load_network("ch_ppocr_mobile_v2.0_cls_mobile")
        self._recognizer = _load_network("PP-OCRv6_rec_small")
        characters = self._recognizer.get_modelmeta().custom_metadata_map["character"]
        self._alphabet = ["", *characters.splitlines(), " "]  # the first class separates repeats

    def read_lines(self, image: Rgb, state: ReadingState) -> list[Line]:
        """Return the lines of `image` in reading order, as far as the budget of `state` lasts."""
        found = self._read_quads(image, self._find_lines(image, state), state)
        legible = [line for line in found if line.text]
        saturated = self._read_saturated_lines(image, LineIndex(legible), state)
        legible = _merge_lines(legible, saturated)
        state.previous_lines = LineIndex(found + saturated)
        return [legible[index] for index in lines.order_lines([line.quad for line in legible])]

    def _read_quads(self, image: Rgb, quads: Iterable[Quad], state: ReadingState) -> list[Line]:
        return [
            _find_unchanged_line(image, quad, state.previous_lines)
            or self._read_line(image, quad, state)
            for quad in quads
            if not state.is_over_budget
        ]

    def _read_saturated_lines(
        self, image: Rgb, known_lines: LineIndex, state: ReadingState
    ) -> list[Line]:
        """Read the chroma of `image`, except where `known_lines` are.

        The networks miss text in a pure colour that is about as bright as its background.
        """
        red, green, blue = cv2.split(image)
        chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
        if np.count_nonzero(chroma > MIN_CHROMA) < MIN_SATURATED_PIXELS:
            return []
        grey = cast(Rgb, cv2.cvtColor(255 - chroma, cv2.COLOR_GRAY2RGB))
        probabilities = self._compute_map(grey, CHROMA_SCALE * _choose_scale(image), state)
        quads = (
            quad
            for quad in lines.extract_lines(probabilities, image.shape)[0]
            if all(
                lines.compute_overlap(quad, line.quad) < KNOWN_OVERLAP
                for line in known_lines.find_lines(quad)
            )
        )
        return self._read_quads(grey, quads, state)

    def _find_lines(self, image: Rgb, state: ReadingState) -> list[Quad]:
        scale = _choose_scale(image)
        quads, height = lines.extract_lines(self._compute_map(image, scale, state), image.shape)
        if height < MIN_FOUND_HEIGHT and scale < 1:
            quads, _ = lines.extract_lines(self._compute_map(image, 2 * scale, state), image.shape)
        return quads

    def _compute_map(self, image: Rgb, scale: float, state: ReadingState) -> Floats:
        """Return the probability of text in each pixel of `image`, resized by about `scale`."""
        height, width = (max(round(side * scale / STRIDE), 1) * STRIDE for side in image.shape[:2])
        interpolation = cv2.INTER_AREA if scale < 0.7 else cv2.INTER_LINEAR
        resized = cast(Rgb, cv2.resize(image, (width, height), interpolation=interpolation))
        probabilities = np.zeros((height, width), np.float32)
        length = max(height, width)
        step = max(TILE_PIXELS // min(height, width) // STRIDE * STRIDE, 4 * TILE_OVERLAP)
        for start in range(0, max(length - TILE_OVERLAP, 1), step):
            span = slice(start, start + step + TILE_OVERLAP)
            tile = np.s_[span, :] if height > width else np.s_[:, span]
            state.estimated_seconds += SEARCH_SECONDS * probabilities[tile].size
            if state.is_over_budget:
                break
            output = _run_network(self._finder, resized[tile], *FINDER_NORMALIZATION)[0]
            np.maximum(probabilities[tile], output, out=probabilities[tile])
        return probabilities

    def _read_line(self, image: Rgb, quad: Quad, state: ReadingState) -> Line:
        """Read the line in `quad`, which may be upside down."""
        pixels = lines.crop_line(image, quad)
        turned = np.ascontiguousarray(pixels[::-1, ::-1])
        candidates = [(quad, pixels), (np.roll(quad, 2, axis=0), turned)]
        sample = np.full((LINE_HEIGHT, ORIENTATION_WIDTH, 3), 128, np.uint8)
        sample[:, : pixels.shape[1]] = pixels[:, :ORIENTATION_WIDTH]
        if _run_network(self._orienter, sample)[1] > SURE_CONFIDENCE:
            candidates.reverse()
        readings = []
        for corners, crop in candidates:
            state.estimated_seconds += RECOGNITION_SECONDS * crop.shape[0] * crop.shape[1]
            text, confidence = self._recognize_text(crop)
            readings.append(
                (confidence, Line(corners, text * (confidence >= MIN_CONFIDENCE), crop))
            )
            if confidence >= SURE_CONFIDENCE:
                break
        return max(readings, key=lambda reading: reading[0])[1]

    def _recognize_text(self, pixels: Rgb) -> tuple[str, float]:
        """Return the text of the upright line `pixels`, and its characters' mean probability."""
        probabilities = _run_network(self._recognizer, pixels)
        # A narrow space loses against the blank class, and rules match whole words.
        is_space = (probabilities[:, 0] > 0.5) & (probabilities[:, -1] > SPACE_PROBABILITY)
        probabilities[is_space, 0], probabilities[is_space, -1] = 0, 1
        steps = zip(probabilities.argmax(axis=1), probabilities.max(axis=1), strict=True)
        runs = [max(run) for index, run in groupby(steps, key=lambda step: step[0]) if index]
        text = " ".join("".join(self._alphabet[index] for index, _ in runs).split())
        return text, float(np.mean([probability for _, probability in runs])) if text else 0


def _merge_lines(known_lines: list[Line], new_lines: list[Line]) -> list[Line]:
    """Return `known_lines` with those `new_lines` that are longer than what they replace."""
    merged, index = dict.fromkeys(known_lines), LineIndex(known_lines + new_lines)
    for line in new_lines:
        fragments = [
            other
            for other in index.find_lines(line.quad)
            if other in merged and lines.compute_overlap(other.quad, line.quad) >= FRAGMENT_OVERLAP
        ]
        if len(line.text) > sum(len(fragment.text) for fragment in fragments):
            for fragment in fragments:
                del merged[fragment]
            merged[line] = None
    return list(merged)


def _choose_scale(image: Rgb) -> float:
    area = image.shape[0] * image.shape[1]
    return min(math.sqrt(max(BASE_PIXELS / area, AREA_FRACTION)), MAX_ENLARGEMENT)


def _find_unchanged_line(image: Rgb, quad: Quad, previous_lines: LineIndex) -> Line | None:
    """Return the one of `previous_lines` that `image` still shows at `quad`."""
    tolerance = np.linalg.norm(quad[3] - quad[0]) / 4
    for line in previous_lines.find_lines(quad):
        if min(np.abs(x - quad).max() for x in (line.quad, line.quad[[2, 3, 0, 1]])) <= tolerance:
            difference = cv2.norm(lines.crop_line(image, line.quad), line.pixels, cv2.NORM_INF)
            return line if difference < MAX_REUSE_LEVELS else None
    return None


def _load_network(name: str) -> Any:
    path = Path(str(distribution("rapidocr").locate_file(f"rapidocr/models/{name}.onnx")))
    if not path.is_file():
        raise FigleafError(f"the rapidocr package lacks {path.name}; install it again")
    return create_session(path)


def _run_network(
    session: Any, pixels: Rgb, mean: Sequence[float] = (127.5,) * 3, deviation: float = 127.5
) -> Floats:
    """Return the output of `session` for `pixels`, which it takes as standardized BGR."""
    tensor = cv2.dnn.blobFromImage(pixels, 1 / deviation, mean=mean, swapRB=True)
    output: Floats = session.run(None, {"x": tensor})[0][0]
    if np.isnan(output.sum()):  # it would read as an image without text
        raise FigleafError("the output of an OCR network is not a number")
    return output
