"""Access declarations. Each route lists one among its dependencies, or cannot be created."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from fastapi import Depends, Request, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPBearer
from fastapi.security.utils import get_authorization_scheme_param

from figleaf.api.dependencies import get_context
from figleaf.api.problems import Problem
from figleaf.database import keys
from figleaf.database.keys import ApiKey, Scope

_CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Authenticator:
    """A dependency that `AuthenticatedRoute` runs before the request body is read.

    `authenticate` returns the caller's identity, which is the dependency's value, or raises.
    """

    def __init__(self, authenticate: Callable[[Request], Awaitable[object]]) -> None:
        self._authenticate = authenticate

    async def __call__(self, request: Request) -> Any:
        identities = request.scope.setdefault("figleaf.identities", {})
        if self not in identities:  # FastAPI calls it again, with the other dependencies
            identities[self] = await self._authenticate(request)
        return identities[self]


class _BearerAuthenticator(Authenticator, HTTPBearer):  # type: ignore[misc]
    """Requires a bearer key with `scope`. `HTTPBearer` only adds the scheme to OpenAPI."""

    def __init__(self, scope: Scope) -> None:
        Authenticator.__init__(self, lambda request: _authenticate_bearer(request, scope))
        HTTPBearer.__init__(self, scheme_name="key", description="From `figleaf keys create`.")


async def _authenticate_bearer(request: Request, scope: Scope) -> ApiKey:
    scheme, secret = get_authorization_scheme_param(request.headers.get("authorization"))
    if scheme.lower() != "bearer" or not secret:
        raise Problem(401, "send a key, as `Authorization: Bearer KEY`", _CHALLENGE)
    return await authenticate_secret(request, secret, scope)


async def authenticate_secret(request: Request, secret: str, scope: Scope) -> ApiKey:
    """Return the key with `secret`. Raise a 401 if there is none, or a 403 if it lacks `scope`."""
    context, digest = await get_context(request), keys.hash_secret(secret)
    # The environment's key usually needs no query, and therefore no thread.
    key = keys.match_unstored_key(context.settings, digest) or await run_in_threadpool(
        keys.find_key, context.database, context.settings, digest
    )
    if key is None:
        raise Problem(401, "the key is unknown or revoked", _CHALLENGE)
    if not key.has_scope(scope):
        raise Problem(403, f"the key {key.name!r} lacks the scope {scope!r}")
    return key


def require_scope(scope: Scope) -> Any:
    """Return a dependency that requires a bearer key with `scope`. Its value is the `ApiKey`."""
    return Security(_BearerAuthenticator(scope), scopes=[scope])


async def _allow_anonymous(request: Request) -> None:
    """Accept every request."""


PUBLIC = Depends(Authenticator(_allow_anonymous))
READ_SCOPE, ADMIN_SCOPE = require_scope("read"), require_scope("admin")
ReadKey = Annotated[ApiKey, READ_SCOPE]
ReviewKey = Annotated[ApiKey, require_scope("review")]
AdminKey = Annotated[ApiKey, ADMIN_SCOPE]
