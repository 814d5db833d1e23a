import cv2
import numpy as np
import pytest

from figleaf.media.pixels import reduce_image
from tests.media.images import create_texture


@pytest.mark.parametrize("size", [(300, 200), (400, 300), (500, 375), (640, 427), (900, 1500)])
def test_reduction_approximates_an_area_average(size):
    pixels = np.asarray(create_texture(size=size))
    small = reduce_image(pixels)
    assert 250 <= max(small.shape) <= 256
    exact = cv2.resize(pixels, small.shape[1::-1], interpolation=cv2.INTER_AREA)
    assert cv2.absdiff(small, exact).mean() < 3


@pytest.mark.parametrize(("shape", "reduced"), [((30, 20), (30, 20)), ((1, 4096), (1, 256))])
def test_no_side_grows_or_becomes_zero(shape, reduced):
    assert reduce_image(np.zeros((*shape, 3), np.uint8)).shape[:2] == reduced
