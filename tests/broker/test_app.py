"""TLS and foreign Celery settings, for Figleaf's connections and the guide's example."""

import subprocess
import sys

import pytest

from figleaf.broker.app import SUBMIT, count_submit_tasks, create_app
from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.settings import load_settings
from tests import needs
from tests.api.test_guide import extract_examples
from tests.servers import Redis, find_free_port, wait_until
from tests.service import Serve


class TlsRedis(Redis):
    """Also listens on `tls_port`, with a self-signed certificate for the name `localhost`."""

    def __init__(self):
        super().__init__()
        self.tls_port = find_free_port()
        options = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out ca.pem -subj /CN=localhost"
        command = [needs.require_program("openssl"), *options.split()]
        subprocess.run(command, cwd=self.directory, check=True, capture_output=True)

    def build_command(self):
        options = "--tls-cert-file ca.pem --tls-key-file key.pem --tls-auth-clients no"
        return [*super().build_command(), "--tls-port", str(self.tls_port), *options.split()]


def run_guide_example():
    (script,) = (code for code in extract_examples("python") if code.startswith("# enqueue.py"))
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("address", "expected_error"),
    [
        ("localhost:{port}/0?ssl_ca_certs={ca_file}", None),
        ("localhost:{port}/0", "self-signed"),
        ("127.0.0.1:{port}/0?ssl_ca_certs={ca_file}", "mismatch"),
    ],
)
def test_rediss_verifies_the_certificate_and_host_name(address, expected_error, monkeypatch):
    with TlsRedis() as server:
        address = address.format(port=server.tls_port, ca_file=server.directory / "ca.pem")
        monkeypatch.setenv("FIGLEAF_BROKER_URL", f"rediss://{address}")
        app, example = create_app(load_settings()), run_guide_example()
        if expected_error:
            assert expected_error in example.stderr
            with pytest.raises(UnavailableError, match=f"{expected_error}.*ssl_ca_certs="):
                count_submit_tasks(app)
        else:
            assert count_submit_tasks(app)[SUBMIT] == 1


def test_a_missing_ca_file_is_named_at_start(monkeypatch, tmp_path):
    monkeypatch.setenv("FIGLEAF_BROKER_URL", f"rediss://localhost?ssl_ca_certs={tmp_path}/ca.pem")
    with pytest.raises(FigleafError, match=r"ca\.pem: No such file"):
        create_app(load_settings())


def test_a_platforms_celery_variables_are_ignored(redis_server, monkeypatch):
    for name in ("BROKER_URL", "BROKER_READ_URL", "BROKER_WRITE_URL", "RESULT_BACKEND"):
        monkeypatch.setenv(f"CELERY_{name}", redis_server.url.removesuffix("0") + "1")
    for name in ("CONFIG_MODULE", "LOADER", "CUSTOM_WORKER_POOL", "BENCH_EVERY"):
        monkeypatch.setenv(f"CELERY_{name}", "platform_project.missing")
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "platform_project.missing")
    client = redis_server.create_client()
    assert run_guide_example().returncode == 0
    client.rename(SUBMIT, "example")  # no worker may fetch the example's URL
    with Serve() as service:
        wait_until(lambda: sum(info["cmd"] == "brpop" for info in client.client_list()) == 2)
        response = service.client.post("/v1/images?wait=120", content=b"not an image")
        assert response.json()["status"] == "done"
        assert "figleaf_broker_up 1" in service.client.get("/metrics").text
        assert "Django" not in service.read_log()
    assert client.info("keyspace").keys() == {"db0"}
