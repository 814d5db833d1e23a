from concurrent.futures import ThreadPoolExecutor

from figleaf.core.decision import Decision
from figleaf.core.findings import Reason
from figleaf.core.views import WHOLE
from figleaf.database import jobs
from figleaf.database.history import Change
from tests.api.clients import create_moderated_image
from tests.database import rows


def test_feed_lists_a_verdict_and_then_a_moderators_decision(client, database):
    image_id = create_moderated_image(client, database, "review", {"external_id": "post-1"})
    first = client.get("/v1/changes").json()
    with database.write() as connection:
        seq = rows.read_record(database, image_id).seq
        jobs.revise_verdicts(connection, [Change(seq, 2, Decision("block"), "alice", "block")])
    second = client.get("/v1/changes", params={"cursor": first["next_cursor"]}).json()
    fields = ("id", "external_id", "revision", "outcome", "decided_by")
    assert [[item[name] for name in fields] for item in first["items"] + second["items"]] == [
        [image_id, "post-1", 1, "review", None],
        [image_id, "post-1", 2, "block", "alice"],
    ]
    third = client.get("/v1/changes", params={"cursor": second["next_cursor"]}).json()
    assert third == {"items": [], "next_cursor": second["next_cursor"]}


def test_reader_misses_no_change_while_workers_commit_concurrently(client, database, intake):
    ids = rows.enqueue_images(intake, 100)

    def finish_jobs():
        while lease := rows.claim_batch(database, 1):
            rows.finish_batch(database, lease)

    feed_ids, cursor, finished = [], "", False
    with ThreadPoolExecutor(4) as pool:
        workers = [pool.submit(finish_jobs) for _ in range(4)]
        while not finished:
            finished = all(worker.done() for worker in workers)
            page = client.get("/v1/changes", params={"cursor": cursor}).json()
            feed_ids += [item["id"] for item in page["items"]]
            cursor = page["next_cursor"]
    assert sorted(feed_ids) == sorted(ids)


def test_reason_has_only_code_and_detail_in_every_response(client, database):
    image_id = create_moderated_image(client, database, "review")
    decision = Decision("block", (Reason("bare_skin", "A detail.", WHOLE),))
    with database.write() as connection:
        seq = rows.read_record(database, image_id).seq
        jobs.revise_verdicts(connection, [Change(seq, 2, decision, "alice", "block")])
    for path in ("/v1/images", "/v1/changes", f"/v1/images/{image_id}/history"):
        reasons = client.get(path).json()["items"][-1]["reasons"]
        assert reasons == [{"code": "bare_skin", "detail": "A detail."}]
