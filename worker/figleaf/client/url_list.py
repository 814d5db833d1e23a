"""Reads a list of URLs: one per line, or a table exported from a spreadsheet."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from figleaf.core.upload_options import OPTION_NAMES
from figleaf.media.files import SUFFIXES
from figleaf.runtime import parsing
from figleaf.runtime.parsing import SEPARATORS

URL_PREFIX = re.compile(r"(?:(?:https?|s3)://|data:)", re.IGNORECASE)
MAX_BYTES = 256 * 2**20  # about two million URLs

_DATA_URL = re.compile(
    rf"""(?<![^\s"'<{SEPARATORS}])data:[^\s",]{{0,255}},[^\s"'>{SEPARATORS}]*""", re.I
)
_COMMENT = re.compile(f"{parsing.COMMENT_SIGN}|```")
_PLACEHOLDER = re.compile(r"data://\0(\d+)\0")  # a list cannot contain NUL
_URL_HEADER = re.compile(r"((image|img|picture|photo|file|media)[ _-]?)?(url|uri|link)s?")
_FIELD_HEADERS = {
    name: re.compile(name.replace("_", "[ _-]?")) for name in ("external_id", *OPTION_NAMES)
}


@dataclass(frozen=True)
class Line:
    """An entry of the list: a `url`, or an `error`."""

    number: int | None  # None for the list as a whole
    url: str = ""
    external_id: str | None = None
    error: str | None = None
    options: dict[str, str] = field(default_factory=dict)  # the cells of `UploadOptions`


@dataclass(frozen=True)
class _Columns:
    """The layout that a header row defines."""

    separator: str
    names: list[str]
    url_index: int
    field_indexes: dict[str, int]  # of those of `_FIELD_HEADERS` that the table has


def read_url_list(path: Path) -> Iterator[Line]:
    """Yield the entries of the list at `path`. An invalid line or file yields an `error`."""
    try:
        with path.open("rb") as file:  # it may be a pipe
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"a list may have {MAX_BYTES:,} bytes; submit it in parts")
        yield from _parse_text(parsing.decode_text(data))
    except OSError as error:
        yield Line(None, error=f"the list cannot be read: {error.strerror}")
    except ValueError as error:
        yield Line(None, error=str(error))


def _parse_text(text: str) -> Iterator[Line]:
    """Parse `text` with a placeholder for each data: URL, which has a comma and may be long."""
    data_urls: list[str] = []

    def create_placeholder(match: re.Match[str]) -> str:
        data_urls.append(match[0])
        return f"data://\0{len(data_urls) - 1}\0"

    def restore_cell(cell: str) -> str:
        return _PLACEHOLDER.sub(lambda match: data_urls[int(match[1])], cell)

    for line in _parse_lines(parsing.iter_rows(_DATA_URL.sub(create_placeholder, text))):
        options = {name: restore_cell(cell) for name, cell in line.options.items()}
        yield replace(line, url=restore_cell(line.url), options=options)


def _parse_lines(rows: Iterable[tuple[int, str]]) -> Iterator[Line]:
    columns, has_data = None, False
    for number, text in rows:
        stripped = text.strip().strip(f'{SEPARATORS}" ')
        # A caption or an uploader's id may start with "#" too.
        is_row = columns and "://" in text and _has_leading_option(columns)
        if not stripped or (_COMMENT.match(stripped) and not is_row):
            continue
        if "://" not in text and not SUFFIXES.search(stripped):
            header = _parse_header(text, number)
            if header or not has_data:  # a header, or a title above the first URL
                columns = header or columns
                continue
        has_data = True
        yield (
            _parse_table_row(text, number, columns) if columns else _parse_single_url(text, number)
        )
    if not has_data:
        raise ValueError("no line has a URL that starts with http://, https://, s3:// or data:")


def _has_leading_option(columns: _Columns) -> bool:
    """Return whether a column of `UploadOptions` precedes the column of URLs."""
    indexes = columns.field_indexes
    return any(indexes[name] < columns.url_index for name in OPTION_NAMES if name in indexes)


def _parse_header(text: str, number: int) -> _Columns | None:
    """Return the columns of `text`, or None unless it has several and one is for URLs."""
    for separator in SEPARATORS:
        names = [cell.lower() for cell in parsing.split_cells(text, separator)]
        url_indexes = [index for index, name in enumerate(names) if _URL_HEADER.fullmatch(name)]
        if len(url_indexes) > 1:
            raise ValueError(f"line {number} names more than one column of URLs; keep one")
        if url_indexes and len(names) > 1:
            field_indexes = {
                field_name: index
                for index, name in reversed(list(enumerate(names)))  # the first one applies
                for field_name, header in _FIELD_HEADERS.items()
                if header.fullmatch(name)
            }
            return _Columns(separator, names, url_indexes[0], field_indexes)
    return None


def _parse_table_row(text: str, number: int, columns: _Columns) -> Line:
    cells = parsing.split_cells(text, columns.separator)
    if any(cells[len(columns.names) :]):
        return Line(number, error="the line has more cells than the header; quote its URL")
    cells += [""] * len(columns.names)
    values = {name: cells[index] for name, index in columns.field_indexes.items() if cells[index]}
    external_id = values.pop("external_id", None)
    return _validate_line(Line(number, cells[columns.url_index], external_id, options=values))


def _parse_single_url(text: str, number: int) -> Line:
    """Parse `text` as one URL, without splitting: a URL may contain commas and semicolons."""
    url = text.strip().strip(f"{SEPARATORS} ")
    quoted = re.fullmatch(r'"([^"]*)"|\'([^\']*)\'|<([^>]*)>', url)
    url = quoted[quoted.lastindex or 0].strip() if quoted else url
    first_cell, *other_cells = re.split(f"[{SEPARATORS}]", url.partition("?")[0])
    has_several_cells = "\t" in url or re.search(rf"[\s{SEPARATORS}]\"?{URL_PREFIX.pattern}", url)
    if has_several_cells or (
        other_cells and not quoted and (SUFFIXES.search(first_cell) or '"' in url)
    ):
        return Line(number, error="the line has several cells; add a header with a “url” column")
    return _validate_line(Line(number, url))


def _validate_line(line: Line) -> Line:
    if URL_PREFIX.match(line.url):
        return line
    return Line(line.number, error="no URL that starts with http://, https://, s3:// or data:")
