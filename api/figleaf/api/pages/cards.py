"""A card: the data that the page displays for one image, and the actions of its buttons."""

import struct
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from fastapi import Form
from pydantic import BaseModel, Field
from sqlalchemy import Connection

from figleaf.api.pages.auth import PageSession
from figleaf.api.pages.cases import Case, build_case
from figleaf.api.pages.filters import format_label, format_short_name
from figleaf.api.pages.rendering import Notice
from figleaf.api.pages.text import CardText, build_card_text
from figleaf.api.pages.viewer import Viewer, build_viewer
from figleaf.api.problems import to_problem
from figleaf.core.findings import Findings
from figleaf.core.policy import DEFAULT_POLICY, ContentRule, Policy, ScoreRule
from figleaf.core.score_ranking import rank_scores
from figleaf.core.upload_options import InvalidOptionError
from figleaf.database import history, holds, list_entries, policies, records, uploaders
from figleaf.database.connection import Database
from figleaf.database.records import ID_PATTERN, Record
from figleaf.database.tables import skin_maps
from figleaf.services.review import access, claims, decisions, revisions

MAX_RECENT_UPLOADS = 10

_REJECTIONS = (
    revisions.ConflictError,
    access.AdminRequiredError,
    access.OwnDecisionError,
    InvalidOptionError,
)
_SUCCESS_MESSAGES = {
    "allow": "Allowed {}.",
    "block": "Blocked {}.",
    "block_list": "Blocked {} and its later copies.",
    "skip": "Skipped {}.",
    "escalate": "Escalated {}. It is blocked, and held for an admin.",
    "release": "Released {}. It stays blocked.",
    "undo": "Undid your last action on {}. Its outcome is {outcome}.",
}


@dataclass(frozen=True)
class Score:
    name: str
    value: float | None  # None if it was computed for no view
    rule: ScoreRule
    is_unavailable: bool  # the policy needs it, and it is missing for at least one view
    is_prominent: bool  # shown with a bar; the others are in a collapsed list


@dataclass(frozen=True)
class Card:
    record: Record
    history: history.History
    scores: list[Score]
    viewer: Viewer
    text: CardText
    map_size: tuple[int, int] | None  # None if there is no skin map
    matches_hold: bool  # it is held, or a copy of a held image
    recent_uploads: list[uploaders.Upload]  # the uploader's other ones, newest first
    case: Case
    rules: list[ContentRule]  # those that a decision can name
    max_note_length: ClassVar[int] = decisions.MAX_NOTE_LENGTH

    def get_rule_title(self, name: str) -> str:
        titles = (rule["title"] for rule in self.rules if rule["name"] == name)
        return next(titles, "") or format_label(name)


class ActionFields(BaseModel):
    """The form that a card's button submits."""

    image_id: str = Field(pattern=ID_PATTERN)
    revision: int
    action: decisions.Action | Literal["block_list", "skip"]
    rule: str | None = None
    note: str | None = None
    expects_no_appeal: bool = False  # the card displayed none


ActionForm = Annotated[ActionFields, Form()]


def build_cards(connection: Connection, session: PageSession, *images: Record) -> list[Card]:
    """Return a card for each of `images`, omitting those that a hold hides from `session`."""
    if not images:
        return []
    matcher, policies_by_id = holds.HoldMatcher(connection), policies.get_policies_by_id(connection)
    histories = history.get_histories(connection, [record.seq for record in images])
    cards = []
    for record in images:
        if (is_match := matcher.matches_record(record)) and not session.is_admin:
            continue
        policy = policies_by_id.get(record.policy, DEFAULT_POLICY)
        scores = _build_scores(record.findings, policy) if record.findings else []
        verdict = histories[record.seq].last_automatic
        viewer = build_viewer(connection, record, verdict.reasons if verdict else ())
        text = build_card_text(record, policy)
        png = records.get_thumbnail(connection, skin_maps, record)
        map_size = struct.unpack_from(">II", png, 16) if png else None  # from the IHDR chunk
        recent = _list_recent_uploads(connection, session, record)
        case = build_case(connection, record, session.key)
        rules = decisions.list_rules(policies_by_id.values(), record)
        values = scores, viewer, text, map_size, is_match, recent, case, rules
        cards.append(Card(record, histories[record.seq], *values))
    return cards


def _list_recent_uploads(
    connection: Connection, session: PageSession, record: Record
) -> list[uploaders.Upload]:
    """Return the newest other uploads of the uploader of `record`, held ones for admins only."""
    if record.uploader_id is None:
        return []
    uploads = uploaders.list_uploads(connection, record.uploader_id, MAX_RECENT_UPLOADS + 1)
    others = [x for x in uploads if x.seq != record.seq and (session.is_admin or not x.held)]
    return others[:MAX_RECENT_UPLOADS]


def _build_scores(findings: Findings, policy: Policy) -> list[Score]:
    """Return every score that a model offered in `findings`, or that `policy` names."""
    values, rules = findings.scores, policy.resolve_rules(findings.thresholds)
    required = [name for name, rule in rules.items() if rule.thresholds]
    unavailable = set(filter(findings.find_unavailable, required))
    prominent, others = rank_scores(findings, rules)
    return [
        Score(name, values.get(name), rules[name], name in unavailable, name in prominent)
        for name in prominent + others
    ]


def apply_action(database: Database, session: PageSession, form: ActionFields) -> Notice:
    """Apply the action in `form`, and return the notice of its success or rejection."""
    target, is_listing = (database, form.image_id, form.revision), form.action == "block_list"
    try:
        if form.action == "skip":
            record = claims.skip_image(*target, session.key)
        else:
            action = "block" if form.action == "block_list" else form.action
            rule = form.rule if action in decisions.ACTIONS_WITH_RULE else None
            record = decisions.apply_decision(
                *target,
                action,
                session.key,
                block_list=is_listing,
                rule=rule,
                note=form.note,
                expects_no_appeal=form.expects_no_appeal,
            )
    except _REJECTIONS as error:
        if (applied := _find_applied_action(database, session, form)) is None:
            return Notice(f"It was rejected: {error}.", to_problem(error).status_code)
        record = applied
    return Notice(
        _SUCCESS_MESSAGES[form.action].format(format_short_name(record), outcome=record.outcome)
    )


def _find_applied_action(
    database: Database, session: PageSession, form: ActionFields
) -> Record | None:
    """Return the record if its last event is the action in `form`, whose response was lost."""
    with database.read() as connection:
        record = records.get_record(connection, form.image_id)
        if record is None or record.revision != form.revision + 1:
            return None
        event = history.get_history(connection, record.seq).events[-1]
        is_listing = form.action == "block_list" and list_entries.is_listed(connection, record)
    kind = "block" if is_listing else form.action
    return record if (event.actor_id, event.kind) == (session.key.id, kind) else None
