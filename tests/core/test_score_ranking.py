from figleaf.core.findings import Detection, DetectorResult, Findings, ImageInfo, Thresholds
from figleaf.core.policy import Policy
from figleaf.core.score_ranking import rank_scores
from figleaf.core.views import WHOLE


def rank_under_policy(scores, **levels):
    thresholds = dict.fromkeys(scores, Thresholds(0.5, 0.3))
    results = {"categories": DetectorResult("1", thresholds, (Detection(scores),))}
    findings = Findings(ImageInfo("PNG", 1, 1), (), (WHOLE,), results)
    return rank_scores(findings, Policy("shop", scores=levels).resolve_rules(thresholds))


def test_every_flagged_or_unavailable_score_is_prominent_in_order_of_severity():
    scores = {"low": 0.1, "first": 0.9, "second": 0.7, "third": 0.5, "blocked": 0.6}
    expected = ["blocked", "first", "second", "third", "missing"], ["low"]
    assert rank_under_policy(scores, blocked={"block": 0.6}, missing={"review": 0.5}) == expected


def test_scores_nearest_to_their_thresholds_fill_the_list():
    scores = {"ignored": 0.99, "low": 0.1, "near": 0.09, "middle": 0.3, "high": 0.4}
    expected = ["near", "high", "middle"], ["ignored", "low"]
    assert rank_under_policy(scores, ignored={"review": "never"}, near={"review": 0.1}) == expected
