import subprocess
import sys
from unittest.mock import patch

from figleaf.detectors.compiler_process import compile_in_background, compile_in_foreground


def is_compiler_started():
    with patch("subprocess.Popen") as start_process, compile_in_background():
        return start_process.called


def test_the_compiler_starts_only_while_the_cache_is_cold(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert is_compiler_started()
    program = "from figleaf.media.kernels import is_cache_cold; is_cache_cold()"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert not is_compiler_started()


def test_scan_waits_for_the_compiler_only_if_the_cache_is_cold(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    with patch("subprocess.run") as run_process:
        compile_in_foreground()
        (tmp_path / "media").mkdir()
        (tmp_path / "media" / "kernels._probe_cache.nbi").touch()
        compile_in_foreground()
    assert run_process.call_count == 1
