import numpy as np
import onnxruntime
import pytest
from onnx import helper

from figleaf.registry import graphs
from figleaf.registry.graphs import propagate_strides
from tests.registry import networks

SHAPE = (1, 6, 9, 12)


def run_model(model, shape=SHAPE):
    image = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {"image": image})[0]


@pytest.mark.parametrize("output", ["sum", "left"])
def test_two_summed_projections_are_merged_unless_one_is_read_elsewhere(output):
    random = np.random.default_rng(0)
    constants = {"v": random.normal(size=(4, 6, 1, 1)), "w": random.normal(size=(4, 12, 1, 1))}
    nodes = [
        helper.make_node("Relu", ["image"], ["x"]),
        helper.make_node("Concat", ["x", "x"], ["wide"], axis=1),
        helper.make_node("Conv", ["x", "v", "bias"], ["left"], kernel_shape=[1, 1]),
        helper.make_node("Conv", ["wide", "w"], ["right"], kernel_shape=[1, 1]),
        helper.make_node("Add", ["left", "right"], ["sum"]),
        helper.make_node("Mul", ["sum", output], ["y"]),
    ]
    model = networks.build_model(nodes, constants | {"bias": [1, 2, 3, 4]}, SHAPE, "y")
    exact = run_model(model)
    graphs.merge_projections(model)
    assert sum(node.op_type == "Conv" for node in model.graph.node) == 1 + (output == "left")
    np.testing.assert_allclose(run_model(model), exact, atol=1e-3)


def build_block(*more_nodes):
    """The end of a ResNet stage and the start of the next, on a side that is odd."""
    random, channels = np.random.default_rng(0), SHAPE[1]
    weights = {f"w{side}": random.normal(size=(channels, channels, side, side)) for side in (1, 3)}
    nodes = [
        helper.make_node("Relu", ["image"], ["x"]),
        helper.make_node("Conv", ["x", "w3"], ["a"], kernel_shape=[3, 3], pads=[1] * 4),
        helper.make_node("Conv", ["a", "w1"], ["b"], kernel_shape=[1, 1]),
        helper.make_node("Add", ["b", "x"], ["sum"]),
        helper.make_node("Conv", ["sum", "w1"], ["next"], kernel_shape=[1, 1], strides=[2, 2]),
        *more_nodes,
    ]
    return networks.build_model(nodes, weights, SHAPE, nodes[-1].output[0])


@pytest.mark.parametrize(
    ("also_read", "halved"), [("x", {"a", "b", "sum"}), ("a", {"b", "sum"}), ("sum", set())]
)
def test_only_unshared_tensors_are_subsampled_and_the_output_is_unchanged(also_read, halved):
    model = build_block(
        helper.make_node("GlobalAveragePool", [also_read], ["mean"]),
        helper.make_node("Add", ["next", "mean"], ["out"]),
    )
    exact = run_model(model)
    propagate_strides(model)
    shapes = graphs.infer_shapes(model)
    assert {name for name in ("x", "a", "b", "sum") if shapes[name][2:] == [5, 6]} == halved
    np.testing.assert_allclose(run_model(model), exact, atol=1e-3)


def test_open_nsfw_gives_the_same_scores_with_less_work():
    def measure_model(model):
        session = onnxruntime.InferenceSession(model.SerializeToString())
        image = np.random.default_rng(0).normal(0, 50, (1, 224, 224, 3)).astype(np.float32)
        values = sum(np.prod(shape[1:]) for shape in graphs.infer_shapes(model).values())
        return session.run(None, {"input:0": image})[0], values

    model = graphs.parse_graph(networks.OPEN_NSFW.read_bytes())
    exact, before = measure_model(model)
    propagate_strides(model)
    scores, after = measure_model(model)
    np.testing.assert_allclose(scores, exact, rtol=1e-4)
    assert after < 0.9 * before
