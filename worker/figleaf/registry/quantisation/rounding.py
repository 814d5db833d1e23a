"""Rounds a convolution's weights so that later weights make up for the errors of earlier ones.

This is the error feedback of GPTQ (Frantar et al., 2023). It works since inputs are correlated.
"""

import numpy as np
from numpy.typing import NDArray

from figleaf.registry.quantisation.calibration import Array

# Of the mean second moment. It keeps errors small for inputs unlike the calibration images.
DAMPING = 0.02
NEIGHBOUR_CORRELATION = 0.7  # assumed, between adjacent positions
MAX_LEVEL, MAX_PAIR_SUM = 127, 128  # see `compute_scales`


def round_filters(weights: Array, moments: Array) -> Array:
    """Round `weights`, in the shape of ONNX's Conv, to levels that cannot overflow in pairs.

    `moments` has the mean product of each two input channels.
    """
    filter_count, channel_count, height, width = weights.shape
    if channel_count < len(moments):  # a filter of a grouped convolution reads only some channels
        moments = np.eye(channel_count, dtype=np.float32)
    damping = DAMPING * moments.diagonal().mean() + 1e-20
    vertical, horizontal = (
        _compute_feedback(NEIGHBOUR_CORRELATION ** np.abs(x[:, None] - x))
        for x in map(np.arange, (height, width))
    )
    channels = _compute_feedback(moments + damping * np.eye(channel_count))
    feedback = np.kron(np.kron(vertical, horizontal), channels)
    exact = weights.transpose(2, 3, 1, 0).reshape(-1, filter_count)  # in the order of the products
    rounded, errors = np.zeros_like(exact), np.zeros_like(exact)
    for index, row in enumerate(exact):
        target = row + feedback[index, :index] @ errors[:index]
        partner = rounded[index - 1] * (index % 2)
        levels = np.rint(target).clip(-MAX_PAIR_SUM - partner, MAX_PAIR_SUM - partner)
        rounded[index] = levels.clip(-MAX_LEVEL, MAX_LEVEL)
        errors[index] = rounded[index] - target
    return rounded.reshape(height, width, channel_count, filter_count).transpose(3, 2, 0, 1)


def _compute_feedback(moments: NDArray[np.floating]) -> Array:
    """Return the fraction of the error of input j that is added to a later input i, at [i, j]."""
    factor = np.linalg.cholesky(np.linalg.inv(moments.astype(np.float64)))
    return np.asarray(factor / factor.diagonal(), np.float32)
