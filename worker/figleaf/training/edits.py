"""Random edits that can evade a skin model. They apply to images of about 128 pixels a side."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from figleaf.media.pixels import Rgb
from figleaf.training import synthesis

_SEPIA = np.array([[0.393, 0.769, 0.189], [0.349, 0.686, 0.168], [0.272, 0.534, 0.131]])
_LUMA = np.array([0.299, 0.587, 0.114])
MIN_HUE_DEGREES = 28  # a smaller rotation is within the range of natural light


def sample_log_uniform(low: float, high: float, rng: Generator) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def degrade_image(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` with strong noise, thin lines or a very low resolution."""
    kind = rng.random()
    if kind < 0.3:  # reducing a photo to this size divides its noise by about 4
        return synthesis.add_noise(pixels, sample_log_uniform(3, 18, rng), rng)
    if kind < 0.7:
        return draw_lines(pixels, rng)
    scale = sample_log_uniform(0.18, 0.55, rng)
    size = [max(round(length * scale), 1) for length in pixels.shape[1::-1]]
    small = np.asarray(cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), np.uint8)
    if rng.random() < 0.6:
        small = synthesis.compress_jpeg(small, int(rng.integers(70, 96)))
    return np.asarray(cv2.resize(small, pixels.shape[1::-1]), np.uint8)


def draw_lines(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` under parallel lines or a grid, of random spacing, width and colour."""
    spacing = sample_log_uniform(1.4, 10, rng)
    width = min(sample_log_uniform(0.15, 0.9, rng), 0.25 * spacing)
    angle = rng.choice([0, 0, math.pi / 2, rng.uniform(0, math.pi)])
    colour = rng.permutation([[255] * 3] * 3 + [[0] * 3, rng.integers(256, size=3)])[0]
    y, x = np.indices(pixels.shape[:2], np.float32)
    result = pixels.astype(np.float32)
    for direction in (angle, angle + math.pi / 2)[: rng.choice([1, 1, 2])]:
        position = y * math.cos(direction) + x * math.sin(direction) + rng.uniform(0, spacing)
        # A pixel's coverage is the difference of the lines' cumulative width at its two edges.
        periods = np.stack([position, position + 1]) / spacing
        whole = np.floor(periods)
        cumulative = whole * width + np.minimum((periods - whole) * spacing, width)
        result += (cumulative[1] - cumulative[0])[..., None] * (colour.astype(np.float32) - result)
    return np.asarray(cv2.convertScaleAbs(result), np.uint8)


def rotate_hue(pixels: Rgb, degrees: float, rng: Generator) -> Rgb:
    """Rotate the hue of `pixels` by `degrees`, in HSV or at constant luma, as editors differ."""
    if rng.random() < 0.6:
        hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
        hsv[..., 0] = cv2.LUT(hsv[..., 0], ((np.arange(256) + degrees / 2) % 180).astype(np.uint8))
        return np.asarray(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), np.uint8)
    rotation = cv2.Rodrigues(np.full(3, math.radians(degrees) / math.sqrt(3)))[0]
    return _mix_channels(pixels, rotation + _LUMA - _LUMA @ rotation)


def falsify_colours(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` as a negative, with a rotated hue, or with swapped channels."""
    kind = rng.random()
    if kind < 0.3:
        negative = np.invert(pixels)
        return negative if kind < 0.23 else rotate_hue(negative, rng.uniform(0, 360), rng)
    if kind < 0.35:
        return np.ascontiguousarray(pixels[..., rng.permutation([[2, 1, 0], [1, 0, 2]])[0]])
    return rotate_hue(pixels, rng.uniform(MIN_HUE_DEGREES, 360 - MIN_HUE_DEGREES), rng)


def filter_colours(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` in sepia, toned, in coloured light, overlaid, or nearly grey or black."""
    kind, colour = rng.random(), _sample_vivid_colour(rng)
    if kind < 0.15:
        strength = min(rng.uniform(0.85, 1.2), 1)
        return _mix_channels(pixels, strength * _SEPIA + (1 - strength) * np.eye(3))
    if kind < 0.4:
        middle = _sample_vivid_colour(rng, rng.normal(30, 8)) if kind < 0.28 else colour
        stops = np.array(
            [[0.0] * 3, 110 + rng.uniform(0.15, 0.8) * 255 * (middle - 0.5), [255] * 3]
        )
        if kind > 0.33:
            stops[0], stops[2] = colour * rng.uniform(0, 130), 255 - 200 * _sample_vivid_colour(rng)
            stops[1] = (stops[0] + stops[2]) / 2
        table = np.transpose([np.interp(np.arange(256), (0, 128, 255), x) for x in stops.T])
        grey = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        return np.asarray(table.clip(0, 255).astype(np.uint8).take(grey, axis=0))
    if kind < 0.65:
        return _mix_channels(pixels, np.diag(1 - rng.uniform(0.35, 0.8) * (1 - colour)))
    if kind < 0.88:
        opacity = rng.uniform(0.25, 0.6)
        offset = opacity * rng.uniform(120, 255) * colour
        return _mix_channels(pixels, np.column_stack([(1 - opacity) * np.eye(3), offset]))
    if kind < 0.94:
        return _mix_channels(pixels, rng.uniform(0.08, 0.22) * np.eye(3))
    saturation = rng.uniform(0, 0.2)
    return _mix_channels(pixels, saturation * np.eye(3) + (1 - saturation) * _LUMA)


def _mix_channels(pixels: Rgb, matrix: np.ndarray) -> Rgb:
    return np.asarray(cv2.transform(pixels, matrix), np.uint8)


def _sample_vivid_colour(rng: Generator, hue: float | None = None) -> np.ndarray:
    """Return a saturated RGB colour from 0 to 1, of `hue` in degrees or else of a random hue."""
    hsv = np.array([[(rng.uniform(0, 360) if hue is None else hue, 1, 1)]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB).ravel()
