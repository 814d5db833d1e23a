import io
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from sqlalchemy import delete

from figleaf.database import schema, sqlite, sqlite_scrub
from figleaf.database.sqlite import CorruptDatabaseError
from figleaf.database.tables import images
from figleaf.services import retention
from figleaf.services.submissions import Submission
from figleaf.settings import Settings, load_settings
from tests.database.rows import backdate_column, claim_batch, finish_batch
from tests.scanning.commands import save_image
from tests.servers import wait_until
from tests.service import FIGLEAF

on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def read_files(home):
    """Read the database files in a subprocess: closing them here would drop SQLite's locks."""
    return subprocess.run(["cat", *home.glob("figleaf.db*")], capture_output=True).stdout


@pytest.mark.parametrize("size", [0, 1, 100, 4096, 20_000, -4096, -1])
def test_a_truncated_file_is_rejected_and_left_unchanged(home, size):
    schema.open_database(load_settings()).close()
    path = home / "figleaf.db"
    content = path.read_bytes()[:size]
    path.write_bytes(content)
    with pytest.raises(CorruptDatabaseError, match="Restore a complete backup"):
        schema.open_database(load_settings())
    assert size == 1 or path.read_bytes() == content  # SQLite treats one byte as an empty file


@pytest.mark.parametrize("command", [["scan", "image.png"], ["db", "upgrade"], ["keys", "list"]])
def test_no_command_treats_a_file_without_a_schema_as_new(home, tmp_path, command):
    save_image(tmp_path / "image.png")
    with closing(sqlite3.connect(home / "figleaf.db")) as connection:
        connection.execute("CREATE TABLE other (id)")
    result = subprocess.run([FIGLEAF, *command], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("figleaf: the database is damaged")


def test_a_killed_creation_is_repeated(home):
    script = """
import os
from figleaf.database import schema
schema.upgrade_schema = lambda database: os._exit(9)
schema.open_database(schema.Settings())
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    schema.open_database(load_settings()).close()
    assert {path.name for path in home.iterdir()} <= {"figleaf.db", "figleaf.db.lock"}


@on_sqlite
@pytest.mark.parametrize("cause", ["delete", "retention"])
def test_erased_content_leaves_the_files_once_a_reader_ends(database, intake, blobs, home, cause):
    (record,) = intake.accept([Submission(io.BytesIO(b"bytes"), "SECRET-ID")], "live")
    preview = b"SECRET-PREVIEW" * 1000
    finish_batch(database, claim_batch(database), "block", skin_map=b"map", preview=preview)
    assert b"SECRET-PREVIEW" in read_files(home)
    with closing(sqlite3.connect(home / "figleaf.db")) as reader:
        reader.executescript("BEGIN; SELECT * FROM image_records")
        if cause == "delete":
            retention.erase_image(database, blobs, record.id)
        else:
            backdate_column(database, images.c.created_at, 2 * 86400)
            retention.erase_expired(database, Settings(record_days=1))
        assert b"SECRET" in read_files(home)
        reader.rollback()
        wait_until(lambda: b"SECRET" not in read_files(home), 10)


@on_sqlite
@pytest.mark.parametrize("max_vacuum_bytes", [sqlite.MAX_VACUUM_BYTES, 0])
def test_no_copy_stays_in_a_rebalanced_page(database, intake, home, monkeypatch, max_vacuum_bytes):
    monkeypatch.setattr(sqlite, "MAX_VACUUM_BYTES", max_vacuum_bytes)
    generator = random.Random(0)
    names = [generator.randbytes(12).hex() for _ in range(2000)]
    intake.accept([Submission("https://example.com/a", name) for name in names], "live")
    with database.write() as connection:
        for name in names[::3]:
            connection.execute(delete(images).where(images.c.external_id == name))
    database.purge_log()
    database.close()
    content = read_files(home)
    assert [name for name in names[::3] if name.encode() in content] == []


def test_scrubbing_changes_no_row_and_cached_pages_restore_no_copy(tmp_path):
    generator, path = random.Random(0), tmp_path / "figleaf.db"
    command = [sys.executable, "-m", sqlite_scrub.__name__, path, "10"]
    # A body is made of the bytes that start a b-tree page, and some overflow their page.
    rows = {
        generator.randbytes(12).hex(): bytes(generator.choices([2, 5, 10, 13], k=length))
        for length in generator.choices([9, 200, 70_000], [300, 50, 1], k=6000)
    }
    erased = list(rows)[::2]

    def find_copies():
        content = read_files(tmp_path)
        return set(erased) & {x.decode() for x in re.findall(b"(?=([0-9a-f]{24}))", content)}

    with closing(sqlite3.connect(path, autocommit=True)) as connection:
        connection.executescript(";".join(sqlite.SQLITE_SETUP))
        connection.executescript("CREATE TABLE items (name TEXT UNIQUE, body BLOB); BEGIN")
        connection.executemany("INSERT INTO items VALUES (?, ?)", rows.items())
        connection.executemany("DELETE FROM items WHERE name = ?", zip(erased))
        connection.executescript("COMMIT; PRAGMA wal_checkpoint(TRUNCATE)")
        assert find_copies()
        connection.executescript("PRAGMA user_version = 7; BEGIN; SELECT * FROM items")
        assert subprocess.run(command).returncode == sqlite_scrub.BLOCKED_STATUS
        connection.execute("ROLLBACK")
        assert subprocess.run(command).returncode == 0
        assert not find_copies()
        connection.execute("UPDATE items SET name = upper(name)")
        assert not find_copies()
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        remaining = {name.upper(): rows[name] for name in list(rows)[1::2]}
        assert dict(connection.execute("SELECT * FROM items")) == remaining
