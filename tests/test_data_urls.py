"""`data:` URLs, wherever a URL is accepted."""

import asyncio
import base64
import hashlib
import json
import random
from contextlib import ExitStack
from unittest.mock import Mock
from urllib.parse import quote_from_bytes

import pytest
from fastapi import Request

from figleaf.api.body_limits import BodyReader, SharedLimits
from figleaf.api.v1.data_url_spool import DataUrlSpool
from figleaf.client.sources import iter_items
from figleaf.core import data_urls
from figleaf.core.data_urls import DataUrl, InvalidDataUrlError
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.database.tables import images
from figleaf.storage.blobs import get_upload_key
from figleaf.tasks.submit_worker import SubmitTask
from tests.api.clients import open_client, parse_problem, sqlite_only

PREFIX = "data:image/png;base64,"
SMALL, LARGE = random.Random(0).randbytes(100), random.Random(1).randbytes(2**21)
HTTP_URL = "https://images.example/a.jpg"  # never fetched: these tests run no fetcher


def encode_url(content):
    return PREFIX + base64.b64encode(content).decode()


def read_rows(database):
    with database.read() as connection:
        return connection.execute(images.select().order_by(images.c.seq)).all()


def assert_stored(database, blobs, *contents):
    """Assert that each of `contents` is stored as an upload, and that no row has a data: URL."""
    rows = [row for row in read_rows(database) if row.sha256]
    assert [blobs.get(get_upload_key(row.id)) for row in rows] == list(contents)
    assert [row.sha256 for row in rows] == [hashlib.sha256(each).hexdigest() for each in contents]
    assert "base64," not in repr(read_rows(database))


@pytest.mark.parametrize("chunk_bytes", range(30, 37))
def test_every_encoding_is_decoded_across_chunks(monkeypatch, chunk_bytes):
    monkeypatch.setattr(data_urls, "CHUNK_BYTES", chunk_bytes)
    for content in (SMALL[:length] for length in (0, 1, 2, 3, 98, 99, 100)):
        for url in (
            encode_url(content),
            " DATA:;BASE64," + base64.encodebytes(content).decode(),
            PREFIX + base64.urlsafe_b64encode(content).decode().rstrip("="),
            PREFIX + quote_from_bytes(base64.b64encode(content), safe=""),
            "data:image/png," + quote_from_bytes(content),
        ):
            assert DataUrl.from_text(url).decode_in_place().read() == content


@pytest.mark.parametrize(
    "url", ["data:AAAA", PREFIX + "A", PREFIX + "AA*A", PREFIX + "AA==AAAA", "data:,é", "data:,a#b"]
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(InvalidDataUrlError):
        DataUrl.from_text(url).decode_in_place()


@pytest.mark.parametrize("chunk_bytes", [1, 2, 3, 7, 1000])
def test_json_is_split_at_any_chunk_boundary(chunk_bytes):
    value = {"items": [{"url": encode_url(SMALL), "external_id": '"url":"data:,é'}] * 2}
    text = json.dumps(value, indent=1).replace("/", r"\/").replace("=", r"\u003d").encode()

    async def iter_chunks():
        for start in range(0, len(text), chunk_bytes):
            yield text[start : start + chunk_bytes]

    with ExitStack() as stack:
        request = Request({"type": "http", "headers": []}, Mock())
        spool = DataUrlSpool(BodyReader(request, SharedLimits()), stack)
        first, second = json.loads(asyncio.run(spool.read_json(iter_chunks(), 1000)))["items"]
        for item in first, second:
            assert spool.resolve_url(item["url"]).decode_in_place().read() == SMALL
            assert item["external_id"] == value["items"][0]["external_id"]


@sqlite_only
@pytest.mark.parametrize("content", [SMALL, LARGE], ids=["small", "large"])
def test_http_routes_store_the_content_as_an_upload(database, blobs, content):
    url = encode_url(content)
    parts = [("url", (None, url)), ("url", (None, HTTP_URL)), ("file", ("a.png", b"file"))]
    with open_client(database, max_bytes=len(LARGE)) as client:
        assert client.post("/v1/images", json={"url": url, "external_id": "a"}).status_code == 202
        assert client.post("/v1/images", files=parts[:1]).status_code == 202
        client.post("/v1/batches", files=parts)
        items = [{"url": each} for each in (url, PREFIX + "*", HTTP_URL, url)]
        results = client.post("/v1/batches", json={"items": items}).json()["results"]
    assert [result["status"] for result in results] == [202, 422, 202, 202]
    assert_stored(database, blobs, content, content, content, b"file", content, content)


@sqlite_only
def test_limits_apply_to_the_content_and_to_the_rest_of_the_body(database):
    with open_client(database, max_bytes=len(LARGE) - 1) as client:
        for body, status in [
            ({"json": {"url": encode_url(LARGE)}}, 413),
            ({"files": {"url": (None, encode_url(LARGE))}}, 413),
            ({"json": {"url": encode_url(SMALL), "external_id": "a" * 2**20}}, 413),
            ({"files": {"url": (None, HTTP_URL + "a" * 2**15)}}, 400),
            ({"json": {"url": PREFIX}}, 422),
            ({"content": f'{{"url": "{PREFIX}AAAA'}, 422),
            ({"content": f'{{"url": "{PREFIX}\\xAAAAAAAA"}}'}, 422),
        ]:
            headers = {"Content-Type": "application/json"} if "content" in body else {}
            response = client.post("/v1/images", headers=headers, **body)
            assert parse_problem(response)[0] == status
            assert "base64," not in response.text
    assert read_rows(database) == []


def test_celery_task_stores_the_content_and_never_records_the_url(intake, database, blobs, caplog):
    caplog.set_level("INFO", "figleaf")
    task, url = SubmitTask(intake, database).run, encode_url(LARGE)
    task(url, "key")
    task(url, "key")
    task(url, url)  # the key is too long
    task(url + "*", "other key")
    assert [row.outcome for row in read_rows(database)] == [None, "error", "error"]
    assert_stored(database, blobs, LARGE)
    assert "base64," not in caplog.text


def test_submit_reads_arguments_lists_and_tables(tmp_path):
    small, large = encode_url(SMALL), encode_url(LARGE)
    (tmp_path / "a.txt").write_text(f"{large}\n'{small}'\n{HTTP_URL}\n{PREFIX}*\n")
    (tmp_path / "b.csv").write_text(f'external_id,url\nfirst,"{large}"\nsecond,{small}\n')
    items = list(iter_items([small], [tmp_path / "a.txt", tmp_path / "b.csv"], DEFAULT_LIMITS))
    assert [item.content for item in items] == [SMALL, LARGE, SMALL, HTTP_URL, b"", LARGE, SMALL]
    assert items[0].external_id == f"sha256:{hashlib.sha256(SMALL).hexdigest()}"
    assert [item.external_id for item in items[-2:]] == ["first", "second"]
    assert items[4].error.code == "unreadable"
    assert "base64," not in repr(items)
