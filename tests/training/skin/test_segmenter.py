"""The teacher and the segmenter's fit, on coloured discs."""

from dataclasses import replace

import cv2
import numpy as np
import pytest

from figleaf.detectors.models import BUNDLED
from figleaf.detectors.skin.model import SkinModel
from figleaf.detectors.skin.segmenter import DESCRIPTOR_DEPTH, PARTS
from figleaf.training.skin import dinov2, segmenter, teacher
from figleaf.training.skin.crops import BACKGROUND, BODY, CLOTHES, UNKNOWN, CropSampler, Source
from tests.training.checkpoints import require_dinov2

COLOURS = {BACKGROUND: (40, 90, 160), BODY: (215, 160, 130), CLOTHES: (30, 150, 40)}


def draw_source(seed):
    """Return a disc of each label on a background. The descriptors equal the labels."""
    rng = np.random.default_rng(seed)
    labels = np.full((192, 256), BACKGROUND, np.uint8)
    for label in (CLOTHES, BODY):
        cv2.circle(labels, rng.integers(50, 150, 2).tolist(), 45, label, cv2.FILLED)
    pixels = np.uint8([COLOURS.get(label, (0, 0, 0)) for label in range(CLOTHES + 1)])[labels]
    descriptors = np.float32(labels[4::8, 4::8, None]).repeat(DESCRIPTOR_DEPTH, axis=2)
    return Source(pixels, labels, max_zoom=2, weight=1, descriptors=descriptors)


@pytest.fixture(scope="module")
def tfom():
    return replace(SkinModel.load(BUNDLED / "skin"), network=None)


def test_pixels_labels_and_descriptors_of_a_crop_are_aligned(tfom):
    sampler, rng = CropSampler(draw_source(0), tfom), np.random.default_rng(0)
    for crop in (sampler.draw_crop(rng) for _ in range(20)):
        assert ((crop.pixels[..., 0] > 125) == (crop.labels == BODY)).mean() > 0.97
        assert (crop.descriptors[..., 0] == crop.labels[4::8, 4::8]).mean() > 0.85


def test_fit_learns_parts_and_descriptors_and_leaves_its_start_unchanged(tfom):
    sources, unseen = [draw_source(seed) for seed in range(6)], draw_source(6)
    start = segmenter.fit_segmenter(tfom, sources, 2, seed=0)
    start_weights = start.network.layers.weights[0].copy()
    model = segmenter.fit_segmenter(start, sources, 80, seed=0)
    assert np.array_equal(start.network.layers.weights[0], start_weights)
    result = model.compute_features(unseen.pixels).segmentation
    is_body = result.parts[..., PARTS.index("body")] > 0
    assert (is_body == (unseen.labels[4::8, 4::8] == BODY)).mean() > 0.95
    assert abs(result.descriptors.mean(axis=2) - unseen.labels[8::16, 8::16]).mean() < 0.5


def test_uncertain_skin_and_its_surroundings_get_no_label():
    skin = np.float32([[0.1] * 5 + [0.4, 0.6]])
    probabilities = np.dstack(
        [0.3 * (1 - skin), 0.2 * skin, 0.8 * skin, 0 * skin, 0.7 * (1 - skin)]
    )
    labels = teacher.assign_labels(probabilities, np.zeros((1, 7, 3), np.uint8))
    assert labels.tolist() == [[CLOTHES] * 2 + [UNKNOWN] * 4 + [BODY]]


def test_teacher_labels_an_unseen_image(monkeypatch):
    encoder = dinov2.Encoder(require_dinov2())
    monkeypatch.setattr(teacher, "STEP_COUNT", 100)
    unseen, *sources = map(draw_source, range(7))
    examples = [(encoder.compute_tokens(each.pixels), each.labels) for each in sources]
    head = teacher.Head(examples, np.random.default_rng(0))
    probabilities = head.compute_probabilities(encoder.compute_tokens(unseen.pixels))
    assert (teacher.assign_labels(probabilities, unseen.pixels) == unseen.labels).mean() > 0.93
