import json
import threading
from contextlib import contextmanager

import pytest
from starlette.responses import PlainTextResponse
from typer.testing import CliRunner

from figleaf.cli.main import app
from figleaf.client import connection as connection_module
from figleaf.client import submit as submit_module
from figleaf.client.address import register_address
from figleaf.core.errors import FigleafError
from figleaf.database import tables
from figleaf.database.tables import images
from figleaf.runtime.threads import run_periodically
from figleaf.services import intake
from figleaf.settings import Settings
from figleaf.storage.aws import Bucket
from tests.api.clients import run_http_server, sqlite_only
from tests.database import rows
from tests.servers import find_free_port
from tests.service import KEY
from tests.sites import StubServer, create_private_ca, respond_with

pytestmark = sqlite_only


@pytest.fixture(autouse=True)
def key(home, monkeypatch):
    monkeypatch.setenv("FIGLEAF_API_KEY", KEY)


@pytest.fixture
def directory(tmp_path):
    for number in range(12):
        (tmp_path / f"{number:02}.jpg").write_text(f"image {number}")
    (tmp_path / "notes.txt").write_text("words")
    return tmp_path


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(submit_module, "BATCH_ITEMS", 2)


def run_submit(*arguments, url=None):
    arguments = ["submit", *map(str, arguments), *(["--url", url] if url else [])]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def parse_records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def read_rows(database):
    with database.read() as connection:
        return connection.execute(images.select().order_by(images.c.external_id)).all()


@contextmanager
def run_fake_worker(database, outcome):
    def finish_next_batch():
        if lease := rows.claim_batch(database):
            rows.finish_batch(database, lease, outcome)

    stop = threading.Event()
    thread = run_periodically(0.02, finish_next_batch, stop)
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(("outcome", "code"), [("allow", 0), ("review", 1), ("block", 1)])
def test_waiting_prints_the_verdicts_in_order(outcome, code, database, directory, monkeypatch):
    monkeypatch.setattr(submit_module, "WAIT_SECONDS", 0.001)
    with run_http_server(database) as url, run_fake_worker(database, outcome):
        result = run_submit(directory, "--wait", url=url)
    expected = [[outcome, "0.25", str(path)] for path in sorted(directory.glob("*.jpg"))]
    assert [line.split() for line in result.stdout.splitlines()[1:]] == expected
    assert (result.exit_code, "Skipped 1 file" in result.stderr) == (code, True)


def test_an_invalid_file_does_not_stop_the_others(database, directory):
    (directory / "03.jpg").write_bytes(b"")
    (directory / "04.jpg").write_bytes(bytes(101))
    (directory / "\udcff\x1b\n.jpg").write_bytes(b"odd name")
    with run_http_server(database, max_bytes=100) as url:
        result = run_submit(directory / "missing.jpg", "", directory, url=url)
    assert (result.exit_code, len(read_rows(database))) == (2, 11)
    assert "Submitted 11; 4 not accepted" in result.stderr
    assert "\x1b" not in result.output


def test_a_repeated_backfill_from_any_directory_adds_only_new_images(
    database, directory, monkeypatch
):
    with run_http_server(database) as url:
        first = parse_records(
            run_submit(*sorted(directory.glob("*.jpg"))[:5], "--backfill", "--json", url=url)
        )
        (directory / "04.jpg").write_text("replaced")
        monkeypatch.chdir(directory)
        second = parse_records(run_submit(".", "--backfill", "--json", url=url))
    assert [record["id"] for record in first[:4]] == [record["id"] for record in second[:4]]
    assert [row.lane for row in read_rows(database)] == ["backfill"] * 13


def test_a_lost_response_is_retried_without_a_duplicate(database, directory):
    def drop_first_response(api):
        gateway_errors = [PlainTextResponse("", 502, {"Retry-After": "0"})]

        async def handle_request(scope, receive, send):
            async def discard_message(_message):
                pass

            gateway_error = gateway_errors.pop() if gateway_errors else None
            await api(scope, receive, discard_message if gateway_error else send)
            if gateway_error:
                await gateway_error(scope, receive, send)

        return handle_request

    with run_http_server(database, drop_first_response) as url:
        result = run_submit(directory, url=url)
    assert (result.exit_code, len(read_rows(database)), "502" in result.stderr) == (0, 12, True)


def test_batches_are_split_for_a_proxy_with_a_lower_limit(database, directory):
    def limit_body_size(api):
        async def handle_request(scope, receive, send):
            is_too_large = int(dict(scope["headers"])[b"content-length"]) > 2500
            await (PlainTextResponse("", 413) if is_too_large else api)(scope, receive, send)

        return handle_request

    for number, size in enumerate([1500, 1500, 3000]):
        (directory / f"{number:02}.jpg").write_bytes(bytes(size))
    with run_http_server(database, limit_body_size) as url:
        records = parse_records(run_submit(directory, "--json", url=url))
    assert [record["outcome"] for record in records] == [None, None, "error", *[None] * 9]


def test_a_full_backlog_is_retried(database, directory, monkeypatch):
    monkeypatch.setattr(intake, "RECOUNT_SECONDS", 0)
    monkeypatch.setattr("figleaf.api.problems.RETRY_AFTER", {"Retry-After": "0"})

    def drain_on_429(api):
        async def handle_request(scope, receive, send):
            async def inspect_message(message):
                if message.get("status") == 429 and (lease := rows.claim_batch(database)):
                    rows.finish_batch(database, lease)
                await send(message)

            await api(scope, receive, inspect_message)

        return handle_request

    with run_http_server(database, drain_on_429, max_backlog=1) as url:
        result = run_submit(directory, url=url)
    assert (result.exit_code, len(read_rows(database))) == (0, 12)
    assert result.stderr.count("backlog has reached its limit") == 1


def test_the_secrets_of_listed_urls_reach_no_record_and_no_output(database, tmp_path):
    urls = ["https://me:SECRET@h.example/a.jpg?s=SECRET", "https://h.example/b.jpg"]
    (tmp_path / "urls.csv").write_text(f"url,external_id\n{urls[0]},\n{urls[1]},post-2\nno,\n")
    with run_http_server(database) as url:
        result = run_submit("--urls", tmp_path / "urls.csv", "--json", url=url)
    assert [(row.external_id, row.url) for row in read_rows(database)] == [
        ("https://h.example/a.jpg", urls[0]),
        ("post-2", urls[1]),
    ]
    assert parse_records(result)[2]["source"].endswith("line 4")
    assert (result.exit_code, "SECRET" in result.output) == (2, False)


def test_a_bucket_is_submitted_by_prefix_or_by_object(database, s3, monkeypatch):
    for name, value in s3.variables.items():
        monkeypatch.setenv(name, value)
    for name in ("in/a b#.jpg", "in/deep/b", "in/index.json", "inside.jpg"):
        s3.open_bucket("platform").put(f"submit/{name}", b"bytes")
    Bucket("platform").client.put_object(Bucket="platform", Key="submit/in/c\x01\r\n ", Body=b"x")
    base = "s3://platform/submit"
    with run_http_server(database, fetch_buckets="platform") as url:
        result = run_submit(f"{base}/in/", f"{base}/inside.jpg", f"{base}/none", "--json", url=url)
    expected = [
        f"{base}/{name}" for name in ("in/a b#.jpg", "in/c\x01\r\n ", "in/deep/b", "inside.jpg")
    ]
    assert [row.url for row in read_rows(database)] == expected
    assert "no such object" in parse_records(result)[-1]["reasons"][0]["detail"]


def test_the_service_of_the_same_home_needs_no_setting(database, directory, monkeypatch):
    monkeypatch.delenv("FIGLEAF_API_KEY")
    with run_http_server(database) as url, register_address(Settings(), url):
        assert run_submit(directory).exit_code == 0
        with pytest.raises(FigleafError, match="FIGLEAF_API_KEY is not set"):
            run_submit(directory, url=f"127.0.0.1:{find_free_port()}")
    assert (len(read_rows(database)), rows.count_rows(database, tables.api_keys)) == (12, 0)


def test_an_error_that_affects_every_image_aborts_the_run(database, directory, monkeypatch):
    with pytest.raises(FigleafError, match="Is `figleaf serve` running"):
        run_submit(directory, url=f"127.0.0.1:{find_free_port()}")
    with run_http_server(database) as url:
        with pytest.raises(FigleafError, match="no policy named 'lax'"):
            run_submit(directory, "--policy", "lax", url=url)
        monkeypatch.setenv("FIGLEAF_API_KEY", "wrong")
        with pytest.raises(FigleafError, match="unknown or revoked"):
            run_submit(directory, url=url)


def test_the_address_of_a_page_is_named_as_the_cause(database, directory):
    with (
        run_http_server(database) as url,
        pytest.raises(FigleafError, match="/review the service's"),
    ):
        run_submit(directory, url=f"{url}/review")


def test_the_table_has_one_header_though_it_starts_with_an_error(database, directory):
    with run_http_server(database) as url, run_fake_worker(database, "allow"):
        result = run_submit(directory / "missing.jpg", directory / "00.jpg", "--wait", url=url)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["outcome", "error", "allow"]


def test_a_private_ca_is_accepted_only_if_trusted(
    database, directory, tmp_path_factory, monkeypatch
):
    ca_file, context = create_private_ca(tmp_path_factory.mktemp("ca"))
    with StubServer(respond_with(418), tls=context) as server:
        with pytest.raises(FigleafError, match=r"unable to get local issuer certificate$"):
            run_submit(directory, url=server.url)
        monkeypatch.setenv("SSL_CERT_FILE", ca_file)
        with pytest.raises(FigleafError, match="responded with 418"):
            run_submit(directory, url=server.url)


def test_a_remote_service_is_reached_through_the_proxy_with_its_key(
    database, directory, monkeypatch
):
    (directory / "netrc").write_text("default login me password SECRET")
    monkeypatch.setenv("NETRC", str(directory / "netrc"))
    with StubServer(respond_with(418)) as proxy, StubServer(respond_with(410)) as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other.example")
        # This notation counts as remote, yet without the proxy it would only reach `server`.
        remote_url = f"http://127.1:{server.port}/base"
        for url, status in ((remote_url, 418), (server.url, 410)):
            with pytest.raises(FigleafError, match=f"responded with {status}"):
                run_submit(directory / "00.jpg", url=url)
    [request] = proxy.requests
    assert request.target.startswith(f"{remote_url}/v1/batches?")
    assert request.headers["Authorization"] == f"Bearer {KEY}"


def test_a_stalled_request_times_out(database, directory, monkeypatch):
    monkeypatch.setattr(connection_module, "IDLE_TIMEOUT_SECONDS", 0.2)
    with (
        StubServer(lambda _: None) as server,
        pytest.raises(FigleafError, match="the request timed out"),
    ):
        run_submit(directory / "00.jpg", url=server.url)


def test_a_lost_connection_is_retried_after_the_first_response(database, directory):
    def close_connection(handler):
        handler.close_connection = True

    responders = (respond_with(503, Retry_After=0), close_connection, respond_with(418))
    with StubServer(*responders) as server, pytest.raises(FigleafError, match="with 418"):
        run_submit(directory / "00.jpg", url=server.url)
    assert len(server.requests) == 3
