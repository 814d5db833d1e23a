"""The operator's policies. Every version is kept, since each verdict names the one it applied."""

from dataclasses import replace
from datetime import datetime

from sqlalchemy import Connection, insert, select, update

from figleaf.core.errors import FigleafError
from figleaf.core.policy import BUILT_IN_POLICIES, POLICY_NAME, Policy
from figleaf.database import audit, version_counters
from figleaf.database.tables import policies


def has_policy(connection: Connection, name: str) -> bool:
    """Return whether a new upload may request the policy `name`."""
    if name in BUILT_IN_POLICIES:
        return True
    query = select(policies.c.name).where(policies.c.name == name, ~policies.c.removed).limit(1)
    return bool(POLICY_NAME.fullmatch(name) and connection.scalar(query))


def list_stored_versions(
    connection: Connection, *, include_removed: bool = False
) -> list[tuple[Policy, datetime]]:
    """Return every stored version with the time it was applied, ordered by name and version."""
    query = select(policies).order_by(policies.c.name, policies.c.version)
    rows = connection.execute(query if include_removed else query.where(~policies.c.removed))
    return [
        (Policy.from_definition(row.name, row.version, row.definition), row.applied_at)
        for row in rows
    ]


def get_latest_policies(
    connection: Connection, *, include_removed: bool = False
) -> dict[str, Policy]:
    """Return the latest version of each policy by name, including the built-in policies."""
    versions = list_stored_versions(connection, include_removed=include_removed)
    return BUILT_IN_POLICIES | {policy.name: policy for policy, _ in versions}


def get_policies_by_id(connection: Connection) -> dict[str, Policy]:
    """Return every policy version that a verdict may name, by its id."""
    stored = (policy for policy, _ in list_stored_versions(connection, include_removed=True))
    return {policy.id: policy for policy in (*BUILT_IN_POLICIES.values(), *stored)}


def store_policy(connection: Connection, policy: Policy) -> tuple[Policy, bool]:
    """Store `policy` as the next version, unless the latest version has the same definition.

    Returns the active version, and whether it is new.
    """
    was_removed = _set_removed(connection, policy.name, removed=False)
    latest = get_latest_policies(connection).get(policy.name)
    if latest and latest.definition == policy.definition:
        if was_removed:
            audit.add_entry(connection, "policy.apply", latest.name, version=latest.version)
        return latest, False
    policy = replace(policy, version=latest.version + 1 if latest else 1)
    row = {"name": policy.name, "version": policy.version, "definition": policy.definition}
    connection.execute(insert(policies), row)
    audit.add_entry(connection, "policy.apply", policy.name, version=policy.version)
    return policy, True


def remove_policy(connection: Connection, name: str) -> None:
    """Make the policy `name` unavailable to new uploads. Queued ones still get its last version."""
    if name in BUILT_IN_POLICIES:
        raise FigleafError(f"{name} cannot be removed; to restore it, apply {name}@1 from `show`")
    if not has_policy(connection, name):
        raise FigleafError(f"there is no policy named {name!r}")
    _set_removed(connection, name, removed=True)
    audit.add_entry(connection, "policy.remove", name)


def _set_removed(connection: Connection, name: str, *, removed: bool) -> bool:
    """Set the `removed` flag of the policy `name`, and return whether it changed."""
    version_counters.increment_version(connection, "policies")
    statement = update(policies).where(policies.c.name == name, policies.c.removed != removed)
    return connection.execute(statement.values(removed=removed)).rowcount > 0
