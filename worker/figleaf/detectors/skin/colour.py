"""Detects images that lack the colour that a skin model needs.

Statistics find greyscale images and suggest filters. A small network decides whether the colours
were altered. The statistics count only shaded pixels, which differ from their neighbours. A flat
border or caption bar therefore adds no colour to a greyscale photo, and a grey page removes none
from a colour photo.
"""

from functools import cache
from typing import NamedTuple, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.findings import Reason
from figleaf.detectors.models import BUNDLED, WEIGHTS
from figleaf.detectors.skin.convnet import ConvNet, encode_colours
from figleaf.detectors.skin.model import as_kernel_input
from figleaf.media.kernels import inner_kernel, kernel
from figleaf.media.pixels import BLANK_RANGE, SIDE, Floats, Plane, Rgb, halve_image, is_blank

type Colour = tuple[int, int, int]

GREYSCALE, TONED, TINTED, UNNATURAL, DARK = (
    Reason("no_colour", f"The image is {condition}, so colour cannot find skin in it.")
    for condition in (
        "greyscale",
        "sepia or otherwise of one hue",
        "strongly tinted",
        "a negative or in unnatural hues",
        "very dark",
    )
)
HUE_REASONS = TONED, TINTED, UNNATURAL

NETWORK_SIDE = 64
# The network's log odds above which to abstain: for a negative or a rotated hue, for a filter, and
# for either if the statistics suggest a filter.
MIN_FALSIFIED_LOGIT, MIN_FILTERED_LOGIT, MIN_SUSPECT_LOGIT = 1.0, 2.0, -4.0
MIN_COLOURED_FRACTION = 0.005
MAX_GREY_FRACTION = 0.8  # no camera produces more exact grey, so any colour is a logo or a caption

SAMPLE_SIDE = 64  # averaging down to this size also cancels the codecs' chroma subsampling

MIN_SHADED_RANGE = 5  # grey levels within a sample's 3×3 neighbourhood
MIN_SHADED_FRACTION = 0.02  # an image with less shaded area consists of a few flat shapes
BORDER_MARGIN = 3  # samples into which a border's colour bleeds
TONE_COUNT = 64
# A document is a blank page with thin strokes: they fill no such square, nor much of the page.
MAX_STROKE_SIDE, MAX_STROKE_FRACTION, MAX_PAGE_NOISE = 11, 0.3, 8
# A gradient spans at least these levels, and nearly all of its samples equal their local mean.
MIN_GRADIENT_RANGE, MAX_GRADIENT_RESIDUAL, MAX_GRADIENT_OUTLIER_FRACTION = 24, 1.5, 0.003

_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


class _ColourStatistics(NamedTuple):
    """Statistics of the shaded samples, except `coloured`. Fractions range from 0 to 1."""

    coloured: float  # the fraction of all samples that have any chroma
    grey: float  # the fraction that is exactly grey
    greyish: float  # nearly grey, and light enough to measure
    vivid: float  # with at least the chroma of pale skin
    brown: float  # with a hue from yellow to brown
    one_hue: float  # with the mean chroma of their tone
    tones: int  # the number of tones with over 0.5% of the samples
    shadows: Colour  # each channel's 2nd percentile
    highlights: Colour  # each channel's 98th percentile


def find_abstention(pixels: Rgb, reduced: Rgb | None = None) -> Reason | None:
    """Return why colour cannot find skin in `pixels`, or None if it can or no body fits.

    `reduced` is a resized copy of `pixels` that the caller already has, which saves time.
    """
    reduced = _halve_to_side(
        pixels if reduced is None or reduced.size > pixels.size else reduced, 2 * SAMPLE_SIDE
    )
    statistics, samples, shaded = _measure_colours(reduced)
    if statistics.coloured < MIN_COLOURED_FRACTION:
        is_graphic = is_blank(pixels) or _is_gradient(samples) or _is_document(pixels)
        return None if is_graphic else GREYSCALE
    reason = _find_altered_colours(reduced, statistics)
    # Flat coloured shapes may have a single hue, but cannot conceal skin.
    if not reason or statistics.tones < 6 or _has_only_outlines(shaded):
        return None
    return None if _is_gradient(samples) else reason


def _find_altered_colours(pixels: Rgb, statistics: _ColourStatistics) -> Reason | None:
    """Return how the colours of `pixels` were altered, by their `statistics` and the network."""
    if statistics.grey > MAX_GREY_FRACTION:
        return GREYSCALE
    outputs = _load_network().compute_activations(build_inputs(pixels))[-1]
    falsified, filtered = outputs.ravel().tolist()
    reason = _find_suspect_colours(statistics)
    is_confirmed = max(falsified, filtered) > MIN_SUSPECT_LOGIT
    if reason and (is_confirmed or _is_certainly_filtered(statistics)):
        return reason
    if falsified > MIN_FALSIFIED_LOGIT:
        return UNNATURAL
    if filtered > MIN_FILTERED_LOGIT:
        return TINTED
    return None


def is_greyscale(pixels: Rgb) -> bool:
    """Return whether `pixels` are grey, apart from a logo or a caption."""
    statistics = _measure_colours(pixels)[0]
    return statistics.coloured < MIN_COLOURED_FRACTION or statistics.grey > MAX_GREY_FRACTION


def _measure_colours(pixels: Rgb) -> tuple[_ColourStatistics, Rgb, Plane]:
    """Return the statistics of `pixels`, their samples, and the shaded mask of those."""
    samples, ranges, shaded = _sample_shading(pixels)
    left, top, width, height = cv2.boundingRect(shaded)
    margin = BORDER_MARGIN if min(width, height) > 6 * BORDER_MARGIN else 0
    box = top + margin, top + height - margin, left + margin, left + width - margin
    records = np.empty((ranges.size, 4), np.int32)  # tone, red - green, blue - green, range
    by_tone = np.zeros((TONE_COUNT, 3), np.int32)  # count, and both differences' sums
    values = _compute_statistics(
        samples, ranges, box, records, by_tone, np.zeros((3, 256), np.int32)
    )
    return _ColourStatistics(*values), samples, shaded


def _find_suspect_colours(statistics: _ColourStatistics) -> Reason | None:
    """Return the filter that `statistics` suggest. Dunes and sunsets also suggest one."""
    if statistics.vivid < 0.01:
        return GREYSCALE
    if _is_toned(statistics):
        return TONED
    if _has_colour_cast(statistics):
        return TINTED
    return DARK if max(statistics.highlights) < 60 else None


def _is_certainly_filtered(statistics: _ColourStatistics) -> bool:
    """Return whether suspect `statistics` show a filter that the network may miss.

    These are exact toning, a duotone, and a red overlay, which unlike a sunset has no yellow.
    """
    is_duotone = statistics.one_hue > 0.55 and statistics.brown < 0.93
    red, green, blue = statistics.shadows
    has_yellow = statistics.highlights[1] > statistics.highlights[2] + 25
    is_overlaid = red - max(green, blue) > 90 and not has_yellow
    return statistics.one_hue > 0.94 or is_overlaid or (is_duotone and _has_colour_cast(statistics))


@cache
def _load_network() -> ConvNet:
    with np.load(BUNDLED / "colour" / WEIGHTS) as arrays:
        return ConvNet.from_arrays(arrays, "network")


def build_inputs(pixels: Rgb) -> Floats:
    """Return the network's input for `pixels`, at most twice as large: (side, side, 3)."""
    square = np.asarray(cv2.resize(pixels, (NETWORK_SIDE, NETWORK_SIDE)), np.uint8)
    inputs = np.empty(square.shape, np.float32)
    encode_colours(as_kernel_input(square), inputs)
    return inputs


def is_plain(pixels: Rgb) -> bool:
    """Return whether `pixels` have too little shading to show a body."""
    return _has_only_outlines(_sample_shading(pixels)[2])


def _is_document(pixels: Rgb) -> bool:
    """Return whether the grey `pixels` are only thin strokes on a blank page.

    A filled shape disqualifies, since a posterized photo consists of those. The contrast is
    stretched first, so that a faint or dark photo does not pass for the page.
    """
    grey = np.asarray(cv2.cvtColor(_halve_to_side(pixels, SIDE), cv2.COLOR_RGB2GRAY), np.uint8)
    if np.ptp(grey) <= BLANK_RANGE:  # the detail is too fine to be measured
        return False
    cv2.normalize(grey, grey, 0, 255, cv2.NORM_MINMAX)
    ink = (abs(grey - np.median(grey)) > MAX_PAGE_NOISE).view(np.uint8)
    areas = cv2.erode(ink, np.ones((MAX_STROKE_SIDE, MAX_STROKE_SIDE), np.uint8))
    return bool(ink.mean() < MAX_STROKE_FRACTION and not areas.any())


def _has_only_outlines(shaded: Plane) -> bool:
    areas = cv2.erode(shaded, _NEIGHBOURHOOD, iterations=2)  # removes thin outlines
    return cv2.countNonZero(areas) < MIN_SHADED_FRACTION * shaded.size


def _is_gradient(samples: Rgb) -> bool:
    """Return whether `samples` change smoothly, with no edge or texture anywhere."""
    if min(samples.shape[:2]) < 5 or np.ptp(samples, axis=(0, 1)).max() < MIN_GRADIENT_RANGE:
        return False
    residuals = abs(samples - cv2.blur(samples.astype(np.float32), (3, 3)))[1:-1, 1:-1]
    is_outlier = residuals.mean(axis=2) > MAX_GRADIENT_RESIDUAL
    return bool(is_outlier.mean() <= MAX_GRADIENT_OUTLIER_FRACTION)


def _halve_to_side(pixels: Rgb, max_side: int) -> Rgb:
    while max(pixels.shape[:2]) > max_side:
        pixels = halve_image(pixels)
    return pixels


def _sample_shading(pixels: Rgb) -> tuple[Rgb, Plane, Plane]:
    """Return `pixels` reduced to SAMPLE_SIDE, the 3×3 grey-level ranges, and the shaded mask."""
    samples = _halve_to_side(pixels, SAMPLE_SIDE)
    if samples is pixels:
        samples = pixels.copy()  # numba would recompile the kernel for a read-only array
    grey = cv2.cvtColor(samples, cv2.COLOR_RGB2GRAY)
    ranges = cast(Plane, cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD))
    return samples, ranges, (ranges >= MIN_SHADED_RANGE).view(np.uint8)


def _is_toned(statistics: _ColourStatistics) -> bool:
    """Return whether many tones share one hue. A frame full of skin has one hue but few tones."""
    if statistics.brown > 0.98:  # sepia filters clip, which shifts the highlights' hue
        return statistics.one_hue > 0.7 and statistics.tones >= 16
    return statistics.one_hue > (0.8 if statistics.brown > 0.93 else 0.9) and statistics.tones >= 20


def _has_colour_cast(statistics: _ColourStatistics) -> bool:
    """Return whether the shadows or highlights, nearly grey in most scenes, have a strong hue."""
    red, green, blue = statistics.highlights
    shadow_hue = max(statistics.shadows) - min(statistics.shadows)
    # The skin model handles warm light and a frame full of skin. It does not handle red light,
    # where green is as attenuated as blue, or yellow light, where green is not attenuated.
    max_blue = green - max(0.7 * red - green, -25) * 0.4
    if 0.55 * red <= green <= 0.95 * red and 0.3 * red <= blue <= max_blue and shadow_hue < 100:
        return False
    # The limits are stricter if almost no sample is grey.
    is_strict = statistics.greyish < 0.02 and not red >= green >= blue
    balance, spread = (0.76, 48) if is_strict else (0.62, 80)
    return min(red, green, blue) < balance * max(red, green, blue) or shadow_hue > spread


@kernel
def _compute_statistics(
    samples: Rgb,
    ranges: Plane,
    box: tuple[int, int, int, int],
    records: NDArray[np.int32],
    by_tone: NDArray[np.int32],
    histograms: NDArray[np.int32],
) -> tuple[float, float, float, float, float, float, int, Colour, Colour]:
    """Return the fields of `_ColourStatistics` for the `samples` inside `box`.

    The other parameters are scratch arrays.
    """
    (height, width), (top, bottom, left, right) = ranges.shape, box
    count = coloured = grey = greyish = vivid = brown = one_hue = tones = 0
    for y in range(height):
        for x in range(y % 2, width, 2):  # a checkerboard subsample suffices
            pixel = samples[y, x]
            r, g, b = np.int32(pixel[0]), np.int32(pixel[1]), np.int32(pixel[2])
            red, blue, lightest = r - g, b - g, max(r, g, b)
            chroma = lightest - min(r, g, b)
            coloured += int(chroma > 10)
            if ranges[y, x] < MIN_SHADED_RANGE or not (top <= y < bottom and left <= x < right):
                continue
            grey += int(chroma <= 2)
            greyish += int(lightest > 50 and 6 * chroma < lightest)
            vivid += int(chroma > 20)
            brown += int(-4 <= red <= 5 - 1.25 * blue)
            for channel in range(3):
                histograms[channel, pixel[channel]] += 1
            tone = (77 * r + 150 * g + 29 * b) * TONE_COUNT // 65536
            by_tone[tone, 0] += 1
            by_tone[tone, 1] += red
            by_tone[tone, 2] += blue
            records[count, 0], records[count, 1], records[count, 2] = tone, red, blue
            records[count, 3] = ranges[y, x]
            count += 1
    for i in range(count):
        sums = by_tone[records[i, 0]]
        one_hue += _matches_mean_chroma(records[i], sums[1] / sums[0], sums[2] / sums[0])
    for sums in by_tone:
        tones += int(sums[0] > 0.005 * count)
    scale = 1 / max(count, 1)
    return (
        2 * coloured / ranges.size,
        grey * scale,
        greyish * scale,
        vivid * scale,
        brown * scale,
        one_hue * scale,
        tones,
        _find_percentiles(histograms, 0.02 * count),
        _find_percentiles(histograms, 0.98 * count),
    )


@inner_kernel
def _find_percentiles(histograms: NDArray[np.int32], count: float) -> Colour:
    """Return, for each channel of `histograms`, the level with `count` samples below it."""
    red = green = blue = reds = greens = blues = 0
    for level in range(256):
        reds += histograms[0, level]
        greens += histograms[1, level]
        blues += histograms[2, level]
        red, green, blue = red + (reds < count), green + (greens < count), blue + (blues < count)
    return red, green, blue


@inner_kernel
def _matches_mean_chroma(record: NDArray[np.int32], mean_red: float, mean_blue: float) -> int:
    """Return 1 if `record` has its tone's mean chroma, within compression error, else 0."""
    red, blue, scale = record[1], record[2], 1.0
    if mean_red < 1.15 * abs(mean_blue):  # a redder mean may be skin, which is not rescaled
        projection = (red * mean_red + blue * mean_blue) / (mean_red**2 + mean_blue**2 + 1e-6)
        scale = min(max(projection, 0.7), 1.3)
    # A sample on an edge mixes two tones, and therefore their chromas.
    tolerance = 3.5 + max(abs(mean_blue) - 15, 0) * (0.03 + record[3] / 500)
    return int(max(abs(red - scale * mean_red), abs(blue - scale * mean_blue)) <= tolerance)
