"""Runs every example of docs/integration.md against a real service."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import text

from tests.api.clients import create_moderated_image
from tests.servers import find_free_port, wait_until
from tests.service import FIGLEAF, Serve
from tests.shapes import BLUE, create_png
from tests.sites import StubServer, respond_with

GUIDE = (Path(__file__).parents[2] / "docs/integration.md").read_text()
OUTCOMES = dict.fromkeys(
    ["post-1842", "post-1843", "avatar-17", "avatar-18", "avatar-19"], "allow"
) | {"drill": "block"}


def extract_examples(language, guide=GUIDE):
    return re.findall(rf"^```{language}\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)


@contextmanager
def run_in_background(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield
        finally:
            process.kill()


def test_guide_has_examples_only_in_tested_languages():
    assert set(re.findall(r"^```(\w+)", GUIDE, re.MULTILINE)) == {"sh", "python", "sql"}


def test_guide_examples_deliver_every_verdict(redis_server, tmp_path, monkeypatch):
    site, port = StubServer(respond_with(body=create_png(BLUE))), find_free_port()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{FIGLEAF.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FIGLEAF_FETCH_ALLOW", site.url)
    monkeypatch.setenv("FIGLEAF_WEBHOOK_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("FIGLEAF_WEBHOOK_SECRET", "whsec_" + "A" * 44)
    service = Serve()
    replacements = {
        "https://cdn.example.com": site.url,
        "http://127.0.0.1:8000": service.url,
        "9000": str(port),
    }
    guide = re.sub("|".join(replacements), lambda match: replacements[match[0]], GUIDE)
    Path("photo.jpg").write_bytes(create_png(BLUE))
    for script in extract_examples("python", guide):
        Path(script.split()[1]).write_text(script)
    assert {path.stem for path in Path().glob("*.py")} == {"upload", "enqueue", "receiver", "poll"}
    setup, single, batch, drill, lookup = extract_examples("sh", guide)
    exported = subprocess.check_output(["sh", "-ec", f"{setup}env"], text=True)
    for name, value in re.findall(r"^(FIGLEAF_URL|FIGLEAF_API_KEY)=(.*)", exported, re.MULTILINE):
        monkeypatch.setenv(name, value)

    def run_shell(script):
        return json.loads(subprocess.check_output(["sh", "-ec", script]).splitlines()[-1])

    def run_python(name):
        return subprocess.check_output([sys.executable, name], text=True)

    def read_outcomes():
        with closing(sqlite3.connect("platform.db")) as platform:
            return dict(platform.execute("SELECT external_id, outcome FROM outcomes"))

    with site, run_in_background(sys.executable, "receiver.py"), service:
        assert run_shell(single)["outcome"] == "allow"
        assert [result["record"]["outcome"] for result in run_shell(batch)["results"]] == [
            "allow"
        ] * 2
        assert run_shell(drill)["outcome"] == "block"
        assert run_python("upload.py") == "publish\n"
        assert run_shell(lookup)["items"] == []
        run_python("enqueue.py")
        wait_until(
            lambda: len(read_outcomes()) == len(OUTCOMES), ignored_errors=[sqlite3.OperationalError]
        )
        assert read_outcomes() == OUTCOMES
        assert len(run_shell(lookup)["items"]) == 1
        assert dict(map(str.split, run_python("poll.py").splitlines())) == OUTCOMES
        assert run_python("poll.py") == ""


def test_sql_examples_work_on_both_databases(client, database):
    for outcome in ("block", "allow"):
        create_moderated_image(client, database, outcome, {"external_id": "post-1842"})
    with database.read() as connection:
        newest, distribution = (
            connection.execute(text(query)).all() for query in extract_examples("sql")
        )
    assert [row.outcome for row in newest] == ["allow"]
    assert distribution == [("allow", 1, pytest.approx(0.25)), ("block", 1, pytest.approx(0.25))]
