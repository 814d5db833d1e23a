from contextlib import closing

from figleaf.tasks import celery_process
from figleaf.tasks.celery_process import CeleryProcess
from tests.servers import wait_until

PROGRAM = "import os; os.read(0, 1) if os.fork() else None"  # never reaps its child


def test_a_process_is_restarted_once_a_zombie_child_outlasts_a_check(tmp_path, monkeypatch, caplog):
    (tmp_path / "zombie_parent.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(celery_process, "REAP_SECONDS", 0)
    with closing(CeleryProcess("zombie_parent")) as process:
        wait_until(lambda: process.keep_alive() or process._zombies)
        assert not caplog.text
        process.keep_alive()
        assert "has not replaced a dead child" in caplog.text
