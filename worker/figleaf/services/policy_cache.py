"""One process's cache of the active policies, hash lists and holds.

Database modules are imported lazily, so that a scan without a database does not load SQLAlchemy.
"""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import HashLists
from figleaf.core.policy import BUILT_IN_POLICIES, Policy
from figleaf.settings import Settings

if TYPE_CHECKING:
    from figleaf.database.connection import Database
    from figleaf.database.version_counters import Subject


class PolicyCache:
    """Has the built-in policies and lists until the first `refresh`.

    A worker sets `with_removed`, since a queued upload may name a policy that was removed later.
    """

    def __init__(self, *, with_removed: bool = False) -> None:
        self.lists = HashLists()
        self._policies = BUILT_IN_POLICIES
        self._with_removed = with_removed
        self.versions: Counter[Subject] = Counter()  # as of the last `refresh`
        self._last_entry_seq = 0

    def get_policy(self, name: str) -> Policy:
        """Return the latest version of the policy `name`. Raises `FigleafError` if unknown."""
        if name not in self._policies:
            names = ", ".join(self._policies)
            raise FigleafError(f"there is no policy {name!r}; there are {names}")
        return self._policies[name]

    def refresh(self, database: Database) -> None:
        """Reload the policies, lists and holds whose versions changed. Costs one query if none."""
        from figleaf.database import holds, list_entries, version_counters
        from figleaf.database.policies import get_latest_policies

        with database.read() as connection:
            versions = version_counters.get_versions(connection)
            changed = {name for name in versions if versions[name] != self.versions[name]}
            if "policies" in changed:
                self._policies = get_latest_policies(connection, include_removed=self._with_removed)
            if "lists" in changed:
                self.lists = replace(self.lists, held=holds.get_held_hashes(connection))
        if "removals" in changed:
            self.lists, self._last_entry_seq = HashLists(held=self.lists.held), 0
        if "removals" in changed or "lists" in changed:
            for seq, name, entry in list_entries.iter_entries(database, self._last_entry_seq):
                self.lists.add(name, entry)
                self._last_entry_seq = seq
        self.versions = versions


def load_policy_cache(settings: Settings) -> PolicyCache:
    """Return a cache that is filled from the database, if one exists. Never creates a database."""
    cache = PolicyCache()
    if settings.has_database:
        from figleaf.database.schema import open_database

        with closing(open_database(settings)) as database:
            cache.refresh(database)
    return cache
