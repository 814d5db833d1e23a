import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.core.errors import FigleafError
from tests.registry.networks import build_graph, build_score_preset, install_network


def run_models(*arguments):
    return CliRunner().invoke(app, ["models", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "net.onnx").write_bytes(build_graph())
    return tmp_path / "net.onnx"


def test_fresh_home_lists_the_bundled_models_and_suggests_a_network(home):
    result = run_models("list")
    assert "(classifier, bundled)" in result.stdout
    assert "image-safety-xs (recommended)" in result.stdout
    assert "figleaf models pull" in result.stderr
    assert list(home.iterdir()) == []


def test_added_model_replaces_the_one_with_the_same_score(file):
    earlier = install_network(preset=build_score_preset("earlier", "sexual", "weapon"))
    added = run_models("add", file, "--preset", "image-safety-xs")
    assert f"No longer active:\n  {earlier}" in added.stdout
    assert "No model scores weapon any more" in added.stderr
    assert "not the file that the preset" in added.stderr
    rows = map(json.loads, run_models("list", "--json").stdout.splitlines())
    networks = {row["name"]: row["active"] for row in rows if row["kind"] == "network"}
    assert networks == {"image-safety-xs": True, "earlier": False}


def test_missing_or_misplaced_argument_gets_a_hint(file):
    for arguments, hint in [
        (["add", file], "--preset image-safety-xs, open-nsfw"),
        (["add", file.parent], "has no model.json"),
        (["add", file.parent, "--preset", "open-nsfw"], "name the ONNX file"),
        (["pull", "open-nsfw"], "figleaf models add .*open-nsfw.onnx"),
    ]:
        with pytest.raises(FigleafError, match=hint):
            run_models(*arguments)


def test_model_name_may_have_a_trailing_slash():
    added = install_network()
    run_models("use", "bundled")
    assert added in run_models("use", added.partition("@")[0] + "/").stdout


def test_list_use_and_remove_load_no_vision_library():
    added = install_network()
    script = f"""
import sys
from figleaf.cli.main import app
for command in ("list", "use bundled", "use {added}", "use bundled", "remove {added}"):
    app(["models", *command.split()], standalone_mode=False)
print(sorted(set(sys.modules) & {{"numpy", "numba", "cv2", "PIL", "onnx", "onnxruntime"}}))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.endswith(f"Removed {added}.\n[]\n")
