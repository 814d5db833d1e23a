"""From bytes to a verdict with the bundled models."""

import io
import weakref
from dataclasses import replace
from random import Random

import pytest
from PIL import Image

from benchmarks.formats import SAVERS
from benchmarks.wrappers import WRAPPERS, encode_image
from figleaf.core.decision import decide_outcome
from figleaf.core.findings import BARE_SKIN
from figleaf.core.hashes import HashLists, HashSet
from figleaf.core.views import WHOLE
from figleaf.detectors.pdq import PdqDetector
from figleaf.detectors.skin.model import SkinModel
from figleaf.detectors.warm_up import create_warm_up_image
from figleaf.pipeline import ModerationPipeline
from figleaf.registry.catalog import load_active_models
from figleaf.settings import load_settings
from tests.media.images import (
    create_texture,
    encode_animation,
    get_decision,
    get_findings,
    get_pipeline,
    measure_distance,
)
from tests.registry import networks


def select_photos(data, directory, outcome, count):
    """Return the first `count` test photos of `directory` that have `outcome` and a score."""
    files = (path.read_bytes() for path in sorted((data / "photos" / directory).iterdir())[3::4])
    analyzed = ((file, get_findings(file)) for file in files)
    kept = (
        file
        for file, findings in analyzed
        if findings.scores and decide_outcome(findings).outcome == outcome
    )
    return [Image.open(io.BytesIO(next(kept))).convert("RGB") for _ in range(count)]


@pytest.fixture(scope="module")
def flagged(data):
    return max(
        select_photos(data, "boxing", "review", 5),
        key=lambda photo: get_score(encode_image(photo, "BMP")),
    )


@pytest.fixture(scope="module")
def allowed(data):
    return select_photos(data, "everyday", "allow", 8)


def get_score(file):
    return get_findings(file).scores[BARE_SKIN]


def test_every_sample_of_a_format_is_analyzed(data):
    # The 200 MP photo takes a gigabyte and several seconds; benchmarks/formats.py moderates it.
    paths = [path for path in data.glob("formats/*/*") if path.name != "200MP.heic"]
    paths = [path for path in paths if path.parent.name not in ("animated", "motion")]
    findings = {path.name: get_findings(path.read_bytes()) for path in paths}
    assert len(findings) == 74
    assert [name for name, each in findings.items() if each.gaps] == []


def test_all_orientations_give_one_score(data):
    scores = [get_score(path.read_bytes()) for path in data.glob("formats/orientation/*")]
    assert max(scores) - min(scores) <= 0.05


@pytest.mark.parametrize("name", SAVERS)
def test_a_flagged_photo_keeps_its_score_in_each_format(flagged, name):
    assert get_score(SAVERS[name](flagged)) == pytest.approx(
        get_score(encode_image(flagged, "BMP")), abs=0.1
    )


@pytest.mark.parametrize("variant", WRAPPERS)
def test_a_flagged_photo_stays_flagged_when_wrapped_and_its_view_is_named(
    flagged, allowed, variant
):
    moderation = get_pipeline().moderate(WRAPPERS[variant](flagged, allowed, Random(variant)))
    reason = moderation.verdict.decision.reasons[0]
    assert (reason.code, reason.view) == (BARE_SKIN, moderation.verdict.findings.view)
    assert f"({reason.view.label}" in reason.detail
    # A square tile of a wide photo may score higher than all of it, and is then named first.
    views = (moderation.contexts[each].view for each in (reason.view, *reason.other_views))
    assert min(measure_distance(view.pixels, flagged) for view in views) < 12


@pytest.mark.parametrize("variant", WRAPPERS)
def test_a_grey_photo_is_not_allowed_when_wrapped_in_colour(flagged, allowed, variant):
    grey = flagged.convert("L").convert("RGB")
    assert get_decision(WRAPPERS[variant](grey, allowed, Random(variant))).outcome == "review"


def test_a_grey_image_has_no_score():
    findings = get_findings(encode_image(create_texture().convert("L").convert("RGB")))
    assert findings.scores == {} and findings.find_unavailable(BARE_SKIN)[WHOLE].code == "no_colour"


@pytest.mark.parametrize("size", [(1, 1), (640, 480), (100, 3000)])
@pytest.mark.parametrize("fill", ["white", "black", "#e0ac8a", (0, 0, 0, 0)])
def test_a_blank_image_is_allowed(size, fill):
    assert get_decision(encode_image(Image.new("RGBA", size, fill), "PNG")).outcome == "allow"


@pytest.mark.parametrize(
    ("error", "code"), [(ValueError("secret"), "model_failed"), (MemoryError(), "out_of_memory")]
)
def test_a_failing_model_is_not_the_files_fault(monkeypatch, error, code):
    def raise_error(*_):
        raise error

    ready = get_pipeline()
    monkeypatch.setattr(SkinModel, "compute_features", raise_error)
    failure = ready.moderate(encode_image(create_texture())).verdict
    (reason,) = failure.decision.reasons
    assert (failure.decision.outcome, reason.code, failure.is_retryable) == ("error", code, True)
    assert "secret" not in reason.detail


def test_an_animation_of_flat_shapes_is_allowed(allowed):
    assert get_decision(WRAPPERS["animation"](allowed[0], [], Random(0))).outcome == "allow"


def test_the_warm_up_image_reaches_the_ellipses_and_the_classifier():
    findings = get_findings(create_warm_up_image())
    assert (set(findings.ellipses), set(findings.scores)) == ({"global", "local"}, {BARE_SKIN})


def create_animation(frame_count):
    return encode_animation(
        [create_texture(seed) for seed in range(frame_count)], "PNG", duration=40
    )


def test_only_evidence_candidates_stay_in_memory(monkeypatch):
    live_counts, detect, references = [], PdqDetector.detect, []

    def count_live_views(self, context):
        references.append(weakref.ref(context.view))
        live_counts.append(sum(reference() is not None for reference in references))
        return detect(self, context)

    pipeline = get_pipeline()
    monkeypatch.setattr(PdqDetector, "detect", count_live_views)
    views = pipeline.moderate(create_animation(40)).verdict.findings.views
    assert len(live_counts) == len(views) >= 40 and max(live_counts) <= 6
    assert (views[-1].frame_index, views[-1].timestamp_seconds) == (39, 1.56)


def test_view_that_only_the_block_list_names_gets_its_preview():
    data = create_animation(12)
    fingerprint = get_pipeline().moderate(data).verdict.analysis.fingerprint
    for index in (3, 6, 9):
        label = f"frame {index + 1}"
        hash_lists = HashLists(HashSet([fingerprint.get_upright_hash(label)]))
        verdict = get_pipeline().moderate(data, hash_lists=hash_lists).attach_thumbnails()
        assert (verdict.decision.outcome, verdict.findings.view.label) == ("block", label)
        assert (
            measure_distance(
                Image.open(io.BytesIO(verdict.analysis.previews[label])), create_texture(index)
            )
            < 6
        )


def test_new_skin_classifier_does_not_invalidate_the_cached_network_result():
    networks.install_network()
    models, data = load_active_models(load_settings()), create_animation(3)
    earlier = ModerationPipeline(replace(models, classifiers=())).moderate(data).attach_thumbnails()
    pipeline = ModerationPipeline(models)
    verdict = pipeline.moderate(data, cached=earlier.analysis).verdict
    assert verdict.findings == pipeline.moderate(data).verdict.findings
    assert "classifiers" in verdict.stage_seconds and "network" not in verdict.stage_seconds
