"""Public routes for load balancers and Prometheus. They reveal nothing about any one image."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field

from figleaf.api.auth import PUBLIC
from figleaf.api.dependencies import Context
from figleaf.api.problems import PROBLEM_MEDIA_TYPE, RETRY_AFTER, Problem, describe_errors
from figleaf.api.routing import create_router
from figleaf.database.workers import summarize_workers
from figleaf.registry import catalog

router = create_router("Operations", PUBLIC)


class Liveness(BaseModel):
    alive: bool


class Workers(BaseModel):
    ready: int = Field(description="The number of worker processes that accept jobs.")
    problems: tuple[str, ...] = Field(description="Why each of the others does not.")


class Readiness(BaseModel):
    models: list[str] = Field(description="The active models, as `name@version`.")
    workers: Workers


@router.get("/healthz")
async def check_liveness() -> Liveness:
    """Confirm that this process responds."""
    return Liveness(alive=True)


@router.get(
    "/readyz",
    response_model=Readiness,
    responses=describe_errors({503: "The database is unavailable, or every worker has a problem."}),
)
def check_readiness(context: Context) -> JSONResponse:
    """Check that the service can accept uploads. With no worker at all, they are queued."""
    with context.database.read() as connection:
        summary = summarize_workers(connection)
    workers = Workers(ready=summary.ready_count, problems=summary.problems)
    state = Readiness(models=catalog.get_active_ids(context.database), workers=workers).model_dump()
    if workers.ready or not workers.problems:
        return JSONResponse(state)
    problem = Problem(503, f"no worker takes jobs: {workers.problems[0]}")
    return JSONResponse(problem.to_json() | state, 503, RETRY_AFTER, PROBLEM_MEDIA_TYPE)


@router.get("/metrics", response_class=PlainTextResponse)
def read_metrics(request: Request) -> Response:
    """Return the metrics in Prometheus's text format.

    `figleaf_http_*` cover this process. The others cover the whole service, on any host.
    """
    metrics = generate_latest(request.app.state.registry)
    return Response(metrics, media_type=CONTENT_TYPE_PLAIN_0_0_4)
