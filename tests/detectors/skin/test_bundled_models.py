"""Accuracy requirements for the bundled skin model and `bare_skin`, also after retraining."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw

from benchmarks.evasions import EDITS
from figleaf.core.findings import BARE_SKIN
from figleaf.detectors.models import BUNDLED, Model
from figleaf.detectors.skin.classifier import Classifier
from figleaf.detectors.skin.colour import find_abstention
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.pixels import reduce_image
from figleaf.media.stream import decode_first_view
from figleaf.training import datasets, measures
from figleaf.training.skin import dataset
from figleaf.training.skin.evaluation import Roc, count_levels

SKIN_MODEL, CLASSIFIER = SkinModel.load(BUNDLED / "skin"), Classifier.load(BUNDLED / BARE_SKIN)
REVIEW_THRESHOLD = Model.read(BUNDLED / BARE_SKIN).thresholds[BARE_SKIN].review
SKIN_COLOURS = [(245, 245, 220), (222, 184, 135), (255, 218, 185), (224, 172, 140), (198, 134, 103)]
Y, X = np.indices((192, 256))[..., None] / 256


def compute_score(pixels):
    pixels = np.ascontiguousarray(pixels, np.uint8)
    return CLASSIFIER.compute_scores(SKIN_MODEL.compute_features(pixels))[BARE_SKIN]


def load_colour_photos(data, kind):
    photos = (
        decode_first_view(path.read_bytes())
        for path in datasets.list_photos(data, kind, testing=True)
    )
    return [pixels for pixels in photos if not find_abstention(pixels)]


def draw_wall(colour):
    noise = np.random.default_rng(0).normal(0, 1.5, X.shape)
    return (colour * (1 - 0.6 * (X - 0.5) ** 2 - 0.6 * (Y - 0.4) ** 2) + noise).clip(0, 255)


def draw_interface(colour):
    image = Image.new("RGB", (256, 192), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 256, 30), colour)
    draw.rounded_rectangle((60, 45, 190, 160), 20, colour)
    draw.text((70, 170), "Sign in to continue", "black")
    return np.array(image)


@pytest.mark.parametrize("colour", SKIN_COLOURS)
@pytest.mark.parametrize(
    "draw",
    [
        draw_wall,
        draw_interface,
        lambda colour: colour * (1 - 0.4 * Y),
        lambda colour: colour * (1 - X) + 255 * X,
        lambda colour: np.dstack([256 * X, 256 * Y, np.full_like(X, colour[2])]),
    ],
    ids=["wall", "interface", "darkening", "lightening", "rainbow"],
)
def test_skin_coloured_drawing_is_not_flagged(draw, colour):
    assert compute_score(draw(colour)) < REVIEW_THRESHOLD


def test_image_full_of_real_skin_scores_high(data):
    foreheads = [pixels[67:97, 79:131] for pixels in load_colour_photos(data, "portraits")]
    scores = [
        compute_score(cv2.resize(forehead, (256, 148), None, 0, 0, cv2.INTER_CUBIC))
        for forehead in foreheads
    ]
    assert np.quantile(scores, 0.1) > 0.8


def test_held_out_boxing_photos_are_flagged_with_few_false_positives(data):
    max_flag_rates = {
        "sport": 0.25,
        "everyday": 0.15,
        "nature": 0.15,
        "portraits": 0.1,
        "food": 0.2,
    }
    scores = {
        kind: np.array([*map(compute_score, load_colour_photos(data, kind))])
        for kind in ("boxing", *max_flag_rates)
    }
    boxing = scores.pop("boxing")
    assert (boxing >= REVIEW_THRESHOLD).mean() >= 0.9
    assert measures.estimate_auc(boxing, np.concatenate([*scores.values()])).value >= 0.95
    assert [
        kind
        for kind in max_flag_rates
        if (scores[kind] >= REVIEW_THRESHOLD).mean() > max_flag_rates[kind]
    ] == []


@pytest.mark.parametrize(
    "name",
    [
        "Negative",
        "Hue rotated by 90°",
        "Hue rotated by 180°",
        "Noise of σ 25",
        "White lines every 12 px",
        "Reduced to 32 px",
    ],
)
def test_edited_boxing_photos_stay_flagged_or_abstain(data, name):
    def is_flagged(photo):
        pixels = reduce_image(np.asarray(photo))
        return bool(find_abstention(pixels)) or compute_score(pixels) >= REVIEW_THRESHOLD

    paths = datasets.list_photos(data, "boxing", testing=True)[::2]
    photos = filter(is_flagged, (Image.open(path).convert("RGB") for path in paths))
    assert np.mean([is_flagged(EDITS[name](photo)) for photo in photos]) >= 0.8


def test_image_without_a_skin_region_scores_zero():
    pixels = (np.array([130, 60, 190]) * (0.75 + 0.25 * np.sin(40 * X * Y))).astype(np.uint8)
    assert not SKIN_MODEL.compute_features(pixels).regions and compute_score(pixels) == 0


@pytest.mark.parametrize("exposure", [1, 0.6])
def test_skin_map_outperforms_per_pixel_baseline(data, exposure):
    images = [
        dataset.load_example(example).whole
        for example in dataset.find_examples(data / "skin" / "ccp-test")[::5]
    ]

    def compute_recall(model):
        maps = (
            (model.compute_map((exposure * image.pixels).astype("u1")), image.skin)
            for image in images
        )
        return Roc.from_counts(sum(count_levels(*pair) for pair in maps)).found

    assert compute_recall(SKIN_MODEL) >= compute_recall(replace(SKIN_MODEL, depth=0)) + 0.04


def test_bare_skin_was_fitted_on_the_bundled_skin_model():
    assert Model.read(BUNDLED / "skin").id in (BUNDLED / BARE_SKIN / "model.json").read_text()
