from copy import deepcopy

import numpy as np
import pytest
from scipy.ndimage import correlate

from figleaf.detectors.skin.convnet import ConvNet, Operation
from figleaf.training import colour, convnet
from figleaf.training.skin import segmenter


def compute_outputs(network, inputs):
    return convnet.compute_batch_activations(network, inputs)[0][-1]


@pytest.mark.parametrize("layout", [segmenter.LAYOUT, colour.LAYOUT], ids=["segmenter", "colour"])
@pytest.mark.parametrize("shape", [(16, 16), (48, 80)])
def test_inference_matches_the_forward_pass_of_training(layout, shape):
    rng = np.random.default_rng(0)
    network = convnet.create_network(layout, 3, rng)
    for biases in network.layers.biases:
        biases += rng.normal(0, 0.3, len(biases))
    inputs = rng.standard_normal((*shape, 3), np.float32)
    expected = convnet.compute_batch_activations(network, inputs[None])[0]
    for actual, batch in zip(network.compute_activations(inputs), expected, strict=True):
        np.testing.assert_allclose(actual, batch[0], atol=1e-4)


def test_inputs_of_another_depth_are_rejected():
    network = convnet.create_network([(Operation.CONVOLVE, 8)], 4, np.random.default_rng(0))
    with pytest.raises(ValueError, match="depth 3"):
        network.compute_activations(np.zeros((4, 4, 3), np.float32))


def test_convolution_matches_scipy():
    rng = np.random.default_rng(0)
    network = convnet.create_network([(Operation.CONVOLVE, 1)], 2, rng)
    inputs = rng.standard_normal((5, 7, 2), np.float32)
    kernel = network.layers.weights[0].reshape(3, 3, 2)
    expected = sum(correlate(inputs[..., i], kernel[..., i], mode="constant") for i in range(2))
    assert network.compute_activations(inputs)[0][..., 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("layout", [segmenter.LAYOUT, colour.LAYOUT], ids=["segmenter", "colour"])
def test_gradients_match_finite_differences(layout):
    rng = np.random.default_rng(0)
    network = convnet.create_network(layout, 3, rng)
    inputs = rng.standard_normal((2, 32, 48, 3), np.float32)

    def compute_activations():
        return convnet.compute_batch_activations(network, inputs)[0]

    # In the segmenter, layer 2 also receives a gradient through its skip connection.
    factors = {i: rng.standard_normal(compute_activations()[i].shape, np.float32) for i in (2, -1)}
    gradients = convnet.compute_gradients(network, (inputs, lambda _: deepcopy(factors)))
    for weights, gradient in zip(network.layers.weights, gradients, strict=True):
        step, losses = 0.003 * gradient[:-1] / np.linalg.norm(gradient[:-1]), []
        for change in (step, -2 * step, step):
            weights += change
            losses.append(sum((compute_activations()[i] * x).sum() for i, x in factors.items()))
        assert (losses[0] - losses[1]) / 2 == pytest.approx((step * gradient[:-1]).sum(), rel=0.05)


def test_fitted_network_survives_serialization_and_has_a_low_error():
    rng = np.random.default_rng(0)
    network = convnet.create_network([(Operation.HALVE, 8), (Operation.DENSE, 1)], 1, rng)
    inputs = rng.standard_normal((64, 2, 2, 1), np.float32)
    targets = abs(inputs[:, :1, :1] - inputs[:, 1:, 1:])
    batch = inputs, lambda activations: {-1: activations[-1] - targets}
    convnet.fit_network(network, [batch] * 400, 400)
    restored = ConvNet.from_arrays(network.to_arrays("network"), "network")
    assert abs(compute_outputs(restored, inputs) - targets).mean() < 0.1
