import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from figleaf.api.polling import VerdictPoller
from figleaf.core.errors import UnavailableError
from figleaf.database import records
from tests.api.clients import post_image, sqlite_only
from tests.database import rows
from tests.servers import wait_until


def test_waiting_request_returns_the_verdict(client, database):
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(client.post, "/v1/images?wait=1e9", content=b"bytes")
        rows.finish_batch(database, wait_until(lambda: rows.claim_batch(database)), "review")
    assert (pending.result().status_code, pending.result().json()["outcome"]) == (200, "review")


@sqlite_only
def test_wait_timeout_returns_the_queued_record(client, database):
    assert client.get(f"/v1/images/{post_image(client)}?wait=0.01").json()["status"] == "queued"
    assert client.post("/v1/images?wait=0.01", content=b"bytes").status_code == 202


@sqlite_only
def test_thousand_waiters_add_no_threads_and_survive_a_database_error(
    database, intake, monkeypatch
):
    queued_records = [
        rows.read_record(database, image_id) for image_id in rows.enqueue_images(intake, 20)
    ] * 50
    failures, get_done_records = [UnavailableError("unreachable")], records.get_done_records

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return get_done_records(*arguments)

    async def wait_for_all(poller):
        thread_count = threading.active_count()
        tasks = [
            asyncio.create_task(poller.wait_for_verdicts([record], 60)) for record in queued_records
        ]
        await asyncio.sleep(0)
        assert threading.active_count() <= thread_count
        rows.finish_batch(database, rows.claim_batch(database))
        return await asyncio.gather(*tasks)

    monkeypatch.setattr(records, "get_done_records", fail_once)
    with closing(VerdictPoller(database)) as poller:
        results = asyncio.run(wait_for_all(poller))
    assert [list(result) for result in results] == [[record.id] for record in queued_records]
    assert {record.status for result in results for record in result.values()} == {"done"}
    assert not failures
