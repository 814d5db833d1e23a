from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import exc, text, update

from figleaf.core.errors import ModerationError
from figleaf.database import counters, jobs, records, version_counters
from figleaf.database.jobs import JobResult
from figleaf.database.tables import changes, images, previews, skin_maps
from figleaf.services import retention, verdicts
from figleaf.storage.blobs import get_upload_key
from tests.database.rows import (
    backdate_column,
    claim_batch,
    count_rows,
    enqueue_images,
    expire_all_leases,
    finish_batch,
    read_record,
)
from tests.findings import FINDINGS


def get_job_ids(lease):
    return [job.id for job in lease.jobs]


def test_live_jobs_are_claimed_before_an_older_backfill(database, intake):
    old = enqueue_images(intake, 2, "backfill")
    new = enqueue_images(intake, 2, "live")
    assert [get_job_ids(claim_batch(database, 3)) for _ in range(2)] == [new, old]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_an_open_claim_locks_only_its_own_jobs(database, intake):
    enqueue_images(intake, 2)
    with database.write() as connection:
        assert jobs.claim_jobs(connection, 1) and claim_batch(database, 1)


def test_concurrent_claims_never_share_a_job(database, intake):
    ids = enqueue_images(intake, 60)
    with ThreadPoolExecutor(6) as pool:
        leases = pool.map(lambda _: claim_batch(database, 3), range(30))
    assert sorted(job_id for lease in leases if lease for job_id in get_job_ids(lease)) == sorted(
        ids
    )


def test_the_next_image_is_claimed_as_in_a_batch_of_one(database, intake):
    old, new = enqueue_images(intake, 1, "backfill"), enqueue_images(intake)
    lease = database.write_statement(jobs.claim_next_image)
    assert (get_job_ids(lease), lease.jobs[0].attempts) == (new, 0)
    expire_all_leases(database)
    lease = database.write_statement(jobs.claim_next_image)
    assert (get_job_ids(lease), lease.jobs[0].attempts) == (new, 1)
    assert len(finish_batch(database, lease)) == 1
    with database.write() as connection:
        connection.execute(update(images).values(has_video=True))
    assert database.write_statement(jobs.claim_next_image) is None
    assert get_job_ids(claim_batch(database)) == old


def test_the_claim_of_the_next_image_reports_changes_and_earlier_findings(database, intake):
    def claim_and_finish(content):
        enqueue_images(intake, content=content)
        lease = database.write_statement(jobs.claim_next_image)
        finish_batch(database, lease)
        return lease.total_version, lease.may_be_cached

    assert claim_and_finish(b"first") == (0, False)
    with database.write() as connection:
        for subject in ("models", "lists", "lists"):
            version_counters.increment_version(connection, subject)
    assert [claim_and_finish(b"second"), claim_and_finish(b"first")] == [(3, False), (3, True)]


def test_the_claim_of_a_batch_reports_earlier_findings_of_any_job(database, intake):
    def claim_and_finish(*contents):
        for content in contents:
            enqueue_images(intake, content=content)
        finish_batch(database, lease := claim_batch(database))
        return lease.total_version, lease.may_be_cached

    assert claim_and_finish(b"first", b"second") == (0, False)
    assert claim_and_finish(b"third", b"second", b"fourth") == (0, True)


def test_concurrent_claims_of_the_next_image_never_share_a_job(database, intake):
    ids = enqueue_images(intake, 30)
    with ThreadPoolExecutor(6) as pool:
        leases = pool.map(database.write_statement, [jobs.claim_next_image] * 40)
    assert sorted(lease.jobs[0].id for lease in leases if lease) == sorted(ids)


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_claiming_the_next_image_leaves_later_commits_durable(database, intake):
    enqueue_images(intake)
    with database.read() as connection:
        assert jobs.claim_next_image(connection)
        assert connection.scalar(text("SHOW synchronous_commit")) == "on"


def test_a_verdict_is_readable_as_a_record_and_in_the_view(database, intake):
    (image_id,) = enqueue_images(intake)
    finish_batch(database, claim_batch(database))
    assert read_record(database, image_id).findings == FINDINGS
    with database.read() as connection:
        row = connection.execute(text("SELECT * FROM verdicts")).one()
    assert (row.id, row.status, row.outcome, row.revision) == (image_id, "done", "allow", 1)
    assert (row.bare_skin, row.sexual, row.gore) == (0.25, None, None)


def test_a_worker_that_lost_its_lease_writes_nothing(database, intake):
    (image_id,) = enqueue_images(intake)
    stale = claim_batch(database)
    expire_all_leases(database)
    fresh = claim_batch(database)
    assert finish_batch(database, stale, "allow") == []
    assert len(finish_batch(database, fresh, "review")) == 1
    assert finish_batch(database, fresh, "review") == []
    assert (read_record(database, image_id).outcome, count_rows(database, changes)) == ("review", 1)
    with database.read() as connection:
        totals = counters.get_totals(connection)
    assert [totals.get_value(counters.VERDICTS, name) for name in ("allow", "review")] == [0, 1]


def test_a_renewed_lease_does_not_expire(database, intake):
    enqueue_images(intake)
    lease = claim_batch(database)
    backdate_column(database, images.c.due_at, 1)
    with database.write() as connection:
        jobs.renew_lease(connection, lease)
        assert verdicts.expire_leases(connection) == []


def test_only_the_job_that_repeatedly_crashes_workers_fails(database, intake):
    first, poison, last = enqueue_images(intake, 3)
    crash_count = 0
    while lease := claim_batch(database):
        if poison in get_job_ids(lease):
            crash_count += 1
            expire_all_leases(database)
        else:
            finish_batch(database, lease)
    assert crash_count == jobs.MAX_ATTEMPTS
    assert [read_record(database, job_id).outcome for job_id in (first, poison, last)] == [
        "allow",
        "error",
        "allow",
    ]
    assert read_record(database, poison).reasons[0].code == "worker_died"


def test_a_deferred_job_uses_no_attempt_and_waits_until_due(database, intake):
    enqueue_images(intake)
    lease = claim_batch(database)
    with database.write() as connection:
        jobs.defer_job(connection, lease, lease.jobs[0], 60)
    assert claim_batch(database) is None
    backdate_column(database, images.c.due_at, 1)
    (job,) = claim_batch(database).jobs
    assert (job.attempts, job.faults) == (0, 1)


def test_only_a_retryable_error_is_retried(database, intake):
    retryable, permanent = enqueue_images(intake, 2)
    lease = claim_batch(database)
    errors = ModerationError("a", "retryable", is_retryable=True), ModerationError("b", "permanent")
    with database.write() as connection:
        verdicts.finish_jobs(
            connection, lease, list(map(JobResult.from_error, lease.jobs, errors, strict=True))
        )
        assert [record.id for record in records.iter_retriable(connection)] == [retryable]
        assert jobs.retry_jobs(connection) == [retryable]
    assert read_record(database, retryable).outcome is None
    finish_batch(database, claim_batch(database))
    record = read_record(database, retryable)
    assert (record.outcome, record.revision) == ("allow", 2)
    assert read_record(database, permanent).outcome == "error"


def test_erasing_an_image_during_moderation_leaves_nothing(database, blobs, intake):
    (image_id,) = enqueue_images(intake)
    lease = claim_batch(database)
    assert retention.erase_image(database, blobs, image_id)
    assert finish_batch(database, lease, "review", skin_map=b"map", preview=b"preview") == []
    for table in (images, skin_maps, previews, changes):
        assert count_rows(database, table) == 0
    assert blobs.get(get_upload_key(image_id)) is None


def test_a_held_image_cannot_be_erased(database, blobs, intake):
    (image_id,) = enqueue_images(intake)
    with database.write() as connection:
        connection.execute(update(images).values(held=True))
    with pytest.raises(retention.ImageHeldError):
        retention.erase_image(database, blobs, image_id)
    assert read_record(database, image_id) is not None


@pytest.mark.parametrize(
    "values", [{"outcome": "allow"}, {"status": "done"}, {"status": "running"}]
)
def test_an_impossible_row_cannot_be_stored(database, intake, values):
    enqueue_images(intake)
    with pytest.raises(exc.IntegrityError), database.write() as connection:
        connection.execute(update(images).values(values))


def test_a_group_of_fetched_jobs_queues_only_those_whose_lease_holds(database):
    rows = [{"id": x, "policy": "default", "lane": "live", "url": f"http://a/{x}"} for x in "123"]
    with database.write() as connection:
        jobs.enqueue_jobs(connection, rows)
        lease = jobs.claim_jobs(connection, 3, to_fetch=True)
        first, second, third = lease.jobs
        lost = jobs.Lease("lost", lease.jobs)
        group = [(lost, first, "a"), (lease, first, "b"), (lost, second, "c"), (lease, third, "d")]
        fetched = [jobs.FetchedJob(*each) for each in group]
        assert jobs.check_fresh_leases(connection, fetched) == [False, True, False, True]
        assert jobs.mark_fetched(connection, fetched) == [False, True, False, True]
    assert [(x.id, x.sha256, x.attempts) for x in claim_batch(database).jobs] == [
        ("1", "b", 0),
        ("3", "d", 0),
    ]
