"""The bundled skin model's coarse scale: a network that tells skin, faces, hair and clothes apart.

It reads the pixels and the TFOM's log odds, and shifts those for each cell of 4×4 pixels.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from figleaf.detectors.skin.context import to_skin_map
from figleaf.detectors.skin.convnet import ConvNet, encode_colours
from figleaf.media.kernels import F, kernel
from figleaf.media.pixels import Floats, Rgb, SkinMap

WORKING_SIDE = 128  # the long side at which a skin model with a segmenter runs
CELL_SIDE = 4  # in pixels
BLOCK_SIDE = 16  # the stride of the deepest layer; inputs are padded to a multiple of it
PARTS = ("face", "body", "hair", "clothes")  # the outputs after the shift; body is other skin
DESCRIPTOR_LAYER = -3  # the last layer with a stride of 2 cells
DESCRIPTOR_DEPTH = 24  # its first channels, which are fitted to describe what a patch shows
TFOM_RANGE = (-5, 4)  # bounds the log odds, so that a shift can overrule a rare colour
TFOM_WEIGHT = F(1.2)


@dataclass(frozen=True)
class Segmentation:
    """What the segmenter finds besides skin."""

    parts: Floats  # (rows, columns, len(PARTS)) log odds, by cell
    descriptors: Floats  # (rows / 2, columns / 2, depth) hidden activations, by 2×2 cells
    tfom_map: SkinMap  # the map before the shift


def resize_to_working_side(pixels: Rgb) -> Rgb:
    """Scale `pixels`, at most twice as large, to a long side of WORKING_SIDE."""
    scale = WORKING_SIDE / max(pixels.shape[:2])
    size = [max(round(length * scale), 1) for length in pixels.shape[1::-1]]
    return np.asarray(cv2.resize(pixels, size), np.uint8)


def build_inputs(pixels: Rgb, log_odds: Floats) -> Floats:
    """Return the network's input for `pixels` and their TFOM `log_odds`: (rows, columns, 4).

    The last channel is the term of the final log odds that the TFOM contributes, halved.
    """
    height, width = (side + -side % BLOCK_SIDE for side in log_odds.shape)
    inputs = np.empty((height, width, 4), np.float32)
    encode_colours(pixels, inputs)
    _complete_inputs(log_odds, inputs)
    return inputs


@kernel
def _complete_inputs(log_odds: Floats, inputs: Floats) -> None:
    """Write `log_odds` to the last channel of `inputs`, and repeat the edges into the padding."""
    (height, width), (low, high) = log_odds.shape, TFOM_RANGE
    for y in range(height):
        for x in range(width):
            inputs[y, x, 3] = min(max(log_odds[y, x], F(low)), F(high)) * (TFOM_WEIGHT / F(2))
    for y in range(len(inputs)):
        for x in range(width if y < height else 0, inputs.shape[1]):
            for channel in range(4):
                inputs[y, x, channel] = inputs[min(y, height - 1), min(x, width - 1), channel]


@kernel
def _add_shifts(inputs: Floats, shifts: Floats, out: Floats) -> None:
    for y in range(len(out)):
        for x in range(out.shape[1]):
            out[y, x] = F(2) * inputs[y, x, 3] + shifts[y, x]


def segment_image(network: ConvNet, pixels: Rgb, log_odds: Floats) -> tuple[Floats, Segmentation]:
    """Return the TFOM `log_odds` of `pixels` as corrected by `network`, and its other outputs."""
    height, width = log_odds.shape
    inputs = build_inputs(pixels, log_odds)
    activations = network.compute_activations(inputs)
    outputs, descriptors = activations[-1], activations[DESCRIPTOR_LAYER]
    shifts = cv2.resize(outputs[..., 0], inputs.shape[1::-1])
    corrected = np.empty_like(log_odds)
    _add_shifts(inputs, np.asarray(shifts, np.float32), corrected)
    rows, columns = -(-height // (2 * CELL_SIDE)), -(-width // (2 * CELL_SIDE))
    parts = outputs[: 2 * rows, : 2 * columns, 1:]
    descriptors = descriptors[:rows, :columns, :DESCRIPTOR_DEPTH]
    segmentation = Segmentation(parts, descriptors, to_skin_map(log_odds))
    return corrected, segmentation
