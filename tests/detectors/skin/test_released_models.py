"""A classifier of an earlier release scores as it did, on the skin model that it was fitted on."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.core.findings import BARE_SKIN
from figleaf.core.views import WHOLE
from figleaf.detectors.models import BUNDLED, Model, ModelSet
from figleaf.detectors.skin import colour
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.registry.cache import build_entry
from figleaf.registry.packing import pack_trained_model

DIRECTORY = Path(__file__).with_name("released_classifier")  # written by commit 595e08b


def draw_shaded_disc(radius):
    """Return a skin-coloured, unevenly lit disc of `radius` pixels on a blue-grey pattern."""
    y, x = np.indices((192, 256))
    shade = 0.75 + 0.2 * np.sin(x / 11) * np.cos(y / 17)
    is_inside = np.hypot(x - 128, y - 96) < radius
    colours = np.where(is_inside[..., None], (225, 165, 135), (110, 125, 140))
    return (colours * shade[..., None]).astype(np.uint8)


def compute_score(models, radius):
    content = encode_image(Image.fromarray(draw_shaded_disc(radius)), "PNG")
    findings = ModerationPipeline(models).moderate(content).verdict.findings
    return findings.get_view_scores(BARE_SKIN)[WHOLE]


@pytest.mark.parametrize(("radius", "expected"), [(15, 0.00841), (30, 0.44019), (80, 0.60355)])
def test_released_classifier_gives_the_scores_of_its_release(radius, expected):
    models = replace(ModelSet.load_bundled(), classifiers=(Model.read(DIRECTORY),))
    assert compute_score(models, radius) == pytest.approx(expected, abs=2e-4)


def test_released_classifier_installs_without_a_warning():
    entry = build_entry(pack_trained_model(DIRECTORY))
    warnings = catalog.list_warnings(catalog.add_member([], entry))
    assert not any("fitted on" in warning for warning in warnings)


def test_bundled_classifier_is_unaffected_by_another_active_skin_model():
    bundled = ModelSet.load_bundled()
    models = replace(bundled, skin=Model.read(BUNDLED / "skin_v1"))
    assert compute_score(models, 80) == compute_score(bundled, 80)


def test_unnatural_hues_remove_only_the_bundled_score(monkeypatch):
    monkeypatch.setattr(colour, "find_abstention", lambda *_: colour.UNNATURAL)
    bundled = ModelSet.load_bundled()
    assert compute_score(replace(bundled, classifiers=(Model.read(DIRECTORY),)), 80) > 0.5
    content = encode_image(Image.fromarray(draw_shaded_disc(80)), "PNG")
    decision = ModerationPipeline(bundled).moderate(content).verdict.decision
    assert [reason.code for reason in decision.reasons] == ["no_colour"]
