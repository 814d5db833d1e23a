"""Policy files: parsing their TOML, formatting a policy as TOML, and applying one."""

import difflib
import json
import math
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    WrapValidator,
)
from sqlalchemy import Connection

from figleaf.core.errors import FigleafError
from figleaf.core.findings import BARE_SKIN, Thresholds
from figleaf.core.policy import POLICY_NAME, RECENT_DAYS, Level, Policy
from figleaf.database import models, policies
from figleaf.database.connection import Database
from figleaf.detectors.loading import get_built_in_thresholds
from figleaf.registry import catalog
from figleaf.runtime import parsing
from figleaf.services.text_rule_file import MAX_TEXT_RULES, TextRuleSchema, format_text_rule

MAX_RULES = 50
MAX_TITLE_LENGTH = 200


def _override_error(message: str) -> WrapValidator:
    """Return a validator that replaces a field's errors with `message`, formatted with the input.

    pydantic's own messages name Python types, and a union gives one for each member.
    """

    def validate_field(value: object, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(message.format(value)) from None

    return WrapValidator(validate_field)


type _Fraction = Annotated[float, Field(ge=0, le=1)]
type _Count = Annotated[
    int, Field(ge=1, le=1000), _override_error("must be a whole number from 1 to 1000, not {!r}")
]
type _Level = Annotated[
    _Fraction | Literal["never"],
    BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value),
    _override_error('must be a number from 0 to 1, or "never", not {!r}'),
]


class _ScoreSchema(BaseModel, extra="forbid", strict=True):
    review: _Level | None = None
    block: _Level | None = None


type _Name = Annotated[
    str,
    Field(pattern=f"^{POLICY_NAME.pattern}$"),
    _override_error("{!r} must be up to 64 of a-z, 0-9, - and _"),
]


class _RuleSchema(BaseModel, extra="forbid", strict=True):
    name: _Name
    title: str = Field("", max_length=MAX_TITLE_LENGTH, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")
    reasons: list[_Name] = []


def _check_unique_names[T: (_RuleSchema, TextRuleSchema)](rules: list[T]) -> list[T]:
    if repeated := [name for name, count in Counter(x.name for x in rules).items() if count > 1]:
        raise ValueError(f"more than one rule is named {repeated[0]!r}")
    return rules


class _PolicySchema(BaseModel, extra="forbid", strict=True):
    name: _Name
    strict: Annotated[bool, _override_error("must be true or false, without quotes")]
    skip_network_below: Annotated[
        _Fraction | None, _override_error("must be a number from 0 to 1, not {!r}")
    ] = None
    review_after_blocks: _Count | None = None
    recent_days: _Count = RECENT_DAYS
    scores: dict[str, _ScoreSchema] = {}
    rules: Annotated[
        list[_RuleSchema], Field(max_length=MAX_RULES), AfterValidator(_check_unique_names)
    ] = []
    text_rules: Annotated[
        list[TextRuleSchema], Field(max_length=MAX_TEXT_RULES), AfterValidator(_check_unique_names)
    ] = []


def read_policy(file: Path, model_thresholds: Mapping[str, Thresholds]) -> Policy:
    """Parse and validate the policy in `file`. Raises `FigleafError`, which names the invalid key.

    `model_thresholds` has the default thresholds of every score that a policy may name.
    """
    try:
        if not (data := parsing.read_toml(file)):
            raise ValueError("the file has no keys; `figleaf policies show default` prints some")
        if "version" in data:
            raise ValueError("version: leave it out; `apply` numbers the versions")
        name = data.get("name", file.stem.lower())
        # A new version of the policy "strict" stays strict by default.
        fields = _PolicySchema.model_validate({"name": name, "strict": name == "strict"} | data)
        scores = fields.model_dump(exclude_none=True)["scores"]
        for score_name, levels in scores.items():
            _validate_levels(score_name, levels, model_thresholds)
    except ValidationError as error:
        message = parsing.format_validation_errors(list(map(_add_hint, error.errors())))
        raise FigleafError(f"{file}: {message}") from None
    except ValueError as error:
        raise FigleafError(f"{file}: {error}") from None
    scores = {score_name: levels for score_name, levels in scores.items() if levels}
    parsed: dict[str, Any] = {
        "scores": scores,
        "text_rules": tuple(x.to_rule() for x in fields.text_rules),
    }
    return Policy(**fields.model_dump(exclude=set(parsed)) | parsed)


def to_toml(policy: Policy, model_thresholds: Mapping[str, Thresholds]) -> str:
    """Return TOML that `read_policy` parses as `policy`.

    Thresholds that `policy` inherits from `model_thresholds` appear as comments.
    """
    lines = [f"# {policy.id}", f'name = "{policy.name}"', f"strict = {json.dumps(policy.strict)}"]
    if policy.skip_network_below is not None:
        lines.append(f"skip_network_below = {policy.skip_network_below}")
    if policy.review_after_blocks:
        lines.append(f"review_after_blocks = {policy.review_after_blocks}")
    if policy.review_after_blocks or policy.recent_days != RECENT_DAYS:
        lines.append(f"recent_days = {policy.recent_days}")
    for score_name, rule in policy.resolve_rules(model_thresholds).items():
        levels = policy.scores.get(score_name, {})
        lines += ["", f"[scores.{score_name}]"]
        lines += [f"{key} = {json.dumps(level)}" for key, level in levels.items()]
        for key, default in vars(rule).items():
            if key not in levels and score_name in model_thresholds:
                level = "never" if default is None else round(default, 3)
                lines.append(f"# {key} = {json.dumps(level)}")
    for content_rule in policy.rules:
        lines += ["", "[[rules]]"]
        lines += [f"{key} = {json.dumps(x, ensure_ascii=False)}" for key, x in content_rule.items()]
    for text_rule in policy.text_rules:
        lines += ["", *format_text_rule(text_rule)]
    return "\n".join(lines)


def get_active_thresholds(connection: Connection) -> dict[str, Thresholds]:
    """Return the default thresholds of every score that the active detectors offer."""
    active_models = catalog.select_active(models.list_models(connection))
    return catalog.merge_thresholds(active_models) | get_built_in_thresholds()


def apply_policy(database: Database, policy: Policy) -> tuple[Policy, bool]:
    """Activate `policy`, and return its stored version and whether that version is new.

    Raises `FigleafError` if no active model computes a score that `policy` requires.
    """
    with models.lock_models(database) as connection:  # so that `models use` cannot interleave
        if missing := policy.get_required_scores() - get_active_thresholds(connection).keys():
            raise FigleafError(
                f"no active model computes {', '.join(sorted(missing))}, so no upload could be "
                'allowed. Activate such a model first, or set the thresholds to "never". '
                "`figleaf models pull` adds sexual and gore, and `figleaf models pull siglip2` "
                "the built-in categories"
            )
        return policies.store_policy(connection, policy)


def _validate_levels(
    score_name: str, levels: dict[str, Level], model_thresholds: Mapping[str, Thresholds]
) -> None:
    """Raise `ValueError` if `score_name` is unknown, or if its `levels` are inconsistent."""
    key = f"scores.{score_name}"
    if score_name not in model_thresholds:
        raise ValueError(f"{key}: unknown score; {_suggest_key(score_name, model_thresholds)}")
    if score_name == BARE_SKIN and levels.get("block", "never") != "never":
        raise ValueError(f"{key}.block: bare skin is no evidence of a violation and never blocks")
    review = levels.get("review", "never")
    block = levels.get("block", model_thresholds[score_name].block or math.inf)
    if review != "never" and block != "never" and review > block:
        hint = "" if "block" in levels else ", the model's; set that too"
        raise ValueError(f"{key}.review: {review} is above the block threshold of {block}{hint}")


def _add_hint(error: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return pydantic's `error` with a hint, if it is about an unknown key or a missing table."""
    tables: dict[str, type[BaseModel]] = {
        "scores": _ScoreSchema,
        "rules": _RuleSchema,
        "text_rules": TextRuleSchema,
    }
    keys = (_PolicySchema if len(error["loc"]) == 1 else tables[error["loc"][0]]).model_fields
    messages = {
        "extra_forbidden": f"unknown key; {_suggest_key(str(error['loc'][-1]), keys)}",
        "dict_type": "must be a table, with a key for each score",
        "model_type": f"must be a table, with keys among {', '.join(keys)}",
    }
    if len(error["loc"]) == 1:
        messages["list_type"] = f"must be tables, each headed [[{error['loc'][0]}]]"
    return {**error, "type": "value_error", "msg": messages.get(error["type"], error["msg"])}


def _suggest_key(key: str, valid_keys: Collection[str]) -> str:
    matches = difflib.get_close_matches(key.lower(), valid_keys, 1)
    return f"did you mean {matches[0]}?" if matches else f"there are {', '.join(valid_keys)}"
