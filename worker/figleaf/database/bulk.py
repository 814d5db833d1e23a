"""Statements that write many rows with one execution on PostgreSQL.

`executemany` runs a statement once for each row, and each time PostgreSQL parses the table's
check constraints and the conditions of its partial indexes again.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from sqlalchemy import (
    ARRAY,
    ColumnElement,
    Connection,
    Executable,
    Table,
    bindparam,
    func,
    insert,
    select,
    update,
)

type Row = Mapping[str, Any]  # values by column name; the rows of one call have the same names
type _Values = dict[str, ColumnElement[Any]]
type _Builder = Callable[[Table, _Values], Executable]


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Insert `rows` into `table`, in order."""
    _execute_rows(connection, _build_insert, table, rows)


def update_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Set the values of each of `rows` in the row of `table` that has its `seq`."""
    _execute_rows(connection, _build_update, table, rows)


def _build_insert(table: Table, values: _Values) -> Executable:
    return insert(table).from_select(list(values), select(*values.values()))


def _build_update(table: Table, values: _Values) -> Executable:
    return update(table).where(table.c.seq == values.pop("seq")).values(values)


def _execute_rows(
    connection: Connection, build: _Builder, table: Table, rows: Sequence[Row]
) -> None:
    if not rows:
        return
    names = tuple(rows[0])
    if len(rows) > 1 and connection.dialect.name == "postgresql":
        arrays = {f"new_{name}": [row[name] for row in rows] for name in names}
        connection.execute(_build_array_statement(build, table, names), arrays)
    else:
        parameters = [{f"new_{name}": row[name] for name in names} for row in rows]
        connection.execute(_build_row_statement(build, table, names), parameters)


@cache
def _build_row_statement(build: _Builder, table: Table, names: tuple[str, ...]) -> Executable:
    return build(table, {x.name: bindparam(f"new_{x.name}", type_=x.type) for x in table.c[names]})


@cache
def _build_array_statement(build: _Builder, table: Table, names: tuple[str, ...]) -> Executable:
    arrays = (bindparam(f"new_{x.name}", type_=ARRAY(x.type, dimensions=1)) for x in table.c[names])
    source = func.unnest(*arrays).table_valued(*names).render_derived()
    return build(table, dict(source.c.items()))
