"""A graph that runs in parts gives the results that onnxruntime gives for the whole."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from figleaf.detectors.onnx_classifier.graphs import list_inputs
from figleaf.detectors.onnx_classifier.network import Preprocessor
from figleaf.detectors.onnx_classifier.partition import split_graph
from figleaf.detectors.onnx_classifier.sessions import QuantisedSession, create_session
from figleaf.registry.quantisation.conversion import prepare_graph
from figleaf.registry.quantisation.rewriting import GraphQuantiser
from tests.detectors.onnx_classifier.test_convolution import needs_avx2
from tests.registry.networks import build_model, build_preset

pytestmark = needs_avx2

PREPROCESSOR = Preprocessor(build_preset(input={"size": 32, "range": 1, "mean": (0.5,) * 3}).input)
NOISE = np.random.default_rng(0).integers(88, 168, (8, 32, 32, 3), np.uint8)


class GraphBuilder:
    """Builds a network after a stem of 32 channels, which is in `stem`."""

    def __init__(self):
        self._nodes, self._constants, self._random = [], {}, np.random.default_rng(0)
        self._tensors = []  # constants of any type
        self.stem = self.add("Relu", self.convolve("image", 3, stride=2, depth=3))

    def add(self, operator, *inputs, **attributes):
        name = f"tensor{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def add_constant(self, value):
        self._tensors.append(numpy_helper.from_array(np.array(value), f"const{len(self._tensors)}"))
        return self._tensors[-1].name

    def convolve(self, source, side=1, stride=1, depth=32, **attributes):
        name, shape = f"weights{len(self._nodes)}", (32, depth, side, side)
        self._constants[name] = self._random.normal(0, (depth * side * side) ** -0.5, shape)
        window = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.add("Conv", source, name, **window | attributes)

    def add_layer(self, source, side=3, **options):
        return self.add("Relu", self.convolve(source, side, **options))

    def add_block(self, source, shortcut=None, stride=1):
        branch = self.convolve(self.add_layer(self.add_layer(source, 1, stride=stride)))
        return self.add("Relu", self.add("Add", shortcut or source, branch))

    def build(self, output):
        model = build_model(self._nodes, self._constants, (1, 3, 32, 32), output)
        model.graph.initializer.extend(self._tensors)
        return model


def add_stages(graph):
    """A ResNet, whose stride and projection become a subsampler and a concatenation."""
    first = graph.add_block(graph.add_block(graph.stem))
    return graph.add_block(first, graph.convolve(first, stride=2), stride=2)


def add_strided_projection(graph):
    """torchvision's ResNet, in which a sum reads two convolutions."""
    first = graph.add_block(graph.stem)
    branch = graph.convolve(graph.add_layer(first, stride=2), 3)
    return graph.add("Add", graph.convolve(first, stride=2), branch)


def add_rectified_branch(graph):
    first = graph.add_block(graph.stem)
    return graph.add("Add", first, graph.add_layer(first))


def add_shared_branch(graph):
    branch = graph.convolve(first := graph.add_block(graph.stem))
    return graph.add("Mul", graph.add("Add", first, branch), graph.add("Sigmoid", branch))


def add_gate(graph):
    """Float nodes that read the head, and convolutions after them."""
    gate = graph.add("Sigmoid", graph.add("GlobalAveragePool", graph.stem))
    return graph.add_layer(graph.add("Mul", graph.add_block(graph.stem), gate))


def add_broadcast_sum(graph):
    pooled = graph.add("MaxPool", graph.stem, kernel_shape=[16, 16])
    return graph.add("Add", graph.convolve(graph.add_block(graph.stem)), pooled)


def add_dilation(graph):
    return graph.add_layer(graph.add_block(graph.stem), dilations=[2, 2])


def add_float_maximum(graph):
    """A ReduceMax of the source graph, which is no range check."""
    first = graph.add("Sigmoid", graph.stem)
    maximum = graph.add("ReduceMax", first, axes=[1])
    return graph.add("Mul", graph.add_block(graph.add_layer(graph.add("Relu", first))), maximum)


def add_batch(graph):
    """Test-time augmentation, which makes a batch of two from one image."""
    transposed = graph.add("Transpose", graph.stem, perm=[0, 1, 3, 2])
    batch = graph.add("Concat", graph.stem, transposed, axis=0)
    return graph.add_block(graph.add("Relu", batch))


def add_quantised_layer(graph):
    """A QLinearConv of the source graph, whose unsigned weights have a zero point."""
    scale, zero = (graph.add_constant(x) for x in (np.float32(0.01), np.uint8(0)))
    weights = np.random.default_rng(0).integers(0, 256, (32, 32, 1, 1), np.uint8)
    filters = map(graph.add_constant, (weights, np.float32(0.002), np.uint8(128)))
    levels = graph.add("QuantizeLinear", graph.add("Sigmoid", graph.stem), scale, zero)
    levels = graph.add("QLinearConv", levels, scale, zero, *filters, scale, zero)
    branch = graph.add("DequantizeLinear", levels, scale, zero)
    return graph.add("Add", graph.add_block(graph.stem), branch)


def add_depthwise_layers(graph):
    first = graph.add_layer(graph.add_layer(graph.stem, 1), depth=1, group=32)
    return graph.add_layer(first, 1)


def quantise_graph(add_nodes):
    """Return the float graph that `add_nodes` builds, its 8-bit graph, and their output's name."""
    builder = GraphBuilder()
    model = builder.build(output := add_nodes(builder))
    graph, model = model.SerializeToString(), prepare_graph(model, PREPROCESSOR)
    inputs = [PREPROCESSOR.build_inputs(list_inputs(model), pixels) for pixels in NOISE]
    return graph, GraphQuantiser(model).build_model(inputs).SerializeToString(), output


def run_graph(graph, output, pixels, *, is_split):
    session = QuantisedSession(graph, is_split=is_split)
    return session.run(output, PREPROCESSOR.build_inputs(session.input_names, pixels))


@pytest.mark.parametrize(
    ("add_nodes", "step_count"),
    [
        (add_stages, 11),
        (add_strided_projection, 6),
        (add_rectified_branch, 4),
        (add_shared_branch, 4),
        (add_gate, 3),
        (add_broadcast_sum, 4),
        (add_dilation, 3),
        (add_float_maximum, 4),
        (add_quantised_layer, 3),
        (add_batch, 3),
    ],
)
def test_parts_are_as_close_to_float32_as_the_whole(add_nodes, step_count):
    graph, quantised_graph, output = quantise_graph(add_nodes)
    assert len(split_graph(quantised_graph).body) == step_count
    (exact,) = create_session(graph).run(None, PREPROCESSOR.build_inputs(["image"], NOISE[0]))
    whole, parts = (
        np.abs(run_graph(quantised_graph, output, NOISE[0], is_split=x) - exact).mean()
        for x in (False, True)
    )
    assert parts < 1.05 * whole < 0.1 * exact.std()


def test_graph_with_few_plain_convolutions_stays_whole():
    assert split_graph(quantise_graph(add_depthwise_layers)[1]) is None


@pytest.mark.parametrize("level", [0, 255])
def test_saturation_is_reported(level):
    _, graph, output = quantise_graph(add_stages)
    assert run_graph(graph, output, np.full_like(NOISE[0], level), is_split=True) is None
