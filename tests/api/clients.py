"""Helpers that run the application in the test's process, without a worker."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi.testclient import TestClient

from figleaf.api.app import open_app
from figleaf.api.listener import open_listener
from figleaf.api.server import create_config
from figleaf.database import keys
from figleaf.settings import Settings
from tests.database import rows
from tests.service import KEY

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def build_auth_header(secret):
    return {"Authorization": f"Bearer {secret}"}


def create_key_header(database, name, *scopes):
    with database.write() as connection:
        return build_auth_header(keys.create_key(connection, name, scopes))


@contextmanager
def open_client(database, **settings):
    with (
        open_app(Settings(**{"api_key": KEY} | settings), database) as app,
        TestClient(app, headers=build_auth_header(KEY)) as client,
    ):
        yield client


@contextmanager
def run_http_server(database, wrap=lambda app: app, **settings):
    """Serve the application on a loopback socket from a thread, and yield its URL."""
    with (
        open_app(Settings(api_key=KEY, **settings), database) as app,
        open_listener("127.0.0.1", 0) as socket,
        ThreadPoolExecutor(1) as pool,
    ):
        server = uvicorn.Server(create_config(wrap(app)))
        pool.submit(server.run, [socket])
        try:
            yield f"http://127.0.0.1:{socket.getsockname()[1]}"
        finally:
            server.should_exit = True


def post_image(client, content=b"bytes", **query):
    return client.post("/v1/images", content=content, params=query).json()["id"]


def create_moderated_image(client, database, outcome="allow", query=None, **result):
    image_id = post_image(client, **query or {})
    rows.finish_batch(database, rows.claim_batch(database), outcome, **result)
    return image_id


def parse_problem(response):
    """Assert that `response` is problem details, and return its status and detail."""
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem.keys() >= {"type", "title", "status", "detail"}
    assert problem["status"] == response.status_code
    return problem["status"], problem["detail"]
