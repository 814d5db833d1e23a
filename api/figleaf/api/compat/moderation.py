"""The synchronous call that both protocols make: read the body, then wait for every verdict."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Literal

from fastapi import Request
from pydantic import BaseModel

from figleaf.api.dependencies import AppContext
from figleaf.api.problems import Problem, to_problem
from figleaf.api.v1 import body_parsing
from figleaf.api.v1.data_url_spool import DataUrlSpool, ImageField
from figleaf.core.policy import OUTCOMES
from figleaf.core.upload_options import UploadOptions
from figleaf.database.records import Record
from figleaf.services.submissions import RejectedError

POLICY_HEADER = "Figleaf-Policy"
OPTION_HEADERS = {"uploader_id": "Figleaf-Uploader-Id", "metadata": "Figleaf-Metadata"}
WAIT_SECONDS = 30.0  # below botocore's read timeout, and the 60 s of most load balancers

type ErrorKind = Literal[
    "unauthenticated",
    "forbidden",
    "invalid_request",
    "invalid_image",
    "too_large",
    "fetch_failed",
    "backlog_full",
    "server_error",
]

_KINDS_BY_STATUS: dict[int, ErrorKind] = {
    401: "unauthenticated",
    403: "forbidden",
    413: "too_large",
    429: "backlog_full",
}
# The reasons for the outcome `error` that the caller can correct. Any other is a server error.
_REASON_CODES: dict[ErrorKind, set[str]] = {
    "invalid_image": {"damaged", "empty", "unsupported_format"},
    "too_large": {"too_large", "too_long", "too_many_frames", "too_many_pixels", "too_much_work"},
    "fetch_failed": {"fetch_failed", "fetch_timeout", "url_refused"},
}


class ImageProblem(Problem):
    """An image has no usable verdict. `kind` says why, since the status is not specific enough."""

    def __init__(self, kind: ErrorKind, detail: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(500 if kind == "server_error" else 400, detail, headers)
        self.kind = kind


def classify_error(error: Exception) -> tuple[ErrorKind, Problem]:
    """Return the kind of `error`, with its status, message and headers.

    Both protocols have the status 400 where the HTTP API has 413 or 422.
    """
    problem = to_problem(error)
    status = problem.status_code
    kind = _KINDS_BY_STATUS.get(status, "server_error" if status >= 500 else "invalid_request")
    problem.status_code = 400 if status in (413, 422) else status
    return error.kind if isinstance(error, ImageProblem) else kind, problem


@asynccontextmanager
async def read_request[Model: BaseModel](
    request: Request, model: type[Model], field: ImageField, max_bytes: int
) -> AsyncIterator[tuple[Model, DataUrlSpool]]:
    """Yield the body as `model`, and the spool with its images, which total up to `max_bytes`."""
    if request.scope["query_string"]:
        raise Problem(422, f"this route takes no query; name a policy in `{POLICY_HEADER}`")
    with body_parsing.open_spool(request, field) as (_, spool):
        yield await body_parsing.read_json(request, model, spool, max_bytes), spool


def read_options(request: Request, caption: str | None = None) -> UploadOptions:
    """Return `caption` with the options in the headers of `request`. Intake validates them."""
    values: dict[str, Any] = {
        # Starlette decodes a header as Latin-1.
        name: value.encode("latin-1").decode(errors="surrogateescape")
        for name, header in OPTION_HEADERS.items()
        if (value := request.headers.get(header))
    }
    return UploadOptions.model_construct(caption=caption, **values)


async def wait_for_outcomes(
    context: AppContext, results: Sequence[Record | RejectedError], timeout: float
) -> list[Record]:
    """Return the records of the intake's `results`, each with `allow`, `review` or `block`.

    Raises if any image was rejected, ended as `error`, or has no verdict after `timeout` seconds.
    """
    accepted = [result for result in results if isinstance(result, Record)]
    for result in results:
        if isinstance(result, RejectedError):
            problem = to_problem(result)
            problem.headers = build_record_headers(accepted) if accepted else None
            raise problem
    latest = await context.verdict_poller.wait_for_verdicts(accepted, timeout)
    records = [latest[record.id] for record in accepted]
    for record in records:
        if record.outcome == "error":
            reason = record.reasons[-1]
            kinds = (kind for kind, codes in _REASON_CODES.items() if reason.code in codes)
            detail = f"{reason.code}: {reason.detail}"
            raise ImageProblem(next(kinds, "server_error"), detail, build_record_headers(records))
    if any(record.status != "done" for record in records):
        detail = f"there is no verdict after {timeout:g} s; the record will get one later"
        raise Problem(504, detail, build_record_headers(records))
    return records


def build_record_headers(records: Sequence[Record]) -> dict[str, str]:
    """Return the headers with the ids of `records` and, if all have one, their worst outcome."""
    headers = {"Figleaf-Record-Id": ", ".join(record.id for record in records)}
    outcomes = [record.outcome for record in records if record.status == "done" and record.outcome]
    if len(outcomes) == len(records):
        headers["Figleaf-Outcome"] = max(outcomes, key=OUTCOMES.index)
    return headers
