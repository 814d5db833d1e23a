import pytest

from figleaf.api.v1 import lists
from tests.api.clients import create_moderated_image, parse_problem, post_image, sqlite_only
from tests.hashing import (
    compute_fingerprint,
    compute_pdq,
    compute_sha256,
    create_skinless_image,
    encode_file,
)

IMAGE = encode_file(create_skinless_image(1))
PDQ, SHA256 = compute_pdq(IMAGE).value.hex(), compute_sha256(b"bytes").value.hex()
BLOCK = "/v1/lists/block"


def create_hashed_image(client, database):
    query = {"external_id": "post-1"}
    return create_moderated_image(
        client, database, query=query, pdq=compute_fingerprint(IMAGE).to_bytes()
    )


def test_adding_a_hash_reports_the_earlier_records_and_leaves_their_outcome(client, database):
    image_id = create_hashed_image(client, database)
    added = client.post(BLOCK, json={"pdq": PDQ.upper(), "note": "spam"}).json()
    matched = {"kind": "pdq", "hash": PDQ}
    match = {"id": image_id, "external_id": "post-1", "outcome": "allow", "distance": 0}
    assert (added["added"], added["hashes"], added["next_cursor"]) == (1, [matched], None)
    assert added["matches"] == [match | {"matched": matched}]
    assert client.post(BLOCK, json={"pdq": PDQ}).json()["added"] == 0
    (entry,) = client.get(BLOCK).json()["items"]
    assert (entry["hash"], entry["note"], bool(entry["added_by"])) == (PDQ, "spam", True)
    assert [client.delete(f"{BLOCK}/pdq/{PDQ}").status_code for _ in range(2)] == [204, 404]


def test_a_record_is_blocked_by_both_hashes_and_allowed_by_its_bytes(client, database):
    body = {"image_id": create_hashed_image(client, database)}
    for name in ("block", "allow"):
        client.post(f"/v1/lists/{name}", json=body)
    assert client.get(f"{BLOCK}/export").text == f"sha256:{SHA256}\npdq:{PDQ}\n"
    assert client.get("/v1/lists/allow/export", params={"kind": "sha256"}).text == f"{SHA256}\n"


def test_search_and_list_resume_from_their_cursors(client, database, monkeypatch):
    def collect_pages(path, key, **query):
        page = client.get(path, params=query).json()
        remaining = page["next_cursor"] and collect_pages(
            path, key, **query | {"cursor": page["next_cursor"]}
        )
        return page[key] + (remaining or [])

    monkeypatch.setattr(lists, "MAX_MATCHES", 2)
    ids = [create_hashed_image(client, database) for _ in range(3)]
    text = f"{PDQ}\r\n{'0' * 64}\r\n{'f' * 64}"
    added = client.post(f"{BLOCK}/import?kind=pdq", content=text.encode("utf-16")).json()
    assert (added["added"], len(added["matches"]), bool(added["next_cursor"])) == (3, 2, True)
    assert [match["id"] for match in collect_pages(f"{BLOCK}/matches", "matches", limit=2)] == ids[
        ::-1
    ]
    assert [entry["hash"] for entry in collect_pages(BLOCK, "items", limit=2)] == text.split()


@sqlite_only
@pytest.mark.parametrize(
    ("path", "arguments", "status", "cause"),
    [
        ("allow", {"json": {"pdq": PDQ}}, 422, "SHA-256 only"),
        ("block", {"json": {"pdq": PDQ, "sha256": SHA256}}, 422, "exactly one"),
        ("block", {"json": {"sha256": SHA256[1:]}}, 422, "sha256"),
        ("block", {"json": {"image_id": "0" * 32}}, 404, "no such image"),
        ("block/import", {"content": f"pdq:{PDQ}\n{SHA256}"}, 422, "line 2 could be"),
        ("block/import", {"files": {"file": f"pdq:{PDQ}"}}, 415, "--data-binary"),
    ],
)
def test_invalid_addition_is_rejected_and_adds_nothing(client, path, arguments, status, cause):
    actual_status, detail = parse_problem(client.post(f"/v1/lists/{path}", **arguments))
    assert (actual_status, cause in detail) == (status, True)
    assert client.get(BLOCK).json()["items"] == []


@sqlite_only
def test_image_cannot_be_blocked_before_it_has_a_pdq_hash(client):
    assert parse_problem(client.post(BLOCK, json={"image_id": post_image(client)}))[0] == 422
