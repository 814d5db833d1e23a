"""`caption`, `uploader_id` and `metadata`, through each way in."""

import json
import logging
from datetime import date

import pytest

from figleaf.core.upload_options import OPTION_NAMES, InvalidOptionError, UploadOptions
from figleaf.tasks.submit_worker import SubmitTask
from tests.api.clients import open_client, parse_problem, run_http_server, sqlite_only
from tests.client.test_submit import parse_records, run_submit
from tests.database import rows
from tests.service import KEY
from tests.tasks.test_submit_worker import read_records

URL = "https://images.example/a.jpg"
OPTIONS = {
    "caption": "<b>Zoë</b>\n=1+1 🙂",
    "uploader_id": "shop/7",
    "metadata": {"price": 9.5, "tags": ["é", None, True], "url": "data:,text"},
}
FIELDS = OPTIONS | {"metadata": json.dumps(OPTIONS["metadata"])}
FILE = ("file", ("a.png", b"bytes"))


def get_options(record):
    return {name: record[name] for name in OPTION_NAMES}


def test_options_reach_the_job_and_the_record_from_every_request_format(database):
    with open_client(database) as client:
        records = [
            client.post("/v1/images", **request).json()
            for request in (
                {"content": b"bytes", "params": FIELDS},
                {"files": [FILE], "data": FIELDS},
                {"json": {"url": URL, **OPTIONS}},
                {"json": {**OPTIONS, "url": "data:image/png;base64,Ynl0ZXM="}},
            )
        ]
        for request in (
            {"files": [FILE] * 2, "params": FIELDS},
            {"files": [FILE] * 2, "data": FIELDS},
            {"json": {"items": [{"url": URL}], **OPTIONS}},
            {"json": {"items": [{"url": URL, **OPTIONS}], "caption": "overridden"}},
        ):
            results = client.post("/v1/batches", **request).json()["results"]
            records += [result["record"] for result in results]
        assert list(map(get_options, records)) == [OPTIONS] * 10
        assert client.get(f"/v1/images/{records[0]['id']}").json() == records[0]
    job = rows.claim_batch(database).jobs[0]
    assert get_options(vars(job)) == OPTIONS
    assert "Zoë" not in repr(job)


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("caption", "x" * 4097, "4096 characters"),
        ("caption", "a\0", "NUL"),
        ("caption", "\ud800", "surrogate"),
        ("uploader_id", "x" * 513, "512 characters"),
        ("uploader_id", "a\nb", "control"),
        ("metadata", {"a": "é" * 2045}, "4096 bytes"),
        ("metadata", '{"a":' * 9 + "1" + "}" * 9, "8 levels"),
        ("metadata", "[" * 500_000, "8 levels|valid JSON"),
        ("metadata", '{"a": NaN}', "NaN"),
        ("metadata", '{"a": [1e999]}', "Infinity"),
        ("metadata", r'{"\u0000": 1}', "NUL"),
        ("metadata", r'{"a": "\udc00"}', "surrogate"),
        ("metadata", "[1]", "object"),
        ("metadata", 0, "object"),
        ("metadata", "{'a': 1}", "valid JSON"),
        ("metadata", {"a": date(2026, 1, 1)}, "no date"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_invalid_option_is_rejected_with_its_limit(name, value, expected):
    with pytest.raises(InvalidOptionError, match=f"^{name} .*({expected})"):
        UploadOptions.model_construct(**{name: value}).to_columns()


@sqlite_only
def test_invalid_option_rejects_only_its_own_item(database):
    with open_client(database) as client:
        response = client.post("/v1/images", json={"url": URL, "caption": "x" * 4097})
        assert parse_problem(response) == (422, "caption may have 4096 characters")
        response = client.post("/v1/batches", json={"items": [{"url": URL}], "metadata": [1]})
        assert parse_problem(response) == (422, "metadata must be a JSON object")
        response = client.post("/v1/images", files=[FILE], data={"metadata": "x" * 20_000})
        assert "'metadata' exceeds the limit of 16384 bytes" in parse_problem(response)[1]
        fields = {"caption": ["🙂" * 4096, "", ""], "metadata": ["{}", "[]", ""]}
        results = client.post("/v1/batches", files=[FILE] * 3, data=fields).json()["results"]
    assert [result["status"] for result in results] == [202, 422, 202]
    assert results[0]["record"]["metadata"] == {}
    assert get_options(results[2]["record"]) == dict.fromkeys(OPTION_NAMES)


@sqlite_only
def test_changed_option_never_gets_the_earlier_record(database):
    with open_client(database) as client:

        def post_url(key="key", **changes):
            body = {"url": URL, "external_id": "post-1"} | OPTIONS | changes
            return client.post("/v1/images", json=body, headers={"Idempotency-Key": key})

        first_id = post_url().json()["id"]
        assert (
            post_url(metadata=dict(reversed(OPTIONS["metadata"].items()))).json()["id"] == first_id
        )
        for changes in ({"caption": "x"}, {"caption": None}, {"uploader_id": 8}, {"metadata": {}}):
            assert post_url(**changes).status_code == 409
        assert post_url("another key", caption="edited").json()["id"] != first_id


def test_task_stores_options_and_a_rejection_keeps_the_valid_ones(intake, database, caplog):
    caplog.set_level(logging.INFO, "figleaf")
    task = SubmitTask(intake, database).run
    task(URL, "key", "post-1", "strict", "backfill", **OPTIONS)
    task(URL, "other key", **OPTIONS | {"caption": "Zoë\0"})
    accepted, rejected = (record.to_public_dict() for record in read_records(database))
    assert (get_options(accepted), accepted["policy"]) == (OPTIONS, "strict")
    assert (get_options(rejected), rejected["outcome"]) == (OPTIONS | {"caption": None}, "error")
    assert "NUL" in caplog.text
    assert "Zoë" not in caplog.text


@sqlite_only
def test_submit_sends_its_options_and_the_cells_of_a_list(database, tmp_path, monkeypatch):
    monkeypatch.setenv("FIGLEAF_API_KEY", KEY)
    url_list = tmp_path / "export.csv"
    url_list.write_text(
        "Caption,URL,Uploader ID,metadata\n"
        f'"#sale data:,x",{URL},7,"{{""a"": 1}}"\n,{URL},,\n{"x" * 20_000},{URL},,\n'
    )
    arguments = "--urls", url_list, "--json", "--backfill", "--uploader-id", "shop", "--caption"
    with run_http_server(database) as url:
        first, second = (parse_records(run_submit(*arguments, x, url=url)) for x in ("a", "b"))
    assert list(map(get_options, first[:2])) == [
        {"caption": "#sale data:,x", "uploader_id": "7", "metadata": {"a": 1}},
        {"caption": "a", "uploader_id": "shop", "metadata": None},
    ]
    assert "4096 characters" in first[2]["reasons"][0]["detail"]
    assert [first[index]["id"] == second[index]["id"] for index in (0, 1)] == [True, False]
