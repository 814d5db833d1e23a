"""Fits a `ConvNet` by backpropagation and orthogonalized momentum (Muon), in NumPy."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.random import Generator
from threadpoolctl import threadpool_limits

from figleaf.detectors.skin.convnet import (
    ConvNet,
    Operation,
    find_skip_source,
    pool_positions,
)
from figleaf.detectors.skin.layers import Layers
from figleaf.media.pixels import Floats

LEARNING_RATE, WARM_UP_FRACTION = 0.02, 0.02
MOMENTUM = 0.9

# The inputs of one step, and a function from all layers' activations to the loss's gradients for
# some of them, by index. These include -1, the outputs.
type Batch = tuple[Floats, Callable[[list[Floats]], dict[int, Floats]]]


def create_network(layout: Sequence[tuple[Operation, int]], depth: int, rng: Generator) -> ConvNet:
    """Return a random network for `depth` input channels. `layout` has each layer's channels."""
    weights = []
    for index, (operation, output_depth) in enumerate(layout):
        input_count = arrange_inputs(np.zeros((1, 4, 4, depth), np.float32), operation).shape[-1]
        is_doubling = operation is Operation.DOUBLE
        variance = 0.1 if index == len(layout) - 1 else 0.5 if is_doubling else 2
        shape = input_count, output_depth * (4 if is_doubling else 1)
        weights.append(rng.normal(0, math.sqrt(variance / input_count), shape).astype(np.float32))
        depth = output_depth
    biases = tuple(np.zeros(matrix.shape[1], np.float32) for matrix in weights)
    return ConvNet(tuple(operation for operation, _ in layout), Layers(tuple(weights), biases))


def fit_network(
    network: ConvNet,
    batches: Iterable[Batch],
    step_count: int,
    weight_decay: float = 0.02,
    learning_rate: float = LEARNING_RATE,
) -> None:
    """Update `network` in place with the first `step_count` of `batches`."""
    layers = list(zip(network.layers.weights, network.layers.biases, strict=True))
    momenta = [np.zeros_like(np.vstack(layer)) for layer in layers]
    with threadpool_limits(1):  # so that the result does not depend on the number of cores
        for step, batch in zip(range(1, step_count + 1), batches, strict=False):
            progress = step / (step_count + 1)
            rate = learning_rate * min(progress / WARM_UP_FRACTION, 1 - progress)
            gradients = compute_gradients(network, batch)
            for (weights, biases), gradient, momentum in zip(
                layers, gradients, momenta, strict=True
            ):
                momentum *= MOMENTUM
                momentum += gradient + 1e-15  # subnormal values in a dead unit would be slow
                update = rate * _orthogonalize(gradient + MOMENTUM * momentum)
                weights *= 1 - rate * weight_decay
                weights -= update[:-1]
                biases -= update[-1]


def _orthogonalize(matrix: Floats) -> Floats:
    """Return `matrix` with its singular values set to about 1, except for the negligible ones.

    Neighbouring pixels are so correlated that a plain gradient hardly changes a texture filter.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / (np.linalg.norm(matrix) + 1e-20)
    squares, vectors = np.linalg.eigh(matrix.T @ matrix)
    return np.asarray(matrix @ (vectors / np.sqrt(squares.clip(0) + 1e-5) @ vectors.T), np.float32)


def compute_batch_activations(
    network: ConvNet, inputs: Floats
) -> tuple[list[Floats], list[Floats]]:
    """Return each layer's output and its arranged input, for `inputs` with a first axis of images.

    This equals `network.compute_activations`, but backpropagation needs the arranged inputs.
    """
    activations: list[Floats] = []
    rows: list[Floats] = []
    values = inputs
    for index, operation in enumerate(network.operations):
        rows.append(arranged := arrange_inputs(values, operation))
        values = arranged.reshape(-1, arranged.shape[-1]) @ network.layers.weights[index]
        values += network.layers.biases[index]
        values = values.reshape(*arranged.shape[:3], -1)
        if operation is Operation.DOUBLE:
            values = split_blocks(values, 2)
            values += activations[find_skip_source(activations, values.shape)]
        if index < len(network.operations) - 1:
            np.maximum(values, np.float32(0), out=values)
        activations.append(values)
    return activations, rows


def arrange_inputs(values: Floats, operation: Operation) -> Floats:
    """Return `values` with all inputs of each output position of `operation` on the last axis."""
    count, height, width, depth = values.shape
    match operation:
        case Operation.HALVE | Operation.QUARTER:
            return merge_blocks(values, operation.value)
        case Operation.CONVOLVE:
            padded = np.zeros((count, height + 2, width + 2, depth), np.float32)
            padded[:, 1:-1, 1:-1] = values
            image, row, column, channel = padded.strides
            shape, strides = (
                (count, height, width, 3, 3 * depth),
                (image, row, column, row, channel),
            )
            windows = np.ndarray(shape, np.float32, padded, 0, strides)
            return windows.reshape(count, height, width, -1)
        case Operation.POOL:
            return pool_positions(values)
        case _:
            return values


def merge_blocks(values: Floats, side: int) -> Floats:
    """Move each block of `side` × `side` positions of `values` to the last axis."""
    count, height, width, _ = values.shape
    blocks = values.reshape(count, height // side, side, width // side, -1)
    return blocks.swapaxes(2, 3).reshape(count, height // side, width // side, -1)


def split_blocks(values: Floats, side: int) -> Floats:
    """Return the inverse of `merge_blocks` for `values` and `side`."""
    count, height, width, _ = values.shape
    blocks = values.reshape(count, height, width, side, -1)
    return blocks.swapaxes(2, 3).reshape(count, height * side, width * side, -1)


def compute_gradients(network: ConvNet, batch: Batch) -> list[Floats]:
    """Return each layer's gradient of the loss of `batch`, with the biases as its last row."""
    inputs, differentiate_loss = batch
    activations, rows = compute_batch_activations(network, inputs)
    # The gradients that reach a layer other than through the next one.
    direct = {index % len(rows): x for index, x in differentiate_loss(activations).items()}
    gradient = direct.pop(len(rows) - 1)
    gradients = []
    for index, operation in reversed(list(enumerate(network.operations))):
        if index in direct:
            gradient += direct[index]
        if index < len(activations) - 1:
            gradient *= activations[index] > 0
        if operation is Operation.DOUBLE:
            source = find_skip_source(activations[:index], gradient.shape)
            direct[source] = gradient + direct[source] if source in direct else gradient
            gradient = merge_blocks(gradient, 2)
        flat = gradient.reshape(-1, gradient.shape[-1])
        bias_gradient = np.ones(len(flat), np.float32) @ flat
        gradients.append(np.vstack([rows[index].reshape(len(flat), -1).T @ flat, bias_gradient]))
        if index:
            weights = network.layers.weights[index]
            gradient = _backpropagate(gradient, operation, weights, activations[index - 1])
    return gradients[::-1]


def _backpropagate(
    gradient: Floats, operation: Operation, weights: Floats, inputs: Floats
) -> Floats:
    """Return the gradient for a layer's `inputs`, given the `gradient` for its matrix product."""
    depth = inputs.shape[-1]
    if operation is Operation.CONVOLVE:  # the adjoint is a convolution with the mirrored kernel
        gradient = arrange_inputs(gradient, operation)
        transposed = weights.reshape(9, depth, -1)[::-1].swapaxes(1, 2).reshape(-1, depth)
    else:
        transposed = weights.T
    result = (gradient.reshape(-1, len(transposed)) @ transposed).reshape(*gradient.shape[:3], -1)
    if operation in (Operation.HALVE, Operation.QUARTER):
        return split_blocks(result, operation.value)
    if operation is Operation.POOL:
        is_maximum = inputs == inputs.max(axis=(1, 2), keepdims=True)
        mean_gradient = result[..., :depth] / math.prod(inputs.shape[1:3])
        return np.asarray(mean_gradient + result[..., depth:] * is_maximum, np.float32)
    return result
