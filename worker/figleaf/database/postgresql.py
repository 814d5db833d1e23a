"""PostgreSQL connections that detect a stale socket and an unresponsive server.

The kernel of a frozen server still acknowledges packets, so no TCP timeout fires, and a deadline
for statements would end the long ones too. Instead, a statement that gets no reply probes the
server over a second connection.
"""

import select
import threading
import time
from contextlib import closing, suppress
from typing import Any

import psycopg
from psycopg.abc import PQGen
from psycopg.types.array import ListBinaryDumper
from sqlalchemy import Engine, event, exc
from sqlalchemy.engine import ExceptionContext

from figleaf.core.errors import FigleafError

# These two add up to less than Prometheus's scrape timeout of 5 s.
PROBE_SECONDS = 1
CONNECT_SECONDS = 3
STALL_SECONDS = 3  # for a backend to start a statement that it was sent
PING_SECONDS = 1  # a connection that was idle for longer is tested before use

_CONNECT_PARAMETERS: dict[str, Any] = {
    "connect_timeout": CONNECT_SECONDS,
    "tcp_user_timeout": 30_000,  # milliseconds
    "keepalives_idle": 10,  # seconds
    "client_encoding": "UTF8",
}
_IS_IDLE = (
    "SELECT 1 FROM pg_stat_activity WHERE pid = {pid:d} AND state LIKE 'idle%' "
    f"AND state_change < now() - interval '{STALL_SECONDS} s'"
)


class MonitoredConnection(psycopg.Connection[Any]):
    """A connection that probes the server while a statement has no reply."""

    monitor: ServerMonitor
    used_at = 0.0

    def wait[T](self, gen: PQGen[T], *args: Any, **kwargs: Any) -> T:
        """Run `gen` under the monitor. psycopg passes all I/O on a connection through here."""
        return super().wait(self._monitor_io(gen), *args, **kwargs)

    def _monitor_io[T](self, operation: PQGen[T]) -> PQGen[T]:
        try:
            state = next(operation)
            self.used_at = probed_at = time.monotonic()
            while True:
                if ready := (yield state):  # 0 after each 0.1 s without I/O
                    self.used_at = probed_at = time.monotonic()
                elif self.monitor.is_down or time.monotonic() - probed_at > PROBE_SECONDS:
                    if not self.monitor.probe_backend(self):
                        self.close()
                        raise _build_timeout_error()
                    probed_at = time.monotonic()
                state = operation.send(ready)
        except StopIteration as stop:
            result: T = stop.value
            return result

    def is_read_only(self) -> bool:
        """Read the parameters that PostgreSQL 14 and later push, which needs no round trip."""
        names = ("in_hot_standby", "default_transaction_read_only")
        return "on" in map(self.info.parameter_status, names)


class ServerMonitor:
    """A circuit breaker: after a timeout, calls fail at once until the server responds again.

    Otherwise, requests queued for a thread, a lock or the pool would each wait for a timeout.
    """

    def __init__(self, engine: Engine) -> None:
        self._parameters: dict[str, Any] = {}
        self._probing = threading.Lock()
        self._outage = threading.Lock()  # held by the thread that waits for recovery
        self._closed = False
        event.listen(engine, "do_connect", self._connect)
        event.listen(engine, "checkout", self._validate_checkout)
        event.listen(engine, "handle_error", _invalidate_if_read_only)

    @property
    def is_down(self) -> bool:
        return self._outage.locked()

    def close(self) -> None:
        self._closed = True

    @staticmethod
    def is_read_only_error(error: BaseException | None) -> bool:
        """Return whether SQLAlchemy's `error` means that the server accepts no writes."""
        return isinstance(getattr(error, "orig", None), psycopg.errors.ReadOnlySqlTransaction)

    def probe_backend(self, connection: MonitoredConnection) -> bool:
        """Return False if the statement that `connection` waits for will get no reply."""
        if self.is_down or not self._probing.acquire(blocking=False):
            return not self.is_down
        info, waited = connection.info, time.monotonic() - connection.used_at
        # The URL may name several hosts.
        address = {"host": info.host, "hostaddr": info.hostaddr, "port": info.port}
        try:
            idle = _run_probe(self._parameters | address, _IS_IDLE.format(pid=info.backend_pid))
            return not (idle and waited > STALL_SECONDS) or _has_input(connection)
        except psycopg.errors.ConnectionTimeout:
            self._mark_down()
            return False
        except psycopg.Error:  # a rejection, such as "too many clients", is a response
            return True
        finally:
            self._probing.release()

    def _connect(
        self, _dialect: object, _record: object, _args: object, parameters: dict[str, Any]
    ) -> MonitoredConnection:
        if self.is_down:
            raise _build_timeout_error()
        self._parameters = parameters | _CONNECT_PARAMETERS
        try:
            connection = MonitoredConnection.connect(**self._parameters)
        except psycopg.errors.ConnectionTimeout:
            self._mark_down()
            raise
        connection.monitor = self
        # As text, an array of images or JSON costs both sides more than writing its rows does.
        connection.adapters.register_dumper(list, ListBinaryDumper)
        if (encoding := connection.info.parameter_status("server_encoding")) != "UTF8":
            connection.close()
            raise FigleafError(
                f"the database has the encoding {encoding}, and Figleaf needs UTF8: create one "
                "with `createdb --encoding=UTF8 --template=template0 NAME`"
            )
        return connection

    def _validate_checkout(self, connection: MonitoredConnection, *_pool_objects: object) -> None:
        """Test `connection` as `pool_pre_ping` does, unless it was used within `PING_SECONDS`."""
        if self.is_down:
            raise exc.InvalidatePoolError
        # An idle connection has input when the server has closed it.
        if time.monotonic() - connection.used_at > PING_SECONDS or _has_input(connection):
            try:
                connection.execute("")
            except psycopg.Error as error:
                raise exc.InvalidatePoolError from error

    def _mark_down(self) -> None:
        if self._outage.acquire(blocking=False):
            threading.Thread(target=self._wait_for_recovery, daemon=True).start()

    def _wait_for_recovery(self) -> None:
        try:
            with suppress(psycopg.Error):  # the next caller gets that error without delay
                while not self._closed:
                    with suppress(psycopg.errors.ConnectionTimeout):
                        _run_probe(self._parameters, "SELECT 1")
                        return
        finally:
            self._outage.release()


def _run_probe(parameters: dict[str, Any], query: str) -> bool:
    """Return whether `query` has a row on a new connection. Raises `ConnectionTimeout`."""
    with closing(psycopg.connect(**parameters)) as connection:
        # `execute` has no timeout, and a pooler accepts connections for a frozen server.
        connection.pgconn.send_query(query.encode())
        if not _has_input(connection, CONNECT_SECONDS):
            raise psycopg.errors.ConnectionTimeout
        result = connection.pgconn.get_result()
        return bool(result and result.ntuples)


def _has_input(connection: psycopg.Connection[Any], timeout_seconds: float = 0) -> bool:
    poller = select.poll()
    poller.register(connection.fileno(), select.POLLIN)
    return bool(poller.poll(1000 * timeout_seconds))


def _invalidate_if_read_only(context: ExceptionContext) -> None:
    """Drop a read-only connection: after a failover, only a new one reaches the new primary."""
    if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
        context.is_disconnect = True


def _build_timeout_error() -> psycopg.Error:
    return psycopg.OperationalError("the server does not respond")
