"""Assembly of the FastAPI application from its context, routers and middleware."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.metadata import version

from fastapi import FastAPI
from prometheus_client import CollectorRegistry

from figleaf.api import compat, health, openapi, pages, routing, v1
from figleaf.api.dependencies import AppContext
from figleaf.api.middleware import RequestMiddleware
from figleaf.api.polling import VerdictPoller
from figleaf.broker.app import create_app as create_celery
from figleaf.broker.notifier import WorkerNotifier
from figleaf.database.connection import Database
from figleaf.services.intake import Intake
from figleaf.services.metrics import BrokerCollector, ServiceCollector
from figleaf.settings import Settings
from figleaf.storage.blobs import open_blob_store


@contextmanager
def open_app(settings: Settings, database: Database) -> Iterator[FastAPI]:
    """Yield the application. Its background threads run until the block exits."""
    blobs = open_blob_store(settings)
    with (
        closing(WorkerNotifier(create_celery(settings))) as notifier,
        closing(VerdictPoller(database)) as poller,
    ):
        intake = Intake(settings, database, blobs, notifier)
        yield _create_app(AppContext(settings, database, blobs, intake, poller))


def _create_app(context: AppContext) -> FastAPI:
    app = FastAPI(
        title="Figleaf",
        version=version("figleaf-moderation"),
        description=openapi.API_DESCRIPTION,
        openapi_url=None,  # FastAPI's routes declare no access, and its pages load from a CDN
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.router.route_class = routing.AuthenticatedRoute
    app.state.context = context
    # By path prefix; see `routing.get_route_class`.
    app.state.fallback_route_classes = {"/v1/": routing.AuthenticatedRoute}
    app.state.registry = CollectorRegistry()
    app.state.registry.register(ServiceCollector(context.database))
    app.state.registry.register(BrokerCollector(create_celery(context.settings)))
    app.add_middleware(RequestMiddleware, app.state.registry)
    app.include_router(v1.router)
    app.include_router(health.router)
    pages.install_pages(app, context.database)
    openapi.install_docs(app)
    app.include_router(compat.router)  # after `GET /`, whose class renders a 405 for that path
    routing.install_error_handlers(app)
    routing.check_access_declarations(app)
    return app
