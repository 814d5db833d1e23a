"""Runs `figleaf models pull` as a subprocess, since the hub client reads HF_ENDPOINT on import."""

import hashlib
import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.detectors.onnx_classifier.preset import PRESETS, RECOMMENDED, find_preset
from figleaf.registry import catalog
from figleaf.settings import load_settings
from tests.registry import networks
from tests.registry.hub import serve_hub
from tests.sites import StubServer, create_private_ca, respond_with

PINNED = find_preset(RECOMMENDED)
COMMAND = """
import pathlib, sys, time, figleaf.detectors.onnx_classifier.preset, figleaf.cli.main
figleaf.detectors.onnx_classifier.preset.PRESETS = pathlib.Path(sys.argv.pop())
time.sleep = lambda seconds: None  # between the client's retries
figleaf.cli.main.main()
"""


@pytest.fixture
def pull(tmp_path):
    def run_pull(endpoint, pinned=None):
        """Pull the recommended preset from `endpoint`, with the checksum of `pinned` if given."""
        text = (PRESETS / f"{RECOMMENDED}.toml").read_text()
        if pinned:
            text = text.replace(PINNED.sha256, hashlib.sha256(pinned).hexdigest())
        (tmp_path / f"{RECOMMENDED}.toml").write_text(text)
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        overrides = {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path / "hf"),
            "no_proxy": "127.0.0.1",
        }
        command = [sys.executable, "-c", COMMAND, "models", "pull", tmp_path]
        return subprocess.run(command, env=inherited | overrides, capture_output=True, text=True)

    return run_pull


@pytest.fixture
def pull_with_error(pull):
    networks.install_network(preset=networks.build_score_preset("earlier", "sexual"))
    before = catalog.list_installed(load_settings())

    def run_pull(*arguments):
        result = pull(*arguments)
        assert result.returncode == 2
        assert result.stderr.startswith("figleaf: ") and result.stderr.count("\n") == 1
        assert catalog.list_installed(load_settings()) == before
        return result.stderr

    return run_pull


def test_the_recommended_network_is_pulled_and_then_decides_verdicts(pull, tmp_path):
    content = networks.build_graph()
    with serve_hub(PINNED.hub, content) as (endpoint, paths):
        result = pull(endpoint, content)
    progress = "Converting image-safety-xs to 8 bits and checking the result.\n"
    assert (result.returncode, result.stderr) == (0, progress)
    assert set(paths) == {
        "/OwenElliott/image-safety-classifier-xs/resolve/"
        "54f4560bd9c5ee92d45dc30418a8f8680e80de6d/onnx/image-safety-classifier-xs.onnx"
    }

    images = tmp_path / "images"
    images.mkdir()
    for name, colour in enumerate((networks.GORE, networks.SEXUAL, networks.SAFE)):
        networks.create_image(colour).save(images / f"{name}.png")
    scan = CliRunner().invoke(app, ["scan", str(images), "--json", "--jobs", "1"])
    gore, sexual, safe = map(json.loads, scan.stdout.splitlines())
    for verdict, score in ((gore, "gore"), (sexual, "sexual")):
        assert verdict["scores"][score] > 0.999
        # Regardless of the score, since the weights are unmeasured.
        assert verdict["outcome"] == "review"
        assert [reason["code"] for reason in verdict["reasons"]] == [score]
    assert safe["outcome"] == "allow"
    assert safe["models"][-1].startswith(f"{RECOMMENDED}@") and safe["models"][-1] in result.stdout


def test_checksum_mismatch_is_rejected(pull_with_error):
    with serve_hub(PINNED.hub, networks.build_graph()) as (endpoint, _):
        message = pull_with_error(endpoint)
    assert "wrong checksum" in message and PINNED.sha256 in message


def test_interrupted_download_is_rejected(pull_with_error):
    with serve_hub(PINNED.hub, networks.build_graph(), cut_at=50) as (endpoint, _):
        assert "interrupted" in pull_with_error(endpoint, networks.build_graph())


def test_graph_of_the_wrong_shape_is_rejected(pull_with_error):
    content = networks.build_graph(shape=(1, 3, 384, 384))
    with serve_hub(PINNED.hub, content) as (endpoint, _):
        message = pull_with_error(endpoint, content)
    assert "[1, 3, 384, 384]" in message and "[1, 3, 224, 224]" in message


def test_http_error_is_reported_with_its_status(pull_with_error):
    with serve_hub(PINNED.hub, b"", status=403) as (endpoint, _):
        assert "answered 403" in pull_with_error(endpoint)


def test_a_timeout_of_years_does_not_prevent_the_connection(pull_with_error, monkeypatch):
    monkeypatch.setenv("HF_HUB_ETAG_TIMEOUT", "1500000000")
    with serve_hub(PINNED.hub, b"", status=403) as (endpoint, _):
        assert "answered 403" in pull_with_error(endpoint)


def test_unreachable_hub_error_suggests_offline_installation(pull_with_error):
    with serve_hub(PINNED.hub, b"") as (endpoint, _):
        pass
    message = pull_with_error(endpoint)
    assert "cannot be reached" in message and "figleaf models add" in message


def test_a_private_ca_is_accepted_only_if_trusted(pull_with_error, tmp_path, monkeypatch):
    ca_file, context = create_private_ca(tmp_path)
    with StubServer(respond_with(404), tls=context) as site:
        assert "certificate was rejected: unable to get local issuer" in pull_with_error(site.url)
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        assert "the hub answered 404" in pull_with_error(site.url)
