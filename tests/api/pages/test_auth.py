import re

import pytest
from fastapi.routing import iter_route_contexts

from figleaf.api.pages import auth
from figleaf.api.pages.auth import MAX_ATTEMPTS_PER_ADDRESS, MAX_SESSIONS_PER_KEY
from figleaf.database import keys, tables
from tests.api.clients import open_client, sqlite_only
from tests.database.reviews import Moderator, create_moderated_image, create_secret
from tests.database.rows import backdate_column, read_record
from tests.service import KEY

pytestmark = sqlite_only


def sign_in(client, secret, headers=None, **form):
    form = {"key": secret, **form}
    return client.post("/review/sign-in", data=form, headers=headers, follow_redirects=False)


def get_csrf_token(client):
    return re.search(r'name="csrf" value="(\w+)"', client.get("/review/try").text)[1]


def is_signed_in(client):
    return client.get("/review", follow_redirects=False).status_code == 200


def test_every_route_requires_a_session_even_with_an_api_key(client, database):
    image = create_moderated_image(database, "a-private-name")
    routes = [route for route in iter_route_contexts(client.app.routes) if "/review" in route.path]
    protected = [route for route in routes if not route.path.endswith(("/sign-in", "/static"))]
    assert len(protected) >= 10
    for route in protected:
        for method in route.methods:
            path = route.path.format(id=image.id, kind="preview")
            response = client.request(method, path, follow_redirects=False)
            assert response.status_code in (303, 401), path
            assert "a-private-name" not in response.text


def test_sign_in_requires_a_valid_key_with_the_review_scope(client, database):
    assert sign_in(client, "guess").status_code == 401
    assert "lacks the scope" in sign_in(client, create_secret(database, "app", "read")).text
    assert not client.cookies
    secret = create_secret(database, "ada")
    cookie = sign_in(client, f"  export FIGLEAF_API_KEY={secret}\n").headers["set-cookie"]
    assert set(cookie.split("; ")[1:]) == {"HttpOnly", "Path=/review", "SameSite=lax"}
    assert secret not in cookie
    proxied = sign_in(client, secret, {"Origin": "https://testserver"})
    assert "Secure" in proxied.headers["set-cookie"]


def test_sign_in_redirects_only_to_review_pages(client, database):
    secret = create_secret(database, "ada")
    redirected = client.get("/review/search?q=a%20b")
    assert 'value="/review/search?q=a%20b"' in redirected.text
    for then in ("/review/search?q=a%20b", "//example.com/review", "/review/../docs"):
        expected = then if "search" in then else "/review"
        assert sign_in(client, secret, then=then).headers["location"] == expected


@pytest.mark.parametrize("cause", ["revocation", "time", "signing out"])
def test_session_is_valid_on_every_host_until_it_ends(cause, client, database):
    sign_in(client, create_secret(database, "ada"))
    with open_client(database) as other_host:
        other_host.cookies.update(client.cookies)
        assert is_signed_in(other_host)
        if cause == "revocation":
            with database.write() as connection:
                keys.revoke_key(connection, "ada")
            create_secret(database, "ada")
        elif cause == "time":
            backdate_column(database, tables.sessions.c.expires_at, 1)
        else:
            client.post("/review/sign-out", data={"csrf": get_csrf_token(client)})
        assert not is_signed_in(other_host)


def test_decision_requires_the_csrf_token_and_the_same_origin(client, database):
    image, secret = create_moderated_image(database), create_secret(database, "ada")
    sign_in(client, secret)
    old_token = get_csrf_token(client)
    sign_in(client, secret)
    fields = {"image_id": image.id, "revision": 1, "action": "allow"}
    with_token = fields | {"csrf": get_csrf_token(client)}
    for form in (fields, fields | {"csrf": old_token}, fields | {"csrf": "é"}):
        assert client.post("/review", data=form).status_code == 403
    for cross_origin in ({"Origin": "http://example.com"}, {"Sec-Fetch-Site": "same-site"}):
        assert client.post("/review", data=with_token, headers=cross_origin).status_code == 403
        assert sign_in(client, secret, cross_origin).status_code == 403
    assert read_record(database, image.id).outcome == "review"
    assert client.post("/review", data=with_token).status_code == 200
    assert read_record(database, image.id).outcome == "allow"


def test_responses_disable_caching_and_cross_origin_resources(client, database):
    sign_in(client, create_secret(database, "ada"))
    image_url = f"/review/pictures/{create_moderated_image(database).id}"
    for path in (
        "/review",
        "/review/sign-in",
        image_url,
        f"{image_url}/preview",
        f"{image_url}/skin-map",
    ):
        response = client.get(path)
        assert (response.status_code, response.headers["cache-control"]) == (200, "no-store")
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


def test_held_image_and_its_copy_are_visible_to_admins_only(client, database):
    image = create_moderated_image(database)
    copy = create_moderated_image(database, sha256=image.sha256)
    Moderator(database, "ben").decide(image, "escalate")
    for scope, status in (("review", 403), ("admin", 200)):
        sign_in(client, create_secret(database, scope, scope))
        held = client.get("/review/held")  # the escalation holds the earlier copy too
        assert (held.status_code, copy.id in held.text) == (status, status == 200)
        assert copy.id not in client.get("/review").text
        for image_url in (f"/review/pictures/{record.id}" for record in (image, copy)):
            assert (f"{image_url}/preview" in client.get(image_url).text) == (status == 200)
            for kind in ("preview", "skin-map"):
                assert client.get(f"{image_url}/{kind}").status_code == status


def test_trial_upload_rejects_a_url(client, database):
    sign_in(client, create_secret(database, "ada"))
    body, headers = {"url": "s3://bucket/a.jpg"}, {"X-CSRF-Token": get_csrf_token(client)}
    assert client.post("/review/try", json=body, headers=headers).status_code == 415


@pytest.mark.parametrize(
    ("path", "status"),
    [("?order=newest", 422), ("?reason=%00", 422), ("/search?q=%00", 422), ("/pictures/1", 404)],
)
def test_invalid_url_renders_an_error_page(path, status, client, database):
    sign_in(client, create_secret(database, "ada"))
    response = client.get(f"/review{path}")
    assert response.status_code == status
    assert "Back to the queue" in response.text


def test_sign_in_rate_limit_exempts_valid_long_keys(client, database):
    statuses = [sign_in(client, "guess").status_code for _ in range(MAX_ATTEMPTS_PER_ADDRESS)]
    limited = sign_in(client, "g" * 50)
    assert (set(statuses), limited.status_code) == ({401}, 429)
    assert limited.headers["retry-after"] == "60"
    assert sign_in(client, create_secret(database, "ada")).status_code == 303
    statuses = [sign_in(client, KEY).status_code for _ in range(MAX_SESSIONS_PER_KEY + 1)]
    assert statuses == [303] * MAX_SESSIONS_PER_KEY + [429]


def test_sign_in_rate_limit_applies_to_valid_short_keys(database):
    with open_client(database, api_key="short") as client:
        for _ in range(MAX_ATTEMPTS_PER_ADDRESS):
            sign_in(client, "guess")
        assert sign_in(client, "short" + " " * 50).status_code == 429


def test_rate_limiter_bounds_its_clients_and_resets_each_window(monkeypatch, database):
    monkeypatch.setattr(auth, "MAX_CLIENTS", 2)
    limiter = auth.RateLimiter(1)
    assert list(map(limiter.try_acquire, "aabc")) == [True, False, True, False]
    monkeypatch.setattr(auth, "WINDOW_SECONDS", 0)
    assert all(map(auth.RateLimiter(1).try_acquire, "aabc"))


def test_sign_in_accepts_only_a_small_form(client):
    assert sign_in(client, "x" * 2**16).status_code == 413
    assert sign_in(client, KEY, **{f"field{index}": "x" for index in range(30)}).status_code == 400
    assert client.post("/review/sign-in", files={"file": b"x"}).status_code == 400


@pytest.mark.parametrize(
    ("path", "location"),
    [
        ("/review/", "/review"),
        ("/review/search/?q=a%20b", "/review/search?q=a%20b"),
        ("/review/static", "/review/static/"),
        ("/v1/images/", "/v1/images"),
        ("/", "review"),
    ],
)
def test_redirect_location_has_no_scheme_or_host(path, location, client):
    assert client.get(path, follow_redirects=False).headers["location"] == location


def test_sign_in_works_behind_a_tls_proxy_that_rewrites_the_host(client):
    proxy = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "public.example"}
    for origin in ({}, {"Origin": "https://public.example"}):
        assert "Secure" in sign_in(client, KEY, proxy | origin).headers["set-cookie"]
    assert sign_in(client, KEY, proxy | {"Origin": "https://other.example"}).status_code == 403
