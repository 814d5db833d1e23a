"""Finds the connected skin regions of a skin map.

Regions are run-length encoded. A map has a few hundred runs, so merging and measuring them takes a
fraction of the time that OpenCV takes to label every pixel.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from figleaf.media.kernels import inline_kernel, kernel
from figleaf.media.pixels import SkinMap

SKIN_THRESHOLD = 102  # the lowest map level that is skin: a probability of 0.4
MIN_AREA_FRACTION = 0.001  # of the image's area; smaller regions are noise

type Masks = NDArray[np.uint8]  # flattened; one zero pixel of padding separates the rows
type Indices = NDArray[np.intp]
type Moments = NDArray[np.int64]  # raw moments: the sums of 1, x, y, x², xy and y²


@dataclass(frozen=True)
class Regions:
    """The 8-connected skin regions of at least MIN_AREA_FRACTION, largest first."""

    moments: Moments  # (regions, 6)
    _shape: tuple[int, ...]
    _transitions: Indices  # the start and end index of each run in the padded mask, interleaved
    _ranks: Indices  # of each run's region, from 1; 0 if the region is too small

    def __len__(self) -> int:
        return len(self.moments)

    def to_label_image(self) -> NDArray[np.int32]:
        """Return each pixel's region, (height, width): 0 for none, 1 for the largest, and so on."""
        height, width = (side + 2 for side in self._shape)
        values = np.zeros(len(self._transitions) + 1, np.int32)
        values[1::2] = self._ranks
        lengths = np.diff(self._transitions, prepend=0, append=height * width)
        return values.repeat(lengths).reshape(height, width)[1:-1, 1:-1]


def find_regions(skin_map: SkinMap) -> Regions:
    """Threshold `skin_map`, apply morphological opening and closing, and drop small regions."""
    height, width = skin_map.shape
    stride, size = width + 2, (height + 2) * (width + 2)
    masks, transitions = np.zeros((3, size), np.uint8), np.empty(size, np.intp)
    _threshold_and_filter(skin_map, masks)
    transitions = transitions[: _find_transitions(masks[0], transitions)].copy()
    run_count = len(transitions) // 2
    labels, ranks = np.empty(run_count, np.intp), np.zeros(run_count, np.intp)
    sums, moments = np.zeros((run_count, 6), np.int64), np.empty((run_count, 6), np.int64)
    _label_runs(transitions, stride, labels)
    _sum_moments(transitions, labels, stride, sums)
    count = _rank_regions(sums, labels, MIN_AREA_FRACTION * skin_map.size, ranks, moments)
    return Regions(moments[:count], skin_map.shape, transitions, ranks)


@kernel
def _threshold_and_filter(skin_map: SkinMap, masks: Masks) -> None:
    """Write the skin, opened and closed with a 3×3 element, to the first of three zero `masks`."""
    height, width = skin_map.shape
    stride, mask, inside, horizontal = width + 2, masks[0], masks[1], masks[2][:-2]
    for y in range(height):
        levels, start = skin_map[y], np.uintp((y + 1) * stride + 1)
        for x in range(np.uintp(width)):
            mask[start + x], inside[start + x] = levels[x] < SKIN_THRESHOLD, 1
    middle, lower = horizontal[stride:], horizontal[2 * stride :]
    centre, interior = mask[stride + 1 :], inside[stride + 1 :]
    # Erode, dilate twice, erode. Eroding the skin equals dilating its complement, so the mask
    # starts as the complement and is inverted after every pass except the first dilation.
    for invert in (1, 0, 1, 1):
        for i in range(len(horizontal)):
            horizontal[i] = mask[i] | mask[i + 1] | mask[i + 2]
        for i in range(len(lower)):
            centre[i] = ((horizontal[i] | middle[i] | lower[i]) ^ invert) & interior[i]


@kernel
def _find_transitions(mask: Masks, transitions: Indices) -> int:
    """Write the indices at which `mask` changes to `transitions`, and return their count."""
    count = np.uintp(0)
    for i in range(len(mask) - 1):
        transitions[count] = i + 1
        count += np.uintp(mask[i] ^ mask[i + 1])
    return int(count)


@kernel
def _rank_regions(
    sums: Moments, labels: Indices, min_area: float, ranks: Indices, moments: Moments
) -> int:
    """Fill `ranks` and `moments` for the regions of at least `min_area`, and return their count.

    At most 1 / MIN_AREA_FRACTION qualify, so each rank is found by counting the larger regions.
    """
    count = 0
    for run, label in enumerate(labels):
        ranks[run], area = ranks[label], sums[run, 0]
        if area >= min_area:
            for other in range(len(labels)):
                ranks[run] += sums[other, 0] + (other <= run) > area
            for i in range(6):
                moments[ranks[run] - 1, i] = sums[run, i]
            count += 1
    return count


@inline_kernel
def _find_root(parents: Indices, run: int) -> int:
    while parents[run] != run:
        parents[run] = parents[parents[run]]
        run = parents[run]
    return run


@kernel
def _label_runs(transitions: Indices, stride: int, parents: Indices) -> None:
    """Set each run's `parents` to the index of its region's first run, found by union-find."""
    starts, ends = transitions[::2], transitions[1::2]
    candidate = 0  # the first run that may touch this one from the row above
    for run in range(len(starts)):
        parents[run] = run
        while ends[candidate] < starts[run] - stride:
            candidate += 1
        above = candidate
        while starts[above] <= ends[run] - stride:
            root, other_root = _find_root(parents, run), _find_root(parents, above)
            parents[max(root, other_root)] = min(root, other_root)
            above += 1
    for run in range(len(starts)):
        parents[run] = parents[parents[run]]


@kernel
def _sum_moments(transitions: Indices, labels: Indices, stride: int, sums: Moments) -> None:
    """Add each region's moments to the row of its label in `sums`, shape (runs, 6)."""
    for run, label in enumerate(labels):
        y, start = divmod(transitions[2 * run] - stride - 1, stride)
        length = transitions[2 * run + 1] - transitions[2 * run]
        last = start + length - 1
        sum_x = length * (start + last) // 2
        sums[label, 0] += length
        sums[label, 1] += sum_x
        sums[label, 2] += length * y
        sums[label, 3] += length * start * last + length * (length - 1) * (2 * length - 1) // 6
        sums[label, 4] += sum_x * y
        sums[label, 5] += length * y * y
