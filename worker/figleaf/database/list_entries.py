"""Queries that add, remove and read the entries of the block list and the allow list."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, delete, exists, func, insert, select, update

from figleaf.core.hashes import (
    Hash,
    HashKind,
    HashLists,
    HashSet,
    ListName,
    merge_hashes,
    merge_policies,
)
from figleaf.database import audit, version_counters
from figleaf.database.connection import BATCH_SIZE, Database, build_upsert
from figleaf.database.records import Record
from figleaf.database.tables import list_entries

PAGE_SIZE = 5_000  # rows per transaction, so that an import never blocks verdicts for long
MAX_AUDITED_HASHES = 5  # of one change; its audit entry only counts the others

_columns = list_entries.c
_AUDITED_COLUMNS = _columns["kind", "hash", "source", "policies"]


def add_hashes(
    connection: Connection, name: ListName, hashes: Sequence[Hash], **values: str | None
) -> int:
    """Add `hashes` to the list `name`, and return the number of new entries.

    `values` may set the columns `source`, `note` and `actor` of every entry.
    """
    version_counters.increment_version(connection, "lists")
    common_values = {"list": name, "source": ""} | values
    rows = [
        common_values
        | {
            "kind": entry.kind,
            "hash": entry.value,
            "derived": entry.derived or None,
            "policies": entry.policies,
        }
        for entry in _extend_policies(connection, name, hashes, common_values["source"])
    ]
    _fill_derived_hashes(connection, hashes, common_values["source"])
    statement = build_upsert(connection, list_entries).on_conflict_do_nothing()
    added = connection.execute(statement.returning(*_AUDITED_COLUMNS), rows).all() if rows else []
    _audit_change(connection, "list.add", name, added)
    return len(added)


def remove_hashes(connection: Connection, name: ListName, hashes: Sequence[Hash]) -> list[Hash]:
    """Remove `hashes` from the list `name`, whatever their source, and return those it had."""
    return [
        entry
        for entry in hashes
        if _delete_entries(
            connection, name, _columns.hash == entry.value, _columns.kind == entry.kind
        )
    ]


def remove_source(connection: Connection, source: str, *hashes: Hash) -> bool:
    """Delete the block list's entries that have `source`, and return whether there were any.

    If `hashes` are given, only their entries are deleted. Other sources keep theirs.
    """
    filters = [_columns.hash.in_([entry.value for entry in hashes])] if hashes else []
    return _delete_entries(connection, "block", _columns.source == source, *filters)


def mark_escalated(connection: Connection, record: Record) -> None:
    """Reserve the entries whose source is `record` for admins.

    They are inserted again with a new `seq`, so that no earlier allow overrides them.
    """
    version_counters.increment_version(connection, "lists")
    kept_columns = (column for column in _columns if column.name not in ("seq", "escalated"))
    statement = delete(list_entries).where(_columns.source == record.id).returning(*kept_columns)
    if rows := [row._asdict() for row in connection.execute(statement)]:
        connection.execute(insert(list_entries).values(escalated=True), rows)


def get_source_hashes(connection: Connection, source: str) -> list[Hash]:
    """Return the hashes that were put on the block list from the record with the id `source`."""
    query = select(*_columns["kind", "hash", "derived"]).where(_columns.source == source)
    rows = connection.execute(query.where(_columns.list == "block"))
    return [Hash(kind, value, derived or b"") for kind, value, derived in rows]


def is_listed(connection: Connection, record: Record) -> bool:
    """Return whether the block list has entries whose source is `record`."""
    has_entries = exists().where(_columns.list == "block", _columns.source == record.id)
    return bool(connection.scalar(select(has_entries)))


def find_allowed(connection: Connection, digests: Iterable[str]) -> HashLists:
    """Return lists that have only the allow list's entries for the SHA-256 `digests`."""
    is_selected = _columns.hash.in_(list(map(bytes.fromhex, digests)))
    query = select(*_columns["hash", "policies"]).where(is_selected, _columns.list == "allow")
    lists = HashLists(block=HashSet())
    for value, policy_names in connection.execute(query):
        lists.add("allow", Hash("sha256", value, policies=policy_names))
    return lists


def get_entry_page(
    connection: Connection, name: ListName, after: int, limit: int
) -> Sequence[Row[Any]]:
    """Return up to `limit` rows of the list `name` whose `seq` is above `after`, oldest first."""
    query = select(list_entries).where(_columns.list == name, _columns.seq > after)
    return connection.execute(query.order_by(_columns.seq).limit(limit)).all()


def iter_entries(database: Database, after: int = 0) -> Iterator[tuple[int, ListName, Hash]]:
    """Yield (seq, list name, hash) for each entry whose `seq` is above `after`, oldest first."""
    query = select(*_columns["seq", "list", "kind", "hash", "derived", "policies"])
    query = query.order_by(_columns.seq).limit(PAGE_SIZE)
    while True:
        with database.read() as connection:
            rows = connection.execute(query.where(_columns.seq > after)).all()
        for seq, name, kind, value, derived, policy_names in rows:
            yield seq, name, Hash(kind, value, derived or b"", policy_names)
        if len(rows) < PAGE_SIZE:
            return
        after = rows[-1].seq


def iter_distinct_hashes(database: Database, name: ListName, policy: str | None) -> Iterator[Hash]:
    """Yield `merge_hashes` of the list `name`, or of what applies under `policy`, in pages."""
    other = list_entries.alias().c
    is_repeated = exists().where(other.hash == _columns.hash, other.seq != _columns.seq)
    query = select(*_columns["seq", "kind", "hash", "policies"], is_repeated.label("is_repeated"))
    query, after = query.where(_columns.list + "" == name).order_by(_columns.seq), 0
    while True:
        with database.read() as connection:
            page = connection.execute(query.where(_columns.seq > after).limit(PAGE_SIZE)).all()
            repeated = {row.hash for row in page if row.is_repeated}
            same_hash = query.where(_columns.hash.in_(repeated))
            rows = [*page, *(connection.execute(same_hash) if repeated else ())]
        entries = [
            (seq, Hash(kind, value, policies=names))
            for seq, kind, value, names, *_ in rows
            if not (policy and names) or policy in names
        ]
        last_seq = page[-1].seq if page else after
        # A hash belongs to the page that has its first entry.
        earlier = {entry for seq, entry in entries if seq <= after}
        current = {entry for seq, entry in entries if seq <= last_seq} - earlier
        yield from merge_hashes(entry for _, entry in entries if entry in current)
        if len(page) < PAGE_SIZE:
            return
        after = last_seq


def count_hashes(connection: Connection) -> Counter[tuple[ListName, HashKind]]:
    """Return the number of distinct hashes, by list and kind."""
    group_columns = _columns.list, _columns.kind
    query = select(*group_columns, func.count(_columns.hash.distinct())).group_by(*group_columns)
    return Counter({(name, kind): count for name, kind, count in connection.execute(query)})


def _extend_policies(
    connection: Connection, name: ListName, hashes: Sequence[Hash], source: str | None
) -> list[Hash]:
    """Return `hashes`, merged with their entries from `source` that have fewer policies.

    Those entries are deleted. Their successors get a new `seq`, so that workers load them, and so
    that no earlier allow overrides them.
    """
    merged = {entry: entry for entry in hashes}
    query = select(list_entries).where(_columns.policies.is_not(None), _columns.list + "" == name)
    for batch in batched(hashes, BATCH_SIZE, strict=False):
        is_selected = _columns.hash.in_([entry.value for entry in batch])
        for row in connection.execute(query.where(is_selected)).all():
            entry = merged.get(Hash(row.kind, row.hash)) if row.source == source else None
            if entry and (names := merge_policies(row.policies, entry.policies)) != row.policies:
                derived = entry.derived or row.derived or b""
                merged[entry] = replace(entry, derived=derived, policies=names)
                connection.execute(delete(list_entries).where(_columns.seq == row.seq))
    return list(merged.values())


def _fill_derived_hashes(
    connection: Connection, hashes: Sequence[Hash], source: str | None
) -> None:
    """Store the derived hashes of `hashes` in the entries from `source` that have none."""
    statement = update(list_entries).where(_columns.source == source, _columns.derived.is_(None))
    for entry in hashes:
        if entry.derived:
            of_entry = statement.where(_columns.hash == entry.value, _columns.kind == entry.kind)
            if connection.execute(of_entry.values(derived=entry.derived)).rowcount:
                # Only a removal makes the workers reload the entries that they already have.
                version_counters.increment_version(connection, "removals")


def _delete_entries(connection: Connection, name: ListName, *filters: ColumnElement[bool]) -> bool:
    """Delete the entries of the list `name` that match `filters`; return whether any did."""
    statement = delete(list_entries).where(_columns.list == name, *filters)
    if deleted := connection.execute(statement.returning(*_AUDITED_COLUMNS)).all():
        version_counters.increment_version(connection, "removals")
    _audit_change(connection, "list.remove", name, deleted)
    return bool(deleted)


def _audit_change(
    connection: Connection, action: audit.Action, name: ListName, rows: Sequence[Row[Any]]
) -> None:
    """Record that the entries `rows`, if any, were added to or removed from the list `name`."""
    if not rows:
        return
    # A prefix finds the entry in a list, and is too short to identify an erased image.
    prefixes = [f"{row.kind}:{row.hash[:3].hex()}" for row in rows[:MAX_AUDITED_HASHES]]
    details: dict[str, Any] = {"entries": len(rows), "hash_prefixes": prefixes}
    if sources := sorted({row.source for row in rows if row.source}):
        details["records"] = sources
    if policy_names := sorted({policy for row in rows for policy in row.policies or ()}):
        details["policies"] = policy_names
    audit.add_entry(connection, action, name, **details)
