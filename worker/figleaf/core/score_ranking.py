"""Chooses the scores that the review card and `figleaf explain` show in full."""

from collections.abc import Mapping

from figleaf.core.findings import Findings
from figleaf.core.policy import ScoreRule

MIN_PROMINENT = 3


def rank_scores(findings: Findings, rules: Mapping[str, ScoreRule]) -> tuple[list[str], list[str]]:
    """Split the names in `rules` into the prominent scores and the rest, most relevant first.

    A score is prominent if it is flagged, or required and unavailable. Those nearest to their
    thresholds fill the list up to `MIN_PROMINENT`.
    """
    scores = findings.scores

    def compute_rank(name: str) -> tuple[int, float]:
        rule, score = rules[name], scores.get(name)
        if not rule.thresholds:
            return 4, -(score or 0)
        if (outcome := rule.classify(score)) != "allow":
            return int(outcome == "review"), -scores[name]
        nearness = (score or 0) / max(min(rule.thresholds.values()), 1e-9)
        return 2 if findings.find_unavailable(name) else 3, -nearness

    ranks = {name: compute_rank(name) for name in rules}
    names = sorted(ranks, key=ranks.__getitem__)
    count = max(MIN_PROMINENT, sum(group < 3 for group, _ in ranks.values()))
    return names[:count], sorted(names[count:], key=lambda name: -scores.get(name, 0))
