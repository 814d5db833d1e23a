"""Template rendering, and the route class that renders errors as pages."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response, params
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import Field

from figleaf.api.pages.filters import FILTERS
from figleaf.api.problems import to_problem
from figleaf.api.routing import AuthenticatedRoute
from figleaf.core.upload_options import MAX_NAME_LENGTH

MAX_FORM_FIELDS = 20
WITHOUT_NUL = r"^[^\x00]*$"  # PostgreSQL rejects text with a NUL

FilterText = Annotated[str, Field(max_length=MAX_NAME_LENGTH, pattern=WITHOUT_NUL)]

_TEMPLATES = Environment(
    loader=PackageLoader("figleaf.api.pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= FILTERS


@dataclass(frozen=True)
class Notice:
    """The result of the last action. A `status` other than 200 is displayed as an error."""

    text: str
    status: int = 200


def render_page(
    request: Request, name: str, notice: Notice | None = None, **values: Any
) -> Response:
    """Render the template `name` with `values`. The response has the status of `notice`."""
    session = getattr(request.state, "session", None)
    template = _TEMPLATES.get_template(f"{name}.html")
    html = template.render(values, session=session, notice=notice, page=name)
    return HTMLResponse(html, notice.status if notice else 200)


def build_page_url(path: str, values: Mapping[str, object]) -> str:
    """Return `path` with those of `values` that are not empty as its query."""
    return f"{path}?{urlencode({name: x for name, x in values.items() if x})}".removesuffix("?")


class PageRoute(AuthenticatedRoute):
    """A route whose errors are HTML pages, and whose responses load nothing from another origin."""

    response_headers = AuthenticatedRoute.response_headers | {
        # `blob:` is a dropped file, which the browser displays from its own memory.
        b"content-security-policy": b"default-src 'none'; script-src 'self'; style-src 'self'; "
        b"img-src 'self' blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        b"frame-ancestors 'none'",
        b"cross-origin-resource-policy": b"same-origin",
        b"referrer-policy": b"same-origin",  # with `no-referrer`, a form's Origin would be `null`
    }

    @staticmethod
    def render_error(request: Request, error: Exception) -> Response:
        """Return an error page, or redirect an unauthenticated page load to the sign-in form."""
        problem = to_problem(error).to_json()
        detail = problem["detail"].removesuffix(".")
        notice = Notice(f"{detail[:1].upper()}{detail[1:]}.", problem["status"])
        is_anonymous_get = notice.status == 401 and request.method == "GET"
        if is_anonymous_get and request.scope["route"].response_class is HTMLResponse:
            target = request.url.path + (request.url.query and f"?{request.url.query}")
            return RedirectResponse(f"/review/sign-in?{urlencode({'then': target})}", 303)
        return render_page(request, "error", notice)


def create_router(*dependencies: params.Depends) -> APIRouter:
    """Return a router for pages under /review, with `dependencies` on every route."""
    return APIRouter(
        prefix="/review",
        dependencies=dependencies,
        route_class=PageRoute,
        default_response_class=HTMLResponse,
        include_in_schema=False,
        form_limits={"max_files": 0, "max_fields": MAX_FORM_FIELDS},
    )
