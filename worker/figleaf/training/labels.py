"""Reads an operator's labels: one directory for each category, or a CSV of paths and labels."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from stat import S_ISDIR

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.media import files
from figleaf.runtime import parsing
from figleaf.runtime.paths import get_file_mode, read_regular_file

NEGATIVE_LABEL = "harmless"  # shown to users for images of no category
MAX_CSV_BYTES = 256 * 2**20
HEADER_SEARCH_ROWS = 50  # a title may precede the header
LAYOUT_HINT = "harmless images and at least one category are needed, as in harmless/ and nudity/"

NEGATIVE_SYNONYMS = re.compile(
    r"(harmless|safe|safe_for_work|sfw|clean|benign|normal|neutral|innocent|ordinary|ok|okay|good"
    r"|allow|allowed|approved|accepted|acceptable|negative|negatives|neg|none)"
    r"(_(pictures|photos|images|pics))?"
)
NEGATION = re.compile(r"(?:not|non|no)_?(.+)")
PATH_HEADER = re.compile(r"(relative_|full_)?((file|image|img|picture|photo)s?_?(name|path)?|path)")
LABEL_HEADER = re.compile(r"labels?|category|class|class_name|tag|target")
YES = re.compile(r"true|yes|y|1([.,]0+)?(e\+0+)?", re.IGNORECASE)
NO = re.compile(r"false|no|n|0([.,]0+)?(e\+0+)?", re.IGNORECASE)
UNLABELLED = re.compile(r"\W*|#?n/?a|nan|null|#.+[!?]", re.IGNORECASE)  # or a formula error

type _Entry = tuple[Path, str, str]  # the file, its label as written, and its `name`


@dataclass(frozen=True)
class LabelledImage:
    path: Path
    category: str | None  # as a score name, such as "bare_skin"; None for a negative
    name: str  # the path relative to the source directory, or as written in the CSV

    @property
    def directory(self) -> str:
        """The subdirectory under which this image's results are reported."""
        return self.name.rpartition("/")[0] or "."


@dataclass(frozen=True)
class _CsvLayout:
    separator: str
    first_line: int
    path_column: int
    label_column: int
    header: list[str]  # empty if the file has none


def read_labels(source: Path, negative_labels: Collection[str] = ()) -> list[LabelledImage]:
    """Return the images that the directory or CSV `source` labels, sorted by name.

    No image is opened. An image in two categories is listed twice. `negative_labels` extends the
    built-in synonyms of "harmless". Raises `FigleafError` if the labels are ambiguous, or if there
    is no negative or no positive image.
    """
    try:
        entries = set(_iter_directories(source) if source.is_dir() else _read_csv(source))
    except OSError as error:
        raise _build_error(source, f"it cannot be read: {error.strerror}") from None
    labels = {_normalize_label(label) for _, label, _ in entries}
    if not labels:
        raise _build_error(source, "it contains no labelled images")
    listing = ", ".join(sorted(labels)[:20])
    negatives = {_normalize_label(label) for label in negative_labels}
    if unknown := negatives - labels:
        raise _build_error(source, f"--harmless names {min(unknown)}, but the labels are {listing}")
    if len(labels) == 1:
        raise _build_error(source, f"all images have one label, {listing}; {LAYOUT_HINT}")
    negatives |= _find_negative_labels(labels)
    if not negatives:
        raise _build_error(source, f"it is unclear which of {listing} is harmless; use --harmless")
    if negatives == labels:
        raise _build_error(source, f"all its labels ({listing}) mean harmless; {LAYOUT_HINT}")

    images = {}
    for path, label, name in sorted(entries):
        category = None if _normalize_label(label) in negatives else _normalize_label(label)
        images[path, category] = LabelledImage(path, category, name)
    for (path, category), image in images.items():
        if category and (path, None) in images:
            raise _build_error(source, f"{image.name} is labelled both harmless and {category}")
    return sorted(images.values(), key=lambda image: (image.name, image.category or ""))


def list_categories(images: Collection[LabelledImage]) -> list[str]:
    return sorted({image.category for image in images if image.category})


def _normalize_label(label: str) -> str:
    """Return `label` in snake case: "Bare skin" and "bare-skin" both become "bare_skin"."""
    words = re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", label).casefold())
    return "_".join(words) or label


def _find_negative_labels(labels: set[str]) -> set[str]:
    """Return the synonyms of "harmless" in `labels`, or else "not_x" if the only other is "x"."""
    synonyms = set(filter(NEGATIVE_SYNONYMS.fullmatch, labels))
    negations = filter(None, map(NEGATION.fullmatch, labels))
    return synonyms or {match[0] for match in negations if labels == {match[0], match[1]}}


def _iter_directories(root: Path) -> Iterator[_Entry]:
    """Yield each image below `root`, labelled with the name of its top-level directory."""
    for child in sorted(root.iterdir()):
        if child.name.startswith(".") or child.name == "__MACOSX":
            continue
        if S_ISDIR(get_file_mode(child)):
            if not (paths := files.list_images(child)):
                raise _build_error(root, f"the directory {child.name} contains no images")
            yield from ((path, child.name, path.relative_to(root).as_posix()) for path in paths)
        elif files.SUFFIXES.search(child.name) and child.suffix.lower() not in (".zip", ".pdf"):
            cause = f"{child.name} is in no subdirectory, so it has no label"
            raise _build_error(root, f"{cause}; {LAYOUT_HINT}")


def _build_error(source: Path, cause: str) -> FigleafError:
    """Return an error about `source`, with a hint if it is a directory that contains a CSV."""
    if csv_path := min(source.glob("*.csv"), default=None):
        cause += f". If the labels are in a CSV, name the file {csv_path.name}, not its directory"
    return FigleafError(f"{source}: {cause}")


def _read_csv(source: Path) -> list[_Entry]:
    """Return the entries of the CSV `source`, resolving relative paths against its directory."""
    try:
        text = parsing.decode_text(read_regular_file(source, MAX_CSV_BYTES))
        layout = _detect_layout(text)
        rows = list(_iter_labelled_rows(text, layout))
    except (ModerationError, ValueError, csv.Error) as error:
        raise FigleafError(f"{source}: {error}") from None
    aliases = _map_boolean_labels({label for _, label in rows}, layout)
    entries = [(source.parent / name, aliases.get(label, label), name) for name, label in rows]
    if entries and not any(get_file_mode(path) for path, _, _ in entries):
        cause = f"none of its files exists, such as {entries[0][0]}"
        raise FigleafError(f"{source}: {cause}; paths are relative to the CSV's directory")
    return entries


def _iter_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each non-empty row of `text`."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _detect_layout(text: str) -> _CsvLayout:
    """Detect the separator, the header and the two columns of `text`, or raise `ValueError`."""
    samples = {sep: list(islice(_iter_rows(text, sep), HEADER_SEARCH_ROWS)) for sep in ",;\t|"}
    for separator, rows in samples.items():
        for line, cells in rows:
            paths, labels = _find_columns(PATH_HEADER, cells), _find_columns(LABEL_HEADER, cells)
            if paths and labels:
                if len(paths) > 1 or len(labels) > 1:
                    names = " and ".join(cells[i] for i in max(paths, labels, key=len))
                    raise ValueError(f"line {line}: the columns {names} are ambiguous; keep one")
                return _CsvLayout(separator, line + 1, paths[0], labels[0], cells)
    # Without a known header, two columns are still unambiguous if one contains file names.
    for separator, rows in samples.items():
        for index, (line, cells) in enumerate(rows):
            filled = [i for i, cell in enumerate(cells) if cell]
            paths = [i for i in filled if files.SUFFIXES.search(cells[i])]
            if len(filled) == 2 and len(paths) == 1:
                (label_column,) = set(filled) - set(paths)
                previous = rows[index - 1][1] if index else []
                if any(files.SUFFIXES.search(cell) for cell in previous):
                    raise ValueError(f"line {rows[index - 1][0]} is not one path and one label")
                # A row of units may lie between the header and the data.
                named = [row for _, row in rows[:index] if _find_columns(PATH_HEADER, row) == paths]
                header = named[-1] if named else previous
                if len(header) <= max(filled) or not header[label_column]:
                    header = []
                return _CsvLayout(separator, line, paths[0], label_column, header)
    raise ValueError("no columns of paths and labels were found; name them “path” and “label”")


def _find_columns(pattern: re.Pattern[str], cells: list[str]) -> list[int]:
    return [i for i, cell in enumerate(cells) if pattern.fullmatch(_normalize_label(cell))]


def _iter_labelled_rows(text: str, layout: _CsvLayout) -> Iterator[tuple[str, str]]:
    """Yield the POSIX path and the label of each data row. Raises `ValueError` for a bad row."""
    for line, cells in _iter_rows(text, layout.separator):
        if line < layout.first_line or cells == layout.header:
            continue
        if layout.header and any(cells[len(layout.header) :]):
            raise ValueError(f"line {line} has more cells than the header; quote its path")
        name, label = ("".join(cells[i : i + 1]) for i in (layout.path_column, layout.label_column))
        if not name:
            raise ValueError(f"line {line} has no path")
        if UNLABELLED.fullmatch(label):
            raise ValueError(f"line {line}: {name} has no label")
        yield Path(name.replace("\\", "/")).as_posix(), label


def _map_boolean_labels(labels: set[str], layout: _CsvLayout) -> dict[str, str]:
    """Map yes and no to the labels that the header implies, such as "nudity" or "is_safe".

    The result is empty unless all of `labels` are booleans.
    """
    if not all(YES.fullmatch(label) or NO.fullmatch(label) for label in labels):
        return {}
    title = _normalize_label(layout.header[layout.label_column]) if layout.header else "label"
    title = title.removeprefix("is_").removeprefix("has_")
    yes, no = "flagged" if LABEL_HEADER.fullmatch(title) else title, NEGATIVE_LABEL
    negation = re.fullmatch(r"(?:not|non|no)_(.+)", title)
    if NEGATIVE_SYNONYMS.fullmatch(title):
        yes, no = NEGATIVE_LABEL, "flagged"
    elif negation and not NEGATIVE_SYNONYMS.fullmatch(negation[1]):  # "no_nudity", not "not_safe"
        yes, no = NEGATIVE_LABEL, negation[1]
    return {label: yes if YES.fullmatch(label) else no for label in labels}
