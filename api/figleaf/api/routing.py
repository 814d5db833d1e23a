"""Routes that deny access by default, and that render errors in their own protocol's format."""

from collections.abc import Callable, Coroutine
from typing import Any, ClassVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute, iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Mount

from figleaf.api.auth import Authenticator
from figleaf.api.problems import to_problem
from figleaf.core.errors import FigleafError
from figleaf.database import audit
from figleaf.database.keys import ApiKey, Session

_ANONYMOUS = audit.Actor("anonymous", "anonymous")


class UndeclaredAccessError(Exception):
    """A route or mount declares neither an authenticator nor that it is public."""


class AuthenticatedRoute(APIRoute):
    """A route that authenticates first; FastAPI reads the body before it runs any dependency.

    Errors are problem details. A subclass overrides `render_error` for another protocol.
    """

    response_headers: ClassVar[dict[bytes, bytes]] = {
        b"cache-control": b"no-store",
        b"x-content-type-options": b"nosniff",
    }

    @staticmethod
    def render_error(request: Request, error: Exception) -> Response:
        return to_problem(error).to_response()

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        calls = (dependency.call for dependency in self.dependant.dependencies)
        authenticators = [call for call in calls if isinstance(call, Authenticator)]
        if not authenticators:
            raise UndeclaredAccessError(f"{self.path} depends on no Authenticator, such as PUBLIC")
        handle_request = super().get_route_handler()

        async def authenticate_and_handle(request: Request) -> Response:
            identities = [await authenticate(request) for authenticate in authenticators]
            with audit.act_as(_find_actor(identities)):
                return await handle_request(request)

        return authenticate_and_handle


def _find_actor(identities: list[object]) -> audit.Actor:
    """Return the actor of the key or session among a request's `identities`."""
    for identity in identities:
        if isinstance(identity, ApiKey | Session):
            return (identity.key if isinstance(identity, Session) else identity).actor
    return _ANONYMOUS


class PublicMount(Mount):
    """A mount that needs no authentication."""


def create_router(tag: str, *dependencies: Any) -> APIRouter:
    """Return a router of `AuthenticatedRoute`s, which OpenAPI lists under `tag`."""
    return APIRouter(tags=[tag], dependencies=dependencies, route_class=AuthenticatedRoute)


def check_access_declarations(app: FastAPI) -> None:
    """Raise `UndeclaredAccessError` if a route or mount of `app` would skip authentication."""
    for route in iter_route_contexts(app.routes):
        if not isinstance(route.original_route, AuthenticatedRoute | PublicMount):
            raise UndeclaredAccessError(f"{route.path} is no AuthenticatedRoute or PublicMount")


def get_route_class(request: Request) -> type[AuthenticatedRoute]:
    """Return the class that supplies the error format and the response headers for `request`.

    The path prefix decides only where no route matched: for a mount or an unknown path. Without a
    known prefix, a browser gets a page.
    """
    if isinstance(route := request.scope.get("route"), AuthenticatedRoute):
        return type(route)
    path, fallbacks = request.scope["path"], request.app.state.fallback_route_classes
    route_classes = (fallbacks[prefix] for prefix in fallbacks if path.startswith(prefix))
    is_browser = "text/html" in request.headers.get("accept", "")
    default = request.app.state.browser_route_class if is_browser else AuthenticatedRoute
    return next(route_classes, default)


def install_error_handlers(app: FastAPI) -> None:
    """Render every error of `app` with the `render_error` of the request's route class."""
    # Starlette logs and re-raises an error that only the handler for `Exception` matches.
    client_errors = HTTPException, RequestValidationError, ClientDisconnect
    for error_type in (*client_errors, FigleafError, Exception):
        app.add_exception_handler(error_type, _handle_error)


async def _handle_error(request: Request, error: Exception) -> Response:
    response = get_route_class(request).render_error(request, error)
    if response.status_code == 405:
        response.headers["Allow"] = _list_allowed_methods(request.app, request.scope["path"])
    return response


def _list_allowed_methods(app: FastAPI, path: str) -> str:
    """Return the methods of all routes that match `path`. FastAPI lists only the first route's."""
    routes = (route for route in iter_route_contexts(app.routes) if route.path_regex.match(path))
    methods = {method for route in routes for method in route.methods or ("GET",)}
    return ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
