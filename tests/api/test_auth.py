"""Access control: every route of the application, and routes that declare nothing."""

import asyncio
import re

import pytest
from fastapi import APIRouter, Depends
from fastapi.responses import PlainTextResponse
from fastapi.routing import iter_route_contexts
from starlette.routing import Mount, Route, WebSocketRoute

from figleaf.api import health
from figleaf.api.auth import ADMIN_SCOPE, PUBLIC, READ_SCOPE
from figleaf.api.routing import AuthenticatedRoute, UndeclaredAccessError, create_router
from figleaf.database import keys
from tests.api.clients import (
    build_auth_header,
    create_key_header,
    open_client,
    parse_problem,
    sqlite_only,
)
from tests.database.reviews import create_secret
from tests.service import KEY

PUBLIC_PATHS = {"/", "/healthz", "/readyz", "/metrics", "/docs", "/docs/assets", "/openapi.json"}
PUBLIC_PATHS |= {"/review/sign-in", "/review/static"}
COMPAT_PATHS = {"/v1/moderations"}  # tests/api/compat has their access tests, and that of `POST /`


def iter_protected_routes(app):
    """Yield the method, a matching path and the scope of each route outside `PUBLIC_PATHS`.

    The scope is None for a page, which requires a session.
    """
    operations = app.openapi()["paths"]
    for route in iter_route_contexts(app.routes):
        if route.path not in PUBLIC_PATHS | COMPAT_PATHS:
            for method in route.methods - {"HEAD"}:
                operation = operations.get(route.path_format, {}).get(method.lower())
                (scope,) = operation["security"][0]["key"] if operation else [None]
                yield method, re.sub("{.*?}", "1" * 32, route.path), scope


def send_endless_body(app, headers, path="/v1/images", method="POST"):
    """Return the response status, and the number of body bytes that `app` read before it."""
    byte_count, statuses = 0, []

    async def receive_chunk():
        nonlocal byte_count
        head = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
        chunk = (b"" if byte_count else head).ljust(2**16, b"x")
        byte_count += len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": True}

    async def record_status(message):
        statuses.append(message.get("status"))

    raw_headers = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": method, "path": path, "query_string": b""}
    asyncio.run(app(scope | {"headers": raw_headers}, receive_chunk, record_status))
    return statuses[0], byte_count


def get_secret():
    return "secret"


def test_every_route_rejects_a_missing_key_a_revoked_key_and_the_wrong_scope(client, database):
    revoked = create_key_header(database, "revoked", "admin")
    assert client.get("/v1/images", headers=revoked).status_code == 200
    with database.write() as connection:
        keys.revoke_key(connection, "revoked")
    with_scope = {scope: create_key_header(database, scope, scope) for scope in keys.SCOPES}
    without_scope = {
        scope: create_key_header(database, f"not {scope}", *set(keys.SCOPES) - {scope, "admin"})
        for scope in keys.SCOPES
    }
    invalid_headers = {}, revoked, build_auth_header("unknown"), {"Authorization": f"Basic {KEY}"}
    del client.headers["Authorization"]
    routes = list(iter_protected_routes(client.app))
    assert len(routes) >= 30
    for method, path, scope in routes:
        if scope is None:
            for headers in (*invalid_headers, *with_scope.values()):
                response = client.request(method, path, headers=headers, follow_redirects=False)
                is_redirect = response.headers.get("location", "").startswith("/review/sign-in?")
                assert response.status_code == (303 if is_redirect else 401), path
            continue
        invalid_query = f"{path}?limit=1&limit=2"  # its 422 must not precede 401 and 403
        for headers in invalid_headers:
            response = client.request(method, invalid_query, headers=headers)
            assert parse_problem(response)[0] == 401, path
            assert response.headers["www-authenticate"] == "Bearer"
        response = client.request(method, invalid_query, headers=without_scope[scope])
        assert parse_problem(response)[0] == 403, path
        for headers in (with_scope[scope], with_scope["admin"]):
            assert client.request(method, path, headers=headers).status_code not in (401, 403)
            assert client.request(method, invalid_query, headers=headers).status_code in (404, 422)


@sqlite_only
def test_public_paths_need_no_key(client):
    del client.headers["Authorization"]
    assert {route.path for route in iter_route_contexts(client.app.routes)} >= PUBLIC_PATHS
    for path in PUBLIC_PATHS:
        assert client.get(path, follow_redirects=False).status_code in (200, 307), path


@sqlite_only
def test_no_protected_route_reads_an_unauthenticated_body(client):
    for method, path, _ in iter_protected_routes(client.app):
        for media_type in ("application/json", "application/x-www-form-urlencoded"):
            result = send_endless_body(client.app, {"Content-Type": media_type}, path, method)
            assert result in [(401, 0), (303, 0)], path


@sqlite_only
def test_route_without_a_declaration_cannot_be_added(client):
    for router in (client.app, create_router("Test")):
        with pytest.raises(UndeclaredAccessError, match="/secret"):
            router.get("/secret", dependencies=[Depends(get_secret)])(get_secret)
    assert client.get("/secret").status_code == 404


@sqlite_only
@pytest.mark.parametrize("route_class", [APIRouter().route_class, Route, WebSocketRoute, Mount])
def test_undeclared_route_or_mount_fails_at_startup(route_class, database, monkeypatch):
    monkeypatch.setattr(health, "router", APIRouter(routes=[route_class("/secret", get_secret)]))
    with pytest.raises(UndeclaredAccessError, match="/secret"), open_client(database):
        pass


@sqlite_only
def test_scope_added_to_a_public_router_is_enforced(client, database):
    router = create_router("Test", PUBLIC)
    router.get("/secret")(get_secret)
    client.app.include_router(router, dependencies=[ADMIN_SCOPE])
    reader = create_key_header(database, "reader", "read")
    assert client.get("/secret", headers=reader).status_code == 403
    assert client.get("/secret").json() == "secret"


@sqlite_only
@pytest.mark.parametrize("path", ["/healthz", "/v1/adapter"])
def test_route_class_renders_its_own_errors_on_any_path(path, client):
    class PlainTextRoute(AuthenticatedRoute):
        @staticmethod
        def render_error(request, error):
            return PlainTextResponse("denied", error.status_code)

    router = APIRouter(route_class=PlainTextRoute, dependencies=[READ_SCOPE])
    router.post(path)(get_secret)
    client.app.include_router(router)
    assert client.post(path).json() == "secret"
    response = client.post(path, headers=build_auth_header("unknown"))
    assert (response.status_code, response.text) == (401, "denied")


@sqlite_only
def test_routing_errors_are_html_under_review_and_problem_details_elsewhere(client):
    for method, path, status in [
        ("GET", "/review/unknown", 404),
        ("GET", "/review/static/unknown.css", 404),
        ("DELETE", "/review", 405),
    ]:
        response = client.request(method, path)
        assert (response.status_code, response.text[:15]) == (status, "<!doctype html>")
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
    for path in ("/v1/unknown", "/reviews", "/unknown"):
        assert parse_problem(client.get(path))[0] == 404
    response = client.put("/v1/images")
    assert (parse_problem(response)[0], response.headers["allow"]) == (405, "GET, HEAD, POST")


@sqlite_only
@pytest.mark.parametrize(
    ("media_type", "limit", "declared_limit"),
    [
        ("image/png", 2**21, 2**21),
        ("multipart/form-data; boundary=b", 3 * 2**20, 3 * 2**20),
        ("application/json", 2**20, 4 * 2**20),  # the declared length may include a data: URL
    ],
)
def test_body_is_read_only_with_a_key_and_only_up_to_its_limit(
    media_type, limit, declared_limit, database
):
    anonymous, reader = {"Content-Type": media_type}, create_key_header(database, "reader", "read")
    authorized = anonymous | build_auth_header(KEY)
    declared_length = {"Content-Length": str(declared_limit + 1)}
    with open_client(database, max_bytes=2**21) as client:
        assert send_endless_body(client.app, anonymous) == (401, 0)
        assert send_endless_body(client.app, anonymous | reader) == (403, 0)
        assert send_endless_body(client.app, authorized) == (413, limit + 2**16)
        assert send_endless_body(client.app, authorized | declared_length) == (413, 0)


@sqlite_only
def test_stored_key_in_the_environment_keeps_its_scopes_and_can_be_revoked(database):
    secret = create_secret(database, "website", "read")
    headers = build_auth_header(secret)
    with open_client(database, api_key=secret) as client:
        assert client.get("/v1/images", headers=headers).status_code == 200
        assert client.get("/v1/audit", headers=headers).status_code == 403
        with database.write() as connection:
            keys.revoke_key(connection, "website")
        assert client.get("/v1/images", headers=headers).status_code == 401


@sqlite_only
def test_environment_key_may_look_like_a_stored_one(database):
    secret = f"{keys.SECRET_PREFIX}from_another_installation"
    with open_client(database, api_key=secret) as client:
        assert client.get("/v1/audit", headers=build_auth_header(secret)).status_code == 200
