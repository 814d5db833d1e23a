"""The database's clock in SQL, so that hosts whose clocks differ agree on every lease."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, Connection, DateTime, Dialect, Select, TypeDecorator
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

type Timestamp = datetime | ColumnElement[datetime]


class UtcDateTime(TypeDecorator[datetime]):
    """A timestamp in UTC. SQLite stores no time zone, so values are converted when bound."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class from_now(FunctionElement[datetime]):
    """The SQL expression for the current time plus `seconds`, which may be negative."""

    type = UtcDateTime()
    inherit_cache = True


@compiles(from_now, "sqlite")
def _compile_sqlite(element: from_now, compiler: SQLCompiler, **options: Any) -> str:
    # Six decimals, as SQLAlchemy writes them: SQLite compares times as text.
    seconds = compiler.process(element.clauses, **options)
    return f"strftime('%Y-%m-%d %H:%M:%f000', 'now', ({seconds}) || ' seconds')"


@compiles(from_now, "postgresql")
def _compile_postgresql(element: from_now, compiler: SQLCompiler, **options: Any) -> str:
    seconds = compiler.process(element.clauses, **options)
    return f"(statement_timestamp() + ({seconds}) * interval '1 second')"


NOW = from_now(0)


def get_age_seconds(connection: Connection, query: Select[Any, Any]) -> float:
    """Return the age of a timestamp, or 0 if `query` has no row. `query` selects `NOW` and it.

    After the clock was set back the true age is unknown. The result is then the absolute
    difference, since 0 would hide a stalled queue.
    """
    row = connection.execute(query).first()
    return abs((row[0] - row[1]).total_seconds()) if row else 0.0
