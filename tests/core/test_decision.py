from dataclasses import replace

import pytest

from figleaf.core.decision import MAX_REASON_VIEWS, decide_outcome
from figleaf.core.findings import SKIPPED, Detection, Reason, Thresholds
from figleaf.core.hashes import Hash, HashMatches, Match
from figleaf.core.policy import BUILT_IN_POLICIES, Policy
from figleaf.core.views import WHOLE, Box, ViewLocation
from tests.findings import ABSTAINED, THRESHOLDS, build_findings

SHA256_MATCH = Match(Hash("sha256", bytes(32)))
GAP = Reason("truncated", "The file is truncated.")
DAMAGED = Reason("damaged", "The file is damaged.")
SECOND_FRAME = ViewLocation(frame_index=1)


def summarize_decision(*arguments, **keywords):
    decision = decide_outcome(*arguments, **keywords)
    return decision.outcome, [reason.code for reason in decision.reasons]


def build_policy(**scores):
    return Policy("custom", scores=scores)


@pytest.mark.parametrize(
    ("scores", "default", "strict"),
    [
        ({"bare_skin": 0.19}, "allow", "allow"),
        ({"bare_skin": 0.2}, "allow", "review"),
        ({"bare_skin": 0.4}, "review", "review"),
        ({"bare_skin": 1.0}, "review", "review"),
        ({"bare_skin": 1.0, "sexual": 0.1}, "allow", "allow"),
        ({"bare_skin": 1.0, "gore": 0.1}, "review", "review"),
        ({"sexual": 0.3}, "allow", "review"),
        ({"sexual": 0.9}, "block", "block"),
        ({"gore": 1.0}, "review", "review"),
    ],
)
def test_built_in_policies_use_the_default_thresholds(scores, default, strict):
    policies = BUILT_IN_POLICIES["default"], BUILT_IN_POLICIES["strict"]
    outcomes = [decide_outcome(build_findings(scores), policy).outcome for policy in policies]
    assert outcomes == [default, strict]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({}, "allow"),
        ({"sexual": 1.0}, "review"),
        ({"gore": 0.6}, "review"),
        ({"gore": 0.8}, "block"),
        ({"bare_skin": 0.7}, "review"),
    ],
)
def test_policy_overrides_only_the_thresholds_that_it_names(scores, expected):
    policy = build_policy(sexual={"block": "never"}, gore={"block": 0.8}, bare_skin={"review": 0.7})
    findings = build_findings({"bare_skin": 0.0, "sexual": 0.0, "gore": 0.0} | scores)
    assert decide_outcome(findings, policy).outcome == expected


def test_reason_does_not_round_a_small_threshold_to_zero():
    policy = build_policy(bare_skin={"review": 0.004})
    (reason,) = decide_outcome(build_findings(bare_skin=0.0045), policy).reasons
    assert reason.detail == "bare_skin 0.0045 is at or above 0.0040"


def test_bare_skin_never_blocks():
    policy = build_policy(bare_skin={"block": 0.1})
    assert decide_outcome(build_findings(bare_skin=1.0), policy).outcome == "review"


def test_no_policy_allows_unanalyzed_content():
    policy = build_policy(**{name: {"review": "never", "block": "never"} for name in THRESHOLDS})
    assert summarize_decision(build_findings(bare_skin=1.0), policy) == ("allow", [])
    greyscale = build_findings(bare_skin=ABSTAINED, tattoos=ABSTAINED, gore=0.0)
    assert summarize_decision(greyscale, policy) == ("review", ["no_colour"])
    truncated = replace(build_findings(sexual=0.0), gaps=(GAP,))
    assert summarize_decision(truncated, policy) == ("review", ["truncated"])


def test_network_substitutes_for_bare_skin_in_a_greyscale_image():
    assert decide_outcome(build_findings(bare_skin=ABSTAINED, sexual=0.0)).outcome == "allow"


@pytest.mark.parametrize("threshold", ["review", "block"])
def test_threshold_for_a_score_that_no_model_offers_gives_review(threshold):
    decision = decide_outcome(build_findings(sexual=0.0), build_policy(gore={threshold: 0.5}))
    assert (decision.outcome, decision.reasons[0].code) == ("review", "score_unavailable")
    assert "gore" in decision.reasons[0].detail


@pytest.mark.parametrize("name", ["tattoos", "bare_skin"])
def test_network_does_not_substitute_for_a_required_colour_score(name):
    findings = build_findings({name: 0.0, "sexual": 0.0}, {name: ABSTAINED, "sexual": 0.0})
    (reason,) = decide_outcome(findings, build_policy(**{name: {"review": 0.5}})).reasons
    assert (reason.code, reason.view) == ("score_unavailable", SECOND_FRAME)
    assert name in reason.detail


def test_score_that_its_detector_omitted_is_unavailable():
    findings = build_findings(sexual=0.0)
    results = {"sexual": replace(findings.results["sexual"], detections=(Detection(),))}
    assert summarize_decision(replace(findings, results=results))[1] == ["score_unavailable"]


def test_score_that_the_policy_skipped_is_not_unavailable():
    policy = Policy("cheap", scores={"sexual": {"review": 0.1}}, skip_network_below=0.2)
    assert decide_outcome(build_findings(bare_skin=0.1, sexual=SKIPPED), policy).outcome == "allow"


def test_evidence_follows_the_policy_and_not_the_highest_score():
    findings = build_findings({"bare_skin": 0.9, "sexual": 0.1}, {"bare_skin": 0.1, "sexual": 0.5})
    decision = decide_outcome(findings)
    assert (decision.view, decision.preview_views) == (SECOND_FRAME, [WHOLE, SECOND_FRAME])
    assert decision.reasons[0].detail == "sexual 0.50 is at or above 0.50 (frame 2)"
    both = decide_outcome(findings, build_policy(bare_skin={"review": 0.5}))
    assert both.preview_views == [WHOLE, SECOND_FRAME]


def test_reason_names_every_flagged_view_and_previews_include_their_frames():
    panels = [ViewLocation(1, box=Box(0, 9, left, left + 9)) for left in (0, 10, 20)]
    frames = [{"sexual": score} for score in (0.1, 0.1, 0.6, 0.1, 0.95)]
    decision = decide_outcome(build_findings(*frames, views=(WHOLE, SECOND_FRAME, *panels)))
    assert [reason.views for reason in decision.reasons] == [(panels[2], panels[0])]
    assert decision.preview_views == [WHOLE, SECOND_FRAME, panels[2], panels[0]]


def test_reason_names_a_bounded_number_of_views_and_counts_the_rest():
    (reason,) = decide_outcome(build_findings(*[{"bare_skin": ABSTAINED}] * 40)).reasons
    assert len(reason.views) == MAX_REASON_VIEWS
    assert reason.detail.endswith("(whole; frame 2; frame 3; and 37 more)")


def test_blocking_reason_gives_the_primary_view():
    findings = build_findings({"gore": 1.0, "sexual": 0.1}, {"gore": 0.1, "sexual": 0.91})
    assert decide_outcome(findings).view == SECOND_FRAME


def test_block_list_match_gives_the_matching_view():
    findings = build_findings({"bare_skin": 0.3}, {"bare_skin": 0.1})
    matches = HashMatches(blocked=Match(Hash("pdq", bytes(32)), 3, "frame 2"))
    assert decide_outcome(findings, matches=matches).preview_views == [WHOLE, SECOND_FRAME]


@pytest.mark.parametrize(
    ("matched", "score", "expected"),
    [
        (["allowed"], 0.9, ("allow", ["allow_list"])),
        (["allowed", "blocked"], 0.9, ("block", ["block_list", "bare_skin"])),
        (["allowed", "held"], 0.9, ("review", ["copy_of_held"])),
        (["held"], 0.1, ("review", ["copy_of_held"])),
        (["held", "blocked"], 0.1, ("block", ["block_list"])),
    ],
)
def test_precedence_of_hash_matches(matched, score, expected):
    matches = HashMatches(**dict.fromkeys(matched, SHA256_MATCH))
    assert summarize_decision(build_findings(bare_skin=score), matches=matches) == expected


def test_allow_list_never_allows_unanalyzed_content():
    matches = HashMatches(allowed=SHA256_MATCH)
    truncated = replace(build_findings(bare_skin=0.0), gaps=(GAP,))
    assert summarize_decision(truncated, matches=matches) == ("review", ["truncated"])
    assert summarize_decision(DAMAGED, matches=matches) == ("error", ["damaged"])


def test_undecodable_file_is_blocked_by_its_sha256():
    matches = HashMatches(blocked=SHA256_MATCH)
    assert summarize_decision(DAMAGED, matches=matches) == ("block", ["block_list", "damaged"])


def test_score_without_a_default_review_threshold_is_reviewed_only_if_strict():
    thresholds = {"alcohol": Thresholds(review=None, strict=0.4)}
    assert Policy("default").resolve_rules(thresholds)["alcohol"].classify(1) == "allow"
    rule = Policy("strict", strict=True).resolve_rules(thresholds)["alcohol"]
    assert (rule.classify(0.39), rule.classify(1)) == ("allow", "review")
