import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from figleaf.core.errors import FigleafError
from figleaf.scanning import scanner
from tests.scanning.commands import run_cli, save_image
from tests.servers import HANG_TIMEOUT
from tests.shapes import GREY


def parse_verdicts(result):
    return {
        Path(verdict["source"]).name: verdict
        for verdict in map(json.loads, result.stdout.splitlines())
    }


def test_each_image_gets_one_verdict_and_other_files_are_counted(tmp_path):
    blue, _ = save_image(tmp_path / "blue"), save_image(tmp_path / "sub" / "GREY.PNG", GREY)
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\x01Bud1")
    result = run_cli("scan", "--json", tmp_path)
    verdicts = parse_verdicts(result)
    assert {name: verdict["outcome"] for name, verdict in verdicts.items()} == {
        "blue": "allow",
        "GREY.PNG": "review",
    }
    assert verdicts["blue"]["source"] == str(blue)
    assert verdicts["blue"]["image"]["sha256"] == hashlib.sha256(blue.read_bytes()).hexdigest()
    assert "1 allow, 1 review. Skipped 1 file" in result.stderr
    assert result.exit_code == 1


def test_all_allowed_exits_0(tmp_path):
    assert run_cli("scan", save_image(tmp_path / "a.png")).exit_code == 0


def test_spawned_and_forked_workers_give_the_same_verdict(tmp_path):
    path = save_image(tmp_path / "a.png")
    spawned = run_cli("scan", "--json", path, start_method="spawn")
    assert parse_verdicts(spawned) == parse_verdicts(run_cli("scan", "--json", path))
    assert spawned.exit_code == 0


def test_a_policy_is_chosen_by_name(tmp_path):
    result = run_cli("scan", "--json", "--policy", "strict", save_image(tmp_path / "a.png"))
    assert parse_verdicts(result)["a.png"]["policy"] == "strict@1"
    with pytest.raises(FigleafError, match="lenient"):
        run_cli("scan", "--policy", "lenient", tmp_path)


def test_invalid_files_get_errors_and_the_scan_continues(tmp_path, monkeypatch):
    monkeypatch.setenv("FIGLEAF_MAX_BYTES", "50000")
    (tmp_path / "big.jpg").write_bytes(bytes(50_001))
    (tmp_path / "drawing.svg").write_text("<svg/>")
    os.mkfifo(tmp_path / "pipe.jpg")
    save_image(tmp_path / "z.png", GREY)
    result = run_cli("scan", "--json", tmp_path, tmp_path / "missing.jpg")
    codes = {
        name: verdict["reasons"][0]["code"] for name, verdict in parse_verdicts(result).items()
    }
    assert parse_verdicts(result)["z.png"]["outcome"] == "review"
    del codes["z.png"]
    assert codes == {
        "big.jpg": "too_large",
        "drawing.svg": "unsupported_format",
        "pipe.jpg": "unreadable",
        "missing.jpg": "unreadable",
    }
    assert result.exit_code == 2


def test_scan_with_no_images_exits_2(tmp_path):
    (tmp_path / "notes.txt").write_text("words")
    result = run_cli("scan", tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "no images" in result.stderr


def simulate_failure(moderation):
    """Replace `extract_skin_map_png`: crash at a width of 100, and hang at a width of 200."""
    width = moderation.verdict.findings.image.width
    if width == 100:
        os.kill(os.getpid(), signal.SIGKILL)
    if width == 200:
        time.sleep(600)


def test_file_that_crashes_or_hangs_its_process_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("figleaf.scanning.scan.extract_skin_map_png", simulate_failure)
    monkeypatch.setattr(scanner, "TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(
        scanner,
        "_get_extended_timeout",
        lambda file: 0 if file.path.name == "b.png" else HANG_TIMEOUT,
    )
    for name, width in (("a.png", 100), ("b.png", 200), ("c.png", 300)):
        save_image(tmp_path / name, size=(width, 240))
    verdicts = parse_verdicts(
        run_cli("scan", "--json", "--jobs", 1, "--maps", tmp_path / "maps", tmp_path)
    )
    assert [verdict["outcome"] for verdict in verdicts.values()] == ["error", "error", "allow"]
    assert "died" in verdicts["a.png"]["reasons"][0]["detail"]
    assert "stopped after 0.1 seconds" in verdicts["b.png"]["reasons"][0]["detail"]


def test_file_name_is_escaped_in_the_table_and_exact_in_json(tmp_path):
    name = os.fsdecode(b"[red]\x1b[2J\n\xff.png")
    save_image(tmp_path / name)
    heading, row = run_cli("scan", tmp_path).stdout.splitlines()
    assert heading.split() == ["outcome", "bare_skin", "file"]
    assert row.startswith("allow")
    assert row.endswith(r"[red]\x1b[2J\n\xff.png")
    assert list(parse_verdicts(run_cli("scan", "--json", tmp_path))) == [name]


@pytest.mark.parametrize(
    ("stop", "code"),
    [
        (lambda scan: os.killpg(scan.pid, signal.SIGINT), 130),
        (lambda scan: scan.stdout.close(), 141),
        (lambda scan: scan.kill(), -signal.SIGKILL),
    ],
    ids=["Ctrl-C", "closed pipe", "killed"],
)
def test_interrupted_scan_prints_nothing_and_leaves_no_process(tmp_path, stop, code):
    save_image(tmp_path / "a.png")
    command = [Path(sys.executable).with_name("figleaf"), "scan", "--json", *["a.png"] * 20_000]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as scan:
        assert json.loads(scan.stdout.readline())["outcome"] == "allow"
        children = psutil.Process(scan.pid).children()
        stop(scan)
        # Standard error ends only when every child has closed it too.
        assert scan.communicate(timeout=HANG_TIMEOUT)[1] == b""
    assert children
    assert scan.returncode == code
