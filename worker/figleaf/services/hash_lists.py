"""Imports, removes and exports hashes, and searches for the records that match them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

from sqlalchemy import select

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import (
    Fingerprint,
    Hash,
    HashSet,
    ListName,
    Match,
    merge_hashes,
)
from figleaf.core.policy import Outcome
from figleaf.database import (
    list_entries,
    policies,
    standing_decisions,
)
from figleaf.database.connection import Database
from figleaf.database.search import iter_newest_first
from figleaf.database.tables import images
from figleaf.services.review import copies
from figleaf.services.review.listing import NotListableError

MAX_INDEX_LOOKUPS = 1_000  # SHA-256 hashes in one query; a search for more scans the table


@dataclass(frozen=True)
class MatchedImage:
    id: str
    external_id: str | None
    outcome: Outcome | None
    match: Match


def import_hashes(
    database: Database, name: ListName, hashes: Sequence[Hash], **values: str | None
) -> int:
    """Add `hashes` to the list `name` in pages, and return the number of new entries.

    Each page is a transaction. After an interruption, call it again.
    """
    if name == "allow" and any(entry.kind == "pdq" for entry in hashes):
        raise NotListableError("the allow list takes SHA-256 only: a PDQ hash can be forged")
    _check_policies(database, {policy for entry in hashes for policy in entry.policies})
    added_count = 0
    for page in batched(hashes, list_entries.PAGE_SIZE, strict=False):
        with database.write() as connection:
            added_count += list_entries.add_hashes(connection, name, page, **values)
    return added_count


def limit_hashes(hashes: Iterable[Hash], policy_names: Iterable[str]) -> list[Hash]:
    """Return the distinct `hashes`. Those without policies are limited to `policy_names`."""
    if names := tuple(sorted(set(policy_names))):
        hashes = (replace(entry, policies=entry.policies or names) for entry in hashes)
    return merge_hashes(hashes)


def remove_hashes(
    database: Database, name: ListName, hashes: Sequence[Hash], actor: str | None = None
) -> list[Hash]:
    """Remove `hashes` from the list `name`, requeue what only they blocked, and return them."""
    with database.write() as connection:
        standing_decisions.lock_decisions(connection)
        removed = list_entries.remove_hashes(connection, name, hashes)
        updates = copies.schedule_requeue(connection, removed if name == "block" else (), actor)
    copies.run_updates(database, updates)
    return removed


def iter_hashes(database: Database, name: ListName) -> Iterator[Hash]:
    """Yield the hash of each entry of the list `name`. Several sources may list the same one."""
    return (x for _, list_name, x in list_entries.iter_entries(database) if list_name == name)


def iter_distinct_hashes(
    database: Database, name: ListName, policy: str | None = None
) -> Iterator[Hash]:
    """Yield each hash on the list `name` once: all, or those that apply under `policy`."""
    if policy:
        _check_policies(database, {policy})
    return list_entries.iter_distinct_hashes(database, name, policy)


def search_images(
    database: Database, hashes: HashSet, before: int = 0
) -> Iterator[tuple[int, MatchedImage | None]]:
    """Yield (seq, match with `hashes` or None) for each scanned record, newest first.

    To resume a search, pass the last `seq` as `before`.
    """
    query = select(*images.c["seq", "id", "external_id", "outcome", "sha256", "pdq"])
    if not hashes.pdq and len(hashes.sha256) <= MAX_INDEX_LOOKUPS:
        query = query.where(images.c.sha256.in_([digest.hex() for digest in hashes.sha256]))
    for row in iter_newest_first(database, query, before):
        match = hashes.match(row.sha256, Fingerprint.from_bytes(row.pdq))
        yield row.seq, MatchedImage(row.id, row.external_id, row.outcome, match) if match else None


def _check_policies(database: Database, names: set[str]) -> None:
    """Raise `FigleafError` unless each of `names` is or was a policy."""
    with database.read() as connection:
        known = policies.get_latest_policies(connection, include_removed=True)
    if unknown := names - known.keys():
        raise FigleafError(f"there is no policy named {min(unknown)[:80]!r}")
