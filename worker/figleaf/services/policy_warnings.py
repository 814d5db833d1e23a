"""Warnings about a valid policy that probably flags less than its author expects."""

import re
from collections.abc import Collection, Iterator

from figleaf.core.policy import Policy
from figleaf.core.verdict import RESERVED_CODES

MAX_NAMED = 5  # in one warning, which only counts the others

# A list in one string, a wildcard at either end, or a regular expression.
_PATTERN_SYNTAX = re.compile(r"[,;].*[,;]|\||^\*\w|\w\*$|\.[*+]|\\[bdsw]")


def iter_warnings(
    policy: Policy, previous: Policy | None, scores: Collection[str]
) -> Iterator[str]:
    """Yield the warnings about `policy`, which replaces `previous` and may name `scores`."""
    if policy.skip_network_below:
        yield "below skip_network_below no network runs, not even for gore or drawings."
    if previous and (dropped := sorted(_list_keys(previous) - _list_keys(policy))):
        yield (
            f"the file replaces all of {previous.id}, and lacks its {_join_names(dropped)}. "
            f"`figleaf policies show {previous.id}` prints that version."
        )
    keywords = (keyword for rule in policy.text_rules for keyword in rule.keywords)
    if patterns := list(map(repr, filter(_PATTERN_SYNTAX.search, keywords))):
        yield f"a keyword is one phrase, not a list or a pattern; check {_join_names(patterns)}."
    codes = {*scores, *RESERVED_CODES, *(rule.name for rule in policy.text_rules)}
    if unknown := sorted({code for rule in policy.rules for code in rule["reasons"]} - codes):
        yield f"rules.reasons has {_join_names(unknown)}, which is no score, text rule or reason."


def _list_keys(policy: Policy) -> set[str]:
    """Return the names of what `policy` adds to the built-in default."""
    return {
        *(f"scores.{name}.{level}" for name, levels in policy.scores.items() for level in levels),
        *(f"text rule {rule.name}" for rule in policy.text_rules),
        *(f"rule {rule['name']}" for rule in policy.rules),
        *(key for key in ("strict", "review_after_blocks") if getattr(policy, key)),
    }


def _join_names(names: list[str]) -> str:
    suffix = f" and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + suffix
