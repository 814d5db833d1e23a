import numpy as np
import pytest
from matplotlib.axes import Axes
from PIL import Image, ImageColor

from figleaf.core.errors import FigleafError
from figleaf.scanning.explanation import ELLIPSE_STYLES, OUTCOME_COLOURS
from tests.scanning.commands import run_cli, save_image
from tests.shapes import BLUE, GREY


def contains_colour(path, colour):
    colour = ImageColor.getrgb(colour) if isinstance(colour, str) else colour
    with Image.open(path) as image:
        return (np.asarray(image.convert("RGB")) == colour).all(axis=2).sum() > 400


def test_a_photo_with_skin_gets_both_ellipses(data, tmp_path):
    image_path = data / "photos/boxing/00000004.jpg"
    assert run_cli("explain", image_path, "-o", tmp_path / "out.png").exit_code == 0
    assert all(
        contains_colour(tmp_path / "out.png", colour) for colour, _ in ELLIPSE_STYLES.values()
    )


@pytest.mark.parametrize(("option", "is_shown"), [("--photo", True), ("--no-photo", False)])
def test_no_photo_omits_the_image(tmp_path, option, is_shown):
    run_cli(
        "explain", save_image(tmp_path / "$\\oops$ 写真.png"), "-o", tmp_path / "out.png", option
    )
    assert contains_colour(tmp_path / "out.png", BLUE[1]) == is_shown
    assert contains_colour(tmp_path / "out.png", OUTCOME_COLOURS["allow"])


@pytest.mark.parametrize(
    ("colours", "size", "outcome"), [(GREY, (320, 240), "review"), (BLUE, (1, 1), "allow")]
)
def test_greyscale_and_one_pixel_images_are_drawn(tmp_path, colours, size, outcome):
    run_cli(
        "explain", save_image(tmp_path / "a.png", colours, size), "-o", tmp_path / "new/out.png"
    )
    assert contains_colour(tmp_path / "new/out.png", OUTCOME_COLOURS[outcome])


def test_a_small_threshold_keeps_its_digits(tmp_path, monkeypatch):
    (tmp_path / "default.toml").write_text("scores.bare_skin.review = 0.004")
    run_cli("policies", "apply", tmp_path / "default.toml")
    texts = []
    monkeypatch.setattr(Axes, "text", lambda _, x, y, text, style: texts.append(text))
    run_cli("explain", save_image(tmp_path / "a.png"), "-o", tmp_path / "out.png")
    assert "review from 0.004" in texts


def test_invalid_input_and_overwriting_the_input_are_rejected(tmp_path):
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(FigleafError, match="is empty"):
        run_cli("explain", tmp_path / "empty.jpg", "-o", tmp_path / "out.png")
    assert not (tmp_path / "out.png").exists()
    with pytest.raises(FigleafError, match="would replace the"):
        run_cli("explain", save_image(tmp_path / "a.png"), "-o", tmp_path / "a.png")
