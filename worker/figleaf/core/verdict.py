"""A verdict, and its public form, which is the same from `scan`, the API and webhooks."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, NotRequired, Self, TypedDict

from pydantic import Field

from figleaf.core.decision import (
    HASH_REASON_CODES,
    TEXT_UNAVAILABLE,
    UPLOADER_BLOCKS,
    Decision,
    decide_outcome,
)
from figleaf.core.errors import ModerationError
from figleaf.core.findings import NETWORKS_ONLY, OCR, QR_CODE, Findings, PublicReason, Reason
from figleaf.core.hashes import NO_MATCHES, Fingerprint, HashMatches
from figleaf.core.policy import FLAGGED, Outcome, Policy

ACTION_CODES = "moderator_blocked", "escalated", "released", "undone"  # these are no findings
# The name of a score or a text rule is its reason code, so it must not be one of Figleaf's own.
RESERVED_CODES = frozenset(
    {*NETWORKS_ONLY, *HASH_REASON_CODES, *ACTION_CODES, TEXT_UNAVAILABLE, UPLOADER_BLOCKS}
    | {"moderator_allowed", "score_unavailable", "no_colour", "truncated", "damaged"}
    | {"unread_frames", "too_many_views"}
)


@dataclass(frozen=True)
class Embeddings:
    """The embedding of each view that has one, concatenated, at one byte per dimension."""

    model: str  # its name; every version of a model has the same vector space
    content: bytes


@dataclass(frozen=True)
class Analysis:
    """Everything that is derived from a file's bytes. The result cache returns it."""

    decoder_version: str
    findings: Findings
    fingerprint: Fingerprint
    skin_map: bytes | None = None  # a PNG of `findings.view`
    previews: dict[str, bytes] = field(default_factory=dict)  # JPEGs, by view label
    embeddings: Embeddings | None = None


@dataclass(frozen=True)
class Verdict:
    """A decision and its inputs. `policy` and `analysis` are None if the analysis failed."""

    decision: Decision
    policy: Policy | None = None
    analysis: Analysis | None = None
    matches: HashMatches = NO_MATCHES
    stage_seconds: dict[str, float] = field(default_factory=dict)
    is_retryable: bool = False  # an error that the file did not cause, so the upload is kept
    caption: str | None = field(default=None, repr=False)  # not in `analysis`, which is cached

    @classmethod
    def from_error(cls, error: ModerationError, matches: HashMatches = NO_MATCHES) -> Self:
        decision = decide_outcome(error.reason, matches=matches)
        is_retryable = error.is_retryable and decision.outcome == "error"
        return cls(decision, matches=matches, is_retryable=is_retryable)

    @property
    def findings(self) -> Findings | None:
        return self.analysis.findings if self.analysis else None

    @property
    def has_evidence(self) -> bool:
        """Whether `analysis` has the skin map and the previews that `decision` needs."""
        if not self.analysis or self.analysis.findings.view != self.decision.view:
            return False
        return all(view.label in self.analysis.previews for view in self.decision.preview_views)

    def apply_matches(self, matches: HashMatches) -> Self:
        """Return the verdict decided again, if `matches` differ from those of the pipeline."""
        if matches == self.matches:
            return self
        if not (self.analysis and self.policy):
            decision = decide_outcome(self.decision.reasons[-1], matches=matches)
            is_retryable = self.is_retryable and decision.outcome == "error"
            return replace(self, decision=decision, matches=matches, is_retryable=is_retryable)
        decision = decide_outcome(self.analysis.findings, self.policy, matches, self.caption)
        analysis = self.analysis if decision.preview_views else replace(self.analysis, previews={})
        return replace(self, decision=decision, matches=matches, analysis=analysis)


class PublicImage(TypedDict):
    """The file. The format and the upright size are present once it has been decoded."""

    sha256: Annotated[str | None, Field(description="Null until a URL is fetched.")]
    format: NotRequired[Annotated[str, Field(examples=["JPEG"])]]
    width: NotRequired[int]
    height: NotRequired[int]
    duration_seconds: NotRequired[Annotated[float, Field(description="Of a video or animation.")]]


class PublicVerdict(TypedDict):
    """A verdict's JSON. mypy checks its builder against this type, and OpenAPI derives from it."""

    outcome: Annotated[Outcome | None, Field(description="Null until the status is `done`.")]
    scores: Annotated[dict[str, float], Field(description="From 0 to 1. Absent if not computed.")]
    reasons: list[PublicReason]
    view: Annotated[str | None, Field(description="The frame or tile that decided the outcome.")]
    features: Annotated[dict[str, float], Field(description="The skin features of that view.")]
    image: PublicImage
    models: Annotated[list[str], Field(description="Each model, as `name@version`.")]
    policy: Annotated[str, Field(description="The requested name; once applied, `name@version`.")]
    ocr_text: NotRequired[Annotated[str, Field(description="Under a policy with a text rule.")]]
    qr_codes: NotRequired[Annotated[list[str], Field(description="Their contents; as `ocr_text`.")]]


class PublicStatement(TypedDict):
    """What a statement of reasons needs, besides the verdict's `reasons`."""

    rule: Annotated[str | None, Field(description="The ground of a block, if one was named.")]
    automated_detection: Annotated[
        bool | None, Field(description="Whether `reasons` has an automatic finding against it.")
    ]
    automated_decision: Annotated[
        bool | None, Field(description="False if a moderator chose this record's outcome.")
    ]


def build_public_statement(
    outcome: Outcome | None, reasons: Iterable[Reason], rule: str | None, by_moderator: bool
) -> PublicStatement:
    """Return the statement's JSON fields, which are null while `outcome` is."""
    if outcome is None:
        return {"rule": None, "automated_detection": None, "automated_decision": None}
    has_finding = not by_moderator or any(each.code not in ACTION_CODES for each in reasons)
    return {
        "rule": rule,
        "automated_detection": outcome in FLAGGED and has_finding,
        "automated_decision": not by_moderator,
    }


def build_public_verdict(
    outcome: Outcome | None,
    reasons: Iterable[Reason],
    findings: Findings | None,
    *,
    sha256: str | None,
    policy: str,
) -> PublicVerdict:
    """Return a verdict's JSON fields. `findings` is None while queued and after an error."""
    image: PublicImage = {"sha256": sha256}
    if findings:
        info = findings.image
        image = {"format": info.format, "width": info.width, "height": info.height, **image}
        if info.duration_seconds is not None:
            image["duration_seconds"] = info.duration_seconds
    has_duration = "duration_seconds" in image
    verdict: PublicVerdict = {
        "outcome": outcome,
        "scores": findings.scores if findings else {},
        "reasons": [reason.to_public_json(has_duration=has_duration) for reason in reasons],
        "view": findings.view.label if findings else None,
        "features": findings.features if findings else {},
        "image": image,
        "models": list(findings.models) if findings else [],
        "policy": policy,
    }
    if findings and findings.has_text:
        verdict["ocr_text"] = "\n".join(findings.list_texts(OCR))
        verdict["qr_codes"] = findings.list_texts(QR_CODE)
    return verdict
