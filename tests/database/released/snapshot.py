"""Read a home through its public interfaces only, so that every version of Figleaf can run it."""

import hashlib
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
from prometheus_client.parser import text_string_to_metric_families

FIGLEAF = Path(sys.executable).with_name("figleaf")
JSON_PATHS = "images?limit=100", "changes?limit=100", "errors", "deliveries?limit=100"
REPLAYED_POLICIES = {
    "permissive": "[scores.sexual]\nreview = 'never'\nblock = 'never'",
    "cautious": "strict = true\n[scores.bare_skin]\nreview = 0.01",
    "skipping": "skip_network_below = 0.5",
}


def run_figleaf(*arguments):
    result = subprocess.run([FIGLEAF, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def connect_database():
    if url := os.environ.get("FIGLEAF_DATABASE_URL"):
        return closing(psycopg.connect(url, autocommit=True))
    return closing(sqlite3.connect(Path(os.environ["FIGLEAF_HOME"], "figleaf.db")))


def take_snapshot(client, directory):
    """Return what users can read. `client` has an admin's key and session cookie."""

    def get_json(path):
        return client.get(f"/v1/{path}").raise_for_status().json()

    def hash_response(path):
        response = client.get(path)
        return hashlib.sha256(response.content).hexdigest() if response.is_success else None

    snapshot = {path.partition("?")[0]: get_json(path)["items"] for path in JSON_PATHS}
    snapshot["lists"] = {name: get_json(f"lists/{name}")["items"] for name in ("block", "allow")}
    ids = {record["external_id"]: record["id"] for record in snapshot["images"]}
    snapshot["history"] = {name: get_json(f"images/{ids[name]}/history") for name in ids}
    snapshot["skin_maps"] = {n: hash_response(f"/v1/images/{ids[n]}/skin-map") for n in ids}
    snapshot["previews"] = {n: hash_response(f"/review/pictures/{ids[n]}/preview") for n in ids}
    snapshot["metrics"] = {
        f"{sample.name} {sorted(sample.labels.items())}": sample.value
        for family in text_string_to_metric_families(client.get("/metrics").text)
        for sample in family.samples
        if family.name.startswith("figleaf_") and not family.name.endswith("_age_seconds")
    }
    with connect_database() as connection:
        if isinstance(connection, psycopg.Connection):
            connection.execute("SET timezone = 'UTC'")
        cursor = connection.execute("SELECT * FROM verdicts ORDER BY id")
        columns = [column[0] for column in cursor.description]
        snapshot["verdicts"] = [dict(zip(columns, row, strict=True)) for row in cursor]
    snapshot["replay"] = {}
    for name, definition in REPLAYED_POLICIES.items():
        (directory / f"{name}.toml").write_text(definition)
        snapshot["replay"][name] = run_figleaf("policies", "replay", directory / f"{name}.toml")
    return snapshot
