"""Parses user-written text, CSV and TOML files, and formats their validation errors."""

import csv
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from figleaf.core.errors import ModerationError
from figleaf.runtime.paths import read_regular_file
from figleaf.runtime.terminal import escape_text

MAX_TOML_BYTES = 2**20
MAX_REPORTED_ERRORS = 10
MAX_ROW_LENGTH = 100_000  # characters
SEPARATORS = "\t,;|"
# A pattern for "#", except in a spreadsheet's formula error, which may be a row's first cell.
COMMENT_SIGN = r"#(?!N/A\b|NAME\?|(?:DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC|ERROR)!)"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what editors, PowerShell and Excel save
_QUOTED_CELL = rf'(?<![^\n{SEPARATORS}])"(?:[^"]++|"")*+"(?![^\n{SEPARATORS}])'
_ROW = re.compile(rf'^(?:[^\n"]++|{_QUOTED_CELL}|")*+', re.MULTILINE)


def decode_text(data: bytes) -> str:
    """Decode `data`, and normalize its newlines to "\\n". Raises `ValueError` if it is not text."""
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best()
    if match is None or "\0" in str(match):
        raise ValueError("this is not text; save it as plain text or as “CSV UTF-8”")
    # Concatenated files have a byte order mark in the middle.
    return str(match).replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def iter_rows(data: bytes | str) -> Iterator[tuple[int, str]]:
    """Yield `(line_number, row)` for each row of `data`. A quoted cell may span several lines.

    Raises `ValueError` if `data` is not text, or a row is longer than `MAX_ROW_LENGTH`.
    """
    line_number = 1
    for match in _ROW.finditer(data if isinstance(data, str) else decode_text(data)):
        if len(row := match[0]) > MAX_ROW_LENGTH:
            raise ValueError(f"line {line_number} has more than {MAX_ROW_LENGTH:,} characters")
        yield line_number, row
        line_number += 1 + row.count("\n")


def split_cells(row: str, separator: str) -> list[str]:
    """Return the cells of the CSV `row`, without surrounding whitespace."""
    reader = csv.reader([row.replace("\n", " ")], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader)]


def read_toml(file: Path) -> dict[str, Any]:
    """Parse `file`. Raises `ValueError` if it is unreadable, too large or not TOML."""
    try:
        return tomllib.loads(decode_text(read_regular_file(file, MAX_TOML_BYTES)))
    except ModerationError as error:
        raise ValueError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"this is not TOML: {error}{_describe_character(error)}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not TOML: {error}") from None


def _describe_character(error: tomllib.TOMLDecodeError) -> str:
    """Return a clause that names the character at the position of `error`, unless it is ASCII.

    Text from a web page or a word processor has quotes and spaces that only look like TOML's.
    """
    character = error.doc[error.pos : error.pos + 1]
    if character.isascii():
        return ""
    name = unicodedata.name(character, f"U+{ord(character):04X}")
    return f"; the character there is {name}, but TOML's quotes, spaces and keys are ASCII"


def format_validation_errors(errors: Sequence[Mapping[str, Any]]) -> str:
    """Format pydantic's `errors` as "key: message" pairs on one line.

    pydantic's own text includes the input values, which may be secrets.
    """
    return escape_text("; ".join(map(_format_validation_error, errors[:MAX_REPORTED_ERRORS])))


def _format_validation_error(error: Mapping[str, Any]) -> str:
    key = ".".join(str(part)[:40] for part in error["loc"])
    message = "unknown key" if error["type"] == "extra_forbidden" else error["msg"]
    return ": ".join(filter(None, (key, message.removeprefix("Value error, "))))
