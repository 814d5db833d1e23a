"""What both adapters promise, through the real clients."""

import hashlib
import logging
from unittest.mock import Mock

import pytest

from figleaf.api.compat import moderation
from figleaf.core.errors import UnavailableError
from figleaf.database import keys
from figleaf.database.tables import images
from figleaf.pipeline import ModerationPipeline
from figleaf.services import hash_lists
from figleaf.services.intake import Intake
from tests.api.clients import sqlite_only
from tests.api.compat.clients import OpenAiClient, RekognitionClient
from tests.database.rows import count_rows, enqueue_images, read_record
from tests.hashing import compute_sha256, create_skinless_image, encode_file
from tests.shapes import BLUE, GREY, create_png

pytestmark = pytest.mark.parametrize("client_type", [OpenAiClient, RekognitionClient])

HARMLESS = create_png(BLUE)
# OpenAI's exception class and code, and Rekognition's exception class.
ERRORS = {
    "wrong_key": ("AuthenticationError", "invalid_api_key", "AccessDeniedException"),
    "wrong_scope": ("PermissionDeniedError", "insufficient_permissions", "AccessDeniedException"),
    "invalid": ("BadRequestError", None, "InvalidParameterException"),
    "damaged": ("BadRequestError", "invalid_image_format", "InvalidImageFormatException"),
    "oversized": ("BadRequestError", "image_too_large", "ImageTooLargeException"),
    "full_queue": ("RateLimitError", "rate_limit_exceeded", "ThrottlingException"),
    "server": ("InternalServerError", None, "InternalServerError"),
}


def assert_error(result, cause):
    openai_error, code, rekognition_error = ERRORS[cause]
    is_rekognition = "x-amzn-errortype" in result.headers
    expected = (rekognition_error, None) if is_rekognition else (openai_error, code)
    assert (result.error, result.code) == expected


def drop_first_response(app):
    """Wrap `app` like a proxy that loses the first response, and sends a 502 instead."""
    responses = []

    async def call_app(scope, receive, send):
        async def send_message(message):
            if message["type"] == "http.response.start":
                responses.append(message)
                message = message | {"status": 502} if len(responses) == 1 else message
            await send(message)

        await app(scope, receive, send_message)

    return call_app


@sqlite_only
def test_only_allow_is_clean(client_type, start_service, database):
    listed = encode_file(create_skinless_image(1))
    hash_lists.import_hashes(database, "block", [compute_sha256(listed)])
    client = client_type(start_service())
    for content, outcome in ((HARMLESS, "allow"), (create_png(GREY), "review"), (listed, "block")):
        result = client.moderate(content)
        assert (result.error, result.is_clean) == (None, outcome == "allow")
        record = read_record(database, result.record_id)
        assert record.outcome == result.headers["figleaf-outcome"] == outcome
        assert record.sha256 == hashlib.sha256(content).hexdigest()


@sqlite_only
def test_unusable_image_is_an_error_that_is_not_retried(
    client_type, start_service, database, monkeypatch
):
    monkeypatch.setenv("FIGLEAF_MAX_PIXELS", "100000")
    client = client_type(start_service(max_bytes=50_000), retries=2)
    for content, cause in (
        (HARMLESS[:40], "damaged"),
        (b"<html></html>", "damaged"),
        (create_png(BLUE, (400, 400)), "oversized"),
    ):
        assert_error(result := client.moderate(content), cause)
        assert read_record(database, result.record_id).outcome == "error"
    for byte_count in (50_001, 2_000_000):  # the intake's limit, and the body's
        assert_error(client.moderate(bytes(byte_count)), "oversized")
    assert count_rows(database, images) == 3


@sqlite_only
def test_headers_give_the_policy_and_the_options(client_type, start_service, database):
    url = start_service()
    headers = {
        "Figleaf-Policy": "strict",
        "Figleaf-Uploader-Id": "shop/17",
        "Figleaf-Metadata": '{"listing": 1842}',
    }
    record = read_record(database, client_type(url, headers=headers).moderate(HARMLESS).record_id)
    assert (record.policy, record.uploader_id) == ("strict@1", "shop/17")
    assert record.metadata == {"listing": 1842}
    for name in headers:
        assert_error(client_type(url, headers={name: "x" * 513}).moderate(HARMLESS), "invalid")


@sqlite_only
def test_key_needs_the_submit_scope_and_is_never_logged(
    client_type, start_service, database, caplog
):
    caplog.set_level(logging.DEBUG, "figleaf")
    caplog.set_level(logging.DEBUG, "uvicorn")
    with database.write() as connection:
        submit, read, revoked = (
            keys.create_key(connection, name, [scope])
            for name, scope in (("a", "submit"), ("b", "read"), ("c", "admin"))
        )
        keys.revoke_key(connection, "c")
    url = start_service()
    assert client_type(url, submit).moderate(HARMLESS).is_clean
    for key, cause in ((read, "wrong_scope"), (revoked, "wrong_key"), ("guess-123", "wrong_key")):
        assert_error(result := client_type(url, key).moderate(HARMLESS), cause)
        assert key not in result.message + caplog.text
    assert submit not in caplog.text
    assert count_rows(database, images) == 1


@sqlite_only
def test_overload_and_outage_ask_for_a_retry(client_type, start_service, intake, monkeypatch):
    enqueue_images(intake)
    client = client_type(start_service(has_worker=False, max_backlog=1))
    assert_error(full := client.moderate(HARMLESS), "full_queue")
    outage = UnavailableError("the database is unavailable: db.internal")
    monkeypatch.setattr(Intake, "accept", Mock(side_effect=outage))
    assert_error(unavailable := client.moderate(HARMLESS), "server")
    for result in (full, unavailable):
        assert result.headers["retry-after"] == "5"
        assert "x-should-retry" not in result.headers
    monkeypatch.setattr(Intake, "accept", Mock(side_effect=RuntimeError("db.internal")))
    assert_error(crashed := client.moderate(HARMLESS), "server")
    assert "db.internal" not in unavailable.message + crashed.message


@sqlite_only
def test_timeout_is_an_error_and_leaves_one_record(
    client_type, start_service, database, monkeypatch
):
    monkeypatch.setattr(moderation, "WAIT_SECONDS", 0.01)
    result = client_type(start_service(has_worker=False), retries=1).moderate(HARMLESS)
    assert_error(result, "server")
    assert "figleaf-outcome" not in result.headers
    assert read_record(database, result.record_id).status == "queued"
    assert count_rows(database, images) == 1


@sqlite_only
def test_worker_failure_is_a_server_error_and_leaves_one_record(
    client_type, start_service, database, monkeypatch
):
    client = client_type(start_service(), retries=1)
    monkeypatch.setattr(ModerationPipeline, "moderate", Mock(side_effect=RuntimeError))
    assert_error(result := client.moderate(HARMLESS), "server")
    assert result.headers["figleaf-outcome"] == "error"
    assert count_rows(database, images) == 1


def test_retry_after_a_lost_response_adds_no_record(client_type, start_service, database):
    client = client_type(start_service(wrap=drop_first_response), retries=1)
    assert (retried := client.moderate(HARMLESS)).is_clean
    assert count_rows(database, images) == 1
    assert client.moderate(HARMLESS).record_id != retried.record_id
