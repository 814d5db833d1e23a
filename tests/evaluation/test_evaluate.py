import json
import shutil
from urllib.request import urlopen

import pytest
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.core.policy import Policy
from figleaf.detectors.models import BUNDLED, ModelSet
from figleaf.evaluation.images import evaluate_images
from figleaf.evaluation.measurement import Targets
from figleaf.scanning.scanner import FileScanner
from figleaf.training.labels import read_labels
from tests.registry import networks
from tests.scanning.commands import run_cli, save_image
from tests.shapes import GREY

MARKUP_NAME = "<img src=x onerror=alert(1)>[red]\x1b.png"


@pytest.fixture
def image_directory(tmp_path):
    """Blue shapes score low, so each one labelled `shapes` is a false negative."""
    root = tmp_path / "set"
    for index, name in enumerate(
        ["shapes/a.png", f"shapes/{MARKUP_NAME}", "safe/b/1.png", "safe/c/2.png"]
    ):
        save_image(root / name, size=(320, 240 + index))
    save_image(root / "safe/c/grey.png", GREY)
    (root / "safe/c/empty.jpg").touch()
    return root


def test_abstentions_and_errors_are_counted_separately(image_directory):
    result = json.loads(run_cli("evaluate", image_directory, "--json").stdout)
    counts = ["pictures", "allowed", "flagged", "abstained", "errors"]
    assert {row["folder"]: [row[key] for key in counts] for row in result["folders"]} == {
        "shapes": [2, 2, 0, 0, 0],
        "safe/b": [1, 1, 0, 0, 0],
        "safe/c": [3, 1, 0, 1, 1],
    }
    (measurement,) = result["measurements"]
    assert (measurement["negatives"], measurement["unscored_negatives"]) == (2, 1)
    assert measurement["members"]
    assert [error["name"] for error in result["errors"]] == ["safe/c/empty.jpg"]
    assert "fewer than 30" in result["notes"][0]


def test_unavailable_score_counts_as_abstained(image_directory):
    policy = Policy("needs-gore", scores={"gore": {"review": 0.5}})
    scanner = FileScanner(ModelSet.load_bundled(), DEFAULT_LIMITS, policy)
    result = evaluate_images(read_labels(image_directory), "set", scanner, Targets(), jobs=1)
    counts = [(row.allowed, row.flagged, row.abstained, row.errors) for row in result.labels]
    assert counts == [(0, 0, 2, 0), (0, 0, 3, 1)]


def test_summary_prints_file_names_as_literal_text(image_directory):
    summary = run_cli("evaluate", image_directory, "--model", BUNDLED / "bare_skin").stdout
    assert r"shapes/<img src=x onerror=alert(1)>[red]\x1b.png" in summary
    assert "safe/c/empty.jpg: The file is empty." in summary


def test_network_score_is_measured_on_the_category_of_the_same_name(tmp_path):
    networks.install_network()
    for name, colour in {
        "gore": networks.GORE,
        "sexual": networks.SEXUAL,
        "sfw": networks.SAFE,
    }.items():
        save_image(tmp_path / name / "shape.png", ((90, 90, 90), colour))
    result = json.loads(run_cli("evaluate", tmp_path, "--json").stdout)
    aucs = {
        (measurement["category"], measurement["score"]): measurement["whole"]["auc"]["value"]
        for measurement in result["measurements"]
        if measurement["score"] != "bare_skin"
    }
    assert aucs == {("gore", "gore"): 1, ("sexual", "sexual"): 1}


def test_duplicate_with_conflicting_labels_is_reported(image_directory):
    shutil.copy(image_directory / "shapes/a.png", image_directory / "safe/copy.png")
    assert "safe/copy.png and shapes/a.png" in run_cli("evaluate", image_directory).stdout


def test_class_without_scores_is_rejected_with_the_cause(tmp_path):
    save_image(tmp_path / "safe/a.png")
    save_image(tmp_path / "shapes/b.png", GREY)
    with pytest.raises(FigleafError, match=r"nothing can be measured.*greyscale"):
        run_cli("evaluate", tmp_path)


def test_report_is_self_contained_and_includes_maps_only_on_request(
    browser, image_directory, tmp_path
):
    plain, with_maps = tmp_path / "plain.html", tmp_path / "maps.html"
    run_cli("evaluate", image_directory, "--report", plain)
    run_cli("evaluate", image_directory, "--report", with_maps, "--maps")
    page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(plain.as_uri())
    assert page.locator("img").count() == 0
    assert "<img src=x" in page.locator(".misclassified").first.inner_text()
    assert page.locator("svg .curve.s0").first.evaluate("e => e.getBBox().width") == 400
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.goto(with_maps.as_uri())
    sources = page.locator("img").evaluate_all("images => images.map(image => image.src)")
    assert requests == [plain.as_uri(), with_maps.as_uri()]
    assert [Image.open(urlopen(source)).mode for source in sources] == ["L", "L"]


def test_directory_of_images_and_masks_evaluates_the_skin_model(data, tmp_path):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
        for path in sorted((data / "skin/ccp-test" / name).iterdir())[:6]:
            shutil.copy(path, tmp_path / name)
    skin = json.loads(run_cli("evaluate", tmp_path, "--json").stdout)["skin"]
    assert skin["model"]["auc"] > 0.9
    summary = run_cli("evaluate", tmp_path, "--report", tmp_path / "skin.html").stdout
    for text in (summary, (tmp_path / "skin.html").read_text()):
        assert f"{skin['model']['found']:.1%}" in text
        assert f"{skin['fleck_forsyth']['found']:.1%}" in text
        assert skin["tones"][0]["name"] in text


@pytest.fixture
def mask_directory(tmp_path):
    save_image(tmp_path / "images/a.png", size=(320, 240))
    (tmp_path / "masks").mkdir()
    mask = Image.new("L", (320, 240))
    mask.paste(255, (0, 0, 160, 240))
    mask.save(tmp_path / "masks/a.png")
    return tmp_path


@pytest.mark.parametrize("model", ["bare_skin", BUNDLED / "bare_skin"])
def test_masks_with_a_classifier_are_rejected(mask_directory, model):
    with pytest.raises(FigleafError, match="masks evaluate only a skin model"):
        run_cli("evaluate", mask_directory, "--model", model)


@pytest.mark.parametrize("model", ["Skin", "bundled", BUNDLED / "skin"])
def test_masks_with_a_skin_model_are_accepted(mask_directory, model):
    result = json.loads(run_cli("evaluate", mask_directory, "--model", model, "--json").stdout)
    assert result["models"] == [ModelSet.load_bundled().skin.id]
