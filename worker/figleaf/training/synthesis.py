"""Synthetic training data: sensor and codec degradations, and skin-coloured images without skin.

The synthetic images are smoother than those of any photo dataset.
"""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image

from figleaf.media.pixels import SIDE, Rgb


def add_noise(pixels: Rgb, sigma: float, rng: Generator) -> Rgb:
    """Return `pixels` with grey or colour Gaussian noise of `sigma` grey levels."""
    noise = rng.standard_normal((*pixels.shape[:2], rng.choice([1, 3])), np.float32)
    return np.asarray((pixels + noise * sigma + 0.5).clip(0, 255), np.uint8)


def compress_jpeg(pixels: Rgb, quality: int) -> Rgb:
    """Return `pixels` after a JPEG round trip at `quality`, from 0 to 100."""
    _, jpeg = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB), np.uint8)


def quantize_gif(pixels: Rgb, rng: Generator) -> Rgb:
    """Return `pixels` reduced to 256 colours, with a random quantizer and random dithering."""
    method = Image.Quantize.MEDIANCUT if rng.random() < 0.6 else Image.Quantize.FASTOCTREE
    dither = Image.Dither.FLOYDSTEINBERG if rng.random() < 0.4 else Image.Dither.NONE
    palette = Image.fromarray(pixels[::4, ::4]).quantize(method=method)  # subsampling is faster
    return np.array(Image.fromarray(pixels).quantize(palette=palette, dither=dither).convert("RGB"))


def blend_images(inside: np.ndarray, outside: np.ndarray, mask: NDArray[np.bool_]) -> Rgb:
    """Return `inside` where `mask` is true and `outside` elsewhere, with a soft boundary."""
    alpha = cv2.GaussianBlur(mask.astype(np.float32), (3, 3), 0.6)
    return np.asarray(cv2.blendLinear(inside, outside, alpha, 1 - alpha), np.uint8)


def draw_wall(height: int, width: int, rng: Generator) -> Rgb:
    """Return an image like plaster or cardboard: one warm colour, softly lit, optionally noisy."""
    log_gains = rng.normal(0, rng.uniform(0, 0.2), (*rng.integers(1, 4, 2), 1))
    colours = np.exp(log_gains) * _sample_warm_colour(rng)
    light = cv2.resize(colours, (width, height), None, 0, 0, cv2.INTER_CUBIC)
    pixels = np.asarray(cv2.convertScaleAbs(light), np.uint8)
    return add_noise(pixels, rng.uniform(0, 3), rng) if rng.random() < 0.7 else pixels


def draw_gradient(height: int, width: int, rng: Generator) -> Rgb:
    """Return a gradient: between two colours, separate per channel, or a blend of six colours."""
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    ramps = np.dstack([x, y, (x + y) / 2, np.hypot(x - 0.5, y - 0.5) * 1.4])
    kind = rng.random()
    if kind < 0.2:
        corners = np.array([_sample_colour(rng) for _ in range(6)], np.uint8).reshape(2, 3, 3)
        return np.asarray(cv2.resize(corners, (width, height), None, 0, 0, cv2.INTER_CUBIC))
    if kind < 0.45:
        start, end = rng.choice([0, 0, 64, 128, 192, 255, 255], (2, 3))
        ramp_index = rng.integers(3, size=3)
    else:
        start, end = rng.permutation([_sample_warm_colour(rng), _sample_colour(rng)])
        ramp_index = rng.integers(4, size=1)
    return np.asarray(start + (end - start) * ramps[..., ramp_index], np.uint8, order="C")


def draw_graphic(rng: Generator, *, is_on_white: bool = False) -> Rgb:
    """Return an icon- or UI-like image: discs, boxes and text on a flat or gradient background."""
    flat = np.full((SIDE, SIDE, 3), _sample_colour(rng), np.uint8)
    pixels = flat if rng.random() < 0.5 else draw_gradient(SIDE, SIDE, rng)
    if is_on_white:
        pixels[:] = 255
    for _ in range(rng.choice([1, 2, 4, 8])):
        x, y = rng.integers(SIDE // 8, 7 * SIDE // 8, 2).tolist()
        dx, dy = rng.integers(5, 100, 2).tolist()
        shape, colour = rng.integers(3), _sample_colour(rng)
        if shape == 0:
            cv2.circle(pixels, (x, y), dx, colour, cv2.FILLED, cv2.LINE_AA)
        elif shape == 1:
            cv2.rectangle(pixels, (x - dx, y - dy), (x + dx, y + dy), colour, -1)
        else:
            text = str(rng.integers(10**9))
            cv2.putText(pixels, text, (x - dx, y), cv2.FONT_HERSHEY_SIMPLEX, dy / 60, colour)
    return np.asarray(pixels, np.uint8)


def _sample_colour(rng: Generator) -> list[int]:
    if rng.random() < 0.6:
        return _sample_warm_colour(rng)
    return [255] * 3 if rng.random() < 0.3 else list(map(int, rng.integers(256, size=3)))


def _sample_warm_colour(rng: Generator) -> list[int]:
    hsv = rng.normal(28, 14) % 360, rng.uniform(0.05, 0.62), rng.uniform(0.35, 1)
    rgb = cv2.cvtColor(np.array([[hsv]], np.float32), cv2.COLOR_HSV2RGB)
    return [int(255 * channel) for channel in rgb.ravel()]
