"""`POST /` with `X-Amz-Target`, in the protocol of Amazon Rekognition's DetectModerationLabels."""

import os
import re
from typing import IO, Any

from fastapi import APIRouter, Depends, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse
from pydantic import Field
from pydantic.alias_generators import to_pascal

from figleaf.api.auth import Authenticator, authenticate_secret
from figleaf.api.compat import moderation
from figleaf.api.compat.mapping import iter_mapped_scores
from figleaf.api.compat.moderation import POLICY_HEADER, ErrorKind, ImageProblem
from figleaf.api.dependencies import Context
from figleaf.api.problems import Problem
from figleaf.api.routing import AuthenticatedRoute
from figleaf.api.v1.data_url_spool import DataUrlSpool, ImageField
from figleaf.api.v1.schemas import StrictModel
from figleaf.core.data_urls import DataUrl, InvalidDataUrlError
from figleaf.core.errors import FigleafError
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.database.keys import ApiKey
from figleaf.database.records import Record
from figleaf.services.fetching.urls import check_url
from figleaf.services.submissions import RejectedError, Submission
from figleaf.settings import Settings

TARGET = "RekognitionService.DetectModerationLabels"
MEDIA_TYPE = "application/x-amz-json-1.1"
TAXONOMY_VERSION = "7.0"
MAX_IMAGE_BYTES = 5 * 2**20  # the service model's limit for `Bytes`
DEFAULT_MIN_CONFIDENCE = 50
# Not in Rekognition's taxonomy. Their confidence is 100, so that no `MinConfidence` hides them.
OUTCOME_LABELS = {"review": "Figleaf Review", "block": "Figleaf Block"}

_BYTES_FIELD = ImageField(re.compile(rb'"Bytes"\s*:\s*"'), "data:;base64,")
# The scope is matched too, because FIGLEAF_API_KEY may contain a slash, a comma or a space.
_CREDENTIAL = re.compile(r"AWS4-HMAC-SHA256 Credential=(.+)/\d{8}/[^/]*/rekognition/aws4_request")
_ERROR_TYPES: dict[ErrorKind, str] = {
    "unauthenticated": "AccessDeniedException",
    "forbidden": "AccessDeniedException",
    "invalid_request": "InvalidParameterException",
    "invalid_image": "InvalidImageFormatException",
    "too_large": "ImageTooLargeException",
    "fetch_failed": "InvalidS3ObjectException",
    "backlog_full": "ThrottlingException",
    "server_error": "InternalServerError",
}


class _Shape(StrictModel, alias_generator=to_pascal):
    """A structure of the service model."""


class _S3Object(_Shape):
    bucket: str = Field(pattern=r"^[0-9A-Za-z._-]{3,255}$")
    name: str = Field(min_length=1, max_length=1024)
    version: str | None = None


class _Image(_Shape):
    encoded_bytes: str | None = Field(None, alias="Bytes")
    s3_object: _S3Object | None = None


class _DetectionRequest(_Shape):
    image: _Image
    min_confidence: float | None = Field(None, ge=0, le=100)
    human_loop_config: Any = None
    project_version: Any = None


class _UnknownOperationProblem(Problem):
    """The request names another operation than `TARGET`."""


class RekognitionRoute(AuthenticatedRoute):
    """A route whose errors have the format of AWS's JSON protocol."""

    @staticmethod
    def render_error(request: Request, error: Exception) -> JSONResponse:
        kind, problem = moderation.classify_error(error)
        is_unknown = isinstance(error, _UnknownOperationProblem)
        error_type = "UnknownOperationException" if is_unknown else _ERROR_TYPES[kind]
        headers = {"X-Amzn-ErrorType": error_type, **(problem.headers or {})}
        if "Retry-After" in headers:
            headers["X-Amz-Retry-After"] = str(1000 * int(headers["Retry-After"]))
        status = 403 if kind == "unauthenticated" else problem.status_code
        body = {"__type": error_type, "Message": problem.public_detail}
        return JSONResponse(body, status, headers, MEDIA_TYPE)


async def _authenticate_credential(request: Request) -> ApiKey:
    """Return the key whose secret is the access key id. The signature is not verified."""
    if not (match := _CREDENTIAL.match(request.headers.get("authorization", ""))):
        raise Problem(401, "sign the request with SigV4, with a Figleaf key as the access key id")
    return await authenticate_secret(request, match[1], "submit")


router = APIRouter(
    dependencies=[Depends(Authenticator(_authenticate_credential))], route_class=RekognitionRoute
)


@router.post("/")
async def detect_moderation_labels(request: Request, context: Context) -> JSONResponse:
    """Moderate the image of the request, and return its labels."""
    if request.headers.get("x-amz-target") != TARGET:
        raise _UnknownOperationProblem(400, f"the only operation is {TARGET}")
    max_bytes = min(MAX_IMAGE_BYTES, context.settings.max_bytes)
    reader = moderation.read_request(request, _DetectionRequest, _BYTES_FIELD, max_bytes)
    async with reader as (body, spool):
        results = await run_in_threadpool(_accept_image, request, context, body, spool)
    (record,) = await moderation.wait_for_outcomes(context, results, moderation.WAIT_SECONDS)
    response = {
        "ModerationLabels": build_labels(record, body.min_confidence),
        "ModerationModelVersion": TAXONOMY_VERSION,
        "ContentTypes": [],
    }
    headers = moderation.build_record_headers([record]) | {"X-Amzn-RequestId": record.id}
    return JSONResponse(response, headers=headers, media_type=MEDIA_TYPE)


def build_labels(record: Record, min_confidence: float | None) -> list[dict[str, Any]]:
    """Return the labels of `record` that reach `min_confidence`, the most confident first.

    A flagged score is scaled to a confidence from 50 to 100, and any other to one from 0 to 49. So
    at the default `min_confidence`, the policy's thresholds decide which labels appear.
    """
    confidences: dict[tuple[str, ...], float] = {}
    if record.outcome != "allow":
        confidences[OUTCOME_LABELS[str(record.outcome)],] = 100.0
    for score in iter_mapped_scores(record):
        confidence = 50 + 50 * score.value if score.is_flagged else 49 * score.value
        for level in range(len(score.equivalent.label_path), 0, -1):
            path = score.equivalent.label_path[:level]
            confidences[path] = max(confidences.get(path, 0.0), confidence)
    return [
        {
            "Confidence": confidence,
            "Name": path[-1],
            "ParentName": path[-2] if len(path) > 1 else "",
            "TaxonomyLevel": len(path),
        }
        for path, confidence in sorted(confidences.items(), key=lambda item: -item[1])
        if confidence >= (DEFAULT_MIN_CONFIDENCE if min_confidence is None else min_confidence)
    ]


def _accept_image(
    request: Request, context: Context, body: _DetectionRequest, spool: DataUrlSpool
) -> list[Record | RejectedError]:
    """Pass the image of `body` to the intake, and return its results."""
    if body.human_loop_config is not None or body.project_version is not None:
        raise Problem(400, "`HumanLoopConfig` and `ProjectVersion` are not supported")
    source: IO[bytes] | str
    match body.image.encoded_bytes, body.image.s3_object:
        case str(encoded_bytes), None:
            source = _decode_bytes(spool.resolve_url(encoded_bytes))
        case None, _S3Object() as s3_object:
            source = _build_s3_url(s3_object, context.settings)
        case _:
            raise Problem(400, "`Image` must have either `Bytes` or `S3Object`")
    invocation_id = request.headers.get("amz-sdk-invocation-id")  # the same in each retry of a call
    submission = Submission(
        source,
        idempotency_key=f"rekognition/{invocation_id}" if invocation_id else None,
        policy=request.headers.get(POLICY_HEADER) or DEFAULT_POLICY.name,
        options=moderation.read_options(request),
    )
    return context.intake.accept([submission], "live")


def _decode_bytes(url: DataUrl | str) -> IO[bytes]:
    """Return the content of `url`, which holds the field `Bytes`."""
    try:
        file = (DataUrl.from_text(url) if isinstance(url, str) else url).decode_in_place()
    except InvalidDataUrlError:
        raise Problem(400, "`Bytes` is not valid base64") from None
    if file.seek(0, os.SEEK_END) > MAX_IMAGE_BYTES:
        raise Problem(413, f"`Bytes` is larger than {MAX_IMAGE_BYTES} bytes; use `S3Object`")
    return file


def _build_s3_url(s3_object: _S3Object, settings: Settings) -> str:
    """Return the `s3://` URL of `s3_object`, if `settings` allows fetching it."""
    if s3_object.version is not None:
        raise Problem(400, "`Version` is not supported; send that version as `Bytes`")
    url = f"s3://{s3_object.bucket}/{s3_object.name}"
    try:
        check_url(url, settings)  # the intake checks it too, but its rejections have no kind
    except FigleafError as error:
        raise ImageProblem("fetch_failed", str(error)) from None
    return url
