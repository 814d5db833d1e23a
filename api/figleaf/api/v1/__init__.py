"""The router of all /v1 routes, with the query check that they share."""

from collections import Counter

from fastapi import APIRouter, Depends, Request

from figleaf.api.problems import Problem
from figleaf.api.v1 import (
    audit,
    complaints,
    decisions,
    images,
    lists,
    submissions,
    transparency,
    uploaders,
    webhooks,
)

_REPEATABLE_PARAMETERS = {"outcome", "policies"}


async def _check_query(request: Request) -> None:
    """Reject the query parameters that FastAPI would silently ignore.

    A route with a query model rejects unknown names itself: see `schemas.StrictModel`.
    """
    query = request.query_params
    if query and not request.scope["route"].dependant.query_params:
        raise Problem(422, "this route takes no query")
    for name, count in Counter(name for name, _ in query.multi_items()).items():
        if count > 1 and name not in _REPEATABLE_PARAMETERS:
            raise Problem(422, f"`{name}` takes one value")


# Authentication precedes every dependency, so 401 and 403 precede this check's 422.
router = APIRouter(dependencies=[Depends(_check_query)])
for module in (
    submissions,
    images,
    uploaders,
    decisions,
    complaints,
    webhooks,
    lists,
    audit,
    transparency,
):
    router.include_router(module.router)
