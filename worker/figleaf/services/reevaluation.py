"""Applies the current policies, lists and categories to stored findings, as new revisions.

Most records keep their outcome, so each is first screened with cached lists and no lock. Only
those that may change are locked, and decided again from the current state.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import batched

from sqlalchemy import Connection

from figleaf.core.decision import COPY_OF_HELD, TEXT_UNAVAILABLE, Decision, decide_outcome
from figleaf.core.findings import Findings
from figleaf.core.hashes import Fingerprint
from figleaf.core.policy import Outcome, Policy
from figleaf.database import (
    block_entries,
    embeddings,
    jobs,
    reevaluations,
    standing_decisions,
    uploaders,
    version_counters,
)
from figleaf.database.connection import Database
from figleaf.database.records import Record
from figleaf.database.reevaluations import Candidate
from figleaf.database.tables import FindingsJson
from figleaf.registry import catalog
from figleaf.services.policy_cache import PolicyCache
from figleaf.services.policy_file import get_active_thresholds
from figleaf.services.review.revisions import (
    StoredImage,
    decide_images,
    load_images,
    store_automatic_revisions,
)
from figleaf.services.stored_findings import CategoryRescorer
from figleaf.settings import Settings

PAGE_SIZE = 2_000  # records between checkpoints
TRANSACTION_SIZE = 50  # records; a live verdict waits for one such transaction at most
YIELD_SECONDS = 0.003  # after each; SQLite's other writers poll for the lock every millisecond

_SEVERITY: dict[Outcome | None, int] = {"allow": 0, "review": 1, "error": 1, "block": 2}


@dataclass(frozen=True)
class Revision:
    record: Record  # with its previous outcome, and the policy and findings of `decision`
    decision: Decision


class Reevaluation:
    """One run over the records that were created from `since` on. A `dry_run` writes nothing."""

    def __init__(
        self, settings: Settings, database: Database, since: datetime | None, *, dry_run: bool
    ) -> None:
        self._database, self._since, self._dry_run = database, since, dry_run
        self._cache = PolicyCache(with_removed=True)
        self._rescorer = CategoryRescorer(catalog.load_active_models(settings, database))
        with database.read() as connection:
            self._active_thresholds = get_active_thresholds(connection)
            versions = sorted(version_counters.get_versions(connection).items())
            # After any change of these, the records before a checkpoint are outdated again.
            self._inputs = repr((since and since.isoformat(), versions, self._rescorer.model_ids))
            self._before_seq = (
                0 if dry_run else reevaluations.get_checkpoint(connection, self._inputs)
            )
        self.record_count = 0
        self.outcomes = Counter[tuple[Outcome | None, Outcome]]()  # (previous, new)
        self.incomplete_count = 0  # records that lack a score which a new upload would get

    @property
    def is_resumed(self) -> bool:
        return self._before_seq > 0

    def run(self) -> Iterator[Revision]:
        """Yield each revision once it is committed, newest record first."""
        candidates = reevaluations.iter_candidates(
            self._database, self._rescorer.embedding_name, self._since, self._before_seq
        )
        for page in batched(candidates, PAGE_SIZE, strict=False):
            self._cache.refresh(self._database)
            with self._database.read() as connection:
                pairs = ((row, self._cache.get_policy(row.policy)) for row in page)
                block_counts = uploaders.count_earlier_blocks(connection, pairs)
                if seqs := [x.seq for x in page if self._may_change(x, block_counts[x.seq])]:
                    block_entries.refresh_cache(connection)
            for batch in batched(seqs, TRANSACTION_SIZE, strict=False):
                for revision in self._revise_records(batch):
                    self.outcomes[revision.record.outcome, revision.decision.outcome] += 1
                    yield revision
            self.record_count += len(page)
            self._set_checkpoint(page[-1].seq)
        self._set_checkpoint(None)

    def _set_checkpoint(self, before_seq: int | None) -> None:
        if not self._dry_run:
            with self._database.write(durable=False) as connection:
                reevaluations.set_checkpoint(connection, self._inputs, before_seq)

    def _may_change(self, row: Candidate, block_count: int) -> bool:
        """Return False if `row` would keep its outcome, given its uploader's `block_count`."""
        policy = self._cache.get_policy(row.policy)
        lists = self._cache.lists.bind_upload(row.policy, block_count)
        # The test image's hash is always listed, so it matches only what is blocked already.
        needs_pdq = lists.has_pdq_entries or row.outcome == "block"
        matches = lists.match(row.sha256, Fingerprint.from_bytes(row.pdq) if needs_pdq else None)
        if row.findings_json is None:
            return bool(matches.blocked or row.has_decided_copy or row.outcome != "error")
        findings = FindingsJson.parse_text(row.findings_json)
        findings = self._rescorer.rescore_findings(findings, row.embeddings)
        findings = _adapt_findings(findings, policy, row.policy_id, row.outcome)
        decision = decide_outcome(findings, policy, matches, row.caption)
        self.incomplete_count += not self._is_complete(findings, policy, decision)
        return bool(row.has_decided_copy or decision.outcome != row.outcome)

    def _revise_records(self, seqs: Sequence[int]) -> list[Revision]:
        """Decide the records `seqs` again, and store and return their revisions."""
        if self._dry_run:
            with self._database.read() as connection:
                images = load_images(connection, seqs, lock=False)
                return self._decide_images(connection, images)
        with self._database.write() as connection:
            standing_decisions.lock_decisions(connection, shared=True)
            revisions = self._decide_images(connection, load_images(connection, seqs))
            jobs.replace_findings(connection, [each.record for each in revisions])
            pairs = [(each.record, each.decision) for each in revisions]
            store_automatic_revisions(connection, pairs, None, "verdict")
        time.sleep(YIELD_SECONDS)
        return revisions

    def _decide_images(self, connection: Connection, images: list[StoredImage]) -> list[Revision]:
        """Return the revisions of those `images` that are neither held nor a moderator's."""
        images = [x for x in images[::-1] if not (x.record.held or x.history.last_decision)]
        contents = {}
        if name := self._rescorer.embedding_name:
            contents = embeddings.get_contents(connection, name, [x.record.id for x in images])
        records, inputs = [], []
        for image in images:
            record = adapted = image.record
            if record.findings:
                policy = self._cache.get_policy(image.policy_name)
                findings = self._rescorer.rescore_findings(record.findings, contents.get(record.id))
                record = replace(record, policy=policy.id, findings=findings)
                findings = _adapt_findings(findings, policy, image.record.policy, record.outcome)
                adapted = replace(record, findings=findings)
            records.append(record)
            inputs.append(replace(image, record=adapted))
        decisions = decide_images(connection, inputs)
        return [
            Revision(record, decision)
            for record, image, decision in zip(records, inputs, decisions, strict=True)
            if self._is_change(image, decision)
        ]

    def _is_change(self, image: StoredImage, decision: Decision) -> bool:
        """Return whether `decision` replaces the outcome. A milder one needs complete findings."""
        record = image.record
        if not record.findings or _SEVERITY[decision.outcome] >= _SEVERITY[record.outcome]:
            return decision.outcome != record.outcome
        if any(reason.code == COPY_OF_HELD for reason in record.reasons):
            return False  # a moderator must see it, even after the hold's release
        policy = self._cache.get_policy(image.policy_name)
        return self._is_complete(record.findings, policy, decision)

    def _is_complete(self, findings: Findings, policy: Policy, decision: Decision) -> bool:
        """Return whether `findings` has all by which `policy` would flag a new upload."""
        if any(
            reason.code in ("score_unavailable", TEXT_UNAVAILABLE) for reason in decision.reasons
        ):
            return False
        overrides_scores = decision.outcome == "allow" and decision.reasons  # by a list or a copy
        if overrides_scores or findings.models == self._rescorer.model_ids:
            return True
        rules, offered = policy.resolve_rules(self._active_thresholds), findings.thresholds
        return all(name in offered for name, rule in rules.items() if rule.thresholds)


def _adapt_findings(
    findings: Findings, policy: Policy, applied_id: str | None, outcome: Outcome | None
) -> Findings:
    """Return `findings` as `policy` sees them, given the policy that gave them `outcome`."""
    # A record from schema 0001 lacks the screening scores that justified its skipped views.
    is_unchanged = applied_id == policy.id and outcome == "allow"
    return findings if is_unchanged else policy.mark_unscored_views(findings)
