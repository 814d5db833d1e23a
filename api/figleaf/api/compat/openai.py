"""`POST /v1/moderations`, in the protocol of OpenAI's moderation API."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import Field, field_validator

from figleaf.api.auth import require_scope
from figleaf.api.compat import moderation
from figleaf.api.compat.mapping import iter_mapped_scores
from figleaf.api.compat.moderation import POLICY_HEADER, ErrorKind
from figleaf.api.dependencies import Context
from figleaf.api.problems import Problem
from figleaf.api.routing import AuthenticatedRoute
from figleaf.api.v1.data_url_spool import URL_FIELD, DataUrlSpool
from figleaf.api.v1.schemas import StrictModel
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.database.records import Record
from figleaf.services.submissions import MAX_BATCH_SIZE, Submission

CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening"),
    *("illicit", "illicit/violent", "self-harm", "self-harm/instructions", "self-harm/intent"),
    *("sexual", "sexual/minors", "violence", "violence/graphic"),
)
OPENAI_MODEL_PREFIXES = ("omni-moderation-", "text-moderation-")
READ_TIMEOUT_FRACTION = 0.8  # of the client's read timeout, after which it gets a 504

_TYPES_AND_CODES: dict[ErrorKind, tuple[str, str | None]] = {
    "unauthenticated": ("invalid_request_error", "invalid_api_key"),
    "forbidden": ("invalid_request_error", "insufficient_permissions"),
    "invalid_request": ("invalid_request_error", None),
    "invalid_image": ("invalid_request_error", "invalid_image_format"),
    "too_large": ("invalid_request_error", "image_too_large"),
    "fetch_failed": ("invalid_request_error", "invalid_image_url"),
    "backlog_full": ("rate_limit_error", "rate_limit_exceeded"),
    "server_error": ("server_error", None),
}
_TRANSIENT_STATUSES = (408, 429, 503)  # the call left no record


class _ImageUrl(StrictModel):
    url: str
    detail: str | None = None  # ignored; callers reuse the parts of their chat messages


class _ImagePart(StrictModel):
    type: Literal["image_url"]
    image_url: _ImageUrl


class _TextPart(StrictModel):
    type: Literal["text"]
    text: str


class _ModerationRequest(StrictModel):
    input: list[Annotated[_ImagePart | _TextPart, Field(discriminator="type")]] = Field(
        max_length=MAX_BATCH_SIZE
    )
    model: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _convert_strings(cls, value: object) -> list[object]:
        """Turn a string, or each string in a list, into a text part."""
        parts = value if isinstance(value, list) else [value]
        return [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]


class OpenAiRoute(AuthenticatedRoute):
    """A route whose errors have OpenAI's format."""

    @staticmethod
    def render_error(request: Request, error: Exception) -> JSONResponse:
        kind, problem = moderation.classify_error(error)
        error_type, code = _TYPES_AND_CODES[kind]
        body = {"message": problem.public_detail, "type": error_type, "param": None, "code": code}
        headers = dict(problem.headers or {})
        if problem.status_code not in _TRANSIENT_STATUSES:
            headers["X-Should-Retry"] = "false"  # the clients would retry a 409 and any 5xx
        return JSONResponse({"error": body}, problem.status_code, headers)


router = APIRouter(dependencies=[require_scope("submit")], route_class=OpenAiRoute)


@router.post("/v1/moderations")
async def create_moderation(request: Request, context: Context) -> JSONResponse:
    """Moderate the images of the input, with its text as their caption, and return one result."""
    max_bytes = context.settings.max_bytes
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"
    async with moderation.read_request(request, _ModerationRequest, URL_FIELD, max_bytes) as parsed:
        submissions = _build_submissions(request, *parsed)
        results = await run_in_threadpool(
            context.intake.accept, submissions, "live", is_retry=is_retry
        )
    records = await moderation.wait_for_outcomes(context, results, _get_wait_seconds(request))
    body = {
        "id": f"modr-{records[0].id}",
        "model": records[0].policy,
        "results": [build_result(records)],
    }
    headers = moderation.build_record_headers(records) | {"X-Request-Id": records[0].id}
    return JSONResponse(body, headers=headers)


def build_result(records: Sequence[Record]) -> dict[str, Any]:
    """Return the `Moderation` object for the images of one input, whose verdicts are `records`."""
    flags, values = dict.fromkeys(CATEGORIES, False), dict.fromkeys(CATEGORIES, 0.0)
    checked = set(CATEGORIES)  # in every image
    for record in records:
        scores = list(iter_mapped_scores(record))
        checked &= {category for score in scores for category in score.equivalent.categories}
        for score in scores:
            for category in score.equivalent.categories:
                flags[category] |= score.is_flagged
                values[category] = max(values[category], score.value)
    applied_types = {name: ["image"] if name in checked or flags[name] else [] for name in flags}
    return {
        "flagged": any(record.outcome != "allow" for record in records),
        "categories": flags,
        "category_scores": values,
        "category_applied_input_types": applied_types,
    }


def _build_submissions(
    request: Request, body: _ModerationRequest, spool: DataUrlSpool
) -> list[Submission]:
    """Return a submission for each image of `body`."""
    urls = [part.image_url.url for part in body.input if isinstance(part, _ImagePart)]
    if not urls:
        raise Problem(400, "`input` needs an `image_url` part: Figleaf has no text classifier")
    texts = [part.text for part in body.input if isinstance(part, _TextPart)]
    options = moderation.read_options(request, caption="\n".join(texts))
    policy, key = _choose_policy(request, body.model), request.headers.get("idempotency-key")
    return [
        Submission(
            spool.resolve_url(url),
            idempotency_key=f"{key}/{index}" if key else None,
            policy=policy,
            options=options,
        )
        for index, url in enumerate(urls)
    ]


def _choose_policy(request: Request, model: str | None) -> str:
    """Return the policy that the header names, or `model` unless it is one of OpenAI's."""
    header = request.headers.get(POLICY_HEADER)
    if not model or model.startswith(OPENAI_MODEL_PREFIXES):
        return header or DEFAULT_POLICY.name
    if header and header != model:
        raise Problem(400, f"`model` and `{POLICY_HEADER}` name different policies")
    return model


def _get_wait_seconds(request: Request) -> float:
    """Return how long to wait. A client that times out first would retry, and get no record id."""
    with suppress(KeyError, ValueError):
        if (read_timeout := float(request.headers["x-stainless-read-timeout"])) > 0:
            return min(moderation.WAIT_SECONDS, READ_TIMEOUT_FRACTION * read_timeout)
    return moderation.WAIT_SECONDS
