"""`train classifier` and `train parts`, on abstract images."""

import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import BUNDLED, Model
from figleaf.training.classifier import categories
from tests.scanning.commands import run_cli

pytestmark = pytest.mark.usefixtures("quick_fits")
BACKGROUNDS = [(50, 110, 250), (220, 230, 40), (240, 240, 240)]
COLOURS = {"harmless": (40, 170, 90), "Tan ovals": (215, 155, 125), "purple": (150, 40, 190)}


def draw_image(colour, seed):
    """Return ellipses of `colour` on a random background, which prevents near duplicates."""
    rng = np.random.default_rng(seed)
    background = rng.uniform(0.2, 1, (6, 6, 1)) * rng.permutation(12 * BACKGROUNDS).reshape(6, 6, 3)
    pixels = cv2.resize(background.astype(np.uint8), (96, 72))
    for _ in range(3):
        centre, axes = rng.integers(10, 70, 2).tolist(), rng.integers(10, 22, 2).tolist()
        cv2.ellipse(pixels, centre, axes, 0, 0, 360, colour, -1)
    return Image.fromarray(pixels)


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(categories, "MAX_AUGMENTATIONS", 1)
    monkeypatch.chdir(tmp_path)
    for label_index, (label, colour) in enumerate(COLOURS.items()):
        (tmp_path / "images" / label).mkdir(parents=True)
        for index in range(12):
            draw_image(colour, [label_index, index]).save(
                tmp_path / "images" / label / f"{index}.png"
            )
    return tmp_path / "images"


def run_training(source, *options):
    """Run `train classifier` with one member, for tests that do not depend on the members."""
    return run_cli("train", "classifier", source, "--members", "palette", *options)


def read_manifest(directory):
    return json.loads((directory / "model.json").read_text())


def test_each_category_becomes_a_score_that_scan_reports(image_directory, tmp_path):
    trained = run_cli("train", "classifier", image_directory, "-o", "my model")
    assert "figleaf models add 'my model'" in trained.stdout
    assert read_manifest(tmp_path / "my model")["skin"] == Model.read(BUNDLED / "skin").id
    assert "## tan_ovals" in (tmp_path / "my model" / "CARD.md").read_text()
    run_cli("models", "add", "my model")
    for label, colour in COLOURS.items():
        draw_image(colour, 99).save("new.png")
        scores = json.loads(run_cli("scan", "new.png", "--json").stdout)["scores"]
        high_scores = {name for name in ("purple", "tan_ovals") if scores[name] > 0.5}
        assert high_scores == {label.lower().replace(" ", "_")} - {"harmless"}


def test_model_depends_on_seed_but_not_on_jobs_or_label_format(image_directory, tmp_path):
    rows = (
        f"{path.relative_to(tmp_path)};{path.parent.name.upper()}"
        for path in image_directory.glob("*/*")
    )
    (tmp_path / "labels.csv").write_text("\ufeffPath;Label\r\n" + "\r\n".join(rows) + "\r\n;\r\n")
    run_training(image_directory, "-o", "a", "-j", "1")
    run_training("labels.csv", "-o", "b", "-j", "2")
    run_training(image_directory, "-o", "c", "--seed", "1")
    a, b, c = (read_manifest(tmp_path / name)["version"] for name in "abc")
    assert a == b != c


def test_vote_combiner_supports_all_members(image_directory, tmp_path):
    shutil.rmtree(image_directory / "purple")
    stdout = run_cli(
        "train", "classifier", image_directory, "--members", "all", "--combiner", "vote"
    ).stdout
    assert read_manifest(tmp_path / "classifier")["combiner"] == "vote"
    assert "AUC of edge_dictionary" in stdout and "AUC of parts" in stdout
    assert run_cli("models", "add", "classifier").exit_code == 0


def test_unreadable_and_greyscale_images_are_listed_and_skipped(image_directory):
    (image_directory / "purple" / "broken.jpg").write_bytes(b"\xff\xd8\xff\xe0 no more")
    draw_image((0, 0, 0), 0).convert("L").save(image_directory / "harmless" / "grey.png")
    result = run_training(image_directory)
    assert "Skipped purple/broken.jpg: " in result.stderr
    assert "Skipped harmless/grey.png: " in result.stderr
    assert "12 of the category, 12 harmless" in result.stdout


def test_duplicates_do_not_count_as_examples_and_failure_keeps_the_existing_model(
    image_directory, tmp_path
):
    run_training(image_directory)
    original_files = {path.name: path.read_bytes() for path in (tmp_path / "classifier").iterdir()}
    for index in range(3, 12):
        draw_image(COLOURS["purple"], [2, 0]).save(
            image_directory / "purple" / f"{index}.png", "JPEG"
        )
    with pytest.raises(FigleafError, match="too few examples of purple: 3"):
        run_training(image_directory)
    assert original_files == {
        path.name: path.read_bytes() for path in (tmp_path / "classifier").iterdir()
    }


def test_set_without_readable_images_is_rejected(image_directory):
    for path in image_directory.glob("*/*"):
        path.write_bytes(b"")
    with pytest.raises(FigleafError, match="too few examples of harmless: 0"):
        run_training(image_directory)


@pytest.mark.parametrize("name", ["gore", "escalated"])
def test_category_with_reserved_name_is_renamed_with_a_warning(name, image_directory, tmp_path):
    (image_directory / "purple").rename(image_directory / name)
    assert f"this one is own_{name}" in run_training(image_directory).stderr
    assert set(read_manifest(tmp_path / "classifier")["thresholds"]) == {f"own_{name}", "tan_ovals"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--members", "palette,hue"], "no member 'hue'; choose from"),
        (["--name", "a/b"], "cannot be called 'a/b'"),
        (["--name", "Bundled"], "cannot be called 'Bundled'"),
        (["--parts", BUNDLED / "skin"], "it is a skin model"),
        (["-o", "images"], "no part of a trained model"),
    ],
)
def test_invalid_option_is_named_in_the_error(image_directory, options, message):
    with pytest.raises(FigleafError, match=message):
        run_training(image_directory, *options)


@pytest.mark.parametrize(
    ("score", "negative_count", "max_negative", "block"),
    [
        ("logo", 1000, 0.2, 0.9),
        ("logo", 900, 0.95, 0.951),
        ("logo", 500, 0.2, None),  # too few to show that it is safe
        ("logo", 900, 0.995, None),  # nothing of the category scores higher
        ("bare_skin", 1000, 0.2, None),
    ],
)
def test_block_threshold_requires_held_out_evidence(score, negative_count, max_negative, block):
    thresholds = categories.choose_thresholds(
        score, np.full(100, 0.99), np.linspace(0, max_negative, negative_count)
    )
    assert thresholds.block == block and 0 < thresholds.strict <= thresholds.review <= 0.5


def test_part_detector_learns_greyscale_crops_and_is_embedded_in_a_classifier(
    image_directory, tmp_path
):
    rng = np.random.default_rng(0)
    for label in ("rings", "harmless"):
        (tmp_path / "crops" / label).mkdir(parents=True)
        for index in range(24):
            grey = cv2.resize(rng.integers(0, 160, (7, 7), np.uint8), (40, 40))
            if label == "rings":
                cv2.circle(grey, (20, 20), int(rng.integers(11, 14)), 180, 3)
            cv2.imwrite(tmp_path / "crops" / label / f"{index}.png", grey)
    stdout = run_cli("train", "parts", "crops", "-o", "rings").stdout
    assert float(stdout.removeprefix("rings: AUC ").split()[0]) > 0.9
    run_training(image_directory, "--parts", "rings")
    assert read_manifest(tmp_path / "classifier")["members"] == ["palette", "parts"]
    with np.load("rings/weights.npz") as source, np.load("classifier/weights.npz") as embedded:
        assert np.array_equal(source["parts.0"], embedded["purple.parts.detector.0"])
