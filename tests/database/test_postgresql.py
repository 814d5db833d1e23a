import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import psutil
import psycopg
import pytest
from sqlalchemy import text

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database import postgresql
from figleaf.database.schema import open_database
from figleaf.settings import Settings
from tests.database.rows import enqueue_images
from tests.servers import wait_until
from tests.service import Api, Worker

on_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


@contextmanager
def suspend_processes(processes):
    try:
        send_signal(processes, signal.SIGSTOP)
        yield
    finally:
        send_signal(processes, signal.SIGCONT)


def send_signal(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def query_scalar(database, statement):
    with database.read() as connection:
        return connection.scalar(text(statement))


def execute_sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


@on_postgresql
def test_a_frozen_server_returns_503_and_the_service_stops_or_recovers(database, postgres):
    with Api() as api, Worker() as worker, ThreadPoolExecutor(90) as pool:

        def upload_image():
            return api.client.post("/v1/images", content=b"bytes")

        assert upload_image().is_success
        with suspend_processes(postgres.list_processes()):
            uploads = [pool.submit(upload_image) for _ in range(90)]
            assert "figleaf_database_up 0" in api.client.get("/metrics").text
            assert {upload.result().status_code for upload in uploads} == {503}
            assert api.client.get("/readyz").status_code == 503
            assert worker.stop() == 0
        wait_until(lambda: upload_image().is_success)
        assert "Traceback" not in api.read_log()
        with suspend_processes(postgres.list_processes()):
            assert api.stop() == 0


@on_postgresql
def test_a_frozen_backend_is_replaced(database):
    backend = psutil.Process(query_scalar(database, "SELECT pg_backend_pid()"))
    with suspend_processes([backend]):
        with suppress(UnavailableError):  # unless the test at checkout replaces it
            query_scalar(database, "SELECT 1")
        assert query_scalar(database, "SELECT pg_backend_pid()") != backend.pid


@on_postgresql
def test_a_long_statement_completes(database):
    seconds = postgresql.PROBE_SECONDS + postgresql.CONNECT_SECONDS + 1
    assert query_scalar(database, f"SELECT 7 FROM pg_sleep({seconds})") == 7


@on_postgresql
def test_a_connection_that_the_server_closed_fails_no_call(database, intake):
    with database.read() as first, database.read() as second:
        backends = [each.scalar(text("SELECT pg_backend_pid()")) for each in (first, second)]
    send_signal(map(psutil.Process, backends), signal.SIGTERM)
    wait_until(lambda: not any(map(psutil.pid_exists, backends)))
    assert len(enqueue_images(intake)) == 1


@on_postgresql
def test_a_connection_that_became_read_only_fails_no_write(database, intake):
    with database.read() as first, database.read() as second:
        for connection in (first, second):
            connection.execute(text("SET default_transaction_read_only = on"))
    with database.write() as connection:
        assert connection.execute(text("DELETE FROM workers")).rowcount == 0
    assert len(enqueue_images(intake)) == 1


@on_postgresql
def test_a_connection_that_became_read_only_fails_no_single_statement(database):
    with database.read() as connection:
        connection.execute(text("SET default_transaction_read_only = on"))
    assert database.write_statement(lambda x: x.execute(text("DELETE FROM workers")).rowcount) == 0


@on_postgresql
def test_sqlstate_25006_drops_the_connection(database):
    backend = query_scalar(database, "SELECT pg_backend_pid()")
    with pytest.raises(UnavailableError, match="read-only"), database.write() as connection:
        connection.execute(text("SET TRANSACTION READ ONLY; DELETE FROM workers"))
    assert query_scalar(database, "SELECT pg_backend_pid()") != backend


@pytest.mark.parametrize("encoding", ["SQL_ASCII", "LATIN1"])
def test_the_error_names_an_unsupported_encoding(postgres, encoding):
    name = encoding.lower()
    options = f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0"
    execute_sql(postgres.build_url(), f"CREATE DATABASE {name} {options}")
    with pytest.raises(FigleafError, match=f"{encoding}.*UTF8"):
        open_database(Settings(database_url=postgres.build_url(name)))


def test_the_error_names_a_missing_privilege_or_a_conflicting_table(postgres):
    url = postgres.create_database()
    execute_sql(url, "CREATE ROLE restricted LOGIN", "CREATE TABLE sessions (id int)")
    with pytest.raises(FigleafError, match=r"denied for schema public.*CREATE"):
        open_database(Settings(database_url=url.replace("figleaf@", "restricted@")))
    with pytest.raises(FigleafError, match='"sessions" already exists'):
        open_database(Settings(database_url=url))
    execute_sql(url, "DROP TABLE sessions")
    with closing(open_database(Settings(database_url=url))) as database:
        assert query_scalar(database, "SELECT count(*) FROM verdicts") == 0
