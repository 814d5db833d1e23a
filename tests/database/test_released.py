"""Every released schema stays readable after `figleaf db upgrade`.

Never edit a file in `released/`: add new ones when a schema is released. The `.sql` files are
database dumps. `0001.tar.xz` holds whole homes, which `write_home.py` wrote with commit 595e08b.
"""

import json
import re
import shutil
import sqlite3
import subprocess
import tarfile
from collections import Counter
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest
from sqlalchemy import func, select

from figleaf.database import keys, schema
from figleaf.database.tables import changes, images, metadata, review_actions, standing_decisions
from figleaf.settings import load_settings
from tests.database.released.snapshot import connect_database, run_figleaf, take_snapshot
from tests.servers import wait_until
from tests.service import FIGLEAF, Api, Worker
from tests.shapes import BLUE, create_png
from tests.sites import StubServer, respond_with

RELEASED = Path(__file__).with_name("released")
DUMPS = sorted(RELEASED.glob("*.sql"))
BACKENDS = "sqlite", "postgresql"
OUTCOMES = {"allowed": "allow", "waiting": "review", "damaged": "error", "blocked": "block"}
TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d([ T])\d\d:\d\d:\d\d")


@pytest.fixture
def restore_dump(request, home, monkeypatch):
    def restore_script(backend, script):
        if backend == "postgresql":
            url = request.getfixturevalue("postgres").create_database()
            monkeypatch.setenv("FIGLEAF_DATABASE_URL", url)
            with psycopg.connect(url) as connection:
                connection.execute(script)
        else:
            with closing(sqlite3.connect(home / "figleaf.db")) as connection:
                connection.executescript(script)

    return restore_script


@pytest.fixture(params=BACKENDS)
def expected(request, restore_dump, home, tmp_path):
    """Restore and upgrade a released home, and return what the released code read from it."""
    with tarfile.open(RELEASED / "0001.tar.xz") as archive:
        archive.extractall(tmp_path)
    directory = tmp_path / request.param
    expected_json = (directory / "expected.json").read_text()
    # The home is always one hour old: retries are due, and no session or preview has expired.
    written_at = datetime.fromisoformat(json.loads(expected_json)["written_at"])
    offset = timedelta(seconds=(datetime.now(UTC) - written_at) // timedelta(seconds=1) - 3600)

    def shift_timestamps(text):
        return TIMESTAMP.sub(
            lambda match: (datetime.fromisoformat(match[0]) + offset).isoformat(match[1]), text
        )

    shutil.copytree(directory / "home", home, dirs_exist_ok=True)
    restore_dump(request.param, shift_timestamps((directory / "database.sql").read_text()))
    assert run_figleaf("db", "upgrade") == f"Upgraded schema 0001 to {schema.VERSION}.\n"
    return json.loads(shift_timestamps(expected_json))


@pytest.fixture
def client(expected):
    """A client with the API key and the session that the released code issued."""
    with Api() as api:
        api.client.headers["Authorization"] = f"Bearer {expected['keys']['ada']}"
        api.client.cookies.update(expected["cookies"])
        yield api.client


def parse_replay(output):
    """Return the figures of `policies replay`, without the wording or the times."""
    lines = (line for line in output.splitlines() if line.startswith(("Replayed", "Flags lost")))
    totals = [re.findall(r"\d+", line) for line in lines]
    return totals, re.findall(r"\w+ -> \w+: \d+|[0-9a-f]{32}|\d+ of \d+ runs", output)


def drop_new_fields(actual, released):
    """Return the JSON `actual` without the keys that its counterpart `released` lacks."""
    if isinstance(actual, dict) and isinstance(released, dict):
        return {key: drop_new_fields(actual[key], value) for key, value in released.items()}
    if isinstance(actual, list) and isinstance(released, list):
        return list(map(drop_new_fields, actual, released, strict=True))
    return actual


def test_each_dump_has_a_counterpart_for_the_other_backend():
    versions = {dump.name.partition(".")[0] for dump in DUMPS}
    assert "0001" in versions
    assert {dump.stem for dump in DUMPS} == {f"{v}.{name}" for v in versions for name in BACKENDS}


@pytest.mark.parametrize("dump", DUMPS, ids=lambda dump: dump.stem)
def test_a_dump_keeps_its_records_keys_lists_and_policies(dump, restore_dump):
    restore_dump(dump.stem.partition(".")[2], dump.read_text())
    run_figleaf("db", "upgrade")
    with Api() as api:
        client = api.client
        client.headers["Authorization"] = "Bearer the-stored-key"
        records = {item["external_id"]: item for item in client.get("/v1/images").json()["items"]}
        assert {name: record["outcome"] for name, record in records.items()} == OUTCOMES
        assert "bare_skin" in records["allowed"]["scores"]
        skin_map = client.get(f"/v1/images/{records['waiting']['id']}/skin-map")
        assert skin_map.content.startswith(b"\x89PNG")
        last = client.get("/v1/changes").json()["items"][-1]
        assert (last["external_id"], last["revision"], last["decided_by"]) == ("blocked", 2, "ada")
        assert records["blocked"]["image"]["sha256"] in client.get("/v1/lists/block").text
        assert client.post("/v1/images?policy=avatars", content=create_png(BLUE)).status_code == 202


def test_an_upgraded_home_reads_as_the_released_code_read_it(expected, client, tmp_path):
    snapshot = json.loads(json.dumps(take_snapshot(client, tmp_path), default=str))
    replays = snapshot.pop("replay")
    metrics = snapshot.pop("metrics")  # newer versions export more
    for name, value in expected["snapshot"]["metrics"].items():
        # The first are per process, and the bundled models have newer versions.
        assert name.startswith("figleaf_http_") or "skin@" in name or metrics[name] == value
    for name, actual in snapshot.items():
        released = expected["snapshot"][name]
        assert drop_new_fields(actual, released) == released, name
    for name, output in replays.items():
        assert parse_replay(output) == parse_replay(expected["snapshot"]["replay"][name]), name

    for record in snapshot["images"]:
        codes = [reason["code"] for reason in record["reasons"]]
        if record["outcome"] == "block":
            by_moderator = not {"moderator_blocked", "escalated", "released"}.isdisjoint(codes)
            assert record["automated_decision"] != by_moderator
            assert record["rule"] == (None if by_moderator else codes[0])

    ids = {record["external_id"]: record["id"] for record in snapshot["images"]}
    for name, image_id in ids.items():
        page = client.get(f"/review/pictures/{image_id}").raise_for_status().text
        assert (f"{image_id}/preview" in page) == bool(snapshot["previews"][name]), name
    assert "/preview" in client.get("/review").raise_for_status().text
    assert client.delete(f"/v1/images/{ids['held']}").status_code == 409
    revoked = {"Authorization": f"Bearer {expected['keys']['revoked']}"}
    assert client.get("/v1/images", headers=revoked).status_code == 401
    assert client.post("/v1/images?policy=retired", content=create_png(BLUE)).is_client_error
    # The stored request hash matches only the original file.
    key = {"Idempotency-Key": "allowed"}
    repeated = client.post("/v1/images?external_id=allowed", content=create_png(BLUE), headers=key)
    assert repeated.json()["id"] == ids["allowed"]


def test_an_upgraded_home_finishes_its_queued_uploads_and_pending_webhooks(expected, client):
    def get_record(image_id):
        return client.get(f"/v1/images/{image_id}").json()

    snapshot, queued = expected["snapshot"], expected["queued_verdicts"]
    delivered = {item["id"] for item in snapshot["deliveries"] if item["status"] == "delivered"}
    events = [*snapshot["changes"], *queued]
    pending = {f"{event['id']}_{event['revision']}" for event in events} - delivered
    assert len(pending) > len(queued) > 0
    with (
        StubServer(respond_with()) as receiver,
        Worker(FIGLEAF_WEBHOOK_URL=receiver.url, FIGLEAF_WEBHOOK_SECRET="whsec_" + "A" * 32),
    ):
        wait_until(lambda: len(receiver.requests) >= len(pending), 300)
    headers = [{k.lower(): v for k, v in request.headers.items()} for request in receiver.requests]
    assert {header["webhook-id"] for header in headers} == pending
    for released in queued:
        record = get_record(released["id"])
        assert record["scores"].keys() == released["scores"].keys()
        for name in released["scores"].keys() - {"bare_skin"}:  # the bundled one was refitted
            assert record["scores"][name] == pytest.approx(released["scores"][name], abs=1e-5)
        record["image"].pop("duration_seconds", None)  # 0.1.0 gave an animation no duration
        for key in ("outcome", "policy", "image"):
            assert record[key] == released[key]
        assert record["models"][2:] == released["models"][2:]  # the first two are bundled
        # `score_unavailable` is new: the trained classifier cannot score a greyscale image.
        codes = {reason["code"] for reason in record["reasons"]} - {"score_unavailable"}
        assert codes == {reason["code"] for reason in released["reasons"]}


def test_the_upgrade_keeps_sequences_and_foreign_keys_and_types_the_events(expected):
    with closing(schema.open_database(load_settings())) as database, database.write() as connection:
        events = select(images.c.external_id, changes.c.kind).join(changes).order_by(changes.c.seq)
        assert connection.execute(events.where(changes.c.kind != "verdict")).all() == [
            ("held", "escalate"),
            ("released", "escalate"),
            ("released", "release"),
            ("undone", "block"),
            ("undone", "undo"),
            ("listed", "block"),
            ("cleared", "allow"),
        ]
        standing = select(images.c.external_id, standing_decisions.c.actor_id).join(images)
        ada_id = keys.resolve_key_id(connection, "ada")
        assert dict(connection.execute(standing).all()) == dict.fromkeys(
            ("held", "released", "listed"), ada_id
        )
        erased_seq = connection.scalar(select(func.max(images.c.seq))) + 1
        connection.execute(images.delete())
        for name in ("skin_maps", "previews", "changes", "review_queue", "review_actions"):
            assert connection.scalar(select(func.count()).select_from(metadata.tables[name])) == 0
        values = {"id": "new", "policy": "default", "lane": "live", "status": "queued"}
        insert = images.insert().values(due_at=datetime.now(UTC), **values)
        assert connection.scalar(insert.returning(images.c.seq)) > erased_seq


def test_a_name_conflict_fails_the_upgrade_and_changes_nothing(restore_dump):
    dump = (RELEASED / "0001.postgresql.sql").read_text()
    restore_dump("postgresql", f"{dump}; CREATE TABLE public.version_counters (id int)")
    result = subprocess.run([FIGLEAF, "db", "upgrade"], capture_output=True, text=True)
    assert result.returncode == 2
    assert '"version_counters" already exists. Another application' in result.stderr
    with connect_database() as connection:
        assert connection.execute("SELECT count(*) FROM pictures").fetchone() == (len(OUTCOMES),)


def test_the_upgrade_fills_the_daily_totals_and_the_actors_from_the_history(expected, client):
    report = client.get("/v1/transparency-report?since=2000").json()
    events = expected["snapshot"]["changes"]
    first_outcomes = Counter(event["outcome"] for event in events if event["revision"] == 1)
    assert {name: report["uploads"][name] for name in first_outcomes} == first_outcomes
    codes = Counter(event["reasons"][0]["code"] for event in events if event["decided_by"])
    decisions = report["decisions"]
    assert (decisions["escalate"], decisions["undone"]) == (codes["escalated"], codes["undone"])
    decision_count = codes.total() - codes["released"] - 2 * codes["undone"]
    assert decisions["total"] == decision_count > 0
    assert report["actions"]["automatic"] == first_outcomes["block"] > 0
    assert report["reviews"]["median_seconds"] > 0
    with closing(schema.open_database(load_settings())) as database, database.read() as connection:
        actor_ids = set(connection.scalars(select(review_actions.c.actor_id)))
        assert actor_ids == {keys.resolve_key_id(connection, "ada")}
