from dataclasses import replace

import numpy as np
import pytest

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import BUNDLED
from figleaf.detectors.skin.model import SkinModel
from tests.detectors.skin.test_tfom import create_image


@pytest.fixture(scope="module")
def model():
    return SkinModel.load(BUNDLED / "skin")


@pytest.mark.parametrize("shape", [(1, 1), (1, 256), (256, 1), (9, 15)])
def test_a_map_has_a_grey_level_for_each_pixel(model, shape):
    skin_map = model.compute_map(create_image(shape))
    assert skin_map.shape == shape and skin_map.dtype == np.uint8


def test_map_is_independent_of_memory_layout(model):
    transposed = create_image((20, 30)).transpose(1, 0, 2)
    assert np.array_equal(model.compute_map(transposed), model.compute_map(transposed.copy()))


def test_pixels_are_independent_at_depth_0(model):
    pixels, per_pixel = create_image((20, 30)), replace(model, depth=0)
    order = np.random.default_rng(0).permutation(30)
    assert np.array_equal(
        per_pixel.compute_map(pixels[:, order]), per_pixel.compute_map(pixels)[:, order]
    )


@pytest.mark.parametrize("pixels", [np.zeros((4, 4), "u1"), np.zeros((0, 4, 3), "u1"), np.eye(3)])
def test_invalid_pixel_array_is_rejected(model, pixels):
    with pytest.raises(ValueError, match="8-bit RGB"):
        model.compute_map(pixels)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"colours": np.ones(8)}, "colour table has the shape"),
        ({"colours": np.full(32**3, np.nan)}, "colour table has values outside"),
        ({"pairs": np.full((32**3, 3), 2)}, "row for no edge"),
        ({"depth": 6}, "its depth is 6"),
        ({"network.0": np.ones((5, 24))}, "cannot be loaded"),
        ({"network.operations": np.array([9])}, "cannot be loaded"),
        ({"network.operations": np.array([1])}, "does not have 1 layers"),
        ({"coarse.0": np.ones((5, 32))}, "cannot be loaded"),
        ({"pairs": None}, "lacks the array 'pairs'"),
    ],
)
def test_invalid_weights_are_rejected(model, tmp_path, change, message):
    arrays = {
        key: array for key, array in (model.to_arrays() | change).items() if array is not None
    }
    np.savez(tmp_path / "weights.npz", **arrays)
    with pytest.raises(FigleafError, match=message):
        SkinModel.load(tmp_path)
