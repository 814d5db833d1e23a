import re

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.policy import BUILT_IN_POLICIES, Policy
from figleaf.services.policy_file import read_policy, to_toml
from tests.findings import THRESHOLDS


@pytest.fixture
def parse_policy(tmp_path):
    def parse_policy(text, name="Avatars.toml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_policy(tmp_path / name, THRESHOLDS)

    return parse_policy


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_parsed_and_the_name_defaults_to_the_file_stem(
    parse_policy, encoding
):
    text = 'skip_network_below = 0.05\r\n[scores.sexual]\r\nreview = 1\r\nblock = "Never"\r\n'
    expected = Policy("avatars", 1, False, {"sexual": {"review": 1.0, "block": "never"}}, 0.05)
    assert parse_policy(text, encoding=encoding) == expected
    assert parse_policy(to_toml(expected, {}), "other.toml") == expected


@pytest.mark.parametrize("name", BUILT_IN_POLICIES)
def test_built_in_policy_round_trips(parse_policy, name):
    assert parse_policy(to_toml(BUILT_IN_POLICIES[name], THRESHOLDS)) == BUILT_IN_POLICIES[name]


def test_inherited_thresholds_are_comments_that_can_be_uncommented(parse_policy):
    toml = to_toml(Policy("mine", scores={"sexual": {"review": 0.3}}), THRESHOLDS)
    scores = parse_policy(re.sub("# (?=review|block)", "", toml)).scores
    assert scores["sexual"] == {"review": 0.3, "block": THRESHOLDS["sexual"].block}
    assert scores["bare_skin"] == {"review": "never", "block": "never"}


def test_rules_round_trip_and_invalid_ones_name_their_key(parse_policy):
    text = '[[rules]]\nname = "gore"\ntitle = "Keine \\"Gewalt\\" 🩸"\nreasons = ["gore"]\n'
    policy = parse_policy(f'{text}[[rules]]\nname = "spam"')
    assert [rule["title"] for rule in policy.rules] == ['Keine "Gewalt" 🩸', ""]
    assert parse_policy(to_toml(policy, THRESHOLDS)) == policy
    for invalid, message in [
        (text * 2, "more than one rule is named 'gore'"),
        (text.replace("title", "titel"), "rules.0.titel: unknown key; did you mean title"),
        (text.replace('"gore"', '"No gore"', 1), "rules.0.name: 'No gore' must be"),
        ('rules = ["spam"]', "rules.0: must be a table"),
    ]:
        with pytest.raises(FigleafError, match=message):
            parse_policy(invalid)


def test_new_version_of_the_strict_policy_defaults_to_strict(parse_policy):
    assert parse_policy("scores.gore.block = 0.9", "strict.toml").strict


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stict = true", "stict: unknown key; did you mean strict?"),
        ("[sexual]\nreview = 0.5", "sexual: unknown key; there are name, strict"),
        ("scores.sexaul.review = 0.5", "scores.sexaul: unknown score; did you mean sexual?"),
        ("scores.gore.reveiw = 0.5", "scores.gore.reveiw: unknown key; did you mean review?"),
        ("[scores.gore]\nskip_network_below = 0.1", "scores.gore.skip_network_below: unknown"),
        ("scores.gore = 0.5", "scores.gore: must be a table"),
        ("scores.gore.review = 50", "scores.gore.review: must be a number from 0 to 1"),
        ("scores.gore.review = nan", "scores.gore.review: must be a number"),
        (
            "scores.gore.block = false",
            'scores.gore.block: must be a number from 0 to 1, or "never"',
        ),
        ("scores.gore = {review = 0.9, block = 0.5}", "scores.gore.review: 0.9 is above"),
        ("scores.sexual.review = 0.95", "0.9, the model's"),
        ("scores.bare_skin.block = 0.99", "scores.bare_skin.block: bare skin is no evidence"),
        ('skip_network_below = "low"', "skip_network_below: must be a number"),
        ('strict = "no"', "strict: must be true or false"),
        ('name = "a@2"', "name: 'a@2' must be"),
        ("name = 3", "name: 3 must be"),
        ("scores = 3", "scores: must be a table"),
        ("scores.gore.block = '0.5'", "scores.gore.block: must be a number"),
        ("version = 2", "version: leave it out"),
        ("strict: true", "is not TOML"),
        ("name = “posts”", "column 8); the character there is LEFT DOUBLE QUOTATION MARK"),
        ("strict =\xa0true", "the character there is NO-BREAK SPACE"),
        ("strict =", "Invalid value (at end of document)"),
        ("", "has no keys"),
    ],
)
def test_validation_error_names_the_key(parse_policy, text, message):
    with pytest.raises(FigleafError, match=re.escape(message)):
        parse_policy(text)
