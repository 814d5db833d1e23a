"""Checks of compose.yaml and setup.sh that need no Docker engine."""

import json
import os
import shutil
import subprocess

import pytest

from figleaf.detectors.onnx_classifier.preset import RECOMMENDED, find_preset
from figleaf.registry import catalog
from figleaf.settings import load_settings
from tests import needs
from tests.docker.paths import DOCKER
from tests.registry import networks
from tests.registry.hub import serve_hub
from tests.service import FIGLEAF

SECRETS = ("POSTGRES_PASSWORD", "REDIS_PASSWORD", "GRAFANA_PASSWORD", "FIGLEAF_API_KEY")


@pytest.fixture
def compose(tmp_path):
    """A function that runs `docker-compose config` on a copy, so that no local .env is read."""
    shutil.copy(DOCKER / "compose.yaml", tmp_path)
    command = [needs.require_program("docker-compose"), "config", "--format", "json"]
    return lambda secrets: subprocess.run(
        command, cwd=tmp_path, env=dict.fromkeys(secrets, "x"), capture_output=True, text=True
    )


@pytest.mark.parametrize("missing_secret", SECRETS)
def test_no_secret_has_a_default(compose, missing_secret):
    result = compose(set(SECRETS) - {missing_secret})
    assert result.returncode != 0
    assert f"{missing_secret} is missing" in result.stderr


def test_two_ports_are_open_on_loopback_and_every_service_has_a_health_check(compose):
    services = json.loads(compose(SECRETS).stdout)["services"]
    ports = {
        (name, port["host_ip"])
        for name, service in services.items()
        for port in service.get("ports", ())
    }
    assert ports == {("api", "127.0.0.1"), ("grafana", "127.0.0.1")}
    assert [name for name, service in services.items() if "healthcheck" not in service] == ["setup"]


def test_redis_keeps_an_append_only_file_on_a_volume(compose):
    redis = json.loads(compose(SECRETS).stdout)["services"]["redis"]
    assert "--appendonly yes" in " ".join(redis["command"])
    assert [(mount["type"], mount["target"]) for mount in redis["volumes"]] == [("volume", "/data")]


def run_setup(tmp_path, **variables):
    """Run setup.sh against a hub that returns 403. Return the result, and whether it was called."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    with serve_hub(find_preset(RECOMMENDED).hub, b"", status=403) as (endpoint, requests):
        overrides = {
            "PATH": f"{FIGLEAF.parent}:{os.defpath}",
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        command = ["sh", DOCKER / "setup.sh"]
        result = subprocess.run(
            command, env=inherited | overrides | variables, capture_output=True, text=True
        )
    return result, bool(requests)


def test_setup_prints_the_cause_and_the_alternatives_if_the_hub_returns_403(tmp_path):
    result, hub_was_called = run_setup(tmp_path)
    assert (result.returncode, hub_was_called) == (1, True)
    assert "403" in result.stderr and "SKIN_ONLY=true" in result.stderr
    assert "Traceback" not in result.stderr
    result, hub_was_called = run_setup(tmp_path, SKIN_ONLY="true")
    assert (result.returncode, hub_was_called) == (0, False)


def test_setup_keeps_an_installed_network(tmp_path):
    model_id = networks.install_network(preset=networks.build_score_preset("own", "sexual"))
    result, hub_was_called = run_setup(tmp_path)
    assert (result.returncode, hub_was_called) == (0, False)
    assert [model.id for model in catalog.load_active_models(load_settings()).networks] == [
        model_id
    ]
