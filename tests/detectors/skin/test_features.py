import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label, regionprops

from figleaf.detectors.skin.features import (
    FEATURE_NAMES,
    SkinFeatures,
    fit_ellipse,
    sum_skin_inside,
)
from figleaf.detectors.skin.regions import SKIN_THRESHOLD

seeds = st.integers(0, 10_000)


def create_blob_map(seed, shape=(90, 120)):
    noise = np.random.default_rng(seed).random((6, 8), np.float32)
    return (cv2.resize(noise**2, shape[::-1]) * 255).astype(np.uint8)


def draw_boxes(*boxes, shape=(100, 200)):
    skin_map = np.zeros(shape, np.uint8)
    for top, left, height, width in boxes:
        skin_map[top : top + height, left : left + width] = 255
    return skin_map


def assert_matches_regionprops(ellipse, pixels):
    (oracle,) = regionprops(pixels.astype(np.uint8))
    assert (ellipse.y, ellipse.x) == pytest.approx(oracle.centroid)
    assert 2 * ellipse.semi_major == pytest.approx(oracle.axis_major_length, abs=1e-6)
    assert 2 * ellipse.semi_minor == pytest.approx(oracle.axis_minor_length, abs=1e-6)
    if ellipse.semi_major > 1.001 * ellipse.semi_minor:
        # scikit-image measures the angle from the row axis, in the opposite direction.
        assert math.cos(ellipse.angle + oracle.orientation) == pytest.approx(0, abs=1e-6)


@given(seeds)
def test_both_ellipses_agree_with_scikit_image(seed):
    skin = SkinFeatures.from_map(None, create_blob_map(seed))
    assert_matches_regionprops(skin.ellipses["global"], skin.mask)
    assert_matches_regionprops(skin.ellipses["local"], skin.regions.to_label_image() == 1)


@pytest.mark.parametrize("pixels", [np.eye(1), np.ones((1, 9)), np.ones((9, 1)), np.eye(7)])
def test_a_point_and_a_line_agree_with_scikit_image(pixels):
    y, x = np.nonzero(pixels)
    assert_matches_regionprops(
        fit_ellipse(np.sum([x**0, x, y, x * x, x * y, y * y], axis=1)), pixels
    )


@given(seeds)
def test_regions_are_connected_components_sorted_by_area(seed):
    skin = SkinFeatures.from_map(None, create_blob_map(seed))
    areas = sorted((region.area for region in regionprops(label(skin.mask))), reverse=True)
    assert np.bincount(skin.regions.to_label_image().ravel())[1:].tolist() == areas
    assert skin.features["regions"] == len(areas)


@given(seeds)
def test_sum_skin_inside_matches_the_ellipse_equation(seed):
    skin_map = create_blob_map(seed)
    ellipse = SkinFeatures.from_map(None, skin_map).ellipses["local"]
    y, x = np.indices(skin_map.shape)
    rotated = (x - ellipse.x + 1j * (y - ellipse.y)) * np.exp(-1j * ellipse.angle)
    inside = np.hypot(rotated.real / ellipse.semi_major, rotated.imag / ellipse.semi_minor) <= 1
    assert sum_skin_inside(skin_map, ellipse) == pytest.approx(
        (skin_map[inside].sum() / 255, inside.sum())
    )


@given(seeds, st.integers(1, 30), st.integers(1, 30))
def test_mask_matches_opencv_opening_and_closing(seed, height, width):
    noise = np.random.default_rng(seed).integers(80, 256, (height, width), np.uint8)
    expected = (noise >= SKIN_THRESHOLD).view(np.uint8)
    for operation in (cv2.MORPH_OPEN, cv2.MORPH_CLOSE):
        expected = cv2.morphologyEx(expected, operation, np.ones((3, 3), np.uint8))
    assert np.array_equal(SkinFeatures.from_map(None, noise).mask, expected)


def test_small_regions_are_dropped_and_gaps_are_closed():
    skin = SkinFeatures.from_map(
        None, draw_boxes((10, 10, 40, 20), (10, 31, 40, 20), (80, 100, 1, 90), (5, 150, 4, 4))
    )
    assert np.array_equal(skin.mask, draw_boxes((10, 10, 40, 41)) > 0)


def test_the_nine_features_of_a_known_shape():
    features = SkinFeatures.from_map(None, draw_boxes((20, 140, 60, 20), (40, 20, 10, 10))).features
    assert tuple(features) == FEATURE_NAMES
    assert features["skin_mean"] == pytest.approx(1300 / 20_000)
    assert features["regions"] == 2
    assert features["local_ellipse_offset"] == pytest.approx(0.25 * math.sqrt(2))
    assert features["local_ellipse_angle"] == pytest.approx(math.pi / 2)
    assert features["local_ellipse_roundness"] == pytest.approx(1 / 3, abs=0.01)
    assert features["local_ellipse_area"] == pytest.approx(math.pi / 3 * 1200 / 20_000, abs=0.001)
    assert features["global_ellipse_skin"] < 0.5 < 0.85 < features["local_ellipse_skin"]
    assert 0.005 < features["outside_local_ellipse_skin"] < 0.015


@given(seeds)
def test_features_are_mirror_invariant(seed):
    skin_map = create_blob_map(seed)
    mirrored = SkinFeatures.from_map(None, skin_map[:, ::-1].copy()).features
    assert mirrored == pytest.approx(SkinFeatures.from_map(None, skin_map).features, abs=0.002)


def test_features_are_scale_invariant():
    small = draw_boxes((20, 140, 60, 20), (40, 20, 10, 10))
    large = small.repeat(2, axis=0).repeat(2, axis=1)
    assert SkinFeatures.from_map(None, large).features == pytest.approx(
        SkinFeatures.from_map(None, small).features, abs=0.01
    )


def test_without_a_region_there_are_no_ellipses_and_only_the_means_remain():
    skin = SkinFeatures.from_map(None, np.full((30, 40), 51, np.uint8))
    assert not skin.ellipses and not skin.mask.any()
    means = {name: value for name, value in skin.features.items() if value}
    assert means == pytest.approx({"skin_mean": 0.2, "outside_local_ellipse_skin": 0.2})


@pytest.mark.parametrize(
    ("shape", "roundness", "area"),
    [((1, 1), 1, 0), ((1, 50), 0, 0), ((50, 1), 0, 0), ((60, 60), 1, 1.05)],
)
def test_a_pixel_a_line_and_a_full_frame_give_the_documented_values(shape, roundness, area):
    features = SkinFeatures.from_map(None, np.full(shape, 255, np.uint8)).features
    assert all(map(math.isfinite, features.values()))
    assert features["skin_mean"] == features["local_ellipse_skin"] == features["regions"] == 1
    assert features["local_ellipse_roundness"] == roundness
    assert features["local_ellipse_area"] == pytest.approx(area, abs=0.01)
