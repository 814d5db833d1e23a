"""The fit ellipses and the nine features of Zheng, Daoudi and Jedynak (2004), section 3.1."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from figleaf.core.findings import Ellipse
from figleaf.detectors.skin.regions import Moments, Regions, find_regions
from figleaf.detectors.skin.segmenter import Segmentation
from figleaf.media.kernels import kernel
from figleaf.media.pixels import Rgb, SkinMap

FEATURE_NAMES = (
    "skin_mean",
    "global_ellipse_skin",
    "regions",
    "local_ellipse_offset",
    "local_ellipse_angle",
    "local_ellipse_roundness",
    "local_ellipse_area",
    "local_ellipse_skin",
    "outside_local_ellipse_skin",
)


def compute_nine_features(
    skin_map: SkinMap, region_count: int, ellipses: dict[str, Ellipse]
) -> dict[str, float]:
    """Return the features of `skin_map` by name: finite, and invariant to scale and mirroring.

    - The four `skin` features are mean probabilities, from 0 to 1; a mean over no pixels is 0.
    - `offset` ranges from 0 at the image's centre to 1 in a corner.
    - `angle` is between the major axis and the horizontal, from 0 to π/2 radians.
    - `roundness` is the minor axis over the major: 0 for a line, 1 for a disc or a point.
    - `area` is the ellipse's area over the image's: about 1.05 for a full frame.

    If `region_count` is 0, all features are 0 except the two means over the whole image.
    """
    height, width = skin_map.shape
    total = cv2.sumElems(skin_map)[0] / 255
    mean = total / skin_map.size
    if not region_count:
        means = {"skin_mean": mean, "outside_local_ellipse_skin": mean}
        return dict.fromkeys(FEATURE_NAMES, 0.0) | means
    local = ellipses["local"]
    global_skin, global_count = sum_skin_inside(skin_map, ellipses["global"])
    local_skin, local_count = sum_skin_inside(skin_map, local)
    offset = math.hypot((local.x + 0.5) / width - 0.5, (local.y + 0.5) / height - 0.5)
    values = (
        mean,
        global_skin / max(global_count, 1),
        float(region_count),
        offset * math.sqrt(2),
        abs(local.angle),
        local.semi_minor / local.semi_major if local.semi_major else 1.0,
        math.pi * local.semi_major * local.semi_minor / skin_map.size,
        local_skin / max(local_count, 1),
        (total - local_skin) / max(skin_map.size - local_count, 1),
    )
    return dict(zip(FEATURE_NAMES, values, strict=True))


@dataclass(frozen=True)
class SkinFeatures:
    """The input of a classifier: an image, its skin map, and the geometry of its skin regions."""

    pixels: Rgb | None  # None for a silhouette, which has only a skin map
    skin_map: SkinMap
    regions: Regions
    ellipses: dict[str, Ellipse]  # "global" and "local"; empty if there are no regions
    features: dict[str, float]
    segmentation: Segmentation | None = None  # only from a skin model with a segmenter

    @classmethod
    def from_map(
        cls, pixels: Rgb | None, skin_map: SkinMap, segmentation: Segmentation | None = None
    ) -> Self:
        """Find the regions of `skin_map`, fit their ellipses and compute the nine features."""
        regions = find_regions(skin_map)
        ellipses = {}
        if regions:
            ellipses = {"global": fit_global_ellipse(regions), "local": fit_local_ellipse(regions)}
        features = compute_nine_features(skin_map, len(regions), ellipses)
        return cls(pixels, skin_map, regions, ellipses, features, segmentation)

    @cached_property
    def mask(self) -> NDArray[np.bool_]:
        """The boolean mask of the regions, shape (height, width)."""
        return self.regions.to_label_image() > 0

    @property
    def colours(self) -> Rgb:
        """The RGB pixels, shape (height, width, 3). Raises ValueError for a silhouette."""
        if self.pixels is None:
            raise ValueError("a silhouette has no colours")
        return self.pixels

    def get_segmentation(self) -> Segmentation:
        """Return `segmentation`. Raises ValueError if the skin model has no segmenter."""
        if self.segmentation is None:
            raise ValueError("the skin model has no segmenter")
        return self.segmentation

    @cached_property
    def grey(self) -> NDArray[np.uint8]:
        """The grey levels from 0 to 255, shape (height, width)."""
        return np.asarray(cv2.cvtColor(self.colours, cv2.COLOR_RGB2GRAY), np.uint8)


def fit_global_ellipse(regions: Regions) -> Ellipse:
    """Return the paper's global fit ellipse: that of all `regions`, which must not be empty."""
    return fit_ellipse(regions.moments.sum(axis=0))


def fit_local_ellipse(regions: Regions) -> Ellipse:
    """Return the paper's local fit ellipse: that of the largest of `regions`."""
    return fit_ellipse(regions.moments[0])


def fit_ellipse(moments: Moments) -> Ellipse:
    """Return the ellipse with the centroid and second moments of `moments`, shape (6,).

    The area must be positive. Lengths are in pixels, and the angle is from −π/2 to π/2 radians. As
    in scikit-image, a single pixel gives a point and a line gives a minor axis of zero.
    """
    area, sum_x, sum_y, sum_xx, sum_xy, sum_yy = moments.tolist()
    xx = (area * sum_xx - sum_x * sum_x) / area**2
    xy = (area * sum_xy - sum_x * sum_y) / area**2
    yy = (area * sum_yy - sum_y * sum_y) / area**2
    mean, spread = (xx + yy) / 2, math.hypot((xx - yy) / 2, xy)
    return Ellipse(
        x=sum_x / area,
        y=sum_y / area,
        semi_major=2 * math.sqrt(mean + spread),
        semi_minor=2 * math.sqrt(max(mean - spread, 0)),
        angle=math.atan2(2 * xy, xx - yy) / 2,
    )


def sum_skin_inside(skin_map: SkinMap, ellipse: Ellipse) -> tuple[float, int]:
    """Return the sum of the probabilities of `skin_map` inside `ellipse`, and the pixel count."""
    # A semi-axis is at least half a pixel, so that a point or a line contains its own pixels.
    major, minor = max(ellipse.semi_major, 0.5), max(ellipse.semi_minor, 0.5)
    total, count = _sum_levels_inside(skin_map, ellipse.x, ellipse.y, major, minor, ellipse.angle)
    return total / 255, count


@kernel
def _sum_levels_inside(
    skin_map: SkinMap, x: float, y: float, major: float, minor: float, angle: float
) -> tuple[int, int]:
    """Solve a·dx² + 2b·dx·dy + c·dy² = 1 for each row, and sum the levels between the roots."""
    cos, sin = math.cos(angle), math.sin(angle)
    a = (cos / major) ** 2 + (sin / minor) ** 2
    b = cos * sin * (1 / major**2 - 1 / minor**2)
    c = (sin / major) ** 2 + (cos / minor) ** 2
    height, width = skin_map.shape
    level_sum, pixel_count = np.int64(0), 0
    for row in range(height):
        dy = row - y
        discriminant = (b * dy) ** 2 - a * (c * dy * dy - 1)
        if discriminant >= 0:
            centre, half_width = x - b * dy / a, math.sqrt(discriminant) / a
            start = max(math.ceil(centre - half_width), 0)
            stop = max(min(math.floor(centre + half_width) + 1, width), start)
            span = skin_map[row][start:stop]
            for index in range(len(span)):
                level_sum += np.int64(span[index])
            pixel_count += len(span)
    return int(level_sum), pixel_count
