import errno
import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import TypeAdapter

from figleaf.database.records import ImageRecord
from figleaf.database.tables import images
from figleaf.storage import blobs as blob_store
from figleaf.storage.blobs import UPLOADS, get_upload_key
from tests.api.clients import create_moderated_image, open_client, parse_problem, sqlite_only
from tests.database import rows

IMAGE = b"\x89PNG\r\n--\0\xff=&" * 50
URL = "https://images.example/a.jpg?signature=SECRET"
FILE = {"file": ("a.png", IMAGE)}


def read_image_rows(database):
    with database.read() as connection:
        return connection.execute(images.select().order_by(images.c.seq)).all()


def test_upload_is_stored_intact_with_any_content_type(client, blobs):
    types = ("image/png", "application/x-www-form-urlencoded", "text/plain")
    variants = [{"content": IMAGE, "headers": {"Content-Type": media_type}} for media_type in types]
    variants += [{"content": IMAGE}, {"content": iter([IMAGE[:9], IMAGE[9:]])}, {"files": FILE}]
    for variant in variants:
        response = client.post("/v1/images", **variant)
        record = response.json()
        assert (response.status_code, record["status"], record["outcome"]) == (202, "queued", None)
        assert record["image"]["sha256"] == hashlib.sha256(IMAGE).hexdigest()
        assert blobs.get(get_upload_key(record["id"])) == IMAGE
        assert client.get(response.headers["location"]).json() == record


@sqlite_only
def test_spooled_upload_is_stored_intact(client, blobs):
    large = IMAGE * 4000
    for variant in ({"content": large}, {"files": {"file": large}}):
        assert blobs.get(get_upload_key(client.post("/v1/images", **variant).json()["id"])) == large


def test_options_come_from_the_query_the_form_or_json(client, database):
    options = {"external_id": "Zoë <1>", "policy": "strict", "lane": "backfill"}
    client.post("/v1/images", content=IMAGE, params=options)
    client.post("/v1/images", files=FILE, data=options)
    client.post("/v1/images", files=FILE, params=options, data=dict.fromkeys(options, ""))
    response = client.post("/v1/images", json={"url": URL, **options})
    actual = [(row.external_id, row.policy, row.lane) for row in read_image_rows(database)]
    assert actual == [tuple(options.values())] * 4
    assert read_image_rows(database)[-1].url == URL
    assert "SECRET" not in response.text


def test_invalid_request_is_rejected_with_its_cause_and_stores_nothing(client, database, blobs):
    as_json = {"Content-Type": "application/json"}
    as_form = {"Content-Type": "multipart/form-data; boundary=b"}
    truncated = (
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nhalf a file'
    )
    cases = [
        ({"content": b""}, 422, "empty"),
        ({"content": IMAGE, "params": {"polcy": "strict"}}, 422, "polcy"),
        ({"content": IMAGE, "params": {"policy": "lax"}}, 422, "no policy named 'lax'"),
        ({"content": IMAGE, "params": {"external_id": "a\0"}}, 422, "external_id"),
        ({"content": IMAGE, "params": {"wait": "nan"}}, 422, "wait"),
        ({"content": IMAGE, "headers": as_json}, 422, "JSON"),
        ({"content": b"[" * 100_000, "headers": as_json}, 422, "JSON"),
        ({"content": truncated, "headers": as_form}, 400, "truncated"),
        ({"content": IMAGE, "headers": as_form}, 400, "cannot be parsed"),
        ({"files": {"image": IMAGE}}, 422, "`file`"),
        ({"files": [("file", IMAGE)] * 2}, 400, "Too many files"),
        ({"files": FILE, "data": {"url": URL}}, 422, "one `file` or one `url`"),
        ({"files": FILE, "data": {"wait": "5"}}, 422, "wait"),
        ({"files": FILE, "data": {"lane": "live"}, "params": {"lane": "backfill"}}, 422, "lane"),
        ({"json": {"uri": URL}}, 422, "url"),
        ({"json": {"url": URL.replace("https", "ftp")}}, 422, "must start with"),
    ]
    for request, status, cause in cases:
        actual, detail = parse_problem(client.post("/v1/images", **request))
        assert (actual, cause in detail, "SECRET" in detail) == (status, True, False), detail
    assert (read_image_rows(database), list(blobs.list(UPLOADS))) == ([], [])


def test_concurrent_requests_with_one_idempotency_key_create_one_record(client, database, blobs):
    def send_upload(content, **query):
        key = {"Idempotency-Key": "k"}
        return client.post("/v1/images", content=content, headers=key, params=query)

    with ThreadPoolExecutor(8) as pool:
        ids = {response.json()["id"] for response in pool.map(send_upload, [IMAGE] * 8)}
    assert len(ids) == len(read_image_rows(database)) == len(list(blobs.list(UPLOADS))) == 1
    assert (
        parse_problem(send_upload(b"other"))[0]
        == parse_problem(send_upload(IMAGE, policy="strict"))[0]
        == 409
    )
    rows.finish_batch(database, rows.claim_batch(database))
    assert (send_upload(IMAGE).status_code, send_upload(IMAGE).json()["outcome"]) == (200, "allow")


def test_file_batch_has_a_result_per_item(database, blobs):
    files = [("file", content) for content in (b"one", b"", b"x" * 11, b"four", b"one")]
    fields = {"external_id": ["a", "b", "c", "", "a"], "idempotency_key": ["k", "", "", "k", "k"]}
    with open_client(database, max_bytes=10) as client:
        results = client.post("/v1/batches", files=files, data=fields).json()["results"]
    assert [result["status"] for result in results] == [202, 422, 413, 409, 202]
    assert results[0] == results[4]
    assert results[1]["problem"]["detail"] == "the file is empty"
    assert blobs.get(get_upload_key(results[0]["record"]["id"])) == b"one"
    assert len(list(blobs.list(UPLOADS))) == 1


def test_url_batch_is_idempotent_under_one_key(client, database):
    items = [{"url": URL}, {"url": "nowhere"}, {"url": URL, "policy": "default"}]
    items += [{"url": URL, "external_id": "\0"}, {"url": URL, "policy": "\0"}]
    request = {"json": {"items": items, "policy": "strict"}, "headers": {"Idempotency-Key": "k"}}
    first, second = (client.post("/v1/batches", **request).json() for _ in range(2))
    assert first == second
    assert [result["status"] for result in first["results"]] == [202, 422, 202, 422, 422]
    assert [row.policy for row in read_image_rows(database)] == ["strict", "default"]


@sqlite_only
def test_invalid_batch_is_rejected_entirely(client, database):
    two_files = [("file", b"a"), ("file", b"b")]
    cases = [
        ({"files": two_files, "data": {"external_id": "a"}}, 422),
        ({"files": two_files, "params": {"policy": "lax"}}, 422),
        ({"files": two_files * 51}, 400),
        ({"json": {"items": [{"url": URL}] * 101}}, 422),
        ({"content": IMAGE}, 415),
    ]
    for request, status in cases:
        assert parse_problem(client.post("/v1/batches", **request))[0] == status
    assert read_image_rows(database) == []


def test_full_lane_returns_retry_after_and_leaves_the_other_open(database):
    with open_client(database, max_backfill=1) as client:
        lanes = ("backfill", "backfill", "live")
        responses = [client.post(f"/v1/images?lane={lane}", content=IMAGE) for lane in lanes]
    assert [response.status_code for response in responses] == [202, 429, 202]
    assert int(responses[1].headers["retry-after"]) > 0
    assert len(read_image_rows(database)) == 2


@sqlite_only
@pytest.mark.parametrize("disk", ["storage", "spool"])
def test_a_full_disk_accepts_nothing(disk, client, database, monkeypatch):
    def raise_no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    if disk == "spool":
        monkeypatch.setattr(tempfile, "TemporaryFile", raise_no_space)
    else:
        monkeypatch.setattr(blob_store, "MIN_FREE_BYTES", 2**62)
    for variant in ({"content": IMAGE * 2000}, {"files": {"file": IMAGE * 2000}}):
        response = client.post("/v1/images", **variant)
        assert (parse_problem(response)[0], "retry-after" in response.headers) == (503, True)
    assert read_image_rows(database) == []


@sqlite_only
def test_record_matches_its_openapi_type(client, database):
    record = client.get(f"/v1/images/{create_moderated_image(client, database)}").json()
    assert TypeAdapter(ImageRecord).validate_python(record, extra="forbid") == record
