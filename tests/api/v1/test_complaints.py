"""The routes of reports and appeals, and a decision's grounds. See test_auth.py for scopes."""

import base64
import hashlib
import json

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.database import tables
from figleaf.storage.blobs import get_upload_key
from tests import shapes
from tests.api.clients import create_key_header, open_client, parse_problem, sqlite_only
from tests.database import rows
from tests.database.complaints import store_rules
from tests.database.reviews import create_moderated_image, create_secret
from tests.sites import StubServer, respond_with

pytestmark = sqlite_only

PNG = shapes.create_png(shapes.BLUE)
SHA256 = hashlib.sha256(PNG).hexdigest()


@pytest.fixture
def record(database):
    return create_moderated_image(database, sha256=SHA256, bare_skin=0.1)


def test_a_report_is_accepted_in_each_form_and_read_only_by_moderators(client, database, record):
    path, key = f"/v1/images/{record.id}/reports", {"Idempotency-Key": "k"}
    body = {"text": "=1+1 <b>\n", "reporter_id": 7}
    first = client.post(path, json=body, headers=key)
    assert (first.status_code, first.json()["status"]) == (201, "open")
    retry = client.post(path, json=body, headers=key)
    assert (retry.status_code, retry.json()) == (200, first.json())
    assert client.post(path, json={"text": "other"}, headers=key).status_code == 409
    data_url = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
    for arguments in (
        {},
        {"json": {"url": data_url}},
        {"files": {"file": PNG}, "data": {"text": "a"}},
    ):
        assert client.post(path, **arguments).status_code == 201
    assert rows.count_rows(database, tables.preview_jobs) == 1

    page = client.get(path, params={"limit": 3}).json()
    (oldest,) = client.get(path, params={"cursor": page["next_cursor"]}).json()["items"]
    assert (oldest["text"], oldest["reporter_id"]) == (body["text"], "7")
    items = client.get(path, headers=create_key_header(database, "reader", "read")).json()["items"]
    assert {(item["text"], item["reporter_id"]) for item in items} == {(None, None)}


def test_invalid_complaints_are_rejected_with_their_cause(client, database, record):
    for route, arguments, status, cause in [
        ("reports", {"json": {"text": "x" * 4001}}, 422, "4000"),
        ("appeals", {"files": {"text": (None, "x" * 4001)}}, 422, "4000"),
        ("reports", {"json": {"text": "\0"}}, 422, "NUL"),
        ("reports", {"json": {"reporter_id": "x" * 513}}, 422, "512"),
        ("reports", {"json": {"txet": "x"}}, 422, "unknown key"),
        ("reports", {"json": {"url": "file:///a.png"}}, 422, "not fetched"),
        ("reports", {"files": {"file": b"other"}}, 422, SHA256),
        ("reports", {"content": PNG}, 415, "application/json"),
        ("appeals", {"json": {}}, 409, "only a block"),
    ]:
        problem = parse_problem(client.post(f"/v1/images/{record.id}/{route}", **arguments))
        assert problem[0] == status, problem
        assert cause in problem[1]
    assert client.post(f"/v1/images/{'0' * 32}/reports").status_code == 404
    assert rows.count_rows(database, tables.complaints) == 0


def test_a_url_is_fetched_under_the_allowlist_and_checked(client, database, blobs, record):
    path = f"/v1/images/{record.id}/reports"
    with StubServer(respond_with(body=b"other"), respond_with(body=PNG)) as server:
        body = {"url": f"{server.url}/a?signature=secret"}
        assert parse_problem(client.post(path, json=body))[0] == 422
        assert server.requests == []
        with open_client(database, fetch_allow="127.0.0.1") as allowed:
            assert "SHA-256" in parse_problem(allowed.post(path, json=body))[1]
            assert allowed.post(path, json=body).status_code == 201
    assert blobs.get(get_upload_key(record.id)) == PNG


def test_a_decision_names_a_listed_rule_and_its_note_stays_internal(client, database, record):
    store_rules(database)
    path, block = f"/v1/images/{record.id}", {"action": "block", "revision": 1}
    for fields, cause in [
        ({"rule": "spam"}, "nudity, violence, counterfeit"),
        ({"rule": "nudity", "action": "allow"}, "requires the action"),
        ({"note": "x" * 2001}, "2000"),
        ({"note": "\0"}, "NUL"),
    ]:
        status, detail = parse_problem(client.post(f"{path}/decision", json=block | fields))
        assert (status, cause in detail) == (422, True)
    decided = client.post(f"{path}/decision", json=block | {"rule": "nudity", "note": "secret"})
    assert decided.json()["rule"] == "nudity"
    assert client.get(f"{path}/history").json()["items"][-1]["note"] == "secret"
    reader = create_key_header(database, "reader", "read")
    for route in (path, f"{path}/history", "/v1/changes", "/v1/images"):
        text = client.get(route, headers=reader).text
        assert ("nudity" in text, "secret" in text) == (True, False)


def test_the_command_decides_as_the_moderators_key(client, database, record, monkeypatch):
    store_rules(database)
    command = ["decide", record.id, "block", "--rule", "violence", "--note", "seen twice"]
    monkeypatch.setenv("FIGLEAF_API_KEY", create_secret(database, "reader", "read"))
    assert "scope review" in str(CliRunner().invoke(app, command).exception)
    monkeypatch.setenv("FIGLEAF_API_KEY", create_secret(database, "ada"))
    assert json.loads(CliRunner().invoke(app, command).stdout)["rule"] == "violence"
    event = client.get(f"/v1/images/{record.id}/history").json()["items"][-1]
    assert (event["decided_by"], event["note"]) == ("ada", "seen twice")
    assert CliRunner().invoke(app, ["keys", "revoke", "ada"]).exit_code == 0
    assert "a valid key" in str(CliRunner().invoke(app, command).exception)
