"""Fits a patch encoder by multiple-instance learning: only an image's pooled output has a label.

A face is the same patch in a portrait and on a bare body, so a patch's own label would mislead.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from figleaf.detectors.skin.convnet import Operation
from figleaf.detectors.skin.layers import Layers, sigmoid
from figleaf.detectors.skin.member import AREA_OFFSET
from figleaf.media.pixels import Floats
from figleaf.training import convnet
from figleaf.training.classifier.learners import (
    Labels,
    Weights,
    balance_weights,
    fold_standardization,
)

LAYOUT = (Operation.DENSE, 32), (Operation.DENSE, 1)
STEP_COUNT, BATCH_SIZE, PATCHES_PER_IMAGE = 1500, 64, 24
ENCODER_COUNT = 5  # with few positives, one fit depends much on its seed
WEIGHT_DECAY, LABEL_SMOOTHING = 0.2, 0.03


def fit_patch_encoder(
    observations: Sequence[Floats], labels: Labels, weights: Weights, seed: int
) -> Layers:
    """Return a layer whose rectified outputs, averaged over an image's patches, predict `labels`.

    Each of `observations` has one row per patch, which starts with the patch's weight.
    """
    rng = np.random.default_rng(seed)
    layers = [_fit_encoder(observations, labels, weights, rng) for _ in range(ENCODER_COUNT)]
    matrix = np.hstack([layer.weights[0] for layer in layers])
    return Layers((matrix,), (np.hstack([layer.biases[0] for layer in layers]),))


def _fit_encoder(
    observations: Sequence[Floats], labels: Labels, weights: Weights, rng: np.random.Generator
) -> Layers:
    network = convnet.create_network(LAYOUT, observations[0].shape[1] - 1, rng)
    layer = Layers(network.layers.weights[:1], network.layers.biases[:1])
    areas = np.array([rows[:, 0].sum() for rows in observations])
    if not areas.any():
        return layer
    probabilities = balance_weights(labels, weights) * areas / (areas + AREA_OFFSET)
    shape = STEP_COUNT, BATCH_SIZE
    image_indices = rng.choice(len(areas), shape, p=probabilities / probabilities.sum())
    sample = np.concatenate(
        [observations[index][:, 1:] for index in image_indices[:20].ravel().tolist()]
    )
    mean, std = sample.mean(axis=0), sample.std(axis=0) + np.float32(1e-3)
    cumulative = [rows[:, 0].cumsum() for rows in observations]

    def iter_batches() -> Iterator[convnet.Batch]:
        for indices in image_indices:
            draws = rng.random((BATCH_SIZE, PATCHES_PER_IMAGE), np.float32)
            patches = [
                observations[index][cumulative[index].searchsorted(draw * cumulative[index][-1])]
                for index, draw in zip(indices, draws, strict=True)
            ]
            inputs = (np.stack(patches)[:, None, :, 1:] - mean) / std
            yield inputs, partial(_differentiate_loss, labels[indices])

    convnet.fit_network(network, iter_batches(), STEP_COUNT, WEIGHT_DECAY)
    return fold_standardization(layer, mean, std)


def _differentiate_loss(labels: Labels, activations: list[Floats]) -> dict[int, Floats]:
    """Return the gradient of the cross-entropy of each image's mean of the patches' outputs."""
    outputs = activations[-1]
    errors = sigmoid(outputs.mean(axis=(1, 2, 3))) - abs(labels - LABEL_SMOOTHING)
    return {-1: np.broadcast_to(errors[:, None, None, None], outputs.shape).astype(np.float32)}
