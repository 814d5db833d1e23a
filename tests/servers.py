"""Real servers on loopback, each in a directory of its own, for tests and benchmarks."""

import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import redis
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests import needs

HANG_TIMEOUT = 120  # seconds; so long that it only ends a hang, and never times the machine


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, timeout=HANG_TIMEOUT, ignored_errors=(), interval=0.05):
    """Return the first true value of `condition`. Raise after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(*ignored_errors):
            if value := condition():
                return value
        time.sleep(interval)
    raise TimeoutError(f"still waiting for {condition}")


class Server:
    """A server process. A restart after `kill` keeps its port and its data."""

    user = None
    environment = None
    stop_signal = signal.SIGKILL

    def __init__(self):
        needs.require_servers()
        self.directory = Path(tempfile.mkdtemp(prefix="figleaf-test-"))
        self.port = find_free_port()
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self):
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self.build_command(),
                stdout=log,
                stderr=log,
                cwd=self.directory,
                user=self.user,
                env=self.environment,
            )
        wait_until(self._check_readiness, ignored_errors=self.starting_errors)

    def _check_readiness(self):
        assert self.process.poll() is None, self.read_log()
        return self.is_ready()

    def read_log(self):
        return (self.directory / "log").read_text()

    def list_processes(self):
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def stop(self):
        self.process.send_signal(self.stop_signal)
        return self.process.wait(HANG_TIMEOUT)

    def kill(self):
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @contextmanager
    def freeze_processes(self):
        """SIGSTOP for the duration of the block: connections stay open, and get no reply."""
        self.process.send_signal(signal.SIGSTOP)  # first, so that it forks no further child
        processes = self.list_processes()
        try:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.resume()


class Redis(Server):
    starting_errors = (redis.ConnectionError,)

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def build_command(self):
        program = needs.require_program("redis-server")
        persistence = ["--appendonly", "yes", "--save", ""]  # as in docker/compose.yaml
        return [program, "--bind", "127.0.0.1", "--port", str(self.port), *persistence]

    def create_client(self):
        return redis.Redis.from_url(self.url)

    def is_ready(self):
        return self.create_client().ping()


class Postgres(Server):
    starting_errors = (psycopg.OperationalError,)
    stop_signal = signal.SIGQUIT  # ends at once, as a crash would; the next start recovers

    def __init__(self, fsync=True):
        self.fsync = fsync
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        self.bin = Path(debian[-1] if debian else needs.require_program("initdb")).resolve().parent
        super().__init__()
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.user = "nobody"
            shutil.chown(self.directory, self.user)
        command = [
            self.bin / "initdb",
            "-D",
            "data",
            "-U",
            "figleaf",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "-N",
        ]
        subprocess.run(command, cwd=self.directory, user=self.user, check=True, capture_output=True)

    def build_url(self, name="postgres"):
        return f"postgresql://figleaf@127.0.0.1:{self.port}/{name}"

    def build_command(self):
        return [
            self.bin / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            f"--fsync={self.fsync}",
        ]

    def is_ready(self):
        with psycopg.connect(self.build_url()):
            return True

    def create_database(self, template="template1"):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self.build_url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
        return self.build_url(name)

    def drop_database(self, url):
        with psycopg.connect(self.build_url(), autocommit=True) as connection:
            connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


class S3(Server):
    """SeaweedFS, with the buckets `figleaf` and `platform`."""

    starting_errors = (BaseError, OSError)

    def __init__(self):
        super().__init__()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_REGION": "us-east-1",
        }
        self.environment = os.environ | self.variables  # it makes this key its admin
        parts = ("master.port", "volume.port", "filer.port")
        names = [*parts, *(f"{name}.grpc" for name in (*parts, "s3.port"))]
        self.ports = [f"-{name}={find_free_port()}" for name in names]

    def build_command(self):
        return [
            needs.require_program("weed"),
            "server",
            "-s3",
            f"-s3.port={self.port}",
            *self.ports,
            f"-dir={self.directory}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=32",
            "-s3.port.iceberg=0",
            "-master.telemetry=false",
        ]

    def open_bucket(self, name, timeout=HANG_TIMEOUT):
        config = {key.lower(): value for key, value in self.variables.items()}
        options = {"allow_http": True, "timeout": f"{timeout}s"}
        return S3Store(name, config=config, client_options=options, retry_config={"max_retries": 0})

    def is_ready(self):
        for name in ("figleaf", "platform"):  # an admin's first write creates the bucket
            self.open_bucket(name, timeout=2).put(".probe", b"up")
        return True


class Prometheus(Server):
    starting_errors = (httpx.TransportError,)

    def __init__(self, configuration):
        super().__init__()
        (self.directory / "prometheus.yml").write_text(json.dumps(configuration))
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", timeout=HANG_TIMEOUT)

    def build_command(self):
        return [
            needs.require_program("prometheus"),
            f"--web.listen-address=127.0.0.1:{self.port}",
            # Debian's build would take the system's configuration and data.
            f"--config.file={self.directory}/prometheus.yml",
            f"--storage.tsdb.path={self.directory}/data",
        ]

    def is_ready(self):
        return self.client.get("/-/ready").is_success

    def query_values(self, query):
        answer = self.client.get("/api/v1/query", params={"query": query}).json()
        assert answer["status"] == "success", answer
        return [float(each["value"][1]) for each in answer["data"]["result"]]
