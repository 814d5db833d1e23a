"""Authentication for the review page: sign-in, sessions, CSRF checks and rate limits."""

import hmac
import re
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import RedirectResponse

from figleaf.api.auth import PUBLIC, Authenticator
from figleaf.api.dependencies import Context, get_context
from figleaf.api.pages.rendering import MAX_FORM_FIELDS, Notice, create_router, render_page
from figleaf.api.problems import Problem
from figleaf.database import keys

router = create_router()

SESSION_COOKIE = "figleaf_session"
WINDOW_SECONDS = 60
MAX_CLIENTS = 10_000  # in one window; further clients count as over the limit
MAX_ATTEMPTS_PER_ADDRESS = 10  # in one window
MAX_SESSIONS_PER_KEY = 30  # in one window; each is a database row
# Behind a proxy all clients share an address, so a limit on every key would let anyone lock the
# moderators out. A valid key of this length cannot be guessed, and is exempt.
UNGUESSABLE_KEY_LENGTH = 32

_REDIRECT_TARGET = re.compile(r"/review(/[a-z0-9]+)*(\?[!-~]*)?")
_RATE_LIMITED = Notice("Too many sign-in attempts. Try again in a minute.", 429)


class RateLimiter:
    """Counts events for each client in fixed windows of `WINDOW_SECONDS`, in bounded memory."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._counts: Counter[str] = Counter()
        self._window_end = 0.0
        self._lock = threading.Lock()

    def try_acquire(self, client: str) -> bool:
        """Count one event, and return whether `client` is within the limit."""
        with self._lock:
            if (now := time.monotonic()) >= self._window_end:
                self._counts.clear()
                self._window_end = now + WINDOW_SECONDS
            if client not in self._counts and len(self._counts) >= MAX_CLIENTS:
                return False
            self._counts[client] += 1
            return self._counts[client] <= self._limit


@dataclass(frozen=True)
class PageSession(keys.Session):
    """A moderator's session, with the CSRF token of its forms."""

    csrf_token: str = field(repr=False)

    @property
    def is_admin(self) -> bool:
        return self.key.has_scope("admin")


async def check_origin(request: Request) -> None:
    """Reject a cross-origin `request`. This is the only CSRF defence of the sign-in form.

    Browsers send Sec-Fetch-Site over TLS and to loopback, and Origin everywhere.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site:
        is_cross_origin = site not in ("same-origin", "none")
    else:
        # Another site cannot make a browser send X-Forwarded-Host.
        hosts = request.headers.get("host"), request.headers.get("x-forwarded-host")
        is_cross_origin = origin is not None and origin.partition("://")[2] not in hosts
    if is_cross_origin:
        raise Problem(403, "the request came from another site")


async def _authenticate_session(request: Request) -> PageSession:
    """Return the session of the cookie in `request`. For a POST, verify its origin and token."""
    context, token = await get_context(request), request.cookies.get(SESSION_COOKIE)
    arguments = context.database, context.settings
    if not (token and (session := await run_in_threadpool(keys.find_session, *arguments, token))):
        raise Problem(401, "sign in to see this")
    csrf_token = hmac.new(token.encode(), b"csrf", "sha256").hexdigest()
    page_session = request.state.session = PageSession(session.digest, session.key, csrf_token)
    if request.method == "POST":
        await check_origin(request)
        submitted: object = request.headers.get("x-csrf-token")
        if not submitted:
            submitted = (await request.form(max_files=0, max_fields=MAX_FORM_FIELDS)).get("csrf")
        if not hmac.compare_digest(str(submitted).encode(errors="replace"), csrf_token.encode()):
            raise Problem(403, "this page is from an earlier sign-in; try again")
    return page_session


REQUIRE_SESSION = Depends(Authenticator(_authenticate_session))
CurrentSession = Annotated[PageSession, REQUIRE_SESSION]


def _check_admin(session: CurrentSession) -> None:
    if not session.is_admin:
        raise Problem(403, "this page is for admins only")


REQUIRE_ADMIN = Depends(_check_admin)


@router.get("/sign-in", dependencies=[PUBLIC])
def show_sign_in(request: Request, then: str = "/review") -> Response:
    return render_page(request, "sign_in", then=then)


@router.post("/sign-in", dependencies=[PUBLIC, Depends(check_origin)])
def sign_in(
    request: Request,
    context: Context,
    secret: Annotated[str, Form(alias="key")] = "",
    then: Annotated[str, Form()] = "/review",
) -> Response:
    """Start a session for the key `secret`, and redirect to `then` if that is a review page."""
    # `serve` prints its key as a shell command, and users paste the whole line.
    secret = re.sub(r"^\s*(export )?FIGLEAF_API_KEY=", "", secret)
    key = keys.find_key(context.database, context.settings, keys.hash_secret(secret))
    is_guessable = key is None or len(secret.strip()) < UNGUESSABLE_KEY_LENGTH
    # Truncated, since a trusted proxy's X-Forwarded-For can hold any text.
    address = request.client.host[:64] if request.client else ""
    if is_guessable and not request.app.state.sign_in_limiter.try_acquire(address):
        notice = _RATE_LIMITED
    elif key is None:
        notice = Notice("That key is unknown or revoked.", 401)
    elif not key.has_scope("review"):
        notice = Notice(f"The key “{key.name}” lacks the scope “review”.", 403)
    elif not request.app.state.session_limiter.try_acquire(key.digest):
        notice = _RATE_LIMITED
    else:
        return _redirect_with_cookie(request, then, keys.start_session(context.database, key))
    response = render_page(request, "sign_in", notice, then=then)
    if notice is _RATE_LIMITED:
        response.headers["Retry-After"] = str(WINDOW_SECONDS)
    return response


def _redirect_with_cookie(request: Request, target: str, token: str) -> Response:
    response = RedirectResponse(target if _REDIRECT_TARGET.fullmatch(target) else "/review", 303)
    # uvicorn applies X-Forwarded-Proto only from loopback. Forging it here harms only the sender.
    scheme = request.headers.get("x-forwarded-proto", request.url.scheme)
    is_tls = request.headers.get("origin", scheme).startswith("https")
    response.set_cookie(
        SESSION_COOKIE, token, path="/review", secure=is_tls, httponly=True, samesite="lax"
    )
    return response


@router.post("/sign-out")
def sign_out(context: Context, session: CurrentSession) -> Response:
    keys.delete_session(context.database, session)
    response = RedirectResponse("/review/sign-in", 303)
    response.delete_cookie(SESSION_COOKIE, path="/review")
    return response
