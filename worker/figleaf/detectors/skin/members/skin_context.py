"""Each patch of skin with its context: its texture, its descriptor, and the colours beside it.

The segmenter's descriptor and parts tell a face, a limb and a torso apart, and the colours beside
a patch tell clothes from shadow. A part of the image without skin yields no patch.
"""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.member import AREA_OFFSET, Member, PatchStage
from figleaf.detectors.skin.members import skin_texture
from figleaf.detectors.skin.members.skin_texture import HIGH_LEVEL, ROW_LENGTH
from figleaf.media.kernels import F, kernel
from figleaf.media.pixels import Floats, Rgb, SkinMap

CELL_SIDE = 4  # in pixels of the halved image, so that a cell has one descriptor
SUM_COUNT = 7  # the weight, the lightness, its square, and both signs of two chromaticities


def observe_image(features: SkinFeatures) -> Floats:
    """Return one row per cell with skin: the row of `skin_texture`, then the cell's context."""
    segmentation = features.get_segmentation()
    parts = cv2.resize(sigmoid(segmentation.parts), segmentation.descriptors.shape[1::-1])
    descriptors = np.concatenate([segmentation.descriptors, parts], axis=2, dtype=np.float32)
    size = [CELL_SIDE * count for count in descriptors.shape[1::-1]]
    pixels = np.asarray(cv2.resize(features.colours, size), np.uint8)
    # The segmenter knows few bare bodies, so it must not hide skin that the TFOM finds.
    either_map = np.maximum(features.skin_map, segmentation.tfom_map)
    skin_map = np.asarray(cv2.resize(either_map, size), np.uint8)
    sums = skin_texture.sum_cells(pixels, skin_map, CELL_SIDE)
    is_patch = skin_texture.find_patches(sums)
    patches = skin_texture.describe_patches(sums, is_patch, 2 * SUM_COUNT + descriptors.shape[2])
    other_sums = np.zeros((*is_patch.shape, SUM_COUNT), np.float32)
    _sum_other_pixels(pixels, skin_map, other_sums)
    _describe_context(other_sums, descriptors, is_patch, patches)
    return patches


def reduce_patches(weights: Floats, codes: Floats) -> Floats:
    """Return the weighted mean of the patches' rectified `codes`, and the log of their area."""
    area = float(weights.sum())
    out = np.empty(codes.shape[1] + 1, np.float32)
    out[:-1], out[-1] = weights @ np.maximum(codes, 0) / (area + AREA_OFFSET), math.log(area + 0.01)
    return out


@kernel
def _sum_other_pixels(pixels: Rgb, skin_map: SkinMap, sums: Floats) -> None:
    """Add the pixels that are not skin to their cells in `sums`: (rows, columns, SUM_COUNT)."""
    height, width = skin_map.shape
    for y in range(height):
        for x in range(width):
            weight = max(F(1) - F(skin_map[y, x]) / F(HIGH_LEVEL), F(0)) * F(1 / CELL_SIDE**2)
            red, green, blue = F(pixels[y, x, 0]), F(pixels[y, x, 1]), F(pixels[y, x, 2])
            light, scale = (red + green + blue) / F(765), weight / (red + green + blue + F(40))
            cell = sums[y // CELL_SIDE, x // CELL_SIDE]
            cell[0] += weight
            cell[1] += weight * light
            cell[2] += weight * light * light
            cell[3] += scale * max(red - green, F(0))
            cell[4] += scale * max(green - red, F(0))
            cell[5] += scale * max(green - blue, F(0))
            cell[6] += scale * max(blue - green, F(0))


@kernel
def _describe_context(
    sums: Floats, descriptors: Floats, is_patch: NDArray[np.bool_], patches: Floats
) -> None:
    """Complete each row of `patches` with the roots of its descriptor and of two means of `sums`.

    The means are over the patch, and over its 3×3 neighbourhood.
    """
    rows, columns = is_patch.shape
    index = 0
    for y in range(rows):
        for x in range(columns):
            if not is_patch[y, x]:
                continue
            context = patches[index, ROW_LENGTH:]
            for i in range(descriptors.shape[2]):
                context[2 * SUM_COUNT + i] = np.sqrt(descriptors[y, x, i])
            for radius in range(2):
                means = context[radius * SUM_COUNT : (radius + 1) * SUM_COUNT]
                for row in range(max(y - radius, 0), min(y + radius + 1, rows)):
                    for column in range(max(x - radius, 0), min(x + radius + 1, columns)):
                        for i in range(SUM_COUNT):
                            means[i] += sums[row, column, i] / F((2 * radius + 1) ** 2)
                for i in range(1, SUM_COUNT):
                    means[i] = np.sqrt(means[i] / (means[0] + F(0.05)))
            index += 1


PATCH_STAGE = PatchStage("encoder", reduce_patches)
MEMBER = Member(observe_image, "logistic", patch_stage=PATCH_STAGE, reads_parts=True)
