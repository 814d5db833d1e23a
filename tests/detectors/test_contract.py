"""The contract that every registered detector meets, and adding a detector."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from figleaf.core.findings import Detection, Thresholds
from figleaf.core.policy import Policy
from figleaf.core.views import WHOLE
from figleaf.detectors import loading
from figleaf.detectors.base import Detector, Stopwatch, ViewContext
from figleaf.detectors.models import ModelSet
from figleaf.detectors.skin.detector import SkinDetector
from figleaf.media.views import View
from figleaf.pipeline import ModerationPipeline
from figleaf.registry.catalog import load_active_models
from figleaf.settings import load_settings
from tests.media.images import create_texture, encode_image
from tests.registry import embeddings, networks

IMAGES = {
    "colour": create_texture(),
    "greyscale": create_texture().convert("L").convert("RGB"),
    "blank": Image.new("RGB", (256, 192), "white"),
    "one_pixel": create_texture().resize((1, 1)),
    "one_row": create_texture().resize((256, 1)),
}


class DarkBackgroundDetector(Detector[float]):
    """An example of a new detector. It reads another's output, and offers a score."""

    name = stage = "dark_background"
    dependencies = (SkinDetector,)
    thresholds = {"darkness": Thresholds(review=0.8, strict=0.7)}  # noqa: RUF012

    def detect(self, context):
        skin = context.get_output(SkinDetector)
        level = float(np.average(skin.colours.mean(axis=2), weights=256.0 - skin.skin_map))
        return Detection({"darkness": 1 - level / 255}), level


DETECTOR_TYPES = [*loading.DETECTOR_TYPES, DarkBackgroundDetector]


@pytest.fixture(autouse=True)
def register_example_detector(monkeypatch):
    monkeypatch.setattr(loading, "DETECTOR_TYPES", DETECTOR_TYPES)


@pytest.mark.parametrize("detector_type", DETECTOR_TYPES)
def test_detector_meets_the_contract(detector_type):
    networks.install_network()
    embeddings.install_embedding()
    detectors = loading.load_detectors(load_active_models(load_settings()))
    (detector,) = (each for each in detectors if isinstance(each, detector_type))
    assert [each.name for each in detectors].count(detector.name) == 1
    # An undeclared dependency is not in the context, so reading it fails.
    visible = [detector, *(each for each in detectors if isinstance(each, detector.dependencies))]

    def create_context(image):
        pixels = np.array(image.resize((min(image.width, 256), min(image.height, 192))))
        pixels.flags.writeable = False  # the detectors share it
        return ViewContext(View(WHOLE, pixels, pixels), visible, Stopwatch())

    contexts = list(map(create_context, IMAGES.values()))
    detections = [context.run(detector)[0] for context in contexts]
    repeated = [create_context(image).run(detector)[0] for image in reversed(IMAGES.values())]
    assert repeated[::-1] == detections
    assert all(detector.stage in context.stopwatch.seconds for context in contexts)

    summaries = [detector.summarize_view(context) for context in contexts]
    assert all(len(pickle.dumps(summary)) < 4096 for summary in summaries)
    combined = detector.combine_views(detections, summaries)
    assert len(combined) == len(detections)
    for detection in detections + combined:
        expected_names = set(detector.thresholds) if detection.coverage == "scored" else set()
        assert set(detection.scores) == expected_names
        assert all(type(score) is float and 0 <= score <= 1 for score in detection.scores.values())
        assert (detection.coverage == "unavailable") == bool(detection.abstention)


def test_registered_detector_reaches_scores_policies_and_reasons():
    pipeline, data = ModerationPipeline(ModelSet.load_bundled()), encode_image(create_texture())
    assert "darkness" in loading.get_built_in_thresholds()
    assert 0.3 < pipeline.moderate(data).verdict.findings.scores["darkness"] < 0.7
    policy = Policy("bright", scores={"darkness": {"block": 0.3}})
    decision = pipeline.moderate(data, policy).verdict.decision
    assert (decision.outcome, decision.reasons[0].code) == ("block", "darkness")


def test_detector_version_changes_with_the_models_of_a_dependency():
    bundled = ModelSet.load_bundled()
    versions = set()
    for models in (bundled, replace(bundled, classifiers=())):
        detectors = loading.load_detectors(models)
        versions.add(loading.compute_detector_version(detectors[-1], detectors))
    assert len(versions) == 2
