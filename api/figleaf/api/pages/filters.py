"""Template filters that format codes, names and times for moderators."""

import math
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from figleaf.core.upload_options import format_json
from figleaf.database.history import Event
from figleaf.database.records import Record
from figleaf.database.review_actions import ReviewAction
from figleaf.runtime.terminal import escape_text

MAX_SHORT_NAME_LENGTH = 40

_LABELS = {"self_harm": "Self-harm", "sexual": "Sexual content", "truncated": "Damaged file"}
_HEADLINES = {
    "bare_skin": "It seems to show much bare skin",
    "sexual": "It may be sexual",
    "gore": "It may show gore",
    "firearms": "It may show a firearm",
    "knives": "It may show a knife",
    "alcohol": "It may show alcohol",
    "smoking": "It may show smoking",
    "drugs": "It may show drugs",
    "gambling": "It may show gambling",
    "nudity": "It may show nudity",
    "injury": "It may show an injury",
    "self_harm": "It may show self-harm",
    "hate_symbols": "It may show a hate symbol",
    "no_colour": "It has too little colour for skin detection",
    "text_unavailable": "Some text could not be checked",
    "score_unavailable": "A score that the policy needs is unavailable",
    "truncated": "Part of the file is missing",
    "unread_frames": "Some frames were not analyzed",
    "too_many_views": "Some frames or regions were not analyzed",
    "block_list": "It matches the block list",
    "copy_of_held": "It matches an escalated image",
    "copy_of_allowed": "A moderator allowed the same file",
    "copy_of_blocked": "A moderator blocked the same file",
    "list_entry_removed": "Its block-list entry was removed",
    "allow_list": "It is on the allow list",
    "uploader_blocks": "Other uploads of this account were blocked recently",
}
_EVENT_DESCRIPTIONS = {  # by an event's kind, or by the outcome of an automatic verdict
    "allow": "allowed it",
    "review": "asked for review",
    "block": "blocked it",
    "error": "could not analyze it",
    "escalate": "escalated it",
    "release": "released the hold",
    "undo": "undid that",
}
_COPY_DESCRIPTIONS = {  # by the code of the event's first reason
    "copy_of_allowed": "allowed the same file",
    "copy_of_blocked": "blocked the same file",
    "escalated": "escalated a copy of it",
    "released": "released the hold on a copy of it",
}
_UNIT_SECONDS = {"day": 86400, "hour": 3600, "minute": 60}


def format_label(code: str) -> str:
    """Return the label of a score name or reason `code`, including those of custom models."""
    return _LABELS.get(code) or code.replace("_", " ").capitalize()


def describe_event(event: Event) -> str:
    if event.kind == "copy":
        return _COPY_DESCRIPTIONS.get(event.reasons[0].code if event.reasons else "") or (
            f"set it to {event.outcome} through a copy or the block list"
        )
    return _EVENT_DESCRIPTIONS[event.outcome if event.kind == "verdict" else event.kind]


def format_name(record: Record | ReviewAction) -> str:
    """Return the image's `external_id` or id, escaping invisible and bidirectional characters."""
    return escape_text(record.external_id or record.id)


def format_short_name(record: Record | ReviewAction) -> str:
    """Return the end of the image's name, for use within a sentence."""
    name = format_name(record)
    return name if len(name) <= MAX_SHORT_NAME_LENGTH else f"…{name[1 - MAX_SHORT_NAME_LENGTH :]}"


def format_age(time: datetime) -> str:
    """Return the time since `time` in its largest whole unit, such as "3 hours ago"."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    for unit, unit_seconds in _UNIT_SECONDS.items():
        if (count := int(seconds // unit_seconds)) > 0:
            return f"{count} {unit}{'s' * (count > 1)} ago"
    return "just now"


def format_timecode(seconds: float) -> str:
    """Return `seconds` from the start of an animation as minutes and seconds, such as "1:07.5"."""
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"


FILTERS: dict[str, Callable[..., Any]] = {
    "label": format_label,
    "headline": lambda reason: _HEADLINES.get(reason.code) or format_label(reason.code),
    "description": describe_event,
    "name": format_name,
    "short_name": format_short_name,
    "printable": escape_text,
    "json": format_json,
    "timecode": format_timecode,
    "age": format_age,
    "degrees": math.degrees,
    "thousands": "{:,}".format,
    "percent": "{:.1%}".format,
    "score": "{:.2f}".format,
}
