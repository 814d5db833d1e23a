"""Verdicts as OpenAI's results and Rekognition's labels."""

import tomllib
from importlib.resources import files
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from openai.types import Moderation

from figleaf.api.compat.mapping import EQUIVALENTS
from figleaf.api.compat.openai import build_result
from figleaf.api.compat.rekognition import build_labels
from figleaf.core.decision import decide_outcome
from figleaf.core.findings import SKIPPED, Thresholds
from figleaf.core.hashes import NO_MATCHES, HashMatches
from figleaf.core.policy import DEFAULT_POLICY, Policy
from tests.findings import ABSTAINED, build_findings

THRESHOLDS = dict.fromkeys([*EQUIVALENTS, "tattoos"], Thresholds(0.2, 0.1, 0.9))


def build_record(policy=DEFAULT_POLICY, matches=NO_MATCHES, **scores):
    findings = build_findings(thresholds=THRESHOLDS, **scores)
    decision = decide_outcome(findings, policy, matches)
    return SimpleNamespace(findings=findings, outcome=decision.outcome, reasons=decision.reasons)


def list_checked_categories(*records):
    applied_types = build_result(records)["category_applied_input_types"]
    return [category for category, types in applied_types.items() if types]


@given(
    st.dictionaries(
        st.sampled_from(list(THRESHOLDS)),
        st.floats(0, 1) | st.sampled_from([ABSTAINED, SKIPPED]),
        min_size=1,
    ),
    st.sampled_from([None, "allow", "block"]),
    st.floats(50, 100),
)
def test_result_is_clean_exactly_for_allow(scores, decided, min_confidence):
    record = build_record(matches=HashMatches(decided=decided), **scores)
    result = Moderation.model_validate(build_result([record]), strict=True)
    labels = build_labels(record, min_confidence)
    assert result.flagged == bool(labels) == (record.outcome != "allow")
    assert result.flagged or not any(result.categories.to_dict().values())
    assert all(min_confidence <= label["Confidence"] <= 100 for label in labels)
    assert {label["ParentName"] for label in labels} <= {"", *(label["Name"] for label in labels)}


def test_policy_and_not_the_size_of_a_score_decides_what_is_flagged():
    policy = Policy("a", scores={"sexual": {"review": "never", "block": "never"}})
    record = build_record(policy, sexual=1.0, gore=0.25)
    assert [tuple(label.values()) for label in build_labels(record, None)] == [
        (100, "Figleaf Review", "", 1),
        (62.5, "Blood & Gore", "Graphic Violence", 3),
        (62.5, "Graphic Violence", "Violence", 2),
        (62.5, "Violence", "", 1),
    ]
    assert [label["Confidence"] for label in build_labels(record, 0)[4:]] == [49, 49]
    result = Moderation.model_validate(build_result([record]))
    assert (result.categories.sexual, result.category_scores.sexual) == (False, 1.0)
    assert (result.categories.violence, result.category_scores.violence) == (True, 0.25)


def test_category_is_applied_only_if_it_was_computed():
    assert list_checked_categories(build_record(bare_skin=0.1)) == ["sexual"]
    assert list_checked_categories(build_record(bare_skin=ABSTAINED, gore=SKIPPED)) == []
    both = build_record(sexual=0.1, self_harm=0.1, hate_symbols=0.5)
    assert list_checked_categories(both) == ["self-harm", "sexual"]
    assert list_checked_categories(both, build_record(sexual=0.1)) == ["sexual"]


def test_bare_skin_does_not_raise_the_score_of_a_network():
    result = build_result([build_record(bare_skin=0.8, sexual=0.05)])
    assert result["category_scores"]["sexual"] == 0.05


def test_every_built_in_category_has_an_equivalent():
    text = files("figleaf.models").joinpath("siglip2/categories.toml").read_text()
    assert {each["name"] for each in tomllib.loads(text)["categories"]} <= EQUIVALENTS.keys()
