"""The geometry of lines of text: their rectangles in a probability map, pixels and order."""

import math
from collections.abc import Sequence
from typing import cast

import cv2
import numpy as np

from figleaf.media.pixels import Floats, Rgb

type Quad = Floats  # (4, 2): the x and y of a rectangle's corners, clockwise

LINE_HEIGHT = 48  # of the recognition network's input
MAX_LINE_WIDTH = 6400
PIXEL_THRESHOLD = 0.2
MIN_PROBABILITY, MIN_LONG_PROBABILITY = 0.45, 0.25  # the mean in a line, and in a long one
# The network marks only a line's core. The margin is this times its area over its perimeter.
MARGIN_RATIO = 1.6
END_MARGIN = 1.0  # added to the length of a long line, in line heights
MIN_VERTICAL_RATIO = 1.5  # a taller rectangle is a turned line, and not one narrow character
MIN_WORD_RATIO = 4  # a line of at least this width over height is unlikely to be texture


def extract_lines(probabilities: Floats, shape: Sequence[int]) -> tuple[list[Quad], float]:
    """Return the lines in the map `probabilities`, in pixels of an image of `shape`.

    Also return the height of the lowest long line, in pixels of the map.
    """
    mask = cv2.dilate((probabilities > PIXEL_THRESHOLD).astype(np.uint8), np.ones((2, 2), np.uint8))
    scale = np.divide(shape[1::-1], probabilities.shape[::-1], dtype=np.float32)
    quads, min_height = [], math.inf
    for contour in cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        centre, (width, height), angle = cv2.minAreaRect(contour)
        if min(width, height) < 2:
            continue
        margin = MARGIN_RATIO * width * height / (width + height)  # of both sides
        size = width + margin, height + margin
        if is_long := max(size) >= MIN_WORD_RATIO * min(size):
            min_height = min(min_height, *size)
        left, top, columns, rows = cv2.boundingRect(contour)
        box = np.s_[top : top + rows, left : left + columns]
        inside = cv2.fillPoly(np.zeros_like(mask[box]), [contour], 1, offset=(-left, -top))
        minimum = MIN_LONG_PROBABILITY if is_long else MIN_PROBABILITY
        if cv2.mean(probabilities[box], inside)[0] >= minimum:
            # The first or last character is often fainter in the map than the rest.
            extension = END_MARGIN * min(size) * is_long
            size = size[0] + extension * (width > height), size[1] + extension * (width < height)
            quads.append(_orient_quad(cast(Quad, cv2.boxPoints((centre, size, angle)) * scale)))
    return quads, min_height


def _orient_quad(corners: Quad) -> Quad:
    """Return the clockwise `corners` from the one where a line would start: left, or else top."""
    edges = np.roll(corners, -1, axis=0) - corners
    lengths = np.linalg.norm(edges, axis=1)
    start = int(np.argmax(edges[:, 0] / lengths))
    start += bool(lengths[start - 1] >= MIN_VERTICAL_RATIO * lengths[start])
    return np.roll(corners, -start, axis=0)


def compute_overlap(quad: Quad, other: Quad) -> float:
    """Return the fraction of the area of `quad` that `other` covers."""
    return cv2.intersectConvexConvex(quad, other)[0] / max(cv2.contourArea(quad), 1)


def crop_line(image: Rgb, quad: Quad) -> Rgb:
    """Return the pixels of `image` in `quad`, upright and `LINE_HEIGHT` high."""
    width, height = (float(np.linalg.norm(quad[index] - quad[0])) for index in (1, 3))
    columns = min(max(round(LINE_HEIGHT * width / height), LINE_HEIGHT // 3), MAX_LINE_WIDTH)
    # A warp only samples, so a large line is cropped larger and then averaged.
    factor = max(round(height / LINE_HEIGHT), 1)
    size = columns * factor, LINE_HEIGHT * factor
    target = np.array([(0, 0), (size[0], 0), size], np.float32) - 0.5
    # A warp may reject a side above 32,767 pixels, which a scrolling screenshot can have.
    left, top = np.clip(quad.min(axis=0) - 1, 0, np.subtract(image.shape[1::-1], 1)).astype(int)
    right, bottom = (quad.max(axis=0) + 2).astype(int)
    matrix = cv2.getAffineTransform((quad[:3] - 0.5 - (left, top)).astype(np.float32), target)
    pixels = cv2.warpAffine(
        image[top:bottom, left:right], matrix, size, borderMode=cv2.BORDER_REPLICATE
    )
    return cast(Rgb, cv2.resize(pixels, (columns, LINE_HEIGHT), interpolation=cv2.INTER_AREA))


def order_lines(quads: Sequence[Quad]) -> list[int]:
    """Return the indexes of `quads` in reading order, along their prevailing direction."""
    if not quads:
        return []
    corners = np.array(quads)
    along = (corners[:, 1] - corners[:, 0]).sum(axis=0)
    along /= max(np.linalg.norm(along), 1e-6)
    x, y = (corners.mean(axis=1) @ axis for axis in (along, (-along[1], along[0])))
    heights = np.linalg.norm(corners[:, 3] - corners[:, 0], axis=1)
    rows: list[list[int]] = []
    for index in np.argsort(y).tolist():
        if rows and y[index] - y[rows[-1][0]] < min(heights[[index, rows[-1][0]]]) / 2:
            rows[-1].append(index)
        else:
            rows.append([index])
    return [index for row in rows for index in sorted(row, key=lambda index: x[index])]
