"""`figleaf train bundled` in one pass, on a few photos and with short fits."""

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN
from figleaf.detectors.skin.classifier import Classifier
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.stream import decode_first_view
from figleaf.training.classifier.bundled import train_bundled_models
from figleaf.training.classifier.groups import PHOTO_SETS
from figleaf.training.datasets import list_photos
from tests.training.checkpoints import require_dinov2

SHORT_FITS = {
    "skin.dinov2.PATCH_COUNT": 40,
    "skin.teacher.STEP_COUNT": 200,
    "skin.bundled.SHARED_STEP_COUNT": 200,
    "skin.bundled.FOLD_STEP_COUNT": 20,
    "colour.STEP_COUNT": 5,
    "classifier.encoder.STEP_COUNT": 50,
    "classifier.learners.MLP_SAMPLE_COUNT": 20_000,
}


def link_subset(data, subset):
    """Link 24 files of each set in `data`, spread over its names, into `subset`."""
    figure_directories = (f"skin/ccp-train/{name}" for name in ("images", "masks", "parts"))
    for directory in (*(f"photos/{kind}" for kind in PHOTO_SETS), *figure_directories):
        paths = sorted((data / directory).iterdir())
        (subset / directory).mkdir(parents=True)
        for path in paths[:: len(paths) // 24]:
            (subset / directory / path.name).symlink_to(path)


def test_rebuilt_models_work_together(data, tmp_path, monkeypatch):
    require_dinov2()
    for name, value in SHORT_FITS.items():
        monkeypatch.setattr(f"figleaf.training.{name}", value)
    link_subset(data, tmp_path / "data")
    skin, _, _, bare_skin = train_bundled_models(tmp_path / "data", tmp_path / "models", jobs=1)
    assert skin.id in (bare_skin.directory / "CARD.md").read_text()
    skin_model, classifier = SkinModel.load(skin.directory), Classifier.load(bare_skin.directory)

    def sum_scores(kind):
        paths = list_photos(data, kind, testing=True)[:30]
        features = (skin_model.compute_features(decode_first_view(x.read_bytes())) for x in paths)
        return sum(classifier.compute_scores(each)[BARE_SKIN] for each in features)

    assert sum_scores("boxing") > 1.5 * sum_scores("nature")


def test_missing_image_set_is_reported_before_any_fit(tmp_path):
    with pytest.raises(FigleafError, match="boxing contains no images"):
        train_bundled_models(tmp_path, tmp_path / "models", jobs=1)
