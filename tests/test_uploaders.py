"""An uploader's filter, counts, erasure and card, and the policy key `review_after_blocks`."""

import io
from contextlib import closing
from urllib.parse import quote

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import TEST_IMAGE_PATH
from figleaf.core.policy import Policy
from figleaf.core.upload_options import UploadOptions
from figleaf.database import tables, uploaders
from figleaf.services import policy_file, retention
from figleaf.services.replay import replay_policy
from figleaf.services.submissions import Submission
from figleaf.settings import load_settings
from figleaf.storage.blobs import UPLOADS
from figleaf.tasks.worker_process import WorkerProcess
from tests.api.clients import create_key_header, create_moderated_image, open_client, post_image
from tests.database import rows
from tests.database.reviews import Moderator, build_upload, store_result
from tests.hashing import create_skinless_image, encode_file

UPLOADER = "shop/7 é?%"
PATH = f"/v1/uploaders/{quote(UPLOADER)}"


@pytest.fixture
def client(database):
    with open_client(database) as test_client:
        yield test_client


@pytest.fixture
def ids(client, database):
    """The ids of `UPLOADER`'s allowed, blocked, held and queued record, oldest first."""
    create_moderated_image(client, database, query={"uploader_id": "shop"})
    queries = [{"uploader_id": UPLOADER, "content": bytes([n])} for n in range(4)]
    pairs = zip(("allow", "block", "review"), queries, strict=False)
    ids = [create_moderated_image(client, database, *pair) for pair in pairs]
    Moderator(database, "ada").decide(rows.read_record(database, ids[2]), "escalate")
    return [*ids, post_image(client, **queries[3])]


def test_filter_and_counts_cover_only_that_uploader(client, ids):
    def list_indexes(**filters):
        page = client.get("/v1/images", params={"uploader_id": UPLOADER, **filters}).json()
        return [ids.index(record["id"]) for record in page["items"]], page["next_cursor"]

    assert list_indexes() == ([3, 2, 1, 0], None)
    assert list_indexes(cursor=list_indexes(limit=3)[1])[0] == [0]
    assert list_indexes(outcome=["block", "error"], since="2020-01-01")[0] == [2, 1]
    assert [list_indexes(status=x)[0] for x in ("queued", "running", "done")] == [
        [3],
        [],
        [2, 1, 0],
    ]
    assert list_indexes(uploader_id="SHOP")[0] == []
    outcomes = {"allow": 1, "review": 0, "block": 2, "error": 0}
    expected = {
        "uploader_id": UPLOADER,
        "uploads": 4,
        "outcomes": outcomes,
        "pending": 1,
        "held": 1,
    }
    assert client.get(PATH).json() == expected
    assert client.get(f"/v1/uploaders/{quote(UPLOADER, safe='')}").json() == expected
    assert client.get("/v1/uploaders/shop/").json()["uploads"] == 0


def test_erasure_keeps_and_lists_held_records(client, database, blobs, ids, monkeypatch):
    monkeypatch.setattr(retention, "ERASURE_BATCH_SIZE", 2)
    key = create_key_header(database, "platform", "submit", "read", "review")
    assert client.delete(PATH, headers=key).status_code == 403
    assert client.delete("/v1/uploaders/shop%0A").is_client_error
    for invalid_id in ("", "a%00", "x" * 513):
        assert client.delete(f"/v1/uploaders/{invalid_id}").status_code == 422
    for count in (3, 0):
        assert client.delete(PATH).json() == {
            "uploader_id": UPLOADER,
            "erased": count,
            "held": [ids[2]],
        }
    assert [x["uploader_id"] for x in client.get("/v1/images").json()["items"]] == [
        UPLOADER,
        "shop",
    ]
    assert {name for name, _ in blobs.list(UPLOADS)} & set(ids) == {ids[2]}


def test_uploader_with_recent_blocks_goes_to_review(database, intake, notifier):
    allowed, blocked = encode_file(create_skinless_image(1)), TEST_IMAGE_PATH.read_bytes()
    policy, _ = policy_file.apply_policy(database, Policy("default", review_after_blocks=2))

    def moderate_uploads(*uploads):
        submissions = [
            Submission(io.BytesIO(content), options=UploadOptions(uploader_id=uploader_id))
            for uploader_id, content in uploads
        ]
        accepted = intake.accept(submissions, "live")
        worker.drain()
        return [rows.read_record(database, record.id) for record in accepted]

    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        uploads = [("a", blocked), ("a", allowed), ("b", allowed), ("a", blocked), ("a", allowed)]
        records = moderate_uploads(*uploads, (None, allowed))
        outcomes = [record.outcome for record in records]
        assert outcomes == ["block", "allow", "allow", "block", "review", "allow"]
        assert [reason.code for reason in records[4].reasons] == ["uploader_blocks"]
        assert rows.count_rows(database, tables.previews) == 3
        replay = replay_policy(database, Policy("default", review_after_blocks=1), None, None)
        assert replay.outcomes == {
            ("allow", "allow"): 2,
            ("allow", "review"): 1,
            ("review",) * 2: 1,
        }
        assert moderate_uploads(("a", allowed))[0].outcome == "review"
        rows.backdate_column(database, tables.images.c.updated_at, policy.recent_days * 86400 + 1)
        assert moderate_uploads(("a", allowed))[0].outcome == "allow"


def test_confirming_a_block_does_not_move_its_time(database):
    ada, policy = Moderator(database, "ada"), Policy("default", review_after_blocks=2)
    blocked, later = (
        store_result(database, build_upload() | {"uploader_id": "a"}, {"gore": score})
        for score in (0.99, 0.6)
    )

    def count_blocks():
        with database.read() as connection:
            earlier_count = uploaders.count_earlier_blocks(connection, [(later, policy)])[later.seq]
            return earlier_count, uploaders.count_recent_blocks(connection, "a", policy)

    blocked = ada.decide(blocked, "block")
    assert count_blocks() == (1, 1)
    rows.backdate_column(database, tables.changes.c.created_at, 31 * 86400)
    blocked = ada.decide(blocked, "block")
    assert count_blocks() == (0, 0)
    ada.decide(ada.decide(blocked, "allow"), "block")
    assert count_blocks() == (0, 1)


def test_earlier_blocks_are_counted_without_a_query_for_each_record(database):
    policy = Policy("default", review_after_blocks=2)
    pairs = [
        (store_result(database, build_upload() | {"uploader_id": "a"}, {"gore": score}), policy)
        for score in [0.6] * 7 + [0.99] * 33
    ]
    with database.read() as connection, rows.record_statements(database) as statements:
        counts = uploaders.count_earlier_blocks(connection, pairs)
    assert [counts[record.seq] for record, _ in pairs] == [0] * 8 + [1] + [2] * 31
    assert len(statements) <= 4 * len(pairs).bit_length()  # two bounds for each half


def test_policy_keys_are_validated_and_printed(tmp_path):
    file, policy = tmp_path / "p.toml", Policy("p", review_after_blocks=3, recent_days=7)
    file.write_text(policy_file.to_toml(policy, {}))
    assert policy_file.read_policy(file, {}) == policy
    for line in ("review_after_blocks = 0", "review_after_blocks = true", "recent_days = 1.5"):
        file.write_text(line)
        with pytest.raises(FigleafError, match=f"{line.split()[0]}: must be a whole number"):
            policy_file.read_policy(file, {})
