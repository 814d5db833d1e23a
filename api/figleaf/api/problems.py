"""Conversion of exceptions to HTTP statuses and RFC 9457 problem details."""

import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.runtime import parsing
from figleaf.runtime.terminal import escape_text
from figleaf.services.intake import BacklogFullError
from figleaf.services.retention import ImageHeldError
from figleaf.services.review.access import AdminRequiredError, OwnDecisionError
from figleaf.services.review.complaints import TooManyReportsError
from figleaf.services.review.revisions import ConflictError
from figleaf.services.submissions import KeyReusedError, TooLargeError

log = logging.getLogger(__name__)

PROBLEM_MEDIA_TYPE = "application/problem+json"
RETRY_AFTER = {"Retry-After": "5"}
MAX_DETAIL_LENGTH = 1000  # `detail` may quote the request
IMAGE_NOT_FOUND = {404: "There is no such image."}  # for `describe_errors`

_STATUS_CODES = {
    AdminRequiredError: 403,
    OwnDecisionError: 403,
    KeyReusedError: 409,
    ImageHeldError: 409,
    ConflictError: 409,
    TooLargeError: 413,
    BacklogFullError: 429,
    TooManyReportsError: 429,
}


class Problem(HTTPException):
    """An HTTP error. Raise `Problem(status, detail)` anywhere in a request."""

    @property
    def public_detail(self) -> str:
        return escape_text(self.detail[:MAX_DETAIL_LENGTH])

    def to_json(self) -> dict[str, Any]:
        return {
            "type": "about:blank",
            "title": HTTPStatus(self.status_code).phrase,
            "status": self.status_code,
            "detail": self.public_detail,
        }

    def to_response(self) -> JSONResponse:
        return JSONResponse(self.to_json(), self.status_code, self.headers, PROBLEM_MEDIA_TYPE)


class ProblemDetails(BaseModel):
    """An error in the format of RFC 9457. Clients should branch on `status`."""

    type: str = Field(examples=["about:blank"])
    title: str = Field(description="The reason phrase of `status`.")
    status: int
    detail: str = Field(description="The cause, in human-readable form.")


def describe_errors(causes: Mapping[int, str]) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses=` for `causes`, which maps statuses to descriptions.

    `openapi._complete_operation` adds the errors that many routes share.
    """
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    retry = {"Retry-After": {"description": "Seconds to wait.", "schema": {"type": "integer"}}}
    return {
        status: {"description": cause, "content": content}
        | ({"headers": retry} if status in (429, 503) else {})
        for status, cause in causes.items()
    }


def to_problem(error: Exception) -> Problem:
    """Return the status and public message for `error`. An unexpected error becomes a 500."""
    match error:
        case HTTPException():
            return Problem(error.status_code, str(error.detail), error.headers)
        case RequestValidationError(body=bytes() | str()):  # FastAPI could not parse it as JSON
            return Problem(422, "send a valid JSON object, with `Content-Type: application/json`")
        case RequestValidationError() | ValidationError():
            return Problem(422, parsing.format_validation_errors(error.errors()))
        case ClientDisconnect():
            return Problem(400, "the body is truncated")
        case UnavailableError():
            log.warning("%s", error)
            return Problem(503, error.public_message, RETRY_AFTER)
        case FigleafError():
            status = next(
                (_STATUS_CODES[t] for t in type(error).__mro__ if t in _STATUS_CODES), 422
            )
            return Problem(status, str(error), RETRY_AFTER if status == 429 else None)
    return Problem(500, "internal error; the server log has the cause")
