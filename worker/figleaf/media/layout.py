"""Finds the photos on a page: in a border, a screenshot, a collage or a long strip."""

from itertools import pairwise
from math import ceil

import cv2
import numpy as np

from figleaf.core.views import Box
from figleaf.media import lines
from figleaf.media.pixels import SIDE, Plane, Rgb

type Cut = lines.Mask | None  # the lines to split at, if there are any
type Cuts = tuple[Cut, Cut]  # rows and columns

MAX_PANELS_ACROSS = 9  # a panel spans at least 1/9 of the page, which excludes avatars
LARGE_FRACTION = 0.75  # of an area; the enclosing view shows such a panel well enough
# Of an area; objects that cover less are cropped even without a straight edge.
SPARSE_FRACTION = 0.45
STRIP_RATIO = 3  # a phone screenshot is below this aspect ratio; a strip is above, and tiled
SCREEN_RATIO = 1.9
TWO_PHOTO_RATIO = 1.55  # the aspect ratio from which a piece of a strip may hide a faint seam
UNCOVERED_FRACTION = 0.12  # of a tile; more than the slivers around panels
MAX_CUTS = 8  # the maximum recursion depth
MAX_SEAM_CUTS = 2  # the same for seams, since short lines are often straight by chance
# The minimum edge fraction of a seam: in a strip, in a page, and in a piece of either.
STRIP_SEAM, PAGE_SEAM, PIECE_SEAM = 0.7, 0.85, 0.88

SOLID_FRACTION = 0.02
MAX_INK_FRACTION = 0.6  # of an area of text; the rest has the colour of its background
SHARP_STEP = 12  # levels between adjacent pixels, which a blurred backdrop does not reach


def is_long(width: int, height: int) -> bool:
    return max(width, height) > STRIP_RATIO * min(width, height)


def is_screen(width: int, height: int) -> bool:
    """Return whether `width` × `height` is the shape of a phone's screen, which few photos have."""
    return SCREEN_RATIO * width < height <= STRIP_RATIO * width


def find_panels(page: Rgb, min_side: int) -> list[Box]:
    """Return the regions of `page` that need their own view, with sides of at least `min_side`."""
    whole = Box(0, page.shape[0], 0, page.shape[1])
    if min(whole.height, whole.width) < min_side:
        return []
    splitter = _PageSplitter(page, min_side)
    panels = splitter.split(whole, MAX_CUTS, MAX_SEAM_CUTS)
    if splitter.is_strip:  # its whole view has almost no detail, so every part must be covered
        panels += splitter.find_uncovered_tiles(whole, panels)
    return [box for box in panels if box.area < LARGE_FRACTION * whole.area]


class _PageSplitter:
    """Splits a page recursively along flat lines or seams, like the XY-cut of document analysis."""

    def __init__(self, page: Rgb, min_side: int) -> None:
        self.rows, self.columns = lines.build_rows_and_columns(page)
        self.pixels, self.min_side = page, min_side
        self.is_screen = is_screen(page.shape[1], page.shape[0])
        self.is_strip = is_long(*page.shape[:2])
        self.breadth: int = min(page.shape[:2])  # of the page without its margins

    def split(self, box: Box, cuts: int, seam_cuts: int) -> list[Box]:
        """Return the panels in `box`, recursing `cuts` levels, at most `seam_cuts` at seams."""
        flat = self.rows.find_flat(box), self.columns.find_flat(box.transpose())
        if cuts and (flat[0] is not None or flat[1] is not None):
            return self._split_at_flat_lines(box, flat, cuts, seam_cuts)
        if self.is_strip and self._is_column(box) and seam_cuts == MAX_SEAM_CUTS:
            inner = find_panels(self.pixels[box.slices], self.min_side)
            return [panel.translate(box.top, box.left) for panel in inner]
        panels = self._split_at_seams(box, cuts, seam_cuts) if cuts and seam_cuts else []
        size = box.width, box.height
        if is_long(*size):
            return panels or self._tile_strip(box)
        if self.is_strip and max(size) > TWO_PHOTO_RATIO * self.breadth:
            panels = panels or self._tile_strip(box)
        # A seam may be a horizon or a rope within one photo, so the box is kept as well.
        panels = [panel for panel in panels if panel.area < LARGE_FRACTION * box.area]
        is_large = box.area >= LARGE_FRACTION * self.rows.grey.size
        # A box that only margins delimit is not a backdrop, so it need not be sharp.
        predicate = has_solid_areas if seam_cuts == MAX_SEAM_CUTS else is_photo
        return [box, *panels] if is_large or predicate(self.rows.grey[box.slices]) else panels

    def find_uncovered_tiles(self, strip: Box, panels: list[Box]) -> list[Box]:
        """Return the tiles of `strip` that contain part of a photo outside `panels`."""
        tiles = []
        for tile in _list_squares(strip):
            boxes = [box.translate(-tile.top, -tile.left) for box in panels if box.intersects(tile)]
            filled = fill_boxes(self.rows.grey[tile.slices], boxes)
            if filled is not None and is_photo(filled, UNCOVERED_FRACTION):
                tiles.append(tile)
        return tiles

    def _split_at_flat_lines(self, box: Box, flat: Cuts, cuts: int, seam_cuts: int) -> list[Box]:
        if cuts == MAX_CUTS:
            height = _measure_extent(flat[0], box.height)
            self.breadth = min(height, _measure_extent(flat[1], box.width))
        panels = self._split_at(box, flat, cuts - 1, seam_cuts)
        sparse = sum(panel.area for panel in panels) <= SPARSE_FRACTION * box.area
        if sparse or is_long(box.width, box.height):
            return panels
        # Without a straight edge, these are objects in front of a plain backdrop.
        return panels if any(self._is_framed(panel, box) for panel in panels) else [box]

    def _split_at_seams(self, box: Box, cuts: int, seam_cuts: int) -> list[Box]:
        fraction = PAGE_SEAM if seam_cuts == MAX_SEAM_CUTS else PIECE_SEAM
        if is_long(box.width, box.height) and self._is_full_width(box):
            fraction = STRIP_SEAM
        y_peaks, x_peaks = self.rows.find_peaks(box), self.columns.find_peaks(box.transpose())
        row_seams = self.rows.find_seams(box, y_peaks, fraction)
        column_seams = self.columns.find_seams(box.transpose(), x_peaks, fraction)
        panels = []
        if row_seams is not None or column_seams is not None:
            panels = self._split_at(box, (row_seams, column_seams), cuts - 1, seam_cuts - 1)
        crosses_screen = self.is_screen and box.width == self.rows.grey.shape[1]
        if crosses_screen or box.area > SPARSE_FRACTION * self.rows.grey.size:
            inset = lines.find_inset(
                self.rows, self.columns, (y_peaks, x_peaks), box, self.min_side
            )
            panels += [inset] if inset and self._is_photo(inset) else []
        return panels

    def _split_at(self, box: Box, masks: Cuts, cuts: int, seam_cuts: int) -> list[Box]:
        """Return the panels in the pieces of `box` between the rows and columns in `masks`."""
        min_side = max(self.min_side, self.breadth // MAX_PANELS_ACROSS)
        columns = _list_spans(masks[1], box.left, box.right, min_side)
        rows = _list_spans(masks[0], box.top, box.bottom, min_side)
        pieces = (Box(*row, *column) for row in rows for column in columns)
        return [panel for piece in pieces for panel in self.split(piece, cuts, seam_cuts)]

    def _tile_strip(self, box: Box) -> list[Box]:
        # A narrower box is a slice of a photo or a line of text.
        return list(filter(self._is_photo, _list_squares(box))) if self._is_full_width(box) else []

    def _is_column(self, box: Box) -> bool:
        """Return whether `box` is a strip within a strip, such as the feed on a long web page."""
        shortest, longest = sorted((box.width, box.height))
        narrow = self.breadth / 4 < shortest < LARGE_FRACTION * self.breadth
        return narrow and longest > max(self.breadth, STRIP_RATIO * shortest)

    def _is_full_width(self, box: Box) -> bool:
        return min(box.height, box.width) >= LARGE_FRACTION * self.breadth

    def _is_photo(self, box: Box) -> bool:
        return is_photo(self.rows.grey[box.slices])

    def _is_framed(self, panel: Box, box: Box) -> bool:
        """Return whether a side of `panel` that is not a side of `box` is a straight edge."""
        axes = (self.rows, panel, box), (self.columns, panel.transpose(), box.transpose())
        return any(
            axis.measure_edge_near(side, inner.left, inner.right) >= lines.GRID_FRACTION
            for axis, inner, outer in axes
            for side in {inner.top, inner.bottom} - {outer.top, outer.bottom}
        )


def _list_squares(box: Box) -> list[Box]:
    """Tile `box` with squares that overlap by half, so that no object appears only split in two."""
    if box.width > box.height:
        return [square.transpose() for square in _list_squares(box.transpose())]
    count = ceil(2 * box.height / box.width) - 1
    tops = np.linspace(box.top, box.bottom - box.width, count).round().astype(int).tolist()
    return [Box(top, top + box.width, box.left, box.right) for top in tops]


def _list_spans(cut: Cut, start: int, end: int, min_side: int) -> list[tuple[int, int]]:
    """Return the ranges from `start` to `end` between the lines of `cut`, if not too short."""
    edges = [start - 1, *([] if cut is None else (cut.nonzero()[0] + start).tolist()), end]
    return [(first + 1, second) for first, second in pairwise(edges) if second - first > min_side]


def _measure_extent(flat: Cut, length: int) -> int:
    """Return `length` minus the lines at either end that are set in `flat`."""
    return length if flat is None else length - int(flat.argmin() + flat[::-1].argmin())


def is_photo(grey: Plane, fraction: float = SOLID_FRACTION) -> bool:
    """Return whether `grey` is neither text nor a blurred backdrop."""
    return _is_sharp(grey) and has_solid_areas(grey, fraction)


def has_solid_areas(grey: Plane, fraction: float = SOLID_FRACTION) -> bool:
    """Return whether more than `fraction` of `grey` is foreground wider than a text stroke."""
    background = int(np.argmax(cv2.calcHist([grey], [0], None, [256], [0, 256])))
    foreground = cv2.absdiff(grey, np.full_like(grey, background)) > lines.FLAT_RANGE
    if np.count_nonzero(foreground) > MAX_INK_FRACTION * grey.size:  # a fine texture
        return True
    stroke = np.ones((max(3, min(grey.shape) // 20),) * 2, np.uint8)
    return cv2.countNonZero(cv2.erode(foreground.view(np.uint8), stroke)) > fraction * grey.size


def _is_sharp(grey: Plane) -> bool:
    """Return whether `grey` has detail at the input size of the models."""
    margin, step = 1 if min(grey.shape) < 16 else 4, max(1, max(grey.shape) // SIDE)
    inner = grey[margin:-margin:step, margin:-margin:step].astype(np.int16)  # without the seams
    sharp = np.abs(inner[1:, 1:] - inner[:-1, :-1]) > SHARP_STEP
    return bool(np.count_nonzero(sharp) > 0.002 * sharp.size)


def fill_boxes(pixels: Rgb, boxes: list[Box]) -> Rgb | None:
    """Return `pixels` with `boxes` filled in the surrounding colour, or None if little remains."""
    if not boxes:
        return pixels
    holes = [box.expand(lines.EDGE_RADIUS) for box in boxes]
    outside = np.ones(pixels.shape[:2], bool)
    for hole in holes:
        outside[hole.slices] = False
    indices = np.flatnonzero(outside)
    if len(indices) < 0.05 * outside.size:
        return None
    filled = pixels.copy()
    colour = np.median(filled.reshape(outside.size, -1)[indices[::7]], axis=0).astype(int).tolist()
    for hole in holes:
        cv2.rectangle(filled, (hole.left, hole.top, hole.width, hole.height), colour, cv2.FILLED)
    return filled
