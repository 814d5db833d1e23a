"""Normalizes text, so that spellings which a reader takes for the same word compare equal.

`clean_text` keeps what a reader sees. A skeleton also merges letter case, look-alike characters and
digits that stand for letters, and has no spaces or punctuation.
"""

import unicodedata
from collections.abc import Callable
from functools import cached_property, partial
from itertools import compress, count

import regex
from disarm import normalize_confusables

MAX_TABLE_SIZE = 50_000  # characters, so that hostile text cannot fill the memory

# Invisible characters and accents. Other marks, such as Indic vowel signs, are parts of letters.
_IGNORED = regex.compile(
    r"[\p{Default_Ignorable_Code_Point}\p{Cf}\p{Cs}\p{Me}\N{ARABIC TATWEEL}"
    r"[\p{Mn}&&[\p{Inherited}\p{Cyrillic}\p{Hebrew}\p{Arabic}]--[\u3099\u309a]]]",
    regex.V1,
)
_SYMBOL = regex.compile(r"[\p{S}#%@&!]")
_WORD_CHARACTER = regex.compile(r"[\p{L}\p{N}\p{M}]")
_SUBSTITUTES = str.maketrans("0123456789l@$!|€£¢₿", "oizeasbtbgiasiieicb")
_FIRST_REGIONAL_LETTER = ord("\N{REGIONAL INDICATOR SYMBOL LETTER A}")


class CharacterTable(dict[int, str]):
    """A table for `str.translate` that calls `convert` once for each character."""

    def __init__(self, convert: Callable[[str], str]) -> None:
        self._convert = convert

    def __missing__(self, code_point: int) -> str:
        if len(self) >= MAX_TABLE_SIZE:
            self.clear()
        converted = self[code_point] = self._convert(chr(code_point))
        return converted


def is_word_character(character: str) -> bool:
    return character.isalnum() or bool(_WORD_CHARACTER.match(character))


def _clean_character(character: str) -> str:
    if character.isdecimal():
        return str(int(character))
    decomposed = unicodedata.normalize("NFKD", character)
    if not character.isalpha() and len(decomposed) > 1 and decomposed.isalnum():
        return character  # "™" must not lengthen the word before it
    return str(_IGNORED.sub("", decomposed))


def _fold_character(character: str, *, by_shape: bool, with_symbols: bool) -> str:
    """Return the skeleton of `character`.

    `by_shape` replaces a look-alike before its case is folded: Greek "Ν" is then "n", and not "v".
    """  # noqa: RUF002
    if not (is_word_character(character) or (with_symbols and _SYMBOL.match(character))):
        return ""
    if 0 <= (offset := ord(character) - _FIRST_REGIONAL_LETTER) < 26:
        character = chr(ord("a") + offset)
    folded = _replace_look_alikes(character) if by_shape else character
    return _replace_look_alikes(folded.casefold()).casefold().translate(_SUBSTITUTES)


def _replace_look_alikes(text: str) -> str:
    replaced = text if text in "€£¢" else normalize_confusables(text)
    return replaced if replaced.isalnum() else text


_CLEANING_TABLE = CharacterTable(_clean_character)
# A symbol may be a letter ("ca$h") or a separator ("free ★ bitcoin"), so text is searched with
# each table. The first one folds keywords.
_FOLDING_TABLES = [
    CharacterTable(partial(_fold_character, by_shape=by_shape, with_symbols=with_symbols))
    for by_shape in (False, True)
    for with_symbols in (True, False)
]


def clean_text(text: str) -> str:
    """Return `text` without accents and invisible characters, in plain letters and ASCII digits."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.translate(_CLEANING_TABLE))


class Skeleton:
    """The skeleton of the clean `text`, with the origin of each of its characters."""

    def __init__(self, text: str, table: CharacterTable = _FOLDING_TABLES[0]) -> None:
        self.text, self._table = text, table
        self.folded = text.translate(table)

    @cached_property
    def offsets(self) -> list[int]:
        """The index in `text` of each character of `folded`."""
        parts = list(map(self._table.__getitem__, map(ord, self.text)))
        if len(kept := list(compress(count(), parts))) == len(self.folded):
            return kept  # no character became several, and this is faster
        return [index for index in kept for _ in parts[index]]


def build_skeletons(text: str) -> list[Skeleton]:
    """Return each distinct skeleton of the clean `text`."""
    tables = _FOLDING_TABLES[:2] if text.isascii() else _FOLDING_TABLES
    return list({each.folded: each for each in map(partial(Skeleton, text), tables)}.values())
