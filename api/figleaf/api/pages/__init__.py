"""The review page. The server renders all HTML, and a small script replaces the changed parts."""

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from figleaf.api.pages import audit, auth, categories, images, queue, search, transparency
from figleaf.api.pages.rendering import PageRoute
from figleaf.api.routing import PublicMount
from figleaf.database.connection import Database
from figleaf.services.transparency.page import REPORT_PACKAGE


def install_pages(app: FastAPI, database: Database) -> None:
    """Add the routes, static files and per-process state of the review page to `app`."""
    app.state.queue_counter = queue.QueueCounter(database)
    app.state.sign_in_limiter = auth.RateLimiter(auth.MAX_ATTEMPTS_PER_ADDRESS)
    app.state.session_limiter = auth.RateLimiter(auth.MAX_SESSIONS_PER_KEY)
    for module in (auth, queue, search, images, categories, audit, transparency):
        app.include_router(module.router)
    static_files = StaticFiles(packages=[(__name__, "static"), (REPORT_PACKAGE, "static")])
    app.routes.append(PublicMount("/review/static", static_files))
    app.state.fallback_route_classes["/review/"] = PageRoute
    app.state.browser_route_class = PageRoute
