"""Queries for the block list's entries that match an image, as of the caller's transaction."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from datetime import datetime
from itertools import batched
from weakref import WeakKeyDictionary

from sqlalchemy import Connection, Engine, bindparam, func, select

from figleaf.core.hashes import TEST_IMAGE_HASHES, Fingerprint, Hash, HashKind, HashSet, Match
from figleaf.database.connection import BATCH_SIZE
from figleaf.database.tables import list_entries

MAX_UNCACHED_BYTES = 2**16  # of the newest PDQ hashes, which each matcher reads again
MAX_SEGMENTS = 8  # of the cache; appending a segment spares rebuilding the index of a long list


@dataclass(frozen=True)
class BlockEntry:
    seq: int
    kind: HashKind
    hash: bytes
    source: str  # the id of the record that it was taken from; empty if an admin added it
    escalated: bool
    actor: str | None
    added_at: datetime
    note: str | None
    policies: tuple[str, ...]  # see `Hash.policies`

    def applies_to(self, policy_name: str) -> bool:
        return not self.policies or policy_name in self.policies

    @property
    def listed(self) -> Hash:
        return Hash(self.kind, self.hash)

    @property
    def requires_admin(self) -> bool:
        """Whether only an admin may override or remove the entry."""
        return self.escalated or not self.source


_columns = list_entries.c
# Concatenating '' prevents the planner from preferring another index to that of the hash.
_SELECT_BY_HASH = select(*(_columns[field.name] for field in fields(BlockEntry))).where(
    _columns.hash.in_(bindparam("values", expanding=True)), _columns.list + "" == "block"
)
_SELECT_PDQ_AFTER = (
    select(_columns.seq, _columns.hash, _columns.derived)
    .where(_columns.seq > bindparam("after"), _columns.kind + "" == "pdq")
    .order_by(_columns.seq)
)
# The last cached `seq`, and the segments.
_pdq_cache = WeakKeyDictionary[Engine, tuple[int, tuple[HashSet, ...]]]()


class EntryMatcher:
    """Finds every entry that matches an image.

    Cached PDQ hashes supply candidates, which a query confirms. So a removal invalidates nothing.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        last_seq, segments = _pdq_cache.get(connection.engine, (0, ()))
        test_image = HashSet(TEST_IMAGE_HASHES)
        self._hash_sets = *segments, _read_pdq_hashes(connection, last_seq)[1], test_image

    def find_candidates(self, sha256: str | None, fingerprint: Fingerprint) -> tuple[Match, ...]:
        """Return the matches that the image has if their hashes are listed, the nearest first."""
        exact = [Match(Hash.from_hex("sha256", sha256))] if sha256 else []
        similar = [match for each in self._hash_sets for match in each.match_all(None, fingerprint)]
        return *exact, *sorted(similar, key=lambda match: match.distance)

    def find_entries(self, sha256: str | None, fingerprint: Fingerprint) -> list[BlockEntry]:
        candidates = self.find_candidates(sha256, fingerprint)
        return get_entries(self._connection, {match.listed for match in candidates})


def refresh_cache(connection: Connection) -> None:
    """Cache the PDQ hashes that were added, if there are many.

    `connection` must be outside a transaction, whose entries could be rolled back.
    """
    last_seq, segments = _pdq_cache.get(connection.engine, (0, ()))
    last_seq, added = _read_pdq_hashes(connection, last_seq)
    if len(added.pdq) > MAX_UNCACHED_BYTES:
        if len(segments) == MAX_SEGMENTS:
            segments, (last_seq, added) = (), _read_pdq_hashes(connection, 0)
        _pdq_cache[connection.engine] = last_seq, (*segments, added)


def _read_pdq_hashes(connection: Connection, after_seq: int) -> tuple[int, HashSet]:
    """Return the last `seq` and the hashes of the PDQ entries above `after_seq`."""
    last_seq, hashes = after_seq, HashSet()
    for row in connection.execute(_SELECT_PDQ_AFTER, {"after": after_seq}):
        last_seq = row.seq
        hashes.add(Hash("pdq", row.hash, row.derived or b""))
    return last_seq, hashes


def get_entries(connection: Connection, hashes: Collection[Hash]) -> list[BlockEntry]:
    """Return the block list's entries for `hashes`, oldest first. No hashes cost no query."""
    entries = (
        BlockEntry(*row)
        for values in batched({each.value for each in hashes}, BATCH_SIZE, strict=False)
        for row in connection.execute(_SELECT_BY_HASH, {"values": values})
    )
    return sorted((each for each in entries if each.listed in hashes), key=lambda each: each.seq)


def get_last_seq(connection: Connection) -> int:
    return connection.scalar(select(func.max(_columns.seq))) or 0
