"""A path that cannot be inspected is an error, and never counts as absent."""

import os
import subprocess

import pytest

from tests import needs
from tests.scanning.commands import save_image
from tests.service import FIGLEAF


def run_unprivileged(*arguments):
    prefix = []
    if os.geteuid() == 0:  # without these capabilities, file modes apply to root too
        capabilities = "-dac_override,-dac_read_search"
        prefix = [
            needs.require_program("setpriv"),
            "--bounding-set",
            capabilities,
            "--inh-caps=-all",
        ]
    return subprocess.run([*prefix, FIGLEAF, *arguments], capture_output=True, text=True)


def test_scan_fails_with_an_unreadable_home(home, tmp_path):
    home.chmod(0)
    result = run_unprivileged("scan", save_image(tmp_path / "image.png"))
    home.chmod(0o700)
    assert (result.returncode, result.stdout) == (2, "")
    assert "figleaf.db: Permission denied" in result.stderr


def test_scan_fails_with_a_home_that_is_a_dangling_link(tmp_path, monkeypatch):
    (tmp_path / "home").symlink_to(tmp_path / "unmounted")
    monkeypatch.setenv("FIGLEAF_HOME", str(tmp_path / "home"))
    result = run_unprivileged("scan", save_image(tmp_path / "image.png"))
    assert (result.returncode, result.stdout) == (2, "")


@pytest.mark.parametrize("mode", [0, 0o400])
def test_scan_reports_what_is_in_an_unreadable_directory(tmp_path, mode):
    save_image(tmp_path / "image.png")
    directory = save_image(tmp_path / "private/no-suffix").parent
    directory.chmod(mode)
    result = run_unprivileged("scan", tmp_path)
    directory.chmod(0o700)
    assert result.returncode == 2
    assert "Permission denied" in result.stdout


def test_evaluate_drops_no_label_behind_an_unreadable_link(tmp_path):
    for name in ("labels/harmless", "labels/shapes", "private/other"):
        save_image(tmp_path / name / "image.png")
    (tmp_path / "labels/other").symlink_to(tmp_path / "private/other")
    (tmp_path / "private").chmod(0)
    result = run_unprivileged("evaluate", tmp_path / "labels")
    (tmp_path / "private").chmod(0o700)
    assert result.returncode == 2
    assert "Permission denied" in result.stderr
