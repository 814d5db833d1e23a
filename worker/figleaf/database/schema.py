"""Open a database, check its schema version, and migrate it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from filelock import FileLock
from pydantic import SecretStr
from sqlalchemy import URL, Connection, exc, inspect, text

from figleaf.core.errors import FigleafError
from figleaf.database.connection import Database, resolve_url
from figleaf.database.sqlite import CorruptDatabaseError
from figleaf.runtime.paths import create_temp_directory, get_file_mode
from figleaf.runtime.threads import run_periodically
from figleaf.settings import Settings

VERSION = "0002"  # the newest migration; named here so that the check need not import Alembic
WATCH_SECONDS = 5
_UPGRADE_LOCK = 0xF161EAF0
_NAME_CONFLICT = "Another application uses that name: give Figleaf a database or schema of its own"
_HINTS = {  # by SQLSTATE
    "42501": "Figleaf's role must own its tables, and needs GRANT USAGE, CREATE ON SCHEMA",
    "3F000": "Figleaf's role needs GRANT USAGE, CREATE ON SCHEMA for a schema in its search_path",
    "42P07": _NAME_CONFLICT,
    "42710": _NAME_CONFLICT,
}


def open_database(settings: Settings) -> Database:
    """Open the database of `settings`. Create a missing schema, and reject another version."""
    database, version = open_any_version(settings)
    if version and version != VERSION:
        database.close()
        raise _build_version_error(version)
    return database


def open_any_version(settings: Settings) -> tuple[Database, str | None]:
    """Return the database and its schema version, which is None if this call created it."""
    url = resolve_url(settings)
    path = Path(url.database or "") if url.get_backend_name() == "sqlite" else None
    created = path is not None and _create_sqlite_file(path)
    # Checked before SQLite opens it, which would delete the log of an empty file.
    if path and path.stat().st_size == 0:
        raise CorruptDatabaseError(path, "the file is empty")
    with ExitStack() as on_error:
        database = on_error.enter_context(closing(Database(settings)))
        with _explain_rejection(), database.read() as connection:
            version = get_version(connection)
            if path and version is None:
                raise CorruptDatabaseError(path, "the file has no Figleaf schema")
            # SQLite notices missing pages, but not a partial one.
            if path and path.stat().st_size % connection.scalar(text("PRAGMA page_size")):
                raise CorruptDatabaseError(path, "the file is truncated")
        version = version or upgrade_schema(database)
        on_error.pop_all()
    return database, None if created else version


def _create_sqlite_file(path: Path) -> bool:
    """Create `path` with its schema, or return False if it exists.

    The creation is atomic, so an empty file is always a damaged one.
    """
    if get_file_mode(path, follow_symlinks=False):
        return False
    try:
        path.parent.stat()  # FileLock would create it, also where a volume is not mounted
        with FileLock(f"{path}.lock"):
            if get_file_mode(path, follow_symlinks=False):
                return False
            with create_temp_directory(path.parent) as directory:
                temp_path = directory / "figleaf.db"
                temp_path.touch(0o600)  # SQLite would make it, and its log, readable by all
                url = SecretStr(URL.create("sqlite", database=str(temp_path)).render_as_string())
                with closing(Database(Settings.model_construct(database_url=url))) as database:
                    upgrade_schema(database)
                for suffix in ("-wal", "-shm", "-journal"):  # of a database that was deleted
                    Path(f"{path}{suffix}").unlink(missing_ok=True)
                temp_path.rename(path)
    except OSError as error:
        raise FigleafError(f"cannot create the database {path}: {error.strerror}") from error
    return True


@contextmanager
def _explain_rejection() -> Iterator[None]:
    """Convert PostgreSQL's permission and name errors to a `FigleafError` with a hint."""
    try:
        yield
    except exc.ProgrammingError as error:
        cause = str(error.orig).partition("\n")[0]
        hint = _HINTS.get(getattr(error.orig, "sqlstate", ""), "Check FIGLEAF_DATABASE_URL")
        raise FigleafError(f"cannot set up the database: {cause}. {hint}") from error


@contextmanager
def watch_schema(database: Database) -> Iterator[None]:
    """Send this process SIGTERM, and then raise, if another process migrates `database`."""
    stop = threading.Event()
    version = VERSION

    def check_version() -> None:
        nonlocal version
        with database.read() as connection:
            version = get_version(connection) or VERSION
        if version != VERSION:
            stop.set()
            os.kill(os.getpid(), signal.SIGTERM)

    database.purge_log()  # in case the last process was killed just after a deletion
    run_periodically(WATCH_SECONDS, check_version, stop)
    try:
        yield
    finally:
        stop.set()
        if version != VERSION:
            raise _build_version_error(version)


def get_version(connection: Connection) -> str | None:
    """Return the schema version, or None if the database has no Figleaf schema."""
    if not inspect(connection).has_table("figleaf_version"):
        return None
    version: str | None = connection.scalar(text("SELECT version_num FROM figleaf_version"))
    return version


def upgrade_schema(database: Database) -> str | None:
    """Migrate `database` in one transaction, and return its previous version."""
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", "figleaf.migrations:.")
    with _explain_rejection(), database.write() as connection:
        if not database.is_sqlite:  # concurrently starting processes all see an empty database
            connection.execute(text(f"SELECT pg_advisory_xact_lock({_UPGRADE_LOCK})"))
        version = get_version(connection)
        if version is not None and version > VERSION:
            raise _build_version_error(version)
        config.attributes["connection"] = connection
        command.upgrade(config, "head")
    return version


def _build_version_error(version: str) -> FigleafError:
    hint = "run `figleaf db upgrade`" if version < VERSION else "install a newer Figleaf"
    return FigleafError(f"the database has schema {version}, this Figleaf needs {VERSION}: {hint}")
