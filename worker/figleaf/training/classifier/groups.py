"""Assigns photos to folds, keeping each kind of sport and each fight in one."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.csgraph import connected_components

from figleaf.detectors.skin.colour import is_greyscale
from figleaf.media.pixels import Floats, Rgb
from figleaf.media.stream import decode_first_view
from figleaf.training import duplicates
from figleaf.training.datasets import Photo, list_photos

PHOTO_SETS = ("boxing", "sport", "everyday", "nature", "portraits", "food")
ARENA_COUNT = 20  # far fewer than there are fights, so that a fight is rarely split


def load_photos(data: Path, *, testing: bool = False) -> tuple[list[Photo], Counter[str]]:
    """Return the training (or `testing`) photos in colour, and each set's greyscale count."""
    paths = [path for kind in PHOTO_SETS for path in list_photos(data, kind, testing=testing)]
    decoded = ((path, decode_first_view(path.read_bytes())) for path in paths)
    images = {path: pixels for path, pixels in decoded if not is_greyscale(pixels)}
    kinds = [path.parent.name for path in images]
    fingerprints = np.array([duplicates.compute_fingerprint(x) for x in images.values()])
    palettes = np.array([compute_palette(x) for x in images.values()])
    groups = group_photos(list(images), palettes, duplicates.group_duplicates(fingerprints))
    folds = duplicates.assign_folds(groups, kinds, seed=0).tolist()
    greyscale_counts = Counter(path.parent.name for path in paths if path not in images)
    return list(map(Photo, kinds, images.values(), folds, strict=True)), greyscale_counts


def compute_palette(pixels: Rgb) -> Floats:
    """Return the square root of the histogram of hue and saturation of the lit part of `pixels`."""
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV)
    is_lit = (hsv[..., 2] > 50).view(np.uint8)
    counts = cv2.calcHist([hsv], [0, 1], is_lit, [30, 4], [0, 180, 40, 256]).ravel() + 1
    return np.asarray(np.sqrt(counts / counts.sum()), np.float32)


def group_photos(
    paths: Sequence[Path], palettes: Floats, duplicate_groups: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return a group index for each of `paths`, which merges `duplicate_groups` further.

    A sport photo's name starts with its kind. Boxing photos do not name their fight, so they are
    clustered by `palettes`, which follow the arena's light and the boxers' kit.
    """
    sets = np.array([path.parent.name for path in paths])
    keys = np.array([str(path) for path in paths])
    keys[sets == "sport"] = [x.stem.rpartition("-")[0] for x in paths if x.parent.name == "sport"]
    tree = linkage(palettes[sets == "boxing"], "ward")
    keys[sets == "boxing"] = fcluster(tree, ARENA_COUNT, "maxclust")
    # A false duplicate from another set or sport would merge two large groups.
    is_duplicate = (duplicate_groups == duplicate_groups[:, None]) & (sets == sets[:, None])
    is_duplicate[sets == "sport"] = False
    return np.asarray(connected_components(is_duplicate | (keys == keys[:, None]))[1], np.intp)
