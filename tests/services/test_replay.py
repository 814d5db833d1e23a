from dataclasses import replace

import pytest

from figleaf.core.decision import Decision, decide_outcome
from figleaf.core.findings import SKIPPED, Reason
from figleaf.core.policy import DEFAULT_POLICY, Policy
from figleaf.database import jobs, policies
from figleaf.database.history import Change
from figleaf.database.jobs import JobResult
from figleaf.database.tables import images
from figleaf.services import verdicts
from figleaf.services.replay import replay_policy
from tests.database.rows import (
    backdate_column,
    claim_batch,
    enqueue_images,
    finish_batch,
    read_record,
)
from tests.findings import ABSTAINED, build_findings, build_verdict


@pytest.fixture
def store_findings(database, intake):
    def store_findings(findings, policy=DEFAULT_POLICY, decision=None):
        (image_id,), lease = enqueue_images(intake), claim_batch(database)
        seconds = {"network": 0.01} if "sexual" in findings.scores else {}
        decision = decision or decide_outcome(findings, policy)
        verdict = build_verdict(decision, findings, policy, stage_seconds=seconds)
        result = JobResult(lease.jobs[0], verdict)
        with database.write() as connection:
            verdicts.finish_jobs(connection, lease, [result])
        return read_record(database, image_id)

    return store_findings


def test_replay_counts_changed_outcomes_and_excludes_hash_matches_and_errors(
    database, intake, store_findings
):
    lost, confirmed, _, _ = (
        store_findings(build_findings(sexual=score)) for score in (0.55, 0.6, 0.85, 0.1)
    )
    with database.write() as connection:
        jobs.revise_verdicts(
            connection, [Change(confirmed.seq, 2, Decision("block"), "ada", "block")]
        )
    store_findings(
        build_findings(sexual=0.55), decision=Decision("block", (Reason("block_list", ""),))
    )
    enqueue_images(intake)
    finish_batch(database, claim_batch(database), "allow", findings=None)
    scores = {"sexual": {"review": 0.7, "block": 0.8}, "gore": {"block": 0.5}}
    result = replay_policy(database, Policy("new", scores=scores), None, None)
    assert result.outcomes == {("review", "allow"): 2, ("review", "block"): 1, ("allow",) * 2: 1}
    assert (result.flags_lost, result.confirmed_flags_lost) == (2, 1)
    assert result.lost_examples == [confirmed.id, lost.id]
    assert (result.hash_matched, result.errors, result.missing_scores) == (1, 1, {"gore": 4})


def test_skip_threshold_saves_network_runs_and_loses_the_flags_below_it(database, store_findings):
    store_findings(build_findings(bare_skin=0.01, sexual=0.0, gore=0.9))
    store_findings(build_findings(bare_skin=0.01, sexual=0.0, gore=0.0))
    store_findings(build_findings(bare_skin=0.5, sexual=0.6, gore=0.0))
    store_findings(build_findings(bare_skin=ABSTAINED, sexual=0.6))
    frames = build_findings({"bare_skin": 0.3, "sexual": 0.1}, {"bare_skin": 0.05, "sexual": 0.6})
    store_findings(frames)
    migrated = {name: replace(result, version="") for name, result in frames.results.items()}
    store_findings(replace(frames, results=migrated))
    result = replay_policy(database, Policy("new", skip_network_below=0.1), None, None)
    assert (result.network_runs_saved, result.network_runs) == (2, 5)
    assert result.network_seconds == pytest.approx(0.01)
    assert (result.flags_lost, result.without_view_scores) == (2, 1)


def test_records_that_need_a_skipped_network_are_excluded(database, store_findings):
    with database.write() as connection:
        cheap, _ = policies.store_policy(connection, Policy("cheap", skip_network_below=0.2))
    for score in (0.01, 0.15):
        store_findings(build_findings(bare_skin=score, sexual=SKIPPED), cheap)
    thresholds = (0.2, 0.1, None)
    results = [
        replay_policy(database, replace(cheap, skip_network_below=threshold), None, None)
        for threshold in thresholds
    ]
    assert [(result.outcomes.total(), result.network_needed) for result in results] == [
        (2, 0),
        (1, 1),
        (0, 2),
    ]


def test_replay_filters_by_policy_name_and_age(database, store_findings):
    store_findings(build_findings(sexual=0.1))
    backdate_column(database, images.c.created_at, 3 * 86400)
    store_findings(build_findings(sexual=0.1))
    scopes = [("default", None), ("strict", None), (None, 2)]
    results = [replay_policy(database, DEFAULT_POLICY, *scope) for scope in scopes]
    assert [result.outcomes.total() for result in results] == [2, 0, 1]
