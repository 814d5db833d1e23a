"""Fits the segmenter on random crops of images with part labels."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from figleaf.detectors.skin.convnet import ConvNet, Operation
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.model import SkinModel, as_kernel_input
from figleaf.detectors.skin.segmenter import (
    CELL_SIDE,
    DESCRIPTOR_DEPTH,
    DESCRIPTOR_LAYER,
    build_inputs,
)
from figleaf.media.pixels import Floats
from figleaf.training import convnet
from figleaf.training.skin.crops import (
    BODY,
    CROP_SIDE,
    DESCRIPTOR_SIDE,
    FACE,
    UNKNOWN,
    CropSampler,
    Labels,
    Source,
    augment_crop,
)
from figleaf.training.skin.teacher import DESCRIPTOR_MEAN

LAYOUT = (
    (Operation.QUARTER, 24),
    (Operation.HALVE, 40),
    (Operation.CONVOLVE, 32),
    (Operation.HALVE, 56),
    (Operation.CONVOLVE, 56),
    (Operation.CONVOLVE, 56),
    (Operation.DOUBLE, 32),
    (Operation.CONVOLVE, 48),
    (Operation.DOUBLE, 24),
    (Operation.DENSE, 5),
)
BATCH_SIZE = 16
POOL_SIZE, NEW_CROPS_PER_STEP = 3000, 6  # a crop costs about as much as a step, so it is reused
DESCRIPTOR_WEIGHT = 3  # of the descriptors' mean Huber loss

# By label, then by output. Skin is rare, and a missed body costs more than a false positive.
_TARGETS = np.zeros((6, 5), np.float32)
_TARGETS[[FACE, BODY], 0] = 1
_TARGETS[FACE:, 1:] = np.eye(4)
_SKIN_WEIGHTS = np.array([0, 1, 2, 2, 1, 1], np.float32)
_PART_WEIGHTS = np.array([0.6, 0.6, 0.4, 0.25], np.float32) * np.where(_TARGETS[:, 1:], 2, 1)
_PART_WEIGHTS[UNKNOWN] = 0
# By output. The map needs exact outlines, and the parts need the variety of the teacher's photos.
_EXACT_WEIGHTS = np.array([1.6, 0.5, 0.5, 0.5, 0.5], np.float32)
_TEACHER_WEIGHTS = np.array([0.4, 1, 1, 1, 1], np.float32)


def fit_segmenter(
    model: SkinModel, sources: Sequence[Source], step_count: int, seed: int
) -> SkinModel:
    """Return `model` with a network that corrects its TFOM, and finds the parts in `sources`.

    The fit continues from the network of `model`, if it has one.
    """
    rng = np.random.default_rng([seed, bool(model.network)])
    if model.network:
        network = ConvNet(model.network.operations, deepcopy(model.network.layers))
    else:
        network = convnet.create_network(LAYOUT, 4, rng)
        network.layers.biases[DESCRIPTOR_LAYER][:DESCRIPTOR_DEPTH] = DESCRIPTOR_MEAN
    batches, rate = _iter_batches(model, sources, rng), 0.012 if model.network else 0.02
    convnet.fit_network(network, batches, step_count, learning_rate=rate)
    return replace(model, network=network)


def _iter_batches(
    model: SkinModel, sources: Sequence[Source], rng: Generator
) -> Iterator[convnet.Batch]:
    """Yield batches from a pool of crops of `sources`, whose oldest crops are replaced."""
    samplers = [CropSampler(source, model) for source in sources]
    cumulative = np.cumsum([source.weight for source in sources])
    backdrops = [each for each in samplers if not each.has_skin]
    inputs = np.empty((POOL_SIZE, CROP_SIDE, CROP_SIDE, 4), np.float32)
    labels = np.empty(inputs.shape[:3], np.uint8)
    shape = POOL_SIZE, DESCRIPTOR_SIDE, DESCRIPTOR_SIDE, DESCRIPTOR_DEPTH
    descriptors = np.empty(shape, np.float32)
    crop_count = 0
    while True:
        for _ in range(NEW_CROPS_PER_STEP if crop_count else 30 * BATCH_SIZE):
            crop = samplers[cumulative.searchsorted(rng.random() * cumulative[-1])].draw_crop(rng)
            pixels, slot = augment_crop(crop, backdrops, rng), crop_count % POOL_SIZE
            inputs[slot] = build_inputs(as_kernel_input(pixels), model.compute_log_odds(pixels))
            labels[slot] = crop.labels
            descriptors[slot] = np.nan if crop.descriptors is None else crop.descriptors
            crop_count += 1
        indices = rng.integers(min(crop_count, POOL_SIZE), size=BATCH_SIZE)
        batch = inputs[indices]
        yield batch, partial(_differentiate_loss, batch, labels[indices], descriptors[indices])


def _differentiate_loss(
    inputs: Floats, labels: Labels, descriptors: Floats, activations: list[Floats]
) -> dict[int, Floats]:
    """Return the gradients for the outputs, and for the `descriptors` that are not NaN.

    Those say far more about a patch than its label does, and mean the same in every fit.
    """
    hidden = activations[DESCRIPTOR_LAYER]
    gradient = np.zeros_like(hidden)
    errors = np.nan_to_num(hidden[..., :DESCRIPTOR_DEPTH] - descriptors).clip(-1, 1)
    gradient[..., :DESCRIPTOR_DEPTH] = errors * (DESCRIPTOR_WEIGHT / errors.size)
    is_exact = np.isnan(descriptors[:, :1, :1, :1])
    weights = np.where(is_exact, _EXACT_WEIGHTS, _TEACHER_WEIGHTS)
    outputs = weights * _differentiate_outputs(inputs, labels, activations[-1])
    return {DESCRIPTOR_LAYER: gradient, -1: outputs}


def _differentiate_outputs(inputs: Floats, labels: Labels, outputs: Floats) -> Floats:
    """Return the gradient of the cross-entropy, of skin by pixel and of the parts by cell."""
    gradient = np.empty_like(outputs)
    shifts = outputs[..., 0].repeat(CELL_SIDE, axis=1).repeat(CELL_SIDE, axis=2)
    errors = sigmoid(2 * inputs[..., 3] + shifts) - _TARGETS[:, 0].take(labels)
    errors *= _SKIN_WEIGHTS.take(labels)
    size = outputs.shape[2], len(outputs) * outputs.shape[1]
    means = cv2.resize(errors.reshape(-1, CROP_SIDE), size, interpolation=cv2.INTER_AREA)
    gradient[..., 0] = means.reshape(outputs.shape[:3])
    centres = labels[:, CELL_SIDE // 2 :: CELL_SIDE, CELL_SIDE // 2 :: CELL_SIDE]
    part_errors = sigmoid(outputs[..., 1:]) - _TARGETS[:, 1:].take(centres, axis=0)
    gradient[..., 1:] = part_errors * _PART_WEIGHTS.take(centres, axis=0)
    return gradient / np.float32(math.prod(outputs.shape[:3]))
