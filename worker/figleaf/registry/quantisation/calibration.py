"""Selects the nodes that get static ranges, and measures those ranges on calibration images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto

from figleaf.detectors.onnx_classifier.graphs import get_attribute, list_consumers
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.registry.graphs import infer_shapes, list_non_negative_tensors

# The factors by which the first and the last range exceed those of the calibration images. Later
# layers respond to objects, which those images lack.
HEADROOMS = 1.45, 4.2
HEADROOM_POWER = 5  # of a tensor's relative depth
# The rounding errors in the tensors of a sum accumulate. The others can afford wider ranges.
INNER_HEADROOM = 1.25
# A channel with a fraction f of its tensor's range is amplified by f to the minus this power.
EQUALISATION = 0.5
MIN_FRACTION = 0.05
SHARED_GAIN_OPERATORS = "Add", "MaxPool"
CHANNEL_MULTIPLE = 4  # onnxruntime's fast kernels need this many input channels
PIXEL_WINDOWS = "stem/windows"  # the first convolution's input, if that is the pixels' levels

type Array = NDArray[np.float32]
type Inputs = dict[str, NDArray[Any]]  # of one run of a graph, by name


@dataclass(frozen=True)
class Step:
    """A convolution, sum, pooling or concatenation that runs in 8 bits, with a Relu after it."""

    node: NodeProto
    inputs: list[str]  # without weights
    output: str


@dataclass(frozen=True)
class TensorRange:
    """How a tensor is stored: each channel times its gain, in steps of `scale`."""

    gains: Array
    scale: float
    zero_point: int
    is_signed: bool  # if not, the graph guarantees that no value is negative
    means: Array  # of each channel, without its gain
    moments: Array  # the mean product of each two channels, without their gains


def select_steps(model: ModelProto) -> dict[str, Step]:
    """Return the steps of `model`, by their node's output."""
    weights = {x.name: x for x in model.graph.initializer if x.data_type == TensorProto.FLOAT}
    readers, rectified = list_consumers(model), list_non_negative_tensors(model)
    steps, outputs, shapes = {}, set[str](), infer_shapes(model)
    for node in model.graph.node:
        following = readers[node.output[0]]
        if node.op_type == "Conv" and weights.keys() >= set(node.input[1:]):
            shape, inputs = weights[node.input[1]].dims, node.input[:1]
            channel_count = shape[1] * get_attribute(node, "group", 1)
            is_step = len(shape) == 4 and channel_count % CHANNEL_MULTIPLE == 0
        elif node.op_type == "Concat":  # it sets its own gains, which only weights can absorb
            inputs = node.input[:]
            is_step = (
                get_attribute(node, "axis", 0) == 1
                and (outputs & rectified).issuperset(inputs)
                and all(reader.op_type == "Conv" for reader in following)
            )
        else:
            inputs = node.input[:]
            is_step = (
                node.op_type in ("Add", "MaxPool")
                and outputs.issuperset(inputs)
                and shapes.get(inputs[0]) == shapes.get(inputs[-1])
            )
        if is_step and len(node.output) == 1:
            has_relu = node.op_type != "MaxPool" and [x.op_type for x in following] == ["Relu"]
            outputs.add(output := (following[0] if has_relu else node).output[0])
            steps[node.output[0]] = Step(node, inputs, output)
    return steps


def create_probe_session(model: ModelProto, names: Sequence[str]) -> Any:
    """Return a session of `model` whose outputs are the tensors `names`."""
    probe = ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=name) for name in names)
    return create_session(probe.SerializeToString())


def measure_ranges(
    model: ModelProto, steps: Sequence[Step], inputs: Sequence[Inputs]
) -> dict[str, TensorRange]:
    """Run `model` on `inputs`, and return the range of each input and output of `steps`."""
    names = list(dict.fromkeys(name for step in steps for name in (*step.inputs, step.output)))
    session, axes = create_probe_session(model, names), (0, 2, 3)
    rows = []
    moments: dict[str, Any] = dict.fromkeys(names, 0)
    for each in inputs:
        tensors = session.run(names, each)
        rows.append([(x.min(axes), x.max(axes), x.mean(axes)) for x in tensors])
        for name, tensor in zip(names, tensors, strict=True):
            channels = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
            moments[name] += channels @ channels.T / (channels.shape[1] * len(inputs))
    columns = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    gains = _choose_gains(steps, {x: np.abs(y[:, :2]).max((0, 1)) for x, y in columns.items()})
    headrooms = np.interp(np.linspace(0, 1, len(names)) ** HEADROOM_POWER, (0, 1), HEADROOMS)
    non_negative = list_non_negative_tensors(model)
    sums = (step for step in steps if step.node.op_type in SHARED_GAIN_OPERATORS)
    sensitive = {names[0], *(name for step in sums for name in (*step.inputs, step.output))}
    headrooms *= np.where([name in sensitive for name in names], 1, INNER_HEADROOM)
    ranges = {}
    for (name, column), headroom in zip(columns.items(), headrooms, strict=True):
        extremes = headroom * gains[name] * column[:, :2]
        low, high = min(0, float(extremes.min())), max(1e-6, float(extremes.max()))
        if is_signed := name not in non_negative:
            low, high = min(low, -high / 100), max(high, -low / 100)  # zero must not be an extreme
        scale, means = (high - low) / 255, column[:, 2].mean(axis=0)
        ranges[name] = TensorRange(
            gains[name], scale, round(-low / scale), is_signed, means, moments[name]
        )
    if windows := ranges.get(PIXEL_WINDOWS):
        ranges[PIXEL_WINDOWS] = replace(
            windows, gains=np.ones_like(windows.gains), scale=1, zero_point=0
        )
    return ranges


def _choose_gains(steps: Sequence[Step], peaks: dict[str, Array]) -> dict[str, Array]:
    """Return a gain for each channel of each tensor, so that weak channels get more levels.

    A convolution's weights absorb the gains. The tensors of a sum or a pooling must share theirs.
    """
    groups = {name: {name} for name in peaks}
    for step in steps:
        if step.node.op_type in SHARED_GAIN_OPERATORS:
            merged = set[str]().union(*(groups[name] for name in (*step.inputs, step.output)))
            groups |= dict.fromkeys(merged, merged)
    gains: dict[str, Array] = {}
    for name, group in groups.items():
        highest = np.max([peaks[each] for each in group], axis=0) + 1e-20
        fractions = np.maximum(highest / highest.max(), MIN_FRACTION)
        gains[name] = np.asarray(fractions**-EQUALISATION, np.float32)
    return gains
