"""Videos through the pipeline: reasons, the discount, costly detectors, previews and lists."""

import io
from dataclasses import replace

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from figleaf.core.findings import Detection, Thresholds
from figleaf.core.hashes import TEST_IMAGE_PATH, HashLists, HashSet
from figleaf.core.verdict import build_public_verdict
from figleaf.core.views import ViewLocation
from figleaf.detectors import loading, schedule
from figleaf.detectors.base import Detector
from figleaf.detectors.models import ModelSet
from figleaf.detectors.skin import colour
from figleaf.detectors.skin.detector import SkinDetector, ViewSummary
from figleaf.media.video.filmstrip import MAX_FRAMES
from figleaf.media.views import Role
from figleaf.pipeline import ModerationPipeline
from figleaf.services.review.listing import _select_view_labels
from tests.media.videos import create_pan, create_scene, encode_video

TEST_FRAME = np.asarray(Image.open(TEST_IMAGE_PATH).convert("RGB").resize((160, 120)))


class CostlyDetector(Detector[None]):
    name = stage = "costly"
    thresholds = {"costly": Thresholds(0.5, 0.5)}  # noqa: RUF012

    def detect(self, context):
        return Detection({"costly": 0.0}), None


@pytest.fixture(scope="module")
def pipeline():
    return ModerationPipeline(ModelSet.load_bundled())


@pytest.fixture
def costly_pipeline(monkeypatch):
    monkeypatch.setattr(loading, "DETECTOR_TYPES", [*loading.DETECTOR_TYPES, CostlyDetector])
    return ModerationPipeline(ModelSet.load_bundled())


@pytest.mark.parametrize("index", [0, 1, 100, 299])
def test_a_listed_image_in_one_frame_blocks_at_its_timestamp(pipeline, index):
    frames = create_pan(300)
    frames[index] = TEST_FRAME
    moderation = pipeline.moderate(encode_video(frames), hash_lists=HashLists())
    verdict = moderation.attach_thumbnails()
    decision = verdict.decision
    public = build_public_verdict(
        decision.outcome, decision.reasons, verdict.findings, sha256=None, policy=""
    )
    assert (public["outcome"], public["image"]["duration_seconds"]) == ("block", 10)
    assert public["reasons"][0]["timestamp_seconds"] == round(index / 30, 3)
    assert decision.view.label in verdict.analysis.previews
    filmstrip = {view.location.label for view in moderation.filmstrip}
    assert filmstrip <= verdict.analysis.previews.keys()
    assert MAX_FRAMES / 2 <= len(filmstrip) <= MAX_FRAMES


@pytest.mark.parametrize("flagged_index", [0, 3, 7, -1])
def test_a_reencoded_copy_of_a_listed_video_is_blocked(pipeline, flagged_index):
    original = encode_video(create_pan(150))
    analysis = pipeline.moderate(original).verdict.analysis
    views = analysis.findings.views
    labels = _select_view_labels(views, [views[flagged_index]])
    hash_lists = HashLists(HashSet(analysis.fingerprint.build_entries(labels)))
    with av.open(io.BytesIO(original), "r") as container:
        frames = [x.to_ndarray(format="rgb24", width=128, height=96) for x in container.decode()]
    copy = encode_video(frames[::2], container="webm", codec="libvpx", rate=15)
    other = encode_video(create_pan(150, seed=1))
    assert pipeline.moderate(copy, hash_lists=hash_lists).verdict.decision.outcome == "block"
    assert pipeline.moderate(other, hash_lists=hash_lists).verdict.decision.outcome != "block"


def test_listing_a_flagged_frame_does_not_list_the_other_shots(pipeline):
    frames = create_pan(90)
    frames[40] = TEST_FRAME
    views = pipeline.moderate(encode_video(frames)).verdict.findings.views
    flagged = [view for view in views if view.frame_index == 40 and not view.box]
    assert _select_view_labels(views, flagged) == ["frame 41"]


def test_a_costly_detector_scores_fewer_frames_but_every_cut(costly_pipeline):
    frames = create_pan(300)
    frames[100] = create_scene(1)
    findings = costly_pipeline.moderate(encode_video(frames)).verdict.findings
    scored = [view.frame_index for view in findings.get_view_scores("costly")]
    assert {0, 100, 101} <= set(scored)
    assert len(scored) < len(findings.views)


def test_a_video_beyond_the_budget_of_a_costly_detector_is_not_allowed(
    costly_pipeline, monkeypatch
):
    monkeypatch.setattr(schedule, "MAX_COSTLY_VIEWS", 3)
    decision = costly_pipeline.moderate(encode_video(map(create_scene, range(9)))).verdict.decision
    assert decision.outcome == "review"
    assert any("over 600 views" in reason.detail for reason in decision.reasons)


def combine_frames(pipeline, frames):
    """Combine `frames`, each a timestamp, a shot index and a detection, with distinct layouts."""
    summaries, generator = [], np.random.default_rng(0)
    for index, (timestamp, shot_index, _) in enumerate(frames):
        summary = ViewSummary(Role.IMAGE, False, True, generator.random((12, 12)) < 0.3)
        location = ViewLocation(index, timestamp, shot_index=shot_index)
        colours = cv2.resize(create_scene(), (12, 12)).reshape(-1, 3)
        summaries.append(replace(summary, location=location, colours=colours))
    (detector,) = (each for each in pipeline.detectors if isinstance(each, SkinDetector))
    return detector.combine_views([detection for _, _, detection in frames], summaries)


def test_many_shots_are_discounted_but_an_inserted_frame_among_them_is_not(pipeline):
    timestamps = [*range(20), 20, 20.03]
    frames = [(time, shot, Detection({"bare_skin": 0.5})) for shot, time in enumerate(timestamps)]
    scores = [detection.scores["bare_skin"] for detection in combine_frames(pipeline, frames)]
    assert scores[20] == 0.5
    assert max(scores[1:20]) < 0.3


@pytest.mark.parametrize(
    ("timestamp", "shot_index", "coverage"),
    [(2, 1, "not_applicable"), (3, 1, "unavailable"), (1.03, 2, "unavailable")],
    ids=["fade", "lasting", "cut"],
)
def test_only_a_brief_loss_of_colour_in_a_shot_is_ignored(
    pipeline, timestamp, shot_index, coverage
):
    scored = Detection({"bare_skin": 0.0})
    grey = Detection(coverage="unavailable", abstention=colour.GREYSCALE)
    frames = [(0, 0, scored), (1, 1, scored), (timestamp, shot_index, grey)]
    assert combine_frames(pipeline, frames)[-1].coverage == coverage
