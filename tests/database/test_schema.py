import re
import stat
import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database import schema
from figleaf.database.tables import metadata
from figleaf.settings import load_settings
from tests.servers import HANG_TIMEOUT, find_free_port
from tests.service import FIGLEAF, Api


def test_the_tables_and_the_migrations_agree(database):
    with database.read() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": "figleaf_version"})
        differences = [(kind, item.name) for kind, item in compare_metadata(context, metadata)]
        # SQLite cannot rename a constraint.
        renamed = {
            ("remove_constraint", "pictures_unique_id"),
            ("add_constraint", "image_records_unique_id"),
        }
        assert set(differences) == (renamed if database.is_sqlite else set())
        assert schema.get_version(connection) == schema.VERSION


def test_no_schema_object_keeps_a_name_from_schema_0001(database):
    query = (
        "SELECT name FROM sqlite_master UNION SELECT name FROM sqlite_sequence"
        if database.is_sqlite
        else "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace "
        "UNION SELECT conname FROM pg_constraint WHERE connamespace = 'public'::regnamespace"
    )
    with database.read() as connection:
        names = " ".join(connection.scalars(text(query)))
    assert "image_records_to_moderate" in names
    assert not re.findall(r"\w*(?:picture|tallies|edition|step|person|settled|analyser)\w*", names)


def test_importing_the_tables_builds_no_type_adapter():
    script = (
        "from figleaf.database import tables; assert not tables._get_adapter.cache_info().misses"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("version", "hint"), [("0000", "db upgrade"), ("9999", "newer Figleaf")])
def test_a_schema_of_another_version_is_rejected_with_a_hint(database, version, hint):
    with database.write() as connection:
        connection.execute(text("UPDATE figleaf_version SET version_num = :v"), {"v": version})
    with pytest.raises(FigleafError, match=hint):
        schema.open_database(load_settings())


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_a_running_service_stops_when_another_process_migrates_the_schema(database):
    with Api() as api:
        with database.write() as connection:
            connection.execute(text("UPDATE figleaf_version SET version_num = '9999'"))
        assert api.process.wait(HANG_TIMEOUT) == 2
        assert api.read_log().endswith("install a newer Figleaf\n")


@pytest.mark.parametrize("backend", ["sqlite", "postgresql"])
def test_concurrent_processes_create_the_schema_once(backend, request, monkeypatch):
    if backend == "postgresql":
        url = request.getfixturevalue("postgres").create_database()
        monkeypatch.setenv("FIGLEAF_DATABASE_URL", url)
    processes = [
        subprocess.Popen([FIGLEAF, "db", "upgrade"], stdout=subprocess.PIPE) for _ in range(2)
    ]
    assert sorted(process.communicate()[0].split()[0] for process in processes) == [
        b"Created",
        b"Schema",
    ]


def test_local_state_is_readable_by_its_owner_only(home, monkeypatch):
    monkeypatch.setenv("FIGLEAF_HOME", str(home / "new"))
    schema.open_database(load_settings()).close()
    assert stat.S_IMODE((home / "new").stat().st_mode) == 0o700
    assert stat.S_IMODE((home / "new/figleaf.db").stat().st_mode) == 0o600


def test_an_unreachable_database_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv(
        "FIGLEAF_DATABASE_URL", f"postgres://u:hunter2@127.0.0.1:{find_free_port()}/d"
    )
    with pytest.raises(UnavailableError, match="refused") as exc_info:
        schema.open_database(load_settings())
    assert "hunter2" not in str(exc_info.value)
