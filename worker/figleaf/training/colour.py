"""Fits the `colour` model, which tells natural colours from those that could hide skin."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from figleaf.detectors.models import Model
from figleaf.detectors.skin import colour
from figleaf.detectors.skin.convnet import Operation
from figleaf.detectors.skin.layers import sigmoid
from figleaf.media.pixels import Floats, Rgb, reduce_image
from figleaf.media.stream import decode_first_view
from figleaf.runtime.terminal import track_progress
from figleaf.training import convnet, datasets, edits, synthesis
from figleaf.training.classifier.augmentation import resize_long_side
from figleaf.training.model_directory import write_model

LAYOUT = (
    (Operation.HALVE, 16),
    (Operation.HALVE, 24),
    (Operation.CONVOLVE, 24),
    (Operation.HALVE, 40),
    (Operation.CONVOLVE, 40),
    (Operation.POOL, 48),
    (Operation.DENSE, 2),
)
BATCH_SIZE, STEP_COUNT = 32, 8000
POOL_SIZE, NEW_IMAGES_PER_STEP = 4000, 12
SOURCE_SIDE = 128
# By set: its fraction of the examples, and the probability that an example's colours are altered.
# Altering a photo with little or no skin hides no body, so those sets teach only what is natural.
SETS = {
    "boxing": (0.27, 0.85),
    "figures": (0.13, 0.5),
    "portraits": (0.03, 0.5),
    "sport": (0.15, 0),
    "everyday": (0.15, 0),
    "nature": (0.14, 0),
    "food": (0.05, 0),
    "drawings": (0.08, 0),
}
BODY_SETS = ("boxing", "figures", "portraits", "sport")
CARD = """\
# colour

Estimates whether an image's colours were altered so that skin could be hidden: by a negative, a hue
rotation, toning, a tint or darkening. The skin stack then abstains. It produces no score.

It is a convolutional network on 64×64 pixels, fitted on random crops of the training files, with
and without such edits. The examples that it must detect show people. `figleaf train bundled DATA`
rebuilds it; the `bare_skin` card gives the layout of `DATA` and credits its sources, and
docs/accuracy.md has its figures on the test files.
"""


def train_colour_model(data: Path, directory: Path) -> Model:
    """Train the network of `colour.find_abstention` on `data`, and write it to `directory`."""
    rng = np.random.default_rng(0)
    sources = {name: _load_sources(data, name, rng) for name in SETS}
    network = convnet.create_network(LAYOUT, 3, rng)
    batches = track_progress(_iter_batches(sources, rng), "Fitting the colour model", STEP_COUNT)
    convnet.fit_network(network, batches, STEP_COUNT)
    weights = network.to_arrays("network")
    return write_model(directory, kind="colour", name="colour", weights=weights, card=CARD)


def _load_sources(data: Path, name: str, rng: Generator) -> list[Rgb]:
    """Return the colour images of the set `name`, with a long side of SOURCE_SIDE."""
    if name == "drawings":
        images = [synthesis.draw_gradient(SOURCE_SIDE, SOURCE_SIDE, rng) for _ in range(600)]
        images += [synthesis.draw_wall(SOURCE_SIDE, SOURCE_SIDE, rng) for _ in range(100)]
        images += [synthesis.draw_graphic(rng) for _ in range(300)]
        images += [_draw_colour_noise(rng) for _ in range(1200)]
    elif name == "figures":
        images = [_crop_figure(path, rng) for path in datasets.list_figures(data)]
    else:
        images = [decode_first_view(path.read_bytes()) for path in datasets.list_photos(data, name)]
    return [resize_long_side(x, SOURCE_SIDE) for x in images if not colour.is_greyscale(x)]


def _draw_colour_noise(rng: Generator) -> Rgb:
    """Return an abstract pattern: patches of a random palette, possibly under grey noise."""
    size = SOURCE_SIDE, SOURCE_SIDE
    patches = rng.uniform(0, 255, (int(edits.sample_log_uniform(3, 40, rng)),) * 2 + (3,))
    if rng.random() < 0.5:  # restricts the hues
        channels = patches.min(axis=2), patches.mean(axis=2), patches.max(axis=2)
        patches[..., rng.integers(3)] = channels[rng.integers(3)]
    patches = 128 + (patches - 128) * min(rng.uniform(0.3, 1.4), 1)
    grain = rng.normal(0, max(rng.uniform(-30, 35), 0), (rng.integers(16, SOURCE_SIDE),) * 2)
    method = int(rng.choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST]))
    pattern = cv2.resize(patches, size, interpolation=method) + cv2.resize(grain, size)[..., None]
    return np.asarray(pattern.clip(0, 255), np.uint8)


def _crop_figure(path: Path, rng: Generator) -> Rgb:
    """Return a square of random size around a random skin pixel of the street photo at `path`."""
    pixels, parts = datasets.read_figure(path)
    if len(points := np.argwhere(parts[::4, ::4] == datasets.SKIN)):
        radius = int(edits.sample_log_uniform(30, 300, rng))
        top, left = np.maximum(4 * rng.choice(points) - radius, 0)
        pixels = pixels[top : top + 2 * radius, left : left + 2 * radius]
    return reduce_image(np.ascontiguousarray(pixels))


def _iter_batches(sources: dict[str, list[Rgb]], rng: Generator) -> Iterator[convnet.Batch]:
    """Yield batches from a pool of examples, whose oldest are replaced."""
    names, cumulative = list(SETS), np.cumsum([fraction for fraction, _ in SETS.values()])
    inputs = np.empty((POOL_SIZE, colour.NETWORK_SIDE, colour.NETWORK_SIDE, 3), np.float32)
    targets = np.empty((POOL_SIZE, 1, 1, 2), np.float32)
    count = 0
    while True:
        for _ in range(NEW_IMAGES_PER_STEP if count else min(20 * BATCH_SIZE, POOL_SIZE)):
            name = names[cumulative.searchsorted(rng.random() * cumulative[-1])]
            pixels = _augment_image(sources[name][rng.integers(len(sources[name]))], rng)
            is_altered, is_filtered = rng.random() < SETS[name][1], rng.random() < 0.3
            if name not in BODY_SETS and rng.random() < 0.12:
                # So that unusual colours are not enough, without a body in them.
                pixels = edits.rotate_hue(pixels, rng.normal(0, 70), rng)
            if is_altered:
                pixels = (edits.filter_colours if is_filtered else edits.falsify_colours)(
                    pixels, rng
                )
            inputs[count % POOL_SIZE] = colour.build_inputs(pixels)
            targets[count % POOL_SIZE] = is_altered and not is_filtered, is_altered and is_filtered
            count += 1
        indices = rng.integers(min(count, POOL_SIZE), size=BATCH_SIZE)
        yield inputs[indices], partial(_differentiate_loss, targets[indices])


def _differentiate_loss(targets: Floats, activations: list[Floats]) -> dict[int, Floats]:
    return {-1: (sigmoid(activations[-1]) - targets) / len(targets)}


def _augment_image(pixels: Rgb, rng: Generator) -> Rgb:
    """Return a random crop of `pixels`, with a natural change of exposure and white balance."""
    shape = np.array(pixels.shape[:2])
    size = np.ceil(shape * np.sqrt(rng.uniform(0.2, 1, 2))).astype(int)
    (top, left), (height, width) = rng.integers(shape - size + 1), size
    crop = pixels[top : top + height, left : left + width]
    crop = np.rot90(crop[:, :: rng.choice([1, -1])], rng.choice([0, 0, 0, 0, 1, 3]))
    resized = cv2.resize(crop, (colour.NETWORK_SIDE, colour.NETWORK_SIDE))
    saturation = np.exp(rng.normal(0, 0.2))
    gains = np.exp(rng.normal(-0.03, 0.18) + rng.normal(0, 0.035, (3, 1)))
    matrix = gains * (saturation * np.eye(3) + (1 - saturation) / 3)
    return np.asarray(cv2.transform(resized, matrix), np.uint8)
