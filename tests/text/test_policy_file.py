"""Text rules in a policy file, and the commands that use them."""

import json
import re
from pathlib import Path

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.text.rules import TextRule
from figleaf.services.policy_file import read_policy, to_toml
from tests.scanning.commands import run_cli
from tests.text.drawing import draw_text

PAGE = Path(__file__).parents[2] / "docs" / "text.md"


def parse_rule(tmp_path, body):
    file = tmp_path / "posts.toml"
    file.write_text(body if "text_rules" in body else f'[[text_rules]]\nname = "scam"\n{body}')
    return read_policy(file, {})


def test_entries_are_read_as_users_type_them_and_survive_show(tmp_path):
    policy = parse_rule(
        tmp_path,
        """
        keywords = [" Free  Bitcoin ", "Free Bitcoin", 'a "b" \\c', "🍀", "a\\u007fb"]
        domains = ["https://www.Prize.example/", "*.prize.example", "xn--bcher-kva.example."]
        patterns = ["URL"]
        """,
    )
    keywords = "Free Bitcoin", 'a "b" \\c', "🍀", "a\x7fb"
    domains = "prize.example", "bücher.example"
    assert policy.text_rules == (TextRule("scam", keywords, domains, ("url",)),)
    assert parse_rule(tmp_path, to_toml(policy, {})) == policy


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('keyword = ["a"]', "text_rules.0.keyword: unknown key; did you mean keywords?"),
        ('keywords = "a, b"', "text_rules.0.keywords: must be a list"),
        ('keywords = ["a", " ."]', "text_rules.0.keywords.1: ' .' has no letter"),
        ("keywords = [1]", "text_rules.0.keywords.0"),
        (f'keywords = ["{"a" * 201}"]', "the limit is 200"),
        (f"keywords = {['a'] * 50_001}", "the limit is 50,000"),
        ('domains = ["prize"]', "text_rules.0.domains.0: 'prize' is not a domain"),
        ('domains = ["t.me/name"]', "has a path"),
        ('patterns = ["phones"]', "did you mean phone?"),
        ('patterns = ["url"]\noutcome = "allow"', "text_rules.0.outcome"),
        ("keywords = []", "text_rules.0: needs at least one entry"),
        ('[text_rules]\nname = "a"', "each headed [[text_rules]]"),
        ('[[text_rules]]\nname = "allow_list"\nkeywords = ["a"]', "own reason codes"),
        ('[[text_rules]]\nname = "no_colour"\nkeywords = ["a"]', "own reason codes"),
        ('[[text_rules]]\nname = "a"\nkeywords = ["a"]\n' * 2, "more than one rule is named"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_rule_is_rejected_with_its_key(tmp_path, body, message):
    with pytest.raises(FigleafError, match=re.escape(message)):
        parse_rule(tmp_path, body)


def test_documented_policy_flags_a_caption_in_scan_and_explain(tmp_path):
    file, image = tmp_path / "posts.toml", tmp_path / "a.png"
    file.write_text(re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.S)[1])
    draw_text("Hello").save(image)
    run_cli("policies", "apply", file)
    assert "has the same content" in run_cli("policies", "apply", file).stdout
    options = image, "--policy", "posts", "--caption", "fr33 b1tcoin"
    result = run_cli("scan", *options, "--json")
    verdict = json.loads(result.stdout)
    assert (result.exit_code, verdict["ocr_text"], verdict["qr_codes"]) == (1, "Hello", [])
    assert verdict["reasons"][0]["detail"].endswith('"free bitcoin" in the caption')
    assert ": block." in run_cli("explain", *options, "-o", tmp_path / "b.png").stdout
    with pytest.raises(FigleafError, match="caption may have 4096"):
        run_cli("scan", image, "--caption", "a" * 4097)
