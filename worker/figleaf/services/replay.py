"""Replay of a policy over stored findings, to show which outcomes it would change."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any

from sqlalchemy import Connection, Row, exists, select

from figleaf.core.decision import HASH_REASON_CODES, TEXT_UNAVAILABLE, Decision, decide_outcome
from figleaf.core.findings import SKIPPED, Findings
from figleaf.core.hashes import HashMatches
from figleaf.core.policy import FLAGGED, Outcome, Policy
from figleaf.database import counters, policies, uploaders
from figleaf.database.clock import from_now
from figleaf.database.connection import Database
from figleaf.database.search import PAGE_SIZE, iter_newest_first
from figleaf.database.tables import IS_REVISION, changes, images

MAX_EXAMPLES = 10


@dataclass
class ReplayResult:
    # Replayed records, by (outcome under their own policy, outcome under the new policy).
    outcomes: Counter[tuple[Outcome, Outcome]] = field(default_factory=Counter)
    flags_lost: int = 0
    confirmed_flags_lost: int = 0  # of images that a moderator blocked
    lost_examples: list[str] = field(default_factory=list)  # ids, newest first
    # Excluded records.
    errors: int = 0
    hash_matched: int = 0
    network_needed: int = 0  # the network was skipped, and the new policy would run it
    without_text: int = 0  # the new policy has text rules, and only the unread text could flag it
    # Migrated from schema 0001, which did not store each view's screening score.
    without_view_scores: int = 0
    # Replayed records for which no model offered a score that the new policy names, by score.
    missing_scores: Counter[str] = field(default_factory=Counter)
    network_runs: int = 0
    network_runs_saved: int = 0
    network_seconds: float = 0  # the service's mean for one image


def replay_policy(
    database: Database, policy: Policy, policy_name: str | None, days: float | None
) -> ReplayResult:
    """Replay `policy` over the records of the last `days` that requested `policy_name`.

    None disables either filter.
    """
    with database.read() as connection:
        policies_by_id = policies.get_policies_by_id(connection)
        result = ReplayResult(network_seconds=_get_mean_network_seconds(connection))
    has_decision = exists().where(changes.c.image_seq == images.c.seq, changes.c.kind != "verdict")
    has_decision = has_decision.where(IS_REVISION)
    columns = images.c[
        "seq",
        "id",
        "outcome",
        "reasons",
        "findings",
        "policy_id",
        "uploader_id",
        "created_at",
        "caption",
    ]
    query = select(*columns, has_decision.label("has_decision")).where(images.c.status == "done")
    if policy_name:
        query = query.where(images.c.policy == policy_name)
    if days:
        query = query.where(images.c.created_at > from_now(-days * 86400))
    for page in batched(iter_newest_first(database, query), PAGE_SIZE, strict=False):
        # A version that was applied after this replay began counts as `policy`.
        pairs = [(row, policies_by_id.get(row.policy_id, policy)) for row in page]
        with database.read() as connection:
            old_counts = uploaders.count_earlier_blocks(connection, pairs)
            new_counts = uploaders.count_earlier_blocks(connection, ((x, policy) for x in page))
        for row, old in pairs:
            if row.findings is None:
                result.errors += 1
            elif any(reason.code in HASH_REASON_CODES for reason in row.reasons):
                result.hash_matched += 1
            else:
                _replay_record(result, row, old, policy, (old_counts[row.seq], new_counts[row.seq]))
    return result


def _replay_record(
    result: ReplayResult, row: Row[Any], old: Policy, new: Policy, block_counts: tuple[int, int]
) -> None:
    """Decide `row` under the policies `old` and `new`, and add the difference to `result`.

    `block_counts` has the uploader's earlier blocks under each of them.
    """
    findings: Findings = row.findings
    # Without a network, `skip_network_below` has no effect, so a migrated record is sufficient.
    is_migrated = any(item.is_skippable and not item.version for item in findings.results.values())
    lacks_view_scores = is_migrated and len(findings.views) > 1
    if lacks_view_scores and new.skip_network_below != old.skip_network_below:
        result.without_view_scores += 1
        return
    if not lacks_view_scores and new.needs_skipped_view(findings):
        result.network_needed += 1
        return
    replayed = _apply_skip_threshold(findings, new)
    old_matches, new_matches = (HashMatches(uploader_block_count=x) for x in block_counts)
    before = _decide_offered_scores(findings, old, old_matches, row.caption)
    after = _decide_offered_scores(replayed, new, new_matches, row.caption)
    if not findings.has_text and [x.code for x in after.reasons] == [TEXT_UNAVAILABLE]:
        result.without_text += 1
        return
    result.outcomes[before.outcome, after.outcome] += 1
    result.network_runs += _has_network_score(findings)
    result.network_runs_saved += _has_network_score(findings) and not _has_network_score(replayed)
    result.missing_scores.update(new.scores.keys() - findings.thresholds.keys())
    if before.outcome in FLAGGED and after.outcome == "allow":
        result.flags_lost += 1
        result.confirmed_flags_lost += row.has_decision and row.outcome == "block"
        if len(result.lost_examples) < MAX_EXAMPLES:
            result.lost_examples.append(row.id)


def _apply_skip_threshold(findings: Findings, policy: Policy) -> Findings:
    """Return `findings` without the detections that `policy` would have skipped."""
    screening_scores = map(findings.get_screening_score, range(len(findings.views)))
    skips = list(map(policy.should_skip, screening_scores))
    results = dict(findings.results)
    for name, result in results.items():
        if result.is_skippable:
            pairs = zip(skips, result.detections, strict=True)
            detections = tuple(SKIPPED if skip else detection for skip, detection in pairs)
            results[name] = replace(result, detections=detections)
    return replace(findings, results=results)


def _decide_offered_scores(
    findings: Findings, policy: Policy, matches: HashMatches, caption: str | None
) -> Decision:
    """Decide without the thresholds of scores that no model offered when `findings` were made."""
    scores = {name: policy.scores[name] for name in policy.scores if name in findings.thresholds}
    return decide_outcome(findings, replace(policy, scores=scores), matches, caption)


def _has_network_score(findings: Findings) -> bool:
    results = (result for result in findings.results.values() if result.is_skippable)
    return any(detection.scores for result in results for detection in result.detections)


def _get_mean_network_seconds(connection: Connection) -> float:
    totals, stages = counters.get_totals(connection), counters.STAGES
    run_count = sum(totals.get_value(stages, "network", bound) for bound in (*stages.bounds, "inf"))
    return totals.get_value(stages, "network", counters.SUM) / run_count if run_count else 0
