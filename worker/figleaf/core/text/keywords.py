"""Finds any number of keywords as whole words, in one pass over a text's skeletons."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import regex
from ahocorasick_rs import AhoCorasick

from figleaf.core.text.folding import Skeleton, clean_text, is_word_character

MIN_UNAMBIGUOUS_LENGTH = 7  # a shorter word may be another one with "l" for "i": mail, mall

# A space next to one of these separates two words: "pen is" is no spelling of one word.
FUNCTION_WORDS = frozenset(
    "a an and are as at be by for he her him his i in is it me my not now of on or our she that "  # noqa: SIM905
    "the them this to up us was we were with you your".split()
)
_CONTRACTIONS = frozenset(("d", "ll", "m", "re", "s", "t", "ve"))
_APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
# Scripts in which no space marks the end of a word.
_UNSPACED = regex.compile(
    r"[\p{Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
)


@dataclass(frozen=True)
class Occurrence:
    """A keyword in a text."""

    keyword: str  # as the policy spells it
    start: int
    end: int
    # What separates each two adjacent characters: in the keyword, and in the text.
    gaps: Sequence[tuple[str, str]]


class KeywordIndex:
    """An Aho-Corasick automaton over the skeletons of `keywords`."""

    def __init__(self, keywords: Iterable[str]) -> None:
        groups = defaultdict[str, list[str]](list)
        for keyword in keywords:
            groups[Skeleton(clean_text(keyword)).folded].append(keyword)
        groups.pop("", None)
        self._automaton, self._groups = AhoCorasick(list(groups)), list(groups.values())

    def find_occurrences(self, skeletons: Iterable[Skeleton]) -> Iterator[Occurrence]:
        """Yield each keyword that is a whole word or phrase in one of `skeletons`."""
        for skeleton in skeletons:
            text = skeleton.text
            hits = self._automaton.find_matches_as_indexes(skeleton.folded, overlapping=True)
            for group_index, first, last in hits:
                offsets = skeleton.offsets
                start, end = offsets[first], offsets[last - 1] + 1
                # A symbol at either end may stand for a letter, which only the keyword tells.
                if _is_inside_word(text, start) or _is_inside_word(text, end):
                    continue
                for keyword in self._groups[group_index]:
                    if occurrence := _verify_hit(keyword, text, offsets[first:last]):
                        yield occurrence


@lru_cache(maxsize=512)
def get_index(keywords: tuple[str, ...]) -> KeywordIndex:
    return KeywordIndex(keywords)


@lru_cache(maxsize=4096)
def _get_skeleton(keyword: str) -> Skeleton:
    return Skeleton(clean_text(keyword))


def _is_inside_word(text: str, index: int) -> bool:
    return 0 < index < len(text) and _is_joined(text[index - 1], text[index])


def _is_joined(before: str, after: str) -> bool:
    """Return whether the adjacent characters `before` and `after` belong to one word."""
    if (pair := before + after).isascii():
        return pair.isalnum()
    if unicodedata.category(after).startswith("M"):
        return is_word_character(before)
    return all(map(is_word_character, pair)) and not _UNSPACED.search(pair)


def _verify_hit(keyword: str, text: str, offsets: Sequence[int]) -> Occurrence | None:
    """Return the occurrence at `offsets` in `text`, unless the skeleton merged too much."""
    expected = _get_skeleton(keyword)
    start, end = offsets[0], offsets[-1] + 1
    found = text[start:end]
    letters = [expected.text[index] for index in expected.offsets]
    if start and _is_joined(text[start - 1], letters[0]):
        return None
    if end < len(text) and _is_joined(letters[-1], text[end]):
        return None
    is_number = found.isascii() and not any(map(str.isalpha, found))
    if is_number and any(map(str.isalpha, letters)):
        return None  # "455" is no spelling of a word
    # "BlTCOlN" and "Ioan" are disguises, where "MAIL" and "Mall" are words.
    is_plain = found.islower() or found.isupper() or (found.istitle() and found[0] != "I")
    merges_stems = len(letters) >= MIN_UNAMBIGUOUS_LENGTH or not is_plain
    pairs = zip((text[index] for index in offsets), letters, strict=True)
    if not all(_can_stand_for(*pair, merges_stems=merges_stems) for pair in pairs):
        return None
    gaps = zip(_list_gaps(expected.text, expected.offsets), _list_gaps(text, offsets), strict=True)
    occurrence = Occurrence(keyword, start, end, list(gaps))
    return None if _joins_two_words(occurrence, text) else occurrence


def _list_gaps(text: str, offsets: Sequence[int]) -> list[str]:
    return [text[before + 1 : after] for before, after in pairwise(offsets)]


def _can_stand_for(found: str, expected: str, *, merges_stems: bool) -> bool:
    """Return whether `found` is a spelling of `expected`, given that their skeletons are equal."""
    found, expected = found.casefold(), expected.casefold()
    if found == expected:
        return True
    if {found, expected} == {"i", "l"}:
        return merges_stems
    if not expected.isalpha():
        return False  # a keyword's digits and symbols are meant literally
    scripts = {unicodedata.name(each[0], "").partition(" ")[0] for each in (found, expected)}
    return len(scripts) > 1 or "LATIN" in scripts


def _joins_two_words(occurrence: Occurrence, text: str) -> bool:
    """Return whether `occurrence` is two ordinary words: "hero in", "he'll", "it's cam"."""
    start, end = occurrence.start, occurrence.end
    inserted = [found for expected, found in occurrence.gaps if found and not expected]
    words = regex.split(rf"[\s{_APOSTROPHES}]+", text[start:end].lower())
    if len(inserted) != 1 or len(words) != 2:
        return False
    if inserted[0] in _APOSTROPHES:
        return words[1] in _CONTRACTIONS
    is_contraction = start > 1 and text[start - 1] in _APOSTROPHES and words[0] in _CONTRACTIONS
    return is_contraction or not FUNCTION_WORDS.isdisjoint(words)
