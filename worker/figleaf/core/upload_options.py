"""What a platform may send with an upload: its caption, its uploader and its own metadata."""

import json
import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field, WithJsonSchema

from figleaf.core.errors import FigleafError

MAX_NAME_LENGTH = 512  # characters in an external id, an uploader id or an idempotency key
MAX_CAPTION_LENGTH = 4096  # characters
MAX_METADATA_BYTES = 4096  # as compact JSON in UTF-8
MAX_METADATA_DEPTH = 8

# PostgreSQL cannot store NUL, and a lone surrogate cannot be encoded.
_UNSTORABLE = re.compile(r"[\x00\ud800-\udfff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_TOO_DEEP = f"metadata may be nested {MAX_METADATA_DEPTH} levels deep"
_METADATA_SCHEMA = WithJsonSchema({"type": ["string", "object", "null"]})

# A platform's id for one of its users. In JSON it may be a number, which is stored as its text.
AccountId = Annotated[
    str | None,
    Field(coerce_numbers_to_str=True),
    WithJsonSchema({"type": ["string", "number", "null"]}),
]


class InvalidOptionError(FigleafError):
    """An option is malformed or past its limit. The message never quotes its value."""


class UploadOptions(BaseModel, extra="forbid", defer_build=True):
    """The options as they were received. `to_columns` validates them.

    The two steps are separate, so that an invalid value rejects only its own item of a batch.
    """

    caption: str | None = Field(
        None,
        description=f"The text posted with the image, of up to {MAX_CAPTION_LENGTH} characters.",
    )
    uploader_id: AccountId = Field(
        None,
        description=f"Your id for the uploader's account, of up to {MAX_NAME_LENGTH} characters.",
    )
    metadata: Annotated[Any, _METADATA_SCHEMA] = Field(
        None,
        description=f"A JSON object or its text, of up to {MAX_METADATA_BYTES} bytes.",
    )

    @staticmethod
    def merge(*sources: UploadOptions) -> UploadOptions:
        """Return each option from the last of `sources` that sets it."""
        values = {name: x for source in sources for name, x in source.get_values().items()}
        return UploadOptions.model_construct(**values)

    def get_values(self) -> dict[str, Any]:
        """Return the options that are set, by name."""
        return {name: value for name in OPTION_NAMES if (value := getattr(self, name)) is not None}

    def to_columns(self) -> dict[str, Any]:
        """Return every option by name, as it is stored. Raises `InvalidOptionError`."""
        check_name("uploader_id", self.uploader_id)
        check_caption(self.caption)
        return {
            "caption": self.caption or None,
            "uploader_id": self.uploader_id,
            "metadata": _parse_metadata(self.metadata),
        }


OPTION_NAMES = tuple(UploadOptions.model_fields)
NO_OPTIONS = UploadOptions.model_construct()


def check_name(field_name: str, name: str | None) -> None:
    """Raise `InvalidOptionError` unless `name` is None or a valid id."""
    if name is None:
        return
    if not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidOptionError(f"{field_name} must have 1 to {MAX_NAME_LENGTH} characters")
    if _CONTROL.search(name):
        raise InvalidOptionError(f"{field_name} must be text without control characters")


def check_caption(caption: str | None) -> None:
    """Raise `InvalidOptionError` unless `caption` is None or can be stored."""
    check_text("caption", caption, MAX_CAPTION_LENGTH)


def check_text(field_name: str, text: str | None, max_length: int) -> None:
    """Raise `InvalidOptionError` unless `text` is None, or is storable and within `max_length`."""
    if len(text or "") > max_length:
        raise InvalidOptionError(f"{field_name} may have {max_length} characters")
    _check_storable(field_name, text or "")


def format_json(value: object) -> str:
    """Return `value` as compact JSON, with sorted keys."""
    return json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def _parse_metadata(value: object) -> dict[str, Any] | None:
    """Return the object that `value` is, or whose JSON text it is."""
    if isinstance(value, str):
        try:
            value = json.loads(value) if value else None
        except RecursionError:
            raise InvalidOptionError(_TOO_DEEP) from None
        except ValueError:
            raise InvalidOptionError("metadata is not valid JSON") from None
    if value is None:
        return None
    if not isinstance(value, dict):
        raise InvalidOptionError("metadata must be a JSON object")
    _check_json_value(value, depth=1)
    if len(format_json(value).encode()) > MAX_METADATA_BYTES:
        raise InvalidOptionError(f"metadata may have {MAX_METADATA_BYTES} bytes as compact JSON")
    return value


def _check_json_value(value: object, depth: int) -> None:
    match value:
        case dict() | list():
            if depth > MAX_METADATA_DEPTH:
                raise InvalidOptionError(_TOO_DEEP)
            for child in (*value, *value.values()) if isinstance(value, dict) else value:
                _check_json_value(child, depth + 1)
        case str():
            _check_storable("metadata", value)
        case float() if not math.isfinite(value):
            raise InvalidOptionError("metadata must not contain NaN or Infinity")
        case int() | float() | None:
            pass
        case _:  # Celery's JSON also carries dates, UUIDs and bytes
            raise InvalidOptionError(f"metadata must be JSON, which has no {type(value).__name__}")


def _check_storable(field_name: str, text: str) -> None:
    if _UNSTORABLE.search(text):
        raise InvalidOptionError(f"{field_name} must not contain NUL or a lone surrogate")
