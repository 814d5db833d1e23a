"""The audit trail, through the API and the commands."""

import json
import os
import pwd

import pytest
from sqlalchemy import select
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database import keys, tables
from figleaf.services import retention
from figleaf.settings import Settings
from tests.api.clients import create_key_header, parse_problem, post_image, sqlite_only
from tests.api.pages.test_auth import sign_in
from tests.categories.commands import run_categories
from tests.database.reviews import Moderator, create_moderated_image
from tests.database.rows import backdate_column, claim_batch, finish_batch
from tests.registry.embeddings import install_embedding
from tests.service import KEY

USER = pwd.getpwuid(os.getuid()).pw_name


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def list_entries(client, *fields, **query):
    """Return `fields` of the entries that match `query`, oldest first."""
    items = client.get("/v1/audit", params=query).json()["items"]
    return [tuple(item[name] for name in fields) for item in reversed(items)]


def revoke_key(database, name):
    with database.write() as connection:
        keys.revoke_key(connection, name)


def test_a_reused_name_is_another_actor_and_nothing_erased_or_secret_stays(client, database):
    records, headers = [create_moderated_image(database, "private-name") for _ in range(2)], []
    for record in records:
        headers.append(create_key_header(database, "alice", "admin"))
        path = f"/v1/images/{record.id}"
        for revision, action in enumerate(("escalate", "release", "allow"), 1):
            body = {"action": action, "revision": revision, "note": "private-note"}
            client.post(f"{path}/decision", json=body, headers=headers[-1]).raise_for_status()
        client.delete(path, headers=headers[-1]).raise_for_status()
        revoke_key(database, "alice")
    key_ids = [x["key_id"] for (x,) in list_entries(client, "details", action="key.create")]
    actions = ["list.add", "hold.start", "hold.release", "list.remove", "record.erase"]
    for key_id, record in zip(key_ids, records, strict=True):
        entries = list_entries(client, "actor", "action", actor=key_id)
        assert entries == [("alice", action) for action in actions]
        assert list_entries(client, "actor_id", subject=record.id) == [(key_id,)] * 3
    assert len(list_entries(client, actor="alice")) == 10
    secrets = [header["Authorization"].split()[1] for header in headers]
    text = client.get("/v1/audit").text
    forbidden = "private", records[0].sha256[:8], *secrets, *map(keys.hash_secret, secrets)
    assert [each for each in forbidden if each in text] == []


@sqlite_only
def test_commands_act_as_the_operating_system_user(client, tmp_path, monkeypatch):
    monkeypatch.setenv("USER", "someone-else")
    (policy := tmp_path / "shop.toml").write_text('name = "shop"')
    listed = f"sha256:{'ab' * 32}"
    for command in (
        *(["keys", verb, "alice"] for verb in ("create", "revoke")),
        *[["policies", "apply", policy]] * 2,  # a repetition changes nothing
        ["policies", "remove", "shop"],
        ["policies", "apply", policy],
        *(["lists", verb, "allow", listed] for verb in ("add", "add", "remove")),
    ):
        assert run_command(*command).exit_code == 0
    install_embedding()
    run_categories("add", "dogs", "a dog")
    run_categories("remove", "dogs")
    run_command("models", "use", "bundled")
    run_command("models", "remove", list_entries(client, "subject", action="model")[0][0])
    assert " ".join(action for (action,) in list_entries(client, "action", actor=USER)) == (
        "key.create key.revoke policy.apply policy.remove policy.apply list.add list.remove "
        "model.install model.activate category.add category.remove model.activate model.remove"
    )
    lines = run_command("audit", "--action", "category", "--since", "yesterday", "--json").stdout
    assert [json.loads(line)["subject"] for line in lines.splitlines()] == ["dogs", "dogs"]
    first_page = run_command("audit", "--subject", "shop", "--limit", 2)
    assert "policy.remove\tshop" in first_page.stdout
    older = run_command("audit", "--subject", "shop", *first_page.stderr.split()[-2:]).stdout
    assert older.count("\n") == 1 and older.endswith("policy.apply\tshop\tversion: 1\n")
    with pytest.raises(FigleafError, match="there is no action"):
        run_command("audit", "--action", "keys")


def test_pages_and_time_filters(client, database):
    for name in "abc":
        create_key_header(database, name, "read")
    cursor = client.get("/v1/audit?limit=2").json()["next_cursor"]
    assert list_entries(client, "subject", cursor=cursor) == [("a",)]
    assert len(list_entries(client, since="2020-01-01")) == 3
    assert list_entries(client, until="2020-01-01") == []
    assert parse_problem(client.get("/v1/audit?action=keys"))[0] == 422


def test_a_failed_erasure_has_no_entry(client, database, blobs, monkeypatch):
    def fail_deletion(keys):
        raise UnavailableError("the storage is unavailable")

    monkeypatch.setattr(blobs, "delete", fail_deletion)
    with pytest.raises(UnavailableError):
        retention.erase_image(database, blobs, create_moderated_image(database).id)
    assert list_entries(client) == []


def test_retention_has_one_entry_a_day(client, database):
    for _ in range(3):
        backdate_column(database, tables.audit_entries.c.created_at, 86400)
        for _ in range(2):
            create_moderated_image(database)
            backdate_column(database, tables.images.c.created_at, 400 * 86400)
            retention.erase_expired(database, Settings())
    assert list_entries(client, "actor_id", "details") == [("system", {"records": 2})] * 3


def test_records_are_filtered_by_the_key_that_decided_and_not_by_its_name(client, database):
    def list_names(**query):
        page = client.get("/v1/images", params=query | {"limit": 1}).json()
        rest = list_names(**query | {"cursor": page["next_cursor"]}) if page["next_cursor"] else ""
        return "".join(item["external_id"] for item in page["items"]) + rest

    a, b, c = (create_moderated_image(database, name, sha256=name * 64) for name in "abc")
    create_moderated_image(database, "copy", sha256=a.sha256)
    former = Moderator(database, "alice")
    former.decide(former.decide(a, "block"), "allow")
    b = former.decide(b, "block")
    revoke_key(database, "alice")
    successor = Moderator(database, "alice")
    successor.decide(b, "block")
    client.post(f"/v1/images/{c.id}/decision", json={"action": "allow", "revision": 1})
    assert list_names(decided_by="alice") == list_names(decided_by=successor.key.id) == "b"
    assert list_names(decided_by=former.key.id, since="2020-01-01") == "ba"
    assert list_names(decided_by=former.key.id, outcome="allow") == "a"
    assert list_names(decided_by=former.key.id, sha256=a.sha256) == "a"
    assert (list_names(decided_by="environment"), list_names(decided_by="nobody")) == ("c", "")
    events = client.get(f"/v1/images/{b.id}/history").json()["items"]
    assert [event["decided_by_id"] for event in events] == [None, former.key.id, successor.key.id]

    sign_in(client, KEY)
    page = client.get("/review/search?decided_by=alice").text
    assert [record.id in page for record in (a, b, c)] == [False, True, False]
    assert f'{former.key.id}">Decided by alice (revoked' in page
    assert "decided no such image" in client.get(f"/review/search?decided_by=alice&q={a.id}").text


def test_an_erased_uploader_and_a_resent_webhook_are_recorded(client, database):
    image_id = post_image(client, uploader_id="private-account")
    finish_batch(database, claim_batch(database))
    with database.write() as connection:
        change = select(tables.changes.c.seq).scalar_subquery()
        connection.execute(tables.deliveries.insert().values(change=change, status="failed"))
    client.post("/v1/deliveries/resend-failed")
    client.post(f"/v1/images/{image_id}/reports", json={"reporter_id": "private-account"})
    client.delete("/v1/uploaders/private-account")
    assert list_entries(client, "actor", "action", "subject", "details") == [
        ("environment", "webhook.resend", "", {"deliveries": 1}),
        ("environment", "uploader.erase", "", {"redacted_reports": 1}),
        ("environment", "uploader.erase", image_id, {}),
    ]
