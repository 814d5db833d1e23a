from concurrent.futures import ThreadPoolExecutor

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.policy import Policy
from figleaf.database import policies


def store_version(database, name="mine", **definition):
    with database.write() as connection:
        policy, is_new = policies.store_policy(connection, Policy(name, **definition))
    return policy.id, is_new


def test_only_a_changed_definition_creates_a_version(database):
    assert store_version(database) == ("mine@1", True)
    assert store_version(database) == ("mine@1", False)
    assert store_version(database, scores={"gore": {"block": "never"}}) == ("mine@2", True)
    assert store_version(database, scores={"gore": {"block": "never"}}) == ("mine@2", False)
    assert store_version(database, "default") == ("default@1", False)
    assert store_version(database, "default", strict=True) == ("default@2", True)


def test_concurrent_changes_get_distinct_versions(database):
    with ThreadPoolExecutor(4) as pool:
        applied = pool.map(
            lambda index: store_version(database, skip_network_below=index / 10), range(1, 9)
        )
    assert sorted(applied) == [(f"mine@{index}", True) for index in range(1, 9)]


def test_removed_policy_is_unavailable_but_keeps_its_versions(database):
    store_version(database)
    with database.write() as connection:
        assert policies.has_policy(connection, "mine")
        policies.remove_policy(connection, "mine")
        names = ("mine", "strict", "other", "nul\0")
        assert [policies.has_policy(connection, name) for name in names] == [
            False,
            True,
            False,
            False,
        ]
        assert "mine@1" in policies.get_policies_by_id(connection)
        with pytest.raises(FigleafError, match="cannot be removed"):
            policies.remove_policy(connection, "default")
    assert store_version(database, strict=True) == ("mine@2", True)
