"""Parsing and formatting of hash list files, as written by Figleaf, other tools or spreadsheets.

Both kinds have 64 hexadecimal digits. A hash's kind comes from a label on its line, from the
header of its column, or from the caller, and is never inferred from its value.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import Hash, HashKind, merge_hashes
from figleaf.runtime import parsing

MAX_BYTES = 128 * 2**20  # about 1.8 million hashes
MAX_LABEL_LENGTH = 300  # characters before a hash; `SHA256 (FILE) = ` contains a file name

_KIND = r"(?<![a-z0-9])(pdq|sha[-_ ]?256)(?:[-_ ]?(?:hash(?:es)?|hex|sum))?"
_KIND_CELL = re.compile(rf"\W*(?:\w+_)?{_KIND}\W*", re.I)  # a whole cell
_LABEL = re.compile(rf"{_KIND}(?: \(.*\))?[\s:=\"']*$", re.I)  # directly before a hash
# Does not match a hash that is part of a file name or path.
_HASH = re.compile(r"(?<![\w/\\.-])(?:0x)?([0-9a-f]{64})(?![\w/\\]|\.\w)", re.I)
_CORRUPT_HASH = re.compile(r"[0-9a-f]{16}|\de\+\d", re.I)  # truncated, or converted to a float
_COMMENT = re.compile(rf"^[\s\"']*({parsing.COMMENT_SIGN}|//).*|(?<=[0-9a-f]{{64}})\s+#.*", re.I)
_PLAIN_LINE = re.compile(r"(?:(sha256|pdq):)?([0-9a-f]{64})")
_POLICIES = re.compile(r"#\s*policies:(.*)", re.I)  # a comment, which other tools ignore


def format_hashes(hashes: Iterable[Hash], kind: HashKind | None = None) -> Iterator[str]:
    """Yield a labelled line for each of `hashes`.

    With `kind`, yield only the hashes of that kind, without labels or policies, for other tools.
    """
    for entry in hashes:
        if kind == entry.kind:
            yield f"{entry.value.hex()}\n"
        elif kind is None:
            comment = f" # policies: {' '.join(entry.policies)}" if entry.policies else ""
            yield f"{entry}{comment}\n"


def parse_hashes(data: bytes, kind: HashKind | None = None) -> list[Hash]:
    """Return the distinct hashes in `data`. `kind` applies to those without a label.

    Raises `FigleafError` if any line is invalid.
    """
    if len(data) > MAX_BYTES:
        raise FigleafError(f"a list may have {MAX_BYTES:,} bytes; import it in parts")
    parser = _HashParser(kind)
    try:
        for line_number, row in parsing.iter_rows(data):
            parser.parse_line(row, f"line {line_number}")
    except ValueError as error:
        raise FigleafError(str(error)) from None
    if not parser.hashes:
        raise FigleafError("no line has a hash of 64 hexadecimal digits")
    return merge_hashes(parser.hashes)


def parse_hash(text: str, kind: HashKind | None = None) -> Hash | None:
    """Parse the command-line argument `text` as one hash, or return None if it is not a hash."""
    if not re.fullmatch(rf"\s*(?:{_KIND}[ :=]+)?(?:0x)?[0-9a-f]{{64}}\s*", text, re.I):
        return None
    parser = _HashParser(kind)
    parser.parse_line(text.strip(), text.strip())
    return parser.hashes[0]


def detect_wrong_kind(hashes: Sequence[Hash]) -> str | None:
    """Return a warning if `hashes` seem to be of the other kind, and so would match nothing."""
    for kind, other_kind in (("pdq", "SHA-256"), ("sha256", "PDQ")):
        values = [entry.value for entry in hashes if entry.kind == kind][:1000]
        # Nearly every PDQ hash has exactly half of its bits set, but only one SHA-256 hash in 20.
        balanced_count = sum(int.from_bytes(value).bit_count() == 128 for value in values)
        if len(values) >= 5 and (balanced_count > 0.8 * len(values)) != (kind == "pdq"):
            return f"the {kind} hashes look like {other_kind} hashes; if so, they match nothing."
    return None


@dataclass
class _HashParser:
    """Collects hashes line by line, and tracks the header that applies to later lines."""

    default_kind: HashKind | None
    hashes: list[Hash] = field(default_factory=list)
    column_kinds: dict[int, HashKind] = field(default_factory=dict)  # by index, from the header
    header: list[str] | None = None
    separator: str | None = None  # the header's, so that another in a note shifts no columns
    location: str = ""  # of the current line, for error messages

    def parse_line(self, line: str, location: str) -> None:
        self.location = location
        if match := _PLAIN_LINE.fullmatch(line):  # the fast path, for nearly every line
            kind = _parse_kind(match[1]) if match[1] else self.column_kinds.get(0)
            self._add_hash(kind or self.default_kind, match[2])
            return
        comment = _POLICIES.search(line)
        policies = tuple(sorted({*re.findall(r'[^\s,;"]+', comment[1])})) if comment else ()
        line = _COMMENT.sub("", line)
        separator = self.separator or max(parsing.SEPARATORS, key=line.count)
        cells = parsing.split_cells(line, separator)
        kind_cells = enumerate(map(_KIND_CELL.fullmatch, cells))
        kinds = {index: _parse_kind(match[1]) for index, match in kind_cells if match}
        matches = [(i, match) for i, cell in enumerate(cells) for match in _HASH.finditer(cell)]
        if not matches:
            self._parse_header(cells, kinds, separator)
        else:
            self._check_columns(cells)
        for index, match in matches:
            start = match.start()
            label = _LABEL.search(match.string, max(0, start - MAX_LABEL_LENGTH), start)
            kind = _parse_kind(label[1]) if label else self.column_kinds.get(index)
            # A kind from another cell or from the caller is unambiguous only for a single hash.
            if kind is None and len(matches) == 1 and len(kinds) <= 1:
                kind = next(iter(kinds.values()), self.default_kind)
            self._add_hash(kind, match[1], policies)

    def _check_columns(self, cells: list[str]) -> None:
        """Raise `FigleafError` if a column of hashes has a damaged one in the row `cells`."""
        for index, kind in self.column_kinds.items():
            cell = "".join(cells[index : index + 1])
            if self.header and _CORRUPT_HASH.search(cell) and not _HASH.search(cell):
                raise FigleafError(
                    f"{self.location} has a {kind} hash without 64 hexadecimal digits; "
                    "fix it, or empty its cell"
                )

    def _add_hash(self, kind: HashKind | None, digits: str, policies: tuple[str, ...] = ()) -> None:
        if kind is None:
            raise FigleafError(
                f"{self.location} could be SHA-256 or PDQ; "
                "give the kind, or write sha256: or pdq: before each hash"
            )
        self.hashes.append(Hash(kind, bytes.fromhex(digits), policies=policies))

    def _parse_header(self, cells: list[str], kinds: dict[int, HashKind], separator: str) -> None:
        """Parse a line without a hash, and raise `FigleafError` if it should have one.

        A title is valid above the header, and a heading such as "PDQ" is valid anywhere.
        """
        texts = [cell for cell in cells if re.search(r"\w", cell)]
        is_data_row = bool(self.hashes or self.header) and cells != self.header
        if any(map(_CORRUPT_HASH.search, texts)) or (is_data_row and len(kinds) < len(texts)):
            raise FigleafError(
                f"{self.location} has no hash of 64 hexadecimal digits; fix it, or start it with #"
            )
        self.column_kinds = kinds or self.column_kinds
        if len(texts) > 1 and (kinds or "hash" in map(str.lower, texts)):
            self.header, self.separator = cells, separator


def _parse_kind(label: str) -> HashKind:
    return "pdq" if label.lower() == "pdq" else "sha256"
