"""The one function that turns findings, hash matches and a policy into an outcome."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from figleaf.core.findings import OCR, QR_CODE, SEXUAL, Findings, Reason
from figleaf.core.hashes import NO_MATCHES, TEST_IMAGE_HASHES, HashMatches, Match
from figleaf.core.policy import DEFAULT_POLICY, FLAGGED, Outcome, Policy, ScoreRule
from figleaf.core.views import WHOLE, ViewLocation

BLOCK_LIST, ALLOW_LIST, TEST_IMAGE = "block_list", "allow_list", "test_picture"
COPY_OF_HELD = "copy_of_held"
COPY_OF_ALLOWED, COPY_OF_BLOCKED = "copy_of_allowed", "copy_of_blocked"
LIST_ENTRY_REMOVED = "list_entry_removed"
ESCALATED = "escalated"
UPLOADER_BLOCKS = "uploader_blocks"
_COPY_REASON_CODES = COPY_OF_HELD, COPY_OF_ALLOWED, COPY_OF_BLOCKED, LIST_ENTRY_REMOVED
HASH_REASON_CODES = BLOCK_LIST, ALLOW_LIST, TEST_IMAGE, *_COPY_REASON_CODES
TEXT_UNAVAILABLE = "text_unavailable"
MAX_REASON_VIEWS = 16  # each gets a preview
MAX_DETAIL_LABELS = 3  # a reason's sentence only counts the other views


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    reasons: tuple[Reason, ...] = ()  # those that block come first
    view: ViewLocation = WHOLE  # the first reason's, or else the one nearest to a threshold
    rule: str | None = None  # the ground of a block; a moderator need not name one
    by_moderator: bool = False  # a moderator chose the outcome for this very record

    @property
    def preview_views(self) -> list[ViewLocation]:
        """The views that a moderator must see: the whole image, and each reason's in its frame."""
        if self.outcome not in FLAGGED:
            return []
        views = [view for reason in self.reasons for view in reason.views]
        return list(dict.fromkeys([WHOLE, *(view.whole_frame for view in views), *views]))


def decide_outcome(
    findings: Findings | Reason,
    policy: Policy = DEFAULT_POLICY,
    matches: HashMatches = NO_MATCHES,
    caption: str | None = None,
) -> Decision:
    """Return the outcome, its reasons, and for each reason the views that a moderator must see.

    `findings` is a `Reason` if the file could not be analyzed. Such a file can be blocked by its
    SHA-256, but is never allowed. Hash lists and moderators' decisions take precedence over scores
    and over the image's text. They concern the bytes, so the upload's `caption` is still checked.
    """
    views = {} if isinstance(findings, Reason) else {view.label: view for view in findings.views}
    blocks = [_build_block_list_reason(matches.blocked, views)] if matches.blocked else []
    if matches.decided == "block" and not blocks:
        blocks = [Reason(COPY_OF_BLOCKED, "a moderator blocked the same file")]
    if isinstance(findings, Reason):
        rule_name = _find_rule_name(blocks, policy, matches)
        return Decision("block" if blocks else "error", (*blocks, findings), rule=rule_name)

    reviews, unchecked, allows = list[Reason](), list[Reason](), list[Reason]()
    maxima = findings.get_maxima()
    gaps = [*findings.gaps, *_check_text_coverage(findings, policy)]
    can_allow = not blocks and not gaps
    if can_allow and matches.decided == "allow":
        allows = [Reason(COPY_OF_ALLOWED, "a moderator allowed the same file")]
    elif can_allow and matches.allowed:
        allows = [Reason(ALLOW_LIST, f"{matches.allowed.listed} is on the allow list")]
    else:
        rules = policy.resolve_rules(findings.thresholds)
        for name, (score, _) in maxima.items():
            if (outcome := rules[name].classify(score)) != "allow":
                reason = _build_threshold_reason(findings, name, rules[name], outcome)
                (blocks if outcome == "block" else reviews).append(reason)
        for name, rule in rules.items():
            # Without a network, an abstention means that nothing scored the view.
            unchecked += _check_coverage(findings, name, bool(rule.thresholds), SEXUAL in maxima)
    if policy.text_rules:
        caption = None if matches.is_caption_allowed else caption
        for outcome, reason in _apply_text_rules(policy, None if allows else findings, caption):
            (blocks if outcome == "block" else reviews).append(reason)
    reviews += [*dict.fromkeys(unchecked), *gaps]  # last, since the queue files by the first reason
    if not (allows or blocks):
        if matches.was_listed:
            reviews.append(Reason(LIST_ENTRY_REMOVED, "the block list no longer blocks it"))
        if not matches.held:  # a copy of a held image must get that reason
            reviews += _check_uploader(policy, matches.uploader_block_count)
    if matches.held and not blocks and not reviews:
        detail = "it matches an image that is held for an admin"
        reviews = [Reason(COPY_OF_HELD, detail, views.get(matches.held.view_label))]

    fallback_view = _find_riskiest_view(findings, maxima)
    reasons = [
        replace(each, view=each.view or fallback_view) for each in (blocks + reviews) or allows
    ]
    outcome = "block" if blocks else "review" if reviews else "allow"
    view = (reasons and reasons[0].view) or fallback_view
    return Decision(outcome, tuple(reasons), view, _find_rule_name(blocks, policy, matches))


def _find_rule_name(blocks: list[Reason], policy: Policy, matches: HashMatches) -> str | None:
    """Return the rule behind the blocking reasons `blocks`. A moderator's choice comes first."""
    if not blocks:
        return None
    return matches.decided_rule or policy.find_rule_name([reason.code for reason in blocks])


def _check_uploader(policy: Policy, block_count: int) -> list[Reason]:
    """Return the reason for review, if any, that the uploader's `block_count` gives."""
    if not (limit := policy.review_after_blocks) or block_count < limit:
        return []
    detail = f"{limit} or more of the uploader's images were blocked"
    return [Reason(UPLOADER_BLOCKS, f"{detail} within {policy.recent_days} days")]


def _check_text_coverage(findings: Findings, policy: Policy) -> list[Reason]:
    """Return a reason for review if `policy` has text rules, and some text was not read."""
    if not policy.text_rules:
        return []
    if not findings.has_text:
        return [Reason(TEXT_UNAVAILABLE, "the policy has text rules, and the text was not read")]
    for name in OCR, QR_CODE:
        for view, detection in findings.iter_detections(findings.results[name]):
            if detection.abstention:
                detail = f"the text was read only in part: {detection.abstention.detail}"
                return [_build_reason(TEXT_UNAVAILABLE, detail, view)]
    return []


def _apply_text_rules(
    policy: Policy, findings: Findings | None, caption: str | None
) -> Iterator[tuple[Outcome, Reason]]:
    """Yield the outcome and the reason of each text rule that matches `findings` or `caption`."""
    from figleaf.core.text import matching  # its libraries take long to import

    passages = matching.list_passages(findings, caption)
    for rule, found in matching.match_rules(policy.text_rules, passages):
        detail = f"the rule {rule.name} matches {matching.describe_matches(found)}"
        reason = _build_reason(rule.name, detail, *dict.fromkeys(match.view for match in found))
        yield rule.outcome, replace(reason, is_in_caption=found[0].source == matching.CAPTION)


def _check_coverage(
    findings: Findings, score_name: str, is_required: bool, has_network: bool
) -> list[Reason]:
    """Return the reason for review, if any, that the coverage of `score_name` gives."""
    if not (unavailable := findings.find_unavailable(score_name)):
        return []
    abstention = next(iter(unavailable.values()))
    if abstention and not has_network:
        return [_build_reason(abstention.code, abstention.detail, *unavailable)]
    cause = abstention.detail if abstention else "no active model computed it"
    detail = f"the policy needs the score {score_name}, which is unavailable: {cause}"
    return [_build_reason("score_unavailable", detail, *unavailable)] if is_required else []


def _find_riskiest_view(
    findings: Findings, maxima: dict[str, tuple[float, ViewLocation]]
) -> ViewLocation:
    """Return the view whose score is highest relative to its model's review threshold."""
    if len(findings.views) == 1 or not maxima:
        return WHOLE
    thresholds = findings.thresholds
    name = max(maxima, key=lambda name: maxima[name][0] / max(thresholds[name].nominal, 1e-9))
    return maxima[name][1]


def _build_threshold_reason(
    findings: Findings, name: str, rule: ScoreRule, outcome: Outcome
) -> Reason:
    """Return the reason for `outcome`, with each view that `rule` flags, highest score first."""
    scores = findings.get_view_scores(name)
    views = [view for view, score in scores.items() if rule.classify(score) != "allow"]
    views.sort(key=lambda view: -scores[view])
    score, limit = scores[views[0]], rule.thresholds[outcome]
    spec = ".2f" if 0.01 <= limit <= 0.99 else ".4f"  # two decimals would print 0.00 or 1.00
    return _build_reason(name, f"{name} {score:{spec}} is at or above {limit:{spec}}", *views)


def _build_block_list_reason(match: Match, views: dict[str, ViewLocation]) -> Reason:
    view = views.get(match.view_label)
    if match.listed in TEST_IMAGE_HASHES:
        detail = "this is Figleaf's test image, which is always blocked"
        return Reason(TEST_IMAGE, detail, view)
    if view is None:
        return Reason(BLOCK_LIST, f"{match.listed} is on the block list")
    detail = f"{match.distance} bits from {match.listed} on the block list"
    return _build_reason(BLOCK_LIST, detail, view)


def _build_reason(code: str, detail: str, *views: ViewLocation) -> Reason:
    """Return a reason that names the first `MAX_REASON_VIEWS` of `views`."""
    labels = [view.label for view in views[:MAX_DETAIL_LABELS]]
    if len(views) > MAX_DETAIL_LABELS:
        labels.append(f"and {len(views) - MAX_DETAIL_LABELS} more")
    if views != (WHOLE,):
        detail = f"{detail} ({'; '.join(labels)})"
    return Reason(code, detail, views[0], views[1:MAX_REASON_VIEWS])
