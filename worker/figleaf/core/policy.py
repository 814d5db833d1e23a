"""A policy: the thresholds and text rules that turn findings into outcomes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypedDict, get_args

from figleaf.core.findings import (
    BARE_SKIN,
    SEXUAL,
    SKIPPED,
    Detection,
    Findings,
    Reason,
    Thresholds,
)
from figleaf.core.text.rules import TextRule

Outcome = Literal["allow", "review", "block", "error"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
FLAGGED: tuple[Outcome, ...] = ("review", "block")
POLICY_NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,63}")
RECENT_DAYS = 30

Level = float | Literal["never"]
_NOT_RUN = Detection(
    coverage="unavailable", abstention=Reason("score_unavailable", "an earlier policy skipped it")
)


@dataclass(frozen=True)
class ScoreRule:
    """The thresholds that a policy applies to one score. None disables a threshold."""

    review: float | None = None
    block: float | None = None

    @property
    def thresholds(self) -> dict[Outcome, float]:
        """The enabled thresholds, in rising order of severity."""
        levels = zip(FLAGGED, (self.review, self.block), strict=True)
        return {outcome: level for outcome, level in levels if level is not None}

    def classify(self, score: float | None) -> Outcome:
        """Return the most severe outcome whose threshold `score` reaches, or "allow"."""
        for outcome, threshold in reversed(self.thresholds.items()):
            if score is not None and score >= threshold:
                return outcome
        return "allow"


class ContentRule(TypedDict):
    """One of the platform's own rules, which a block names as its ground."""

    name: str
    title: str
    reasons: list[str]  # an automatic block with one of these reason codes names this rule


@dataclass(frozen=True)
class Policy:
    name: str
    version: int = 1
    strict: bool = False  # start from the models' strict thresholds
    # By score name, then by "review" and "block". An omitted value is the model's default.
    scores: dict[str, dict[str, Level]] = field(default_factory=dict)
    skip_network_below: float | None = None
    rules: list[ContentRule] = field(default_factory=list)
    review_after_blocks: int | None = None  # of the uploader's records, within `recent_days`
    recent_days: int = RECENT_DAYS
    text_rules: tuple[TextRule, ...] = ()

    @classmethod
    def from_definition(cls, name: str, version: int, definition: dict[str, Any]) -> Self:
        text_rules = tuple(map(TextRule.from_json, definition.get("text_rules", ())))
        return replace(cls(name, version, **definition), text_rules=text_rules)

    @property
    def id(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def definition(self) -> dict[str, Any]:
        """The fields that affect a decision, as JSON."""
        fields = {key: x for key, x in vars(self).items() if key not in ("name", "version")}
        return fields | {"text_rules": list(map(vars, self.text_rules))}

    def find_rule_name(self, codes: Sequence[str]) -> str:
        """Return the first rule that one of the reason `codes` has, or else the first code."""
        names = (rule["name"] for code in codes for rule in self.rules if code in rule["reasons"])
        return next(names, codes[0])

    def resolve_rules(self, model_thresholds: Mapping[str, Thresholds]) -> dict[str, ScoreRule]:
        """Return the rule for each score that `model_thresholds` or this policy names."""
        rules = {}
        for name in {**model_thresholds, **self.scores}:
            levels: dict[str, Level | None] = {}
            if defaults := model_thresholds.get(name):
                review = defaults.strict if self.strict else defaults.review
                levels = {"review": review, "block": defaults.block}
            if name == BARE_SKIN and SEXUAL in model_thresholds:
                levels["review"] = None  # it only substitutes for a model of sexual content
            levels |= self.scores.get(name, {})
            if name == BARE_SKIN:
                levels["block"] = None  # bare skin is no evidence of a violation
            rules[name] = ScoreRule(**{key: x for key, x in levels.items() if x != "never"})
        return rules

    def get_required_scores(self) -> set[str]:
        """Return the names of the scores for which this policy sets a numeric threshold."""
        return {name for name, levels in self.scores.items() if {*levels.values()} - {"never"}}

    def should_skip(self, screening_score: float | None) -> bool:
        """Return whether skippable detectors omit a view that has `screening_score`."""
        return screening_score is not None and screening_score < (self.skip_network_below or 0)

    def needs_skipped_view(self, findings: Findings) -> bool:
        """Return whether `findings` skipped a view that this policy would not skip."""
        return any(
            detection == SKIPPED and not self.should_skip(findings.get_screening_score(index))
            for result in findings.results.values()
            for index, detection in enumerate(result.detections)
        )

    def mark_unscored_views(self, findings: Findings) -> Findings:
        """Return `findings`, with the skipped views that this policy needs as unavailable."""
        is_skippable = any(result.is_skippable for result in findings.results.values())
        if not (is_skippable and self.needs_skipped_view(findings)):
            return findings
        results = {}
        for name, result in findings.results.items():
            detections = tuple(
                _NOT_RUN
                if each == SKIPPED and not self.should_skip(findings.get_screening_score(index))
                else each
                for index, each in enumerate(result.detections)
            )
            results[name] = replace(result, detections=detections)
        return replace(findings, results=results)


DEFAULT_POLICY = Policy("default")
BUILT_IN_POLICIES = {"default": DEFAULT_POLICY, "strict": Policy("strict", strict=True)}
