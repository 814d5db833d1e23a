"""The rules for finishing a job, and everything that commits with its verdict."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from figleaf.core.errors import ModerationError
from figleaf.database import (
    counters,
    embeddings,
    event_counts,
    history,
    jobs,
    records,
    review_queue,
    standing_decisions,
)
from figleaf.database.jobs import Job, JobResult, Lease, LockedResult
from figleaf.services.matching import MatchQuery, resolve_matches


def finish_jobs(
    connection: Connection, lease: Lease, results: Sequence[JobResult]
) -> list[JobResult]:
    """Store and return those of `results` whose jobs `lease` still covers.

    Their thumbnails, review queue entries, counters and history events join the transaction.
    """
    locked = jobs.lock_results(connection, lease, results)
    if not locked:
        return []
    # A decision, a hold or a removal may be newer than the lists that the batch was moderated with.
    standing_decisions.lock_decisions(connection, shared=True)
    current_matches = resolve_matches(connection, list(map(_build_match_query, locked)))
    review_seqs, thumbnails = [], []
    for index, (result, matches) in enumerate(zip(locked, current_matches, strict=True)):
        verdict = result.verdict.apply_matches(matches)
        job, analysis = result.job, verdict.analysis
        locked[index] = replace(result, verdict=verdict)
        if awaits_review := verdict.decision.outcome == "review":
            review_seqs.append(job.seq)
        if analysis and analysis.skin_map:
            thumbnails.append((job.seq, None if awaits_review else result.now, analysis))
    jobs.mark_done(connection, locked)
    records.insert_thumbnails(connection, thumbnails)
    embeddings.insert_embeddings(connection, locked)
    review_queue.enqueue_images(connection, review_seqs)
    counters.add_counters(connection, _count_verdicts(locked))
    events = [history.Change(row.job.seq, row.revision, row.verdict.decision) for row in locked]
    history.record_changes(connection, events)
    return list(locked)


def expire_leases(connection: Connection) -> list[Job]:
    """Requeue and return the jobs whose worker died or stalled; fail them after `MAX_ATTEMPTS`."""
    leases = jobs.lock_expired_leases(connection)
    for lease in leases:
        (job,) = lease.jobs
        if job.attempts < jobs.MAX_ATTEMPTS:
            jobs.requeue_lease(connection, lease)
        else:
            detail = f"a worker died or stalled on this image {job.attempts} times"
            error = ModerationError("worker_died", detail, is_retryable=True)
            finish_jobs(connection, lease, [JobResult.from_error(job, error)])
    counters.count_requeues(connection, "lease_expired", len(leases))
    return [lease.jobs[0] for lease in leases]


def record_rejection(
    connection: Connection, request: str, columns: Mapping[str, Any], detail: str
) -> str:
    """Store an `error` record for a rejected `request` that gets no response, and return its id.

    The same `request` and `detail` give the same record. It has no idempotency key, so that the
    corrected request can use that key. `columns` has the valid values of the request, by name.
    """
    image_id = hashlib.sha256(ascii((request, detail)).encode()).hexdigest()[:32]
    values = {"id": image_id, "policy": "default", "lane": "live", **columns}
    new_seqs = [row.seq for row in jobs.enqueue_jobs(connection, [values])]
    if lease := jobs.claim_jobs(connection, 1, seqs=new_seqs):
        error = ModerationError("refused", detail)
        finish_jobs(connection, lease, [JobResult.from_error(lease.jobs[0], error)])
    return image_id


def _build_match_query(result: JobResult) -> MatchQuery:
    job, verdict = result.job, result.verdict
    fingerprint = verdict.analysis.fingerprint if verdict.analysis else None
    return MatchQuery(job.sha256, job.policy, fingerprint, verdict.matches, job.caption)


def _count_verdicts(results: Sequence[LockedResult]) -> counters.Counters:
    counts = counters.Counters()
    for result in results:
        verdict, decision = result.verdict, result.verdict.decision
        counts.increment(counters.VERDICTS, decision.outcome)
        # The difference is negative after the clock was set back, and a counter must not decrease.
        latency_seconds = max(0, (result.now - result.accepted_at).total_seconds())
        counts.observe(counters.LATENCY, result.job.lane, latency_seconds)
        if result.revision == 1:
            event_counts.count_upload(counts, decision, result.accepted_at, result.now)
        if decision.outcome == "error":
            counts.increment(counters.ERRORS, decision.reasons[0].code)
        for stage, seconds in verdict.stage_seconds.items():
            counts.observe(counters.STAGES, stage, seconds)
        for name, score in verdict.findings.scores.items() if verdict.findings else ():
            counts.observe(counters.SCORES, name, score)
    return counts
