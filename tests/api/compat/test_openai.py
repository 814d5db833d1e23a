"""What is specific to `POST /v1/moderations`."""

import pytest

from figleaf.database.tables import images
from tests.api.clients import sqlite_only
from tests.api.compat.clients import OpenAiClient, build_image_part
from tests.database.rows import backdate_column, count_rows, read_record
from tests.shapes import BLUE, GREY, create_png
from tests.sites import StubServer, respond_with

pytestmark = sqlite_only

HARMLESS, FLAGGED = build_image_part(create_png(BLUE)), build_image_part(create_png(GREY))
TEXT = {"type": "text", "text": 'a "url": "data:,x"'}


def test_each_image_gets_a_record_with_all_the_text_as_its_caption(start_service, database):
    parts = [TEXT, HARMLESS, FLAGGED, {"type": "text", "text": "ünïcode"}]
    result = OpenAiClient(start_service()).call(input=parts, model="strict")
    records = [read_record(database, image_id) for image_id in result.record_id.split(", ")]
    assert [record.outcome for record in records] == ["allow", "review"]
    assert {(x.caption, x.policy) for x in records} == {(f"{TEXT['text']}\nünïcode", "strict@1")}
    assert result.body.flagged
    assert result.headers["figleaf-outcome"] == "review"


def test_one_unusable_image_fails_the_call(start_service, database):
    client = OpenAiClient(start_service())
    for source in (b"<html>", "ftp://example.invalid/a.png"):
        result = client.call(input=[HARMLESS, build_image_part(source)])
        assert result.error == "BadRequestError"
        assert read_record(database, result.record_id.split(", ")[0])


def test_url_is_fetched_again_for_a_retry_and_a_failed_fetch_is_an_error(
    start_service, monkeypatch
):
    files = (respond_with(body=create_png(colours)) for colours in (BLUE, GREY))
    with StubServer(*files, respond_with(404)) as site:
        monkeypatch.setenv("FIGLEAF_FETCH_ALLOW", site.url)
        client = OpenAiClient(start_service(), headers={"X-Stainless-Retry-Count": "1"})
        first, changed, missing = (client.moderate(f"{site.url}/a?sig=secret") for _ in range(3))
    assert (first.is_clean, changed.body.flagged) == (True, True)
    assert (missing.error, missing.code) == ("BadRequestError", "invalid_image_url")
    assert "secret" not in missing.message


def test_retry_matches_only_a_recent_identical_request(start_service, database):
    client = OpenAiClient(start_service(), headers={"X-Stainless-Retry-Count": "1"})
    first = client.call(input=[HARMLESS]).record_id
    assert client.call(input=[HARMLESS]).record_id == first
    assert client.call(input=[HARMLESS, TEXT]).record_id != first
    assert client.call(input=[HARMLESS], model="strict").record_id != first
    backdate_column(database, images.c.updated_at, 100)
    assert client.call(input=[HARMLESS]).record_id != first


def test_idempotency_key_returns_the_first_records(start_service):
    client = OpenAiClient(start_service(), headers={"Idempotency-Key": "post-1"})
    first, second = (client.call(input=[HARMLESS, FLAGGED]) for _ in range(2))
    assert first.record_id == second.record_id
    reused = client.call(input=[FLAGGED])
    assert (reused.error, reused.headers["x-should-retry"]) == ("ConflictError", "false")


def test_server_responds_before_the_read_timeout_of_the_client(start_service):
    client = OpenAiClient(start_service(has_worker=False))
    result = client.call(input=[HARMLESS], extra_headers={"x-stainless-read-timeout": "0.05"})
    assert "no verdict after 0.04 s" in result.message


def test_invalid_input_is_a_400_and_leaves_no_record(start_service, database):
    client = OpenAiClient(start_service(has_worker=False))
    for parameters, expected in (
        ({"input": "hello"}, "no text classifier"),
        ({"input": ["hello", "world"]}, "no text classifier"),
        ({"input": [TEXT]}, "no text classifier"),
        ({"input": []}, "needs an `image_url`"),
        ({"input": [HARMLESS, {"type": "input_audio"}]}, "input.1"),
        ({"input": [build_image_part("a.png")] * 101}, "at most 100"),
        ({"input": [build_image_part("data:;base64,!")]}, "not valid base64"),
        ({"input": [HARMLESS, {"type": "text", "text": "x" * 100_000}]}, "caption"),
        ({"input": [HARMLESS], "model": "gpt-4"}, "no policy named 'gpt-4'"),
        ({"input": [HARMLESS], "extra_body": {"policy": "strict"}}, "unknown key"),
        ({"input": [HARMLESS], "extra_query": {"policy": "strict"}}, "Figleaf-Policy"),
        (
            {"input": [HARMLESS], "model": "strict", "extra_headers": {"Figleaf-Policy": "a"}},
            "different policies",
        ),
    ):
        result = client.call(**parameters)
        assert result.error == "BadRequestError"
        assert expected in result.message
    assert count_rows(database, images) == 0


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"input": null}', b"\xff"])
def test_malformed_body_gets_an_error_in_the_protocol(client, content):
    response = client.post("/v1/moderations", content=content)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
