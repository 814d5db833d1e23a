"""OCR and QR codes as detectors. Their libraries load when a policy first needs them."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, override

import cv2

from figleaf.core.findings import OCR, QR_CODE, Detection, Reason, TextLine
from figleaf.core.policy import Policy
from figleaf.core.verdict import Analysis
from figleaf.detectors.base import Detector, DetectorRun, ViewContext
from figleaf.detectors.schedule import REDUNDANT
from figleaf.media.views import View

if TYPE_CHECKING:
    from figleaf.detectors.text.ocr import ReadingState, TextReader

# Estimated OCR time: a third of a worker's default time limits.
MAX_IMAGE_SECONDS, MAX_VIDEO_SECONDS = 40, 400
MAX_CHARACTERS = 100_000  # stored for one file by one detector
MAX_QR_CODES = 255  # zxing-cpp stops searching a view at this count

TOO_MUCH_TEXT = Reason("too_much_work", "the file has too much text or too many frames")


class TextDetector(Detector[None]):
    """Finds `TextLine`s in fine views, under a policy that has a text rule. It offers no score."""

    is_costly = False  # the fine pass has its own selection of frames
    needs_fine_views = True

    @override
    def is_needed(self, policy: Policy) -> bool:
        return bool(policy.text_rules)

    @override
    def start_run(self, cached: Analysis | None) -> DetectorRun:
        return _TextRun(self, cached)


class _TextRun(DetectorRun):
    """Omits a view whose text repeats an earlier one's, and stops at a limit."""

    def __init__(self, detector: TextDetector, cached: Analysis | None) -> None:
        super().__init__(detector, cached)
        self._seen: set[tuple[str, ...]] = set()
        self._character_count = 0
        self._has_stopped = False

    @override
    def detect_view(self, context: ViewContext, screening_score: float | None) -> Detection:
        if self._has_stopped:
            return REDUNDANT  # one unavailable view keeps the file from being allowed
        detection = self._read_view(context)
        texts = tuple(line.text for line in detection.lines)
        if texts in self._seen and not detection.abstention:
            return REDUNDANT
        self._seen.add(texts)
        self._character_count += sum(map(len, texts))
        if self._character_count > MAX_CHARACTERS:
            detection = _mark_incomplete(detection)
        self._has_stopped = bool(detection.abstention)
        return detection

    def _read_view(self, context: ViewContext) -> Detection:
        return context.run(self.detector)[0]


class OcrDetector(TextDetector):
    """Reads the lines of text in a view."""

    name = stage = OCR

    @cached_property
    def _reader(self) -> TextReader:
        from figleaf.detectors.text.ocr import TextReader

        return TextReader()

    @override
    def start_run(self, cached: Analysis | None) -> DetectorRun:
        return _OcrRun(self, cached)

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, None]:
        return self.read_view(context, _create_state()), None

    def read_view(self, context: ViewContext, state: ReadingState) -> Detection:
        """Return the text of `context.view`, within the budget that `state` has left."""
        if context.view.location.shot_index:
            state.max_seconds = MAX_VIDEO_SECONDS
        lines = self._reader.read_lines(context.view.detail_pixels, state)
        detection = _build_detection(((line.text, line.quad) for line in lines), context.view)
        return _mark_incomplete(detection) if state.is_over_budget else detection


class _OcrRun(_TextRun):
    """Shares one budget, and the lines that did not change, among a file's views."""

    detector: OcrDetector

    @cached_property
    def _state(self) -> ReadingState:
        return _create_state()

    @override
    def _read_view(self, context: ViewContext) -> Detection:
        detection = self.detector.read_view(context, self._state)
        context.stopwatch.finish_stage(self.detector.stage)
        return detection


class QrCodeDetector(TextDetector):
    """Decodes the QR codes in a view. A content is only ever text: no URL is opened."""

    name = stage = QR_CODE

    @override
    def detect(self, context: ViewContext) -> tuple[Detection, None]:
        import zxingcpp

        grey = cv2.cvtColor(context.view.detail_pixels, cv2.COLOR_RGB2GRAY)
        formats = zxingcpp.BarcodeFormats(zxingcpp.BarcodeFormat.QRCode)
        found = []
        for code in zxingcpp.read_barcodes(grey, formats, text_mode=zxingcpp.TextMode.Plain):
            quad = code.position
            corners = quad.top_left, quad.top_right, quad.bottom_right, quad.bottom_left
            text = code.text.replace("\0", "\N{REPLACEMENT CHARACTER}")  # PostgreSQL rejects NUL
            found.append((text, [(point.x, point.y) for point in corners]))
        detection = _build_detection(found, context.view)
        return _mark_incomplete(detection) if len(found) >= MAX_QR_CODES else detection, None


def _create_state() -> ReadingState:
    from figleaf.detectors.text.ocr import ReadingState

    return ReadingState(MAX_IMAGE_SECONDS)


def _mark_incomplete(detection: Detection) -> Detection:
    return replace(detection, coverage="unavailable", abstention=TOO_MUCH_TEXT)


def _build_detection(found: Iterable[tuple[str, Iterable[Any]]], view: View) -> Detection:
    """Return the detection of `found`: each text with the x and y of its corners in `view`."""
    lines = (TextLine(text, tuple((int(x), int(y)) for x, y in quad)) for text, quad in found)
    height, width = view.detail_pixels.shape[:2]
    return Detection(lines=tuple(lines), size=(width, height))
