"""The mapping from Figleaf's scores to OpenAI's categories and Rekognition's labels."""

from collections.abc import Iterator
from dataclasses import dataclass

from figleaf.core.findings import BARE_SKIN, SEXUAL
from figleaf.database.records import Record


@dataclass(frozen=True)
class Equivalent:
    """What one score is called in each protocol."""

    categories: tuple[str, ...]  # OpenAI's
    label_path: tuple[str, ...]  # in version 7 of Rekognition's taxonomy, from the top level down


_EXPLICIT = ("Explicit", "Explicit Nudity")
_NON_EXPLICIT = ("Non-Explicit Nudity of Intimate parts and Kissing", "Non-Explicit Nudity")
_GRAPHIC = ("Violence", "Graphic Violence")
_SMOKING = ("Drugs & Tobacco", "Drugs & Tobacco Paraphernalia & Use", "Smoking")

# OpenAI's `hate` and `illicit` are not used: its schema lets them apply only to text.
EQUIVALENTS = {
    SEXUAL: Equivalent(("sexual",), _EXPLICIT),
    "nudity": Equivalent(("sexual",), _EXPLICIT),
    BARE_SKIN: Equivalent(("sexual",), _NON_EXPLICIT),
    "gore": Equivalent(("violence", "violence/graphic"), (*_GRAPHIC, "Blood & Gore")),
    "injury": Equivalent(("violence", "violence/graphic"), (*_GRAPHIC, "Blood & Gore")),
    "self_harm": Equivalent(("self-harm",), (*_GRAPHIC, "Self-Harm")),
    "firearms": Equivalent((), ("Violence", "Weapons")),
    "knives": Equivalent((), ("Violence", "Weapons")),
    "drugs": Equivalent((), ("Drugs & Tobacco", "Products")),
    "smoking": Equivalent((), _SMOKING),
    "alcohol": Equivalent((), ("Alcohol", "Alcoholic Beverages")),
    "gambling": Equivalent((), ("Gambling",)),
    "hate_symbols": Equivalent((), ("Hate Symbols",)),
}


@dataclass(frozen=True)
class MappedScore:
    """One computed score of a record."""

    equivalent: Equivalent
    value: float
    is_flagged: bool  # it is a reason for the record's `review` or `block`


def iter_mapped_scores(record: Record) -> Iterator[MappedScore]:
    """Yield the scores of `record` that have an equivalent."""
    scores = record.findings.scores if record.findings else {}
    reason_codes = {reason.code for reason in record.reasons if record.outcome != "allow"}
    for name, value in scores.items():
        is_flagged = name in reason_codes
        # As in the built-in policies, bare skin only substitutes for a model of sexual content.
        is_superseded = name == BARE_SKIN and SEXUAL in scores and not is_flagged
        if name in EQUIVALENTS and not is_superseded:
            yield MappedScore(EQUIVALENTS[name], value, is_flagged)
