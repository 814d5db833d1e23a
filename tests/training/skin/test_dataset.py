import numpy as np
import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.training.skin import dataset

SKIN = np.zeros((48, 64), bool)
SKIN[16:32, 8:40] = True


def load_mask(directory, mask, name="a.png"):
    for kind, image, file in ("Images", Image.new("RGB", (64, 48)), "a.jpg"), ("MASKS", mask, name):
        (directory / kind).mkdir()
        image.save(directory / kind / file)
    (example,) = dataset.find_examples(directory)
    return dataset.load_example(example).whole.skin


def create_mask(skin, background, dtype=np.uint8):
    return Image.fromarray(np.array([background, skin], dtype)[SKIN.astype(int)])


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (Image.fromarray(SKIN), "a.bmp"),
        (create_mask(1, 0), "a_mask.png"),
        (create_mask(255, 0), "A.JPG"),
        (create_mask(65535, 0, np.uint16), "a.jpg.png"),
        (create_mask((255, 0, 0), (0, 0, 0)).quantize(), "a.gif"),
        (create_mask((0, 0, 0, 255), (255, 255, 255, 0)), "a.png"),
    ],
)
def test_mask_is_independent_of_file_format(tmp_path, mask, name):
    assert np.array_equal(load_mask(tmp_path, mask, name), SKIN)


def test_mask_with_a_third_class_is_rejected(tmp_path):
    mask = create_mask(255, 0)
    mask.paste(128, (0, 0, 64, 10))
    with pytest.raises(FigleafError, match="more than two shades"):
        load_mask(tmp_path, mask)
