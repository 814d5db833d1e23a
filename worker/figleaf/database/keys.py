"""Named API keys, and sessions of the review page. Only hashes of their secrets are stored.

Sessions are stored in the database, so they are valid on every API host.
"""

import hashlib
import hmac
import secrets
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, Self, get_args

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from figleaf.core.errors import FigleafError
from figleaf.database import audit
from figleaf.database.clock import NOW, from_now
from figleaf.database.connection import Database, build_upsert
from figleaf.database.tables import api_keys, sessions
from figleaf.settings import Settings

Scope = Literal["submit", "read", "review", "admin"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
FIRST_KEY_NAME = "first"  # of the key that the first start creates
ENVIRONMENT_KEY_NAME = "environment"  # of the key in FIGLEAF_API_KEY
SECRET_PREFIX = "figleaf_"  # of every stored key
MAX_NAME_LENGTH = 100
ID_LENGTH = 16  # hex digits of a key's digest
SESSION_SECONDS = 12 * 3600  # one work shift

_IS_VALID = api_keys.c.revoked_at.is_(None)
_SELECT_KEY = select(api_keys).where(api_keys.c.digest == bindparam("digest"))
_SELECT_SIGNED_IN = select(sessions.c.key_digest).where(sessions.c.expires_at > NOW)
_SELECT_SESSION_KEY = _SELECT_SIGNED_IN.where(sessions.c.digest == bindparam("digest"))


@dataclass(frozen=True)
class ApiKey:
    name: str
    scopes: tuple[Scope, ...]
    digest: str = field(repr=False)
    created_at: datetime | None = None
    revoked_at: datetime | None = None

    @classmethod
    def from_row(cls, row: Row[Any]) -> Self:
        return cls(row.name, tuple(row.scopes), row.digest, row.created_at, row.revoked_at)

    @property
    def id(self) -> str:
        """Identifies the key for good, whereas a revoked key's name can be reused."""
        # That key's secret may be guessable, and a part of its hash would confirm a guess.
        return self.name if self.name == ENVIRONMENT_KEY_NAME else self.digest[:ID_LENGTH]

    @property
    def actor(self) -> audit.Actor:
        return audit.Actor(self.id, self.name)

    def has_scope(self, scope: Scope) -> bool:
        """Return whether the key has `scope`, or "admin", which implies every scope."""
        return scope in self.scopes or "admin" in self.scopes


@dataclass(frozen=True)
class Session:
    digest: str = field(repr=False)  # of the session token
    key: ApiKey


def hash_secret(secret: str) -> str:
    """Return the SHA-256 of `secret`. It has 256 random bits, so a slow hash would add nothing."""
    return hashlib.sha256(secret.strip().encode(errors="replace")).hexdigest()


def match_unstored_key(settings: Settings, digest: str) -> ApiKey | None:
    """Return the environment's key if it has `digest`, and no stored key can. This is no query."""
    can_be_stored = _get_configured_secret(settings).startswith(SECRET_PREFIX)
    return None if can_be_stored else _match_environment_key(settings, digest)


def find_key(database: Database, settings: Settings, digest: str) -> ApiKey | None:
    """Return the valid key with `digest`, or None. Not cached, so a revocation is immediate."""
    key = _find_any_key(database, settings, digest)
    return key if key and not key.revoked_at else None


def find_configured_key(database: Database, settings: Settings) -> ApiKey | None:
    """Return the key in FIGLEAF_API_KEY, even if it is revoked, or None if that is unset."""
    return _find_any_key(database, settings, hash_secret(_get_configured_secret(settings)))


def list_keys(connection: Connection) -> list[ApiKey]:
    """Return all stored keys, including revoked ones, oldest first."""
    rows = connection.execute(select(api_keys).order_by(api_keys.c.created_at))
    return list(map(ApiKey.from_row, rows))


def has_other_moderator(connection: Connection, key: ApiKey) -> bool:
    """Return whether a valid key other than `key` is a moderator's.

    That is a key that was given the scope "review", or any key that is signed in. Platforms also
    use admin keys and the first key, so those count only while they are signed in.
    """
    digests = set(connection.scalars(_SELECT_SIGNED_IN))
    for other in list_keys(connection):
        if other.revoked_at:
            digests.discard(other.digest)
        elif "review" in other.scopes and other.name != FIRST_KEY_NAME:
            digests.add(other.digest)
    return bool(digests - {key.digest})


def resolve_key_id(connection: Connection, name_or_id: str) -> str:
    """Return the id of the latest key that is named `name_or_id`, unless that is a key's id."""
    stored = list_keys(connection)
    ids = {key.name: key.id for key in stored} | {key.id: key.id for key in stored}
    return ids.get(name_or_id, name_or_id)


def create_key(connection: Connection, name: str, scopes: Collection[Scope]) -> str:
    """Create the key `name` with `scopes`, and return its secret, which cannot be read later."""
    _validate_name(name)
    if name == ENVIRONMENT_KEY_NAME:
        raise FigleafError(f"the name {name!r} is reserved for FIGLEAF_API_KEY; choose another")
    if secret := _insert_key(connection, name, scopes):
        return secret
    raise FigleafError(f"there is a key named {name!r} already; revoke it, or choose another name")


def create_first_key(database: Database) -> str | None:
    """Create a key with every scope and return its secret, or None if a key has ever existed."""
    with database.write() as connection:
        if connection.execute(select(api_keys.c.name).limit(1)).first():
            return None
        return _insert_key(connection, FIRST_KEY_NAME, SCOPES)


def revoke_key(connection: Connection, name: str) -> None:
    """Revoke the valid key `name`. Raises `FigleafError` if there is none."""
    _validate_name(name)
    statement = update(api_keys).where(api_keys.c.name == name, _IS_VALID)
    digest = connection.scalar(statement.values(revoked_at=NOW).returning(api_keys.c.digest))
    if digest is None:
        hint = "; unset FIGLEAF_API_KEY and restart the API" if name == ENVIRONMENT_KEY_NAME else ""
        raise FigleafError(f"no valid key named {name!r} is stored{hint}")
    audit.add_entry(connection, "key.revoke", name, key_id=digest[:ID_LENGTH])


@contextmanager
def create_temporary_key(
    database: Database, prefix: str, scopes: Collection[Scope]
) -> Iterator[str]:
    """Yield the secret of a new key whose name starts with `prefix`, and delete the key on exit."""
    name = f"{prefix}-{secrets.token_hex(4)}"
    with database.write() as connection:
        secret = create_key(connection, name, scopes)
    try:
        yield secret
    finally:
        digest = hash_secret(secret)
        with database.write() as connection:
            connection.execute(delete(api_keys).where(api_keys.c.digest == digest))
            audit.add_entry(connection, "key.revoke", name, key_id=digest[:ID_LENGTH])


def start_session(database: Database, key: ApiKey) -> str:
    """Create a session for `key` and return its token. Also deletes expired sessions."""
    token = secrets.token_urlsafe(32)
    row = {"digest": hash_secret(token), "key_digest": key.digest}
    with database.write() as connection:
        connection.execute(delete(sessions).where(sessions.c.expires_at < NOW))
        connection.execute(insert(sessions).values(expires_at=from_now(SESSION_SECONDS)), row)
    return token


def find_session(database: Database, settings: Settings, token: str) -> Session | None:
    """Return the unexpired session of `token`, or None.

    The key is looked up on every call, so revoking it ends its sessions.
    """
    digest = hash_secret(token)
    with database.read() as connection:
        key_digest = connection.scalar(_SELECT_SESSION_KEY, {"digest": digest})
    key = find_key(database, settings, key_digest) if key_digest else None
    return Session(digest, key) if key else None


def delete_session(database: Database, session: Session) -> None:
    with database.write() as connection:
        connection.execute(delete(sessions).where(sessions.c.digest == session.digest))


def _find_any_key(database: Database, settings: Settings, digest: str) -> ApiKey | None:
    """Prefer the stored key, since a service may inherit a client's FIGLEAF_API_KEY."""
    with database.read() as connection:
        row = connection.execute(_SELECT_KEY, {"digest": digest}).first()
    return ApiKey.from_row(row) if row else _match_environment_key(settings, digest)


def _match_environment_key(settings: Settings, digest: str) -> ApiKey | None:
    """Return a key with every scope if `digest` is the hash of FIGLEAF_API_KEY, or else None."""
    secret = _get_configured_secret(settings)
    matches = secret and hmac.compare_digest(hash_secret(secret), digest)
    return ApiKey(ENVIRONMENT_KEY_NAME, SCOPES, digest) if matches else None


def _get_configured_secret(settings: Settings) -> str:
    return settings.api_key.get_secret_value().strip() if settings.api_key else ""


def _validate_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise FigleafError(f"a key's name is 1 to {MAX_NAME_LENGTH} printable characters, unpadded")


def _insert_key(connection: Connection, name: str, scopes: Collection[Scope]) -> str | None:
    """Insert a key and return its secret, or None if a valid key already has `name`."""
    secret = f"{SECRET_PREFIX}{secrets.token_urlsafe(32)}"
    ordered_scopes = [scope for scope in SCOPES if scope in scopes]
    statement = build_upsert(connection, api_keys).on_conflict_do_nothing()
    row = {"digest": hash_secret(secret), "name": name, "scopes": ordered_scopes}
    if not connection.execute(statement.returning(api_keys.c.name), row).first():
        return None
    key_id = hash_secret(secret)[:ID_LENGTH]
    audit.add_entry(connection, "key.create", name, key_id=key_id, scopes=[*ordered_scopes])
    return secret
