"""How the skin detector combines the views of one file."""

import numpy as np
import pytest

from figleaf.core.findings import Detection
from figleaf.detectors.models import ModelSet
from figleaf.detectors.skin.detector import GRID_SIDE, MAX_LAYOUT_COUNT, SkinDetector, ViewSummary
from figleaf.media.views import Role
from tests.findings import ABSTAINED

DETECTOR = SkinDetector(ModelSet.load_bundled())


def build_view(score=None, layout=0, role=Role.IMAGE, is_empty=False):
    """Views with another `layout` have their skin elsewhere. Without a `score`, one abstains."""
    cells = np.zeros((GRID_SIDE, GRID_SIDE), bool)
    cells[layout % GRID_SIDE] = True
    detection = ABSTAINED if score is None else Detection({"bare_skin": score})
    return detection, ViewSummary(role, is_empty, role is not Role.PAGE, cells)


def combine_views(*views):
    """Return each view's score, or else its coverage."""
    detections = DETECTOR.combine_views(*map(list, zip(*views, strict=True)))
    return [detection.scores.get("bare_skin", detection.coverage) for detection in detections]


def test_frames_of_one_scene_are_not_discounted():
    assert combine_views(*map(build_view, (0.1, 0.8, 0.2))) == [0.1, 0.8, 0.2]


def test_discount_is_bounded():
    def score_last_view(count):
        others = (build_view(0.01, layout) for layout in range(1, count))
        return combine_views(*others, build_view(0.95))[-1]

    scores = [score_last_view(count) for count in (2, MAX_LAYOUT_COUNT, 200)]
    assert 0.95 > scores[0] > scores[1] == scores[2] > 0.3


def test_first_frame_is_not_discounted():
    first, *others = combine_views(*(build_view(0.4, layout) for layout in range(9)))
    assert first == 0.4 > max(others)


@pytest.mark.parametrize(
    ("role", "expected"), [(Role.PANEL, "unavailable"), (Role.PAGE, "not_applicable")]
)
def test_greyscale_photo_is_unavailable_and_grey_text_is_not_applicable(role, expected):
    assert combine_views(build_view(0.1), build_view(role=role)) == [0.1, expected]


@pytest.mark.parametrize("border", [{"role": Role.PAGE}, {"role": Role.BORDER, "is_empty": True}])
def test_coloured_border_does_not_score_a_greyscale_photo(border):
    coverage = combine_views(build_view(0.0, **border), build_view(role=Role.PANEL))
    assert coverage == ["not_applicable", "unavailable"]
