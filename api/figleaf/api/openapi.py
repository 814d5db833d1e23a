"""The OpenAPI schema, the Swagger UI page at /docs, and the redirect from the root path."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from pydantic.json_schema import models_json_schema

from figleaf.api.auth import PUBLIC
from figleaf.api.problems import IMAGE_NOT_FOUND, ProblemDetails, describe_errors
from figleaf.api.routing import AuthenticatedRoute, PublicMount
from figleaf.api.v1.bodies import BatchUrls, ImageUrl

API_DESCRIPTION = """
Send an image, and get `allow`, `review`, `block` or `error`. **Only `allow` means safe to
publish.** Routes under `/v1` take `Authorization: Bearer KEY`; `figleaf keys create` makes a key.
"""

_COMMON_ERRORS = {
    401: "The key is missing, unknown or revoked.",
    403: "The key lacks the scope.",
    414: "The path and the query are too long.",
    422: "A parameter or the body is invalid. `detail` says which.",
    503: "The database or the storage is unavailable or full. A later retry may succeed.",
}
_BODY_ERRORS = {
    400: "The body cannot be parsed.",
    408: "The body arrived too slowly.",
    413: "The body is too large.",
}
# Stops the browser from loading anything from another host, whatever Swagger UI requests.
_CONTENT_SECURITY_POLICY = "default-src 'self' 'unsafe-inline' data: blob:; frame-ancestors 'none'"

router = APIRouter(dependencies=[PUBLIC], route_class=AuthenticatedRoute, include_in_schema=False)


@router.get("/")
async def redirect_to_review() -> RedirectResponse:
    return RedirectResponse("review")


@router.get("/openapi.json")
async def read_schema(request: Request) -> JSONResponse:
    return JSONResponse(request.app.openapi())


@router.get("/docs")
async def render_docs_page() -> HTMLResponse:
    page = get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Figleaf API",
        swagger_js_url="docs/assets/swagger-ui-bundle.js",
        swagger_css_url="docs/assets/swagger-ui.css",
        swagger_favicon_url="docs/assets/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None, "defaultModelsExpandDepth": 0},
    )
    page.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    return page


def install_docs(app: FastAPI) -> None:
    """Add this module's routes and Swagger UI's assets to `app`, and complete its schema."""
    app.include_router(router)
    assets = StaticFiles(packages=[("fastapi_swagger", "resources")])
    app.routes.append(PublicMount("/docs/assets", assets))
    generate = app.openapi
    app.openapi = lambda: app.openapi_schema or _complete_schema(generate())  # type: ignore[method-assign]


def _complete_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Replace FastAPI's error models in `schema`, and add the bodies that routes read directly."""
    components = schema["components"]["schemas"]
    for name in ("HTTPValidationError", "ValidationError"):
        components.pop(name, None)
    _, extra_schemas = models_json_schema(
        [(model, "validation") for model in (ProblemDetails, ImageUrl, BatchUrls)],
        ref_template="#/components/schemas/{model}",
    )
    components |= extra_schemas["$defs"]
    for path, operations in schema["paths"].items():
        for operation in operations.values():
            if "security" in operation:
                _complete_operation(path, operation)
    return schema


def _complete_operation(path: str, operation: dict[str, Any]) -> None:
    """Add to `operation` its scope, and the errors that it shares with other operations."""
    (scope,) = operation["security"][0]["key"]
    operation["description"] = f"{operation.get('description', '')}\n\nScope: `{scope}`.".strip()
    errors = _COMMON_ERRORS | (_BODY_ERRORS if "requestBody" in operation else {})
    errors |= IMAGE_NOT_FOUND if "/images/{id}" in path else {}
    responses = {str(status): response for status, response in describe_errors(errors).items()}
    operation["responses"].pop("422", None)  # FastAPI's, which refers to its own error model
    operation["responses"] = dict(sorted((responses | operation["responses"]).items()))
