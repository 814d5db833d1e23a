"""`figleaf train skin`, on abstract images in which the "skin" is green."""

import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import Model
from figleaf.detectors.skin.model import SkinModel
from tests.scanning.commands import run_cli


def create_example(seed):
    rng = np.random.default_rng(seed)
    pixels = cv2.resize(rng.integers(0, (256, 90, 256), (6, 6, 3), np.uint8), (64, 48))
    mask = np.zeros((48, 64), np.uint8)
    cv2.circle(mask, rng.integers(12, 40, 2).tolist(), 10, 255, -1)
    pixels[mask > 0] = (120, 170, 110)
    return pixels, mask


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(12):
        for kind, array in zip(("images", "masks"), create_example(number), strict=True):
            (tmp_path / "set" / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(tmp_path / "set" / kind / f"{number}.png")
    return tmp_path / "set"


def test_trained_model_fits_the_masks_and_can_be_installed(dataset, tmp_path):
    (dataset / "images" / "3.png").write_bytes(b"")
    result = run_cli("train", "skin", dataset, "-j", "1")
    assert "3.png" in result.stderr and "figleaf models add my-skin" in result.stdout
    pixels, mask = create_example(99)
    predicted = SkinModel.load(tmp_path / "my-skin").compute_map(pixels) > 127
    assert (predicted == (mask > 0)).mean() > 0.98
    assert "held-out images" in (tmp_path / "my-skin" / "CARD.md").read_text()
    assert run_cli("models", "add", "my-skin").exit_code == 0


def test_model_depends_on_seed_but_not_on_process_count(dataset, tmp_path):
    for name, *options in ("a", "-j", 1), ("b", "-j", 2), ("c", "-j", 1, "--seed", 1):
        run_cli("train", "skin", dataset, "-o", name, *options)
    a, b, c = (Model.read(tmp_path / name).version for name in "abc")
    assert a == b != c


def test_invalid_name_is_rejected_before_reading_images(dataset):
    clear_masks(dataset)
    with pytest.raises(FigleafError, match="cannot be called 'a b'"):
        run_cli("train", "skin", dataset, "--name", "a b")


def clear_masks(dataset):
    for path in (dataset / "masks").iterdir():
        Image.new("L", (64, 48)).save(path)


def copy_first_example(dataset):
    for path in dataset.glob("*/[3-9].png"):
        shutil.copy(path.with_stem("0"), path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda dataset: Image.new("L", (9, 9)).save(dataset / "masks/2.png"), r"2\.png is 9×9"),
        (lambda dataset: (dataset / "masks/2.png").unlink(), r"2\.png has no mask"),
        (lambda dataset: shutil.rmtree(dataset / "masks"), "has no masks/ directory"),
        (clear_masks, "no mask marks any skin"),
        (copy_first_example, "too few examples: 5 distinct"),
    ],
)
def test_invalid_dataset_raises_and_preserves_the_existing_model(
    dataset, tmp_path, corrupt, message
):
    (tmp_path / "my-skin").mkdir()
    (tmp_path / "my-skin" / "CARD.md").write_text("existing")
    corrupt(dataset)
    with pytest.raises(FigleafError, match=message):
        run_cli("train", "skin", dataset, "-j", "1")
    assert [path.read_text() for path in (tmp_path / "my-skin").iterdir()] == ["existing"]
