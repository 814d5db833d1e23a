import cv2
import numpy as np
import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.core.views import WHOLE
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from tests.scanning.commands import run_cli, save_image


@pytest.fixture(autouse=True)
def input_images(tmp_path, monkeypatch):
    for name in ["a/x.jpg", "a/sub/x.jpg", "b/x.jpg", "b/y.jpg"]:
        save_image(tmp_path / name, ((20, 60, 200), (224, 172, 140)))
    monkeypatch.chdir(tmp_path)


def list_maps(directory):
    return sorted(path.relative_to(directory).as_posix() for path in directory.rglob("*.png"))


@pytest.mark.parametrize(
    ("paths", "maps"),
    [
        (["a"], ["sub/x.jpg.png", "x.jpg.png"]),
        (["a/x.jpg", "b/../b/y.jpg"], ["x.jpg.png", "y.jpg.png"]),
        (["a/x.jpg", "a/../b/x.jpg"], ["a/x.jpg.png", "b/x.jpg.png"]),
        (["a/sub", "b"], ["a/sub/x.jpg.png", "b/x.jpg.png", "b/y.jpg.png"]),
    ],
)
def test_each_image_gets_a_distinct_map_inside_the_directory(tmp_path, paths, maps):
    run_cli("scan", *paths, "--maps", "out")
    assert list_maps(tmp_path) == [f"out/{name}" for name in maps]


def test_map_is_an_8_bit_greyscale_png_of_the_whole_image(tmp_path):
    run_cli("scan", "a/x.jpg", "--maps", "out")
    moderation = ModerationPipeline(ModelSet.load_bundled()).moderate(
        (tmp_path / "a/x.jpg").read_bytes()
    )
    with Image.open("out/x.jpg.png") as image:
        assert image.mode == "L"
        expected = cv2.resize(moderation.get_skin_features(WHOLE).skin_map, (256, 192))
        assert np.array_equal(image, expected)


def test_maps_inside_the_scanned_directory_are_not_scanned(tmp_path):
    for _ in range(2):
        result = run_cli("scan", "b", "--maps", "b/maps")
    assert list_maps(tmp_path) == ["b/maps/x.jpg.png", "b/maps/y.jpg.png"]
    assert "Not scanning" in result.stderr


@pytest.mark.parametrize("arguments", [["a", "--maps", "a"], ["a", "b", "--maps", "."]])
def test_maps_directory_that_holds_the_images_is_rejected(arguments):
    with pytest.raises(FigleafError, match="among the images"):
        run_cli("scan", *arguments)


def test_map_never_replaces_an_input_image(tmp_path):
    original = save_image(tmp_path / "a/x.jpg.png").read_bytes()
    assert run_cli("scan", "a/x.jpg", "a/x.jpg.png", "--maps", "a").exit_code == 2
    assert (tmp_path / "a/x.jpg.png").read_bytes() == original


def test_map_never_follows_a_link_out_of_the_directory(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/sub").symlink_to("../b")
    result = run_cli("scan", "a", "--maps", "out")
    assert list_maps(tmp_path / "b") == []
    assert (result.exit_code, len(result.stdout.splitlines())) == (2, 3)
    assert "no skin map for a/sub/x.jpg" in result.stderr


def test_file_as_maps_directory_is_rejected():
    with pytest.raises(FigleafError, match=r"takes a directory; b/y\.jpg is a file"):
        run_cli("scan", "a", "--maps", "b/y.jpg")
