"""The contract of every member. Each module in members/ is discovered and tested automatically."""

import subprocess
import sys
from functools import cache

import cv2
import numpy as np
import pytest

from figleaf.core.errors import FigleafError
from figleaf.detectors.skin.classifier import NEUTRAL_LOGIT, Combiner, Ensemble
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import list_member_names, load_member
from figleaf.detectors.skin.segmenter import Segmentation
from figleaf.training import measures
from figleaf.training.classifier import fitting, learners

pytestmark = pytest.mark.usefixtures("quick_fits")
for_each_member = pytest.mark.parametrize("name", list_member_names())


def build_features(pixels, skin_map):
    """Return features with a segmentation in which every part and descriptor follows the map."""
    rows, columns = (min(-(-side // 8), 16) for side in skin_map.shape)
    cells = cv2.resize(skin_map, (2 * columns, 2 * rows)).astype(np.float32)[..., None] / 255
    segmentation = Segmentation((8 * cells - 4).repeat(4, 2), cells[::2, ::2], skin_map)
    return SkinFeatures.from_map(pixels, skin_map, segmentation)


@cache
def create_features(seed, is_positive):
    """Return a large striped ellipse if `is_positive`, else a small dotted one of another hue."""
    rng = np.random.default_rng(seed)
    pixels, skin_map = np.full((96, 128, 3), (40, 90, 160), np.uint8), np.zeros((96, 128), np.uint8)
    axes = (rng.integers(40, 55, 2) if is_positive else rng.integers(8, 14, 2)).tolist()
    cv2.ellipse(skin_map, rng.integers(45, 65, 2).tolist(), axes, 0, 0, 360, 230, -1)
    y, x = np.indices(skin_map.shape)
    pixels[skin_map > 0] = (220, 160, 130) if is_positive else (200, 170, 60)
    pixels[(skin_map > 0) & (y % 24 < 8 if is_positive else (y % 6 < 2) & (x % 6 < 2))] //= 2
    return build_features(pixels, skin_map)


@cache
def fit_stripe_detector():
    stripes, dots = (
        load_member("parts").observe(create_features(0, is_positive))[:, 1:]
        for is_positive in (True, False)
    )
    labels = np.arange(len(stripes) + len(dots)) < len(stripes)
    return learners.fit_learner(
        "svm", np.vstack([stripes, dots]), labels, np.ones(len(labels)), seed=0
    )


@cache
def fit_member(name):
    config = fitting.TrainingConfig({name: load_member(name)}, parts=fit_stripe_detector(), jobs=1)
    labels = np.arange(32) < 16
    observations = [
        config.observe_members(create_features(seed, is_positive))
        for seed, is_positive in enumerate(labels.tolist())
    ]
    examples = fitting.Examples(observations, labels, np.ones(32), np.arange(32) % 4)
    return fitting.fit_members(examples, config, single_split=True)[0][name]


def compute_logit(name, features):
    fitted = fit_member(name)
    return fitted.compute_logit(fitted.member.observe(features))


@for_each_member
def test_member_separates_distinct_classes(name):
    positives, negatives = (
        [compute_logit(name, create_features(seed, is_positive)) for seed in range(50, 58)]
        for is_positive in (1, 0)
    )
    assert measures.estimate_auc(positives, negatives).value > 0.95


@for_each_member
@pytest.mark.parametrize("shape", [(1, 1), (1, 256), (256, 1), (7, 9), (256, 256)])
def test_logit_is_finite_for_empty_and_full_maps(name, shape):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    for level in (0, 255):
        for colours in (pixels, np.zeros_like(pixels)):
            assert np.isfinite(
                compute_logit(name, build_features(colours, np.full(shape, level, np.uint8)))
            )


@for_each_member
def test_observe_is_pure_and_deterministic(name):
    features = create_features(0, True)
    pixels, skin_map = features.pixels.copy(), features.skin_map.copy()
    first, second = (load_member(name).observe(features) for _ in range(2))
    assert first.dtype == np.float32 and np.array_equal(first, second)
    assert np.array_equal(features.pixels, pixels) and np.array_equal(features.skin_map, skin_map)


@for_each_member
def test_silhouette_is_observed_like_a_photo_or_skipped(name):
    photo, member = create_features(0, True), load_member(name)
    silhouette = SkinFeatures.from_map(None, photo.skin_map)
    if member.can_observe(silhouette):
        assert np.array_equal(member.observe(silhouette), member.observe(photo))
    else:
        assert fit_member(name).compute_logit(None) == NEUTRAL_LOGIT


@for_each_member
def test_logit_is_unchanged_by_serialization(name):
    member = load_member(name)
    stored = Ensemble({name: fit_member(name)}, Combiner(np.zeros((1, 41), np.float32)))
    restored = Ensemble.from_arrays(stored.to_arrays("score"), "score", {name: member})
    assert restored.compute_logits({name: member.observe(create_features(0, True))}) == [
        compute_logit(name, create_features(0, True))
    ]


def test_skin_texture_does_not_read_the_background():
    photo = create_features(0, True)
    background = cv2.dilate(photo.skin_map, np.ones((5, 5), np.uint8)) == 0
    inverted = np.where(background[..., None], np.uint8(255) - photo.pixels, photo.pixels)
    observe = load_member("skin_texture").observe
    assert np.array_equal(observe(SkinFeatures.from_map(inverted, photo.skin_map)), observe(photo))


@pytest.mark.parametrize("name", ["skin_shape", "skin_texture"])
def test_logit_is_mirror_invariant(name):
    photo = create_features(1, True)
    mirrored = SkinFeatures.from_map(photo.pixels[:, ::-1].copy(), photo.skin_map[:, ::-1].copy())
    assert compute_logit(name, mirrored) == pytest.approx(compute_logit(name, photo), abs=0.02)


def test_image_of_mostly_edges_does_not_corrupt_the_heap():
    program = """
import cv2, numpy as np
from figleaf.detectors.skin.features import SkinFeatures
from figleaf.detectors.skin.member import sample_edge_points

cv2.setNumThreads(1)  # as in a worker; only then does OpenCV use IPP for Canny
pixels = np.zeros((128, 108, 3), np.uint8)
pixels[::4] = pixels[:, ::4] = 255
features = SkinFeatures.from_map(pixels, np.full((128, 108), 255, np.uint8))
assert all((sample_edge_points(features)[0] > 0).mean() > 0.7 for _ in range(30))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_member_name_cannot_import_other_modules():
    with pytest.raises(FigleafError, match="choose from body_layout"):
        load_member("..model")
