"""The `[[text_rules]]` tables of a policy file: their schema, and their TOML."""

import difflib
import json
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, model_validator

from figleaf.core.policy import POLICY_NAME
from figleaf.core.text.rules import Pattern, TextRule
from figleaf.core.verdict import RESERVED_CODES

MAX_TEXT_RULES = 100
MAX_ENTRIES = 50_000  # keywords in one rule, and domains
MAX_KEYWORD_LENGTH = 200


def _check_name(name: str) -> str:
    if not POLICY_NAME.fullmatch(name):
        raise ValueError(f"{name!r} must be up to 64 of a-z, 0-9, - and _")
    if name in RESERVED_CODES:
        raise ValueError(f"{name!r} is one of Figleaf's own reason codes")
    return name


def _check_list(value: object) -> object:
    if not isinstance(value, list):
        raise ValueError('must be a list in brackets, such as ["one", "two"]')
    if len(value) > MAX_ENTRIES:
        raise ValueError(f"has {len(value):,} entries; the limit is {MAX_ENTRIES:,}")
    return value


def _parse_keyword(entry: str) -> str:
    from figleaf.core.text.folding import Skeleton, clean_text

    keyword = " ".join(entry.split())
    if len(keyword) > MAX_KEYWORD_LENGTH:
        raise ValueError(f"has {len(keyword):,} characters; the limit is {MAX_KEYWORD_LENGTH}")
    if not Skeleton(clean_text(keyword)).folded:
        raise ValueError(f"{entry!r} has no letter, digit or symbol")
    return keyword


def _parse_domain(entry: str) -> str:
    from figleaf.core.text.addresses import parse_domain

    return parse_domain(entry)


def _choose_from(*choices: str) -> BeforeValidator:
    """Return a validator that accepts `choices` in any letter case, and suggests one for a typo."""

    def parse_choice(value: object) -> str:
        if (choice := str(value).strip().lower()) in choices:
            return choice
        hint = "".join(
            f"; did you mean {x}?" for x in difflib.get_close_matches(choice, choices, 1)
        )
        raise ValueError(f"{value!r} is not one of {', '.join(choices)}{hint}")

    return BeforeValidator(parse_choice)


type _Entries[T] = Annotated[list[T], BeforeValidator(_check_list)]


class TextRuleSchema(BaseModel, extra="forbid", strict=True):
    name: Annotated[str, AfterValidator(_check_name)]
    keywords: _Entries[Annotated[str, AfterValidator(_parse_keyword)]] = []
    domains: _Entries[Annotated[str, AfterValidator(_parse_domain)]] = []
    patterns: _Entries[Annotated[Pattern, _choose_from(*get_args(Pattern))]] = []
    outcome: Annotated[Literal["review", "block"], _choose_from("review", "block")] = "review"

    @model_validator(mode="after")
    def _require_entry(self) -> Self:
        if not (self.keywords or self.domains or self.patterns):
            raise ValueError("needs at least one entry in keywords, domains or patterns")
        return self

    def to_rule(self) -> TextRule:
        """Return the rule, without repeated entries."""
        lists: Any = self.keywords, self.domains, self.patterns
        keywords, domains, patterns = (tuple(dict.fromkeys(each)) for each in lists)
        return TextRule(self.name, keywords, domains, patterns, self.outcome)


def format_text_rule(rule: TextRule) -> list[str]:
    """Return the lines of TOML that parse as `rule`."""

    def escape_value(value: object) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return "".join(x if x.isprintable() else f"\\U{ord(x):08x}" for x in text)

    return ["[[text_rules]]", *(f"{k} = {escape_value(v)}" for k, v in vars(rule).items() if v)]
