import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from figleaf.training.skin.dataset import TONES, LabelledImage, classify_tone
from figleaf.training.skin.evaluation import Roc, apply_fleck_forsyth


def test_recall_uses_the_lowest_level_within_the_false_positive_rate():
    rng = np.random.default_rng(0)
    non_skin, skin = rng.binomial(255, 0.45, 2000), rng.binomial(255, 0.5, 500)
    roc = Roc.from_counts(
        np.array([np.bincount(levels, minlength=256) for levels in (non_skin, skin)])
    )
    assert (non_skin >= roc.level).mean() <= 0.05 < (non_skin >= roc.level - 1).mean()
    assert roc.found == (skin >= roc.level).mean()
    assert roc.auc == pytest.approx(roc_auc_score([0] * 2000 + [1] * 500, [*non_skin, *skin]))


@pytest.mark.parametrize(
    ("colour", "name"),
    [((60, 40, 30), "dark"), ((170, 125, 90), "tan"), ((245, 220, 205), "very light")],
)
def test_tone_depends_only_on_skin_pixels(colour, name):
    pixels = np.array([[colour, (0, 0, 255), (0, 0, 255)]], np.uint8)
    assert TONES[classify_tone(LabelledImage(pixels, np.array([[True, False, False]])))] == name


def test_fleck_forsyth_accepts_smooth_tan_and_rejects_blue():
    pixels = np.full((60, 60, 3), (0, 80, 200), np.uint8)
    pixels[:30] = (210, 150, 110)
    mask = apply_fleck_forsyth(pixels)
    assert mask[:25].all() and not mask[35:].any()
