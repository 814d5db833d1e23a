"""Connections and transactions, with the same behaviour on SQLite and PostgreSQL."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import sqlalchemy as sa
from filelock import FileLock, Timeout
from sqlalchemy import Connection, exc
from sqlalchemy.dialects import postgresql, sqlite

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.database.sqlite import SQLITE_SETUP, CorruptDatabaseError, LogPurger
from figleaf.settings import Settings

LOCK_TIMEOUT_SECONDS = 10  # for a lock or a pooled connection; then the database is unavailable
BATCH_SIZE = 500  # rows in a bulk change's transaction, so that verdicts never wait long for it

type Upsert = postgresql.Insert | sqlite.Insert
INSERT_BY_DIALECT: dict[str, Callable[[sa.Table], Upsert]] = {
    "postgresql": postgresql.insert,
    "sqlite": sqlite.insert,
}
_POSTGRESQL_SETUP = (
    # A paused process must not keep its locks for longer than a lease.
    f"SET idle_in_transaction_session_timeout = '{LOCK_TIMEOUT_SECONDS}s'",
    f"SET lock_timeout = '{2 * LOCK_TIMEOUT_SECONDS}s'",
)


class Database:
    """A connection pool. Create one in each process, after any fork.

    Transient errors are raised as `UnavailableError`.
    """

    def __init__(self, settings: Settings) -> None:
        url = resolve_url(settings)
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.engine = sa.create_engine(
            url,
            connect_args={"timeout": LOCK_TIMEOUT_SECONDS} if self.is_sqlite else {},
            isolation_level="AUTOCOMMIT",  # a read is one statement; `write` sends its own BEGIN
            skip_autocommit_rollback=True,
            pool_use_lifo=True,  # the most recently used connection has the warmest caches
            pool_timeout=LOCK_TIMEOUT_SECONDS,
            hide_parameters=True,  # they may contain a signed URL
            json_serializer=partial(json.dumps, default=vars, separators=(",", ":")),
        )
        sa.event.listen(self.engine, "connect", self._configure_connection)
        self._write_lock: AbstractContextManager[object] = nullcontext()
        self._purger, self._monitor = None, None
        if self.is_sqlite:
            # Before SQLite 3.51.3, a checkpoint that overlaps another process's commit can
            # corrupt the file. Checkpoints run inside commits, so one writer at a time is safe.
            lock_path = f"{url.database}.lock"
            self._write_lock = FileLock(lock_path, LOCK_TIMEOUT_SECONDS, poll_interval=0.001)
            self._purger = LogPurger(self.read, self._write_lock)
        else:
            from figleaf.database.postgresql import ServerMonitor  # psycopg is slow to import

            self._monitor = ServerMonitor(self.engine)

    def _configure_connection(self, connection: Any, _pool_entry: object) -> None:
        with self._write_lock:
            for statement in SQLITE_SETUP if self.is_sqlite else _POSTGRESQL_SETUP:
                connection.execute(statement)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """Yield a connection outside any transaction: each statement sees what is committed."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except (exc.OperationalError, exc.InterfaceError, exc.InternalError) as error:
            cause = str(error.orig).partition("\n")[0]
            raise UnavailableError(f"the database is unavailable: {cause}") from error
        except (exc.TimeoutError, Timeout) as error:
            raise UnavailableError("the database is busy") from error
        except exc.DatabaseError as error:
            if self.is_sqlite and type(error) is exc.DatabaseError:  # SQLITE_CORRUPT or NOTADB
                raise CorruptDatabaseError(self.engine.url.database, error.orig) from error
            raise

    @contextmanager
    def write(self, *, durable: bool = True) -> Iterator[Connection]:
        """Yield a connection in a transaction that commits when the block ends. Do not nest calls.

        With `durable=False`, PostgreSQL does not wait for its disk. A server crash may then lose
        the transaction, unless a later one is durable.
        """
        begin = "BEGIN" if durable else "BEGIN; SET LOCAL synchronous_commit = off"
        with self.read() as connection, self._write_lock:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else begin)
            if self._monitor and connection.connection.is_read_only():
                # After a failover, only a new connection reaches the new primary.
                connection.invalidate()
                connection.rollback()
                self.engine.dispose()
                connection.exec_driver_sql(begin)
            driver_connection = connection.connection
            try:
                yield connection
                connection.exec_driver_sql("COMMIT")
            except BaseException:
                if not connection.invalidated:
                    driver_connection.rollback()
                raise

    def write_statement[T](self, execute: Callable[[Connection], T]) -> T:
        """Return the result of `execute`, which runs one statement, once that is committed.

        On PostgreSQL this saves the two round trips of `write`.
        """
        if self._monitor:
            try:
                with self.read() as connection:
                    return execute(connection)
            except UnavailableError as error:
                # After a failover nothing was written, and `write` reaches the new primary.
                if not self._monitor.is_read_only_error(error.__cause__):
                    raise
        with self.write() as connection:
            return execute(connection)

    def delete_in_batches(
        self,
        key: sa.Column[int],
        condition: sa.ColumnElement[bool],
        on_delete: Callable[[Connection, int], None] | None = None,
    ) -> None:
        """Delete the rows of `key`'s table that match `condition`, `BATCH_SIZE` at a time.

        `on_delete` receives the row count of each batch, within its transaction.
        """
        # `condition` appears twice because PostgreSQL evaluates only the outer one again after
        # waiting for a row lock, and an escalation may have changed the row meanwhile.
        batch = sa.select(key).where(condition).limit(BATCH_SIZE).correlate(None)
        statement = sa.delete(key.table).where(key.in_(batch), condition)
        row_count = BATCH_SIZE
        while row_count >= BATCH_SIZE:
            with self.write() as connection:
                row_count = connection.execute(statement).rowcount
                if row_count and on_delete:
                    on_delete(connection, row_count)
            if row_count:
                self.purge_log()

    def purge_log(self) -> None:
        """Remove deleted rows from SQLite's files, in the background. Call it after the commit."""
        if self._purger:
            self._purger.request_purge()

    def close(self) -> None:
        if helper := self._monitor or self._purger:
            helper.close()
        with self._write_lock:  # closing the last connection runs a checkpoint
            self.engine.dispose()


class StatementGroup[Item, Result]:
    """Passes the items of many threads to one call of `execute`, which returns a result for each.

    They share its statements, its disk flush and one pooled connection from `connect`, which is
    `Database.read` or `Database.write`. An item waits until `min_interval` seconds after the
    previous call, which makes the groups larger.
    """

    def __init__(
        self,
        connect: Callable[[], AbstractContextManager[Connection]],
        execute: Callable[[Connection, Sequence[Item]], Sequence[Result]],
        min_interval: float = 0,
    ) -> None:
        self._connect = connect
        self._execute = execute
        self._min_interval = min_interval
        self._next_call_at = 0.0
        self._pending: deque[tuple[Item, Future[Result]]] = deque()
        self._lock = threading.Lock()

    def submit(self, item: Item) -> Result:
        """Return the result for `item`, after any commit. One failure fails its whole group."""
        future: Future[Result] = Future()
        self._pending.append((item, future))
        if (delay := self._next_call_at - time.monotonic()) > 0:
            time.sleep(delay)
        with self._lock:
            if not future.done():
                self._execute_pending()
        return future.result()

    def _execute_pending(self) -> None:
        self._next_call_at = time.monotonic() + self._min_interval
        group = [self._pending.popleft() for _ in range(len(self._pending))]
        try:
            with self._connect() as connection:
                results = self._execute(connection, [item for item, _ in group])
        except Exception as error:
            for _, future in group:
                future.set_exception(error)
        else:
            for (_, future), result in zip(group, results, strict=True):
                future.set_result(result)


def build_upsert(connection: Connection, table: sa.Table) -> Upsert:
    """Return an INSERT into `table` with `on_conflict_do_nothing` and `on_conflict_do_update`."""
    return INSERT_BY_DIALECT[connection.dialect.name](table)


def resolve_url(settings: Settings) -> sa.URL:
    """Return the validated `settings.database_url`, or else the URL of the home's SQLite file."""
    if settings.database_url is None:
        settings.ensure_directory()
        return sa.URL.create("sqlite", database=str(settings.sqlite_file))
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except exc.ArgumentError, ValueError:
        raise FigleafError("FIGLEAF_DATABASE_URL is not a URL") from None
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise FigleafError("FIGLEAF_DATABASE_URL must be postgresql://… or sqlite:///FILE")
    return url
