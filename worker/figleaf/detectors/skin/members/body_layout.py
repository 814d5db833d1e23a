"""Where the skin lies on a body: below and beside faces, against their own area, and hair in it.

A dressed person has clothes below the face, and little skin besides it. The measures are
continuous, and invariant to mirroring.
"""

import cv2
import numpy as np

from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.layers import sigmoid
from figleaf.detectors.skin.member import Member
from figleaf.media.pixels import Floats

# Rows below a face, in cells: at its height, then bands of doubling depth.
BANDS = ((-1, 2), (2, 4), (4, 7), (7, 12), (12, 20))
_OFFSETS = np.arange(32) - np.arange(32)[:, None]
_BAND_WEIGHTS = np.array(
    [((start <= _OFFSETS) & (stop > _OFFSETS)) / (stop - start) for start, stop in BANDS],
    np.float32,
)


def observe_image(features: SkinFeatures) -> Floats:
    """Return the parts' areas, what is below and beside faces, and what surrounds body skin."""
    parts = sigmoid(features.get_segmentation().parts)
    rows, columns, part_count = parts.shape
    near, far = (np.asarray(cv2.blur(parts, (side, side)), np.float32) for side in (3, 9))
    areas = parts.reshape(-1, part_count).sum(axis=0)
    confident_areas = np.square(near).reshape(-1, part_count).sum(axis=0)
    face, body = np.square(parts[..., 0]), parts[..., 1]
    face_area, body_area = face.sum() + 0.5, areas[1] + 1
    below = (_BAND_WEIGHTS[:, :rows, :rows].swapaxes(1, 2) @ face).reshape(len(BANDS), -1)
    measures = []
    for surround in (near, far):
        flat = surround.reshape(-1, part_count)
        measures += [(below @ flat[:, 1::2]).ravel() / face_area, body.ravel() @ flat / body_area]
        measures += [face.ravel() @ flat / face_area, flat[:, :2].max(axis=0)]
    fractions = np.concatenate([areas, confident_areas]) / (rows * columns)
    return np.concatenate([np.log(fractions + 0.001), np.sqrt(np.concatenate(measures).clip(0))])


MEMBER = Member(observe_image, "mlp", reads_parts=True)
