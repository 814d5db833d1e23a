"""Queries for held (escalated) images and their copies."""

from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, bindparam, func, select, text, update

from figleaf.core.hashes import Fingerprint, Hash, HashSet
from figleaf.database import audit, version_counters
from figleaf.database.complaints import has_open_complaint
from figleaf.database.records import Record
from figleaf.database.tables import IS_REVISION, changes, images, list_entries

_IS_HELD = text("held")  # spelled like the condition of the partial index
# A held copy adds no hashes, or a hold would spread along a chain of similar images.
_SELECT_HELD_HASHES = select(images.c.sha256, images.c.pdq).where(_IS_HELD, ~images.c.held_as_copy)
_SELECT_DERIVED_HASHES = select(list_entries.c.hash, list_entries.c.derived).where(
    list_entries.c.source.in_(_SELECT_HELD_HASHES.with_only_columns(images.c.id)),
    list_entries.c.derived.is_not(None),
)
_SELECT_PDQ = select(images.c.pdq).where(images.c.seq == bindparam("seq"))
_hash_cache = WeakKeyDictionary[Engine, tuple[int, HashSet]]()  # with the version of "lists"


@dataclass(frozen=True)
class HeldImage:
    record: Record
    is_copy: bool
    actor: str | None  # who escalated it, or the image that it is a copy of
    change_seq: int  # of the event that began the hold
    has_appeal: bool


class HoldMatcher:
    """Matches records against the current holds.

    Matching on each request also covers the copies that are not held themselves: later uploads,
    and those that share only an unlisted view.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._hashes = get_held_hashes(connection)

    def matches_record(self, record: Record) -> bool:
        """Return whether `record` is held, or matches a held image by SHA-256 or any view's PDQ."""
        fingerprint = get_fingerprint(self._connection, record) if self._hashes.pdq else None
        return record.held or self._hashes.match(record.sha256, fingerprint) is not None


def get_fingerprint(connection: Connection, record: Record) -> Fingerprint:
    return Fingerprint.from_bytes(connection.scalar(_SELECT_PDQ, {"seq": record.seq}))


def set_held(connection: Connection, record: Record, *, held: bool) -> None:
    """Set the `held` flag of `record`, and invalidate the held hashes in every process."""
    version_counters.increment_version(connection, "lists")
    statement = update(images).where(images.c.seq == record.seq)
    connection.execute(statement.values(held=held, held_as_copy=False))
    audit.add_entry(connection, "hold.start" if held else "hold.release", record.id)


def set_copies_held(connection: Connection, seqs: Sequence[int], *, held: bool) -> None:
    statement = update(images).where(images.c.seq.in_(seqs))
    connection.execute(statement.values(held=held, held_as_copy=held))


def count_held_images(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(images).where(_IS_HELD)) or 0


def list_held_images(
    connection: Connection, limit: int, before: int | None = None
) -> list[HeldImage]:
    """Return up to `limit` held images whose `change_seq` is below `before`, last held first."""
    # No revision follows the one that began a hold, until its release.
    is_last = (changes.c.image_seq == images.c.seq) & (changes.c.revision == images.c.revision)
    query = select(images, changes.c.actor, changes.c.seq.label("change_seq"))
    query = query.add_columns(has_open_complaint(images.c.seq, "appeal").label("has_appeal"))
    query = query.join(changes, is_last).where(_IS_HELD, IS_REVISION)
    query = query.order_by(changes.c.seq.desc()).limit(limit)
    return [
        HeldImage(Record.from_row(row), row.held_as_copy, row.actor, row.change_seq, row.has_appeal)
        for row in connection.execute(query.where(changes.c.seq < before) if before else query)
    ]


def get_held_hashes(connection: Connection) -> HashSet:
    """Return the hashes of all held images. Costs one query, unless a list or a hold changed."""
    version = version_counters.get_versions(connection)["lists"]
    if (cached := _hash_cache.get(connection.engine)) and cached[0] == version:
        return cached[1]
    hashes: list[Hash | None] = []
    for sha256, pdq in connection.execute(_SELECT_HELD_HASHES):
        fingerprint = Fingerprint.from_bytes(pdq)
        hashes.append(Hash.from_hex("sha256", sha256) if sha256 else None)
        hashes += map(fingerprint.get_upright_hash, fingerprint.views)
    # An escalation also lists the image, and the edited copies that this blocks are held as well.
    hashes += (Hash("pdq", *row) for row in connection.execute(_SELECT_DERIVED_HASHES))
    hash_set = HashSet(filter(None, hashes))
    _hash_cache[connection.engine] = version, hash_set
    return hash_set
