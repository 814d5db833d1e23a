import http.client
import json
import re
import signal
import socket
import subprocess
import sys

import httpx
import pytest

from figleaf.api.listener import open_listener
from figleaf.api.server import build_startup_message
from figleaf.core.errors import FigleafError
from figleaf.database import keys
from figleaf.database.tables import images
from figleaf.settings import Settings
from tests.api.clients import build_auth_header, sqlite_only
from tests.database import rows
from tests.registry import networks
from tests.servers import HANG_TIMEOUT, wait_until
from tests.service import KEY, Api


def test_port_in_use_is_named_in_the_error():
    with open_listener("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(FigleafError, match=f"port {port}: address already in use"):
            open_listener("127.0.0.1", port)


def test_the_first_key_is_shown_once_and_never_replaced(database):
    def find_printed_keys(**settings):
        message = build_startup_message(Settings(**settings), database, "http://here", "127.0.0.1")
        return re.findall(r"figleaf_\S+", message)

    assert find_printed_keys(api_key=KEY) == []
    (secret,) = find_printed_keys()
    assert keys.find_key(database, Settings(), keys.hash_secret(secret)).scopes == keys.SCOPES
    assert find_printed_keys() == []
    with database.write() as connection:
        keys.revoke_key(connection, keys.FIRST_KEY_NAME)
    assert find_printed_keys() == []


@sqlite_only
def test_startup_message_suggests_a_network_until_one_is_installed(database):
    before = build_startup_message(Settings(), database, "http://here", "127.0.0.1")
    assert "greyscale" in before and "figleaf models pull" in before
    networks.install_network()
    assert "greyscale" not in build_startup_message(
        Settings(), database, "http://here", "127.0.0.1"
    )


@sqlite_only
def test_startup_commands_run_in_a_shell(database):
    with Api(FIGLEAF_API_KEY="") as api:
        (api.directory / "photo.jpg").write_bytes(b"bytes")
        script = "\n".join(re.findall(r"^  ((?:export|curl) .*)", api.read_log(), re.MULTILINE))
        with subprocess.Popen(
            script, shell=True, cwd=api.directory, stdout=subprocess.PIPE
        ) as shell:
            rows.finish_batch(database, wait_until(lambda: rows.claim_batch(database)))
            assert json.load(shell.stdout)["outcome"] == "allow"


@sqlite_only
def test_shutdown_completes_long_polls_and_frees_the_port(database):
    with Api() as api:
        connection = http.client.HTTPConnection("127.0.0.1", api.port)
        connection.request("POST", "/v1/images?wait=300", b"bytes", build_auth_header(KEY))
        wait_until(lambda: rows.count_rows(database, images))
        api.process.send_signal(signal.SIGINT)
        assert connection.getresponse().status == 202
        assert api.process.wait(HANG_TIMEOUT) == 0
        assert "Traceback" not in api.read_log()
        open_listener("127.0.0.1", api.port).close()


@sqlite_only
def test_oversized_or_truncated_upload_stores_nothing(database):
    with Api(FIGLEAF_MAX_BYTES="1000000") as api:
        head = f"POST /v1/images HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
        with socket.create_connection(("127.0.0.1", api.port)) as truncated:
            truncated.sendall(f"{head}Content-Length: 100\r\n\r\nhalf".encode())
        chunked = httpx.post(
            f"{api.url}/v1/images",
            content=iter([bytes(2**16)] * 200),
            headers=build_auth_header(KEY),
            timeout=HANG_TIMEOUT,
        )
        assert (chunked.status_code, rows.count_rows(database, images)) == (413, 0)
        assert "Traceback" not in api.read_log()


def test_the_api_loads_no_vision_library():
    program = "import sys, figleaf.api.server; print({'numba', 'cv2'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
