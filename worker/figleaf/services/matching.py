"""Brings hash matches up to date within a transaction: lists, holds and standing decisions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from figleaf.core.hashes import TEST_IMAGE_HASHES, Fingerprint, HashMatches
from figleaf.database import block_entries, holds, standing_decisions


@dataclass(frozen=True)
class MatchQuery:
    """An image, with the matches that a cache of the lists gave."""

    sha256: str | None
    policy_name: str
    fingerprint: Fingerprint | None
    matches: HashMatches
    caption: str | None


def resolve_matches(connection: Connection, queries: Sequence[MatchQuery]) -> list[HashMatches]:
    """Return the current matches for each of `queries`. The caller holds `lock_decisions`.

    A block-list match is dropped if its entries were removed, are limited to other policies, or
    were overridden by a later allow.
    """
    held_hashes = holds.get_held_hashes(connection)
    digests = {query.sha256 for query in queries if query.sha256}
    decisions = standing_decisions.get_decisions(connection, digests)
    listed = {match.listed for query in queries for match in query.matches.all_blocked}
    entries, names = block_entries.get_entries(connection, listed), {x.policy_name for x in queries}
    last_seqs = {(x.listed, name): x.seq for x in entries for name in names if x.applies_to(name)}
    resolved = []
    for query in queries:
        file_decisions = decisions[query.sha256, query.policy_name]
        decision = file_decisions.get_decision(query.caption)
        overridden_seq = decision.last_entry_seq if decision else 0
        blocked = tuple(
            match
            for match in query.matches.all_blocked
            if last_seqs.get((match.listed, query.policy_name), 0) > overridden_seq
            or match.listed in TEST_IMAGE_HASHES
        )
        overrides_hold = decision and decision.overrides_hold
        matches = replace(
            query.matches,
            held=None if overrides_hold else held_hashes.match(query.sha256, query.fingerprint),
            decided=decision.outcome if decision else None,
            decided_rule=decision.rule if decision else None,
            is_caption_allowed=file_decisions.is_caption_allowed(query.caption),
        )
        if blocked != matches.all_blocked:
            matches = replace(matches, blocked=next(iter(blocked), None), all_blocked=blocked)
        resolved.append(matches)
    return resolved
