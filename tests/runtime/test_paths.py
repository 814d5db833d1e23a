import os
import subprocess
import sys

import pytest

from figleaf.runtime.paths import create_temp_directory
from figleaf.services import retention
from tests.registry import networks

KILLED_WRITER = """
import os, pathlib, sys
from figleaf.runtime.paths import create_temp_directory
with create_temp_directory(pathlib.Path(sys.argv[1])) as directory:
    (directory / "weights").write_text("partial")
    os._exit(9)
"""


def test_temp_directory_of_a_killed_process_is_removed_and_a_live_one_is_kept(tmp_path):
    with create_temp_directory(tmp_path) as live:
        subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path])
        (stale_file,) = tmp_path.rglob("weights")
        with create_temp_directory(tmp_path):
            assert live.exists()
            assert not stale_file.exists()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_partial_model_file_is_removed_by_the_sweeper_or_the_next_add(database, blobs, home):
    old, recent = (home / "storage/models" / f"{'a' * 64}.{suffix}" for suffix in ("old", "new"))
    old.parent.mkdir()
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))
    retention.erase_orphans(database, blobs)
    assert list(old.parent.iterdir()) == [recent]
    networks.install_network()
    assert not recent.exists()
