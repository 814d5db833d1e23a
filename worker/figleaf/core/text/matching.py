"""Applies text rules to an upload's caption, its text and its QR codes."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, islice

from figleaf.core.findings import OCR, QR_CODE, Findings, TextLine
from figleaf.core.text import addresses, phones
from figleaf.core.text.folding import Skeleton, build_skeletons, clean_text
from figleaf.core.text.keywords import get_index
from figleaf.core.text.rules import TextRule
from figleaf.core.views import WHOLE, ViewLocation

CAPTION = "caption"
MAX_QUOTED_LENGTH = 80
MAX_DESCRIBED = 4  # matches of one rule in one source
MAX_MATCHES = 50  # of one rule in one passage

_SOURCE_NAMES = {CAPTION: "the caption", OCR: "the image's text", QR_CODE: "a QR code"}


@dataclass(frozen=True)
class TextMatch:
    """One match of a rule."""

    subject: str  # such as `the keyword "free bitcoin"`
    source: str  # CAPTION, OCR or QR_CODE
    view: ViewLocation
    lines: tuple[TextLine, ...]  # those that it covers


class _Spelling:
    """The text of `lines` after `reveal`, joined so that a phrase may continue on the next line."""

    def __init__(self, lines: Sequence[TextLine], reveal: Callable[[str], str]) -> None:
        texts = [reveal(clean_text(line.text)) for line in lines]
        self.text, self._lines = "\n".join(texts), tuple(lines)
        self._ends = list(accumulate(len(text) + 1 for text in texts))

    @cached_property
    def skeletons(self) -> list[Skeleton]:
        return build_skeletons(self.text)

    def get_lines(self, start: int, end: int) -> tuple[TextLine, ...]:
        return self._lines[bisect_right(self._ends, start) : bisect_right(self._ends, end - 1) + 1]


class Passage:
    """A caption, the lines of one view, or the content of one QR code."""

    def __init__(self, source: str, view: ViewLocation, lines: Sequence[TextLine]) -> None:
        self.source, self.view, self.lines = source, view, tuple(lines)
        self._spellings: dict[Callable[[str], str], _Spelling] = {}

    def find_matches(self, rule: TextRule) -> list[TextMatch]:
        """Return the distinct ones among the first `MAX_MATCHES` matches of `rule`."""
        found = dict.fromkeys(islice(self._search(rule), MAX_MATCHES))
        return [TextMatch(subject, self.source, self.view, lines) for subject, lines in found]

    def _search(self, rule: TextRule) -> Iterator[tuple[str, tuple[TextLine, ...]]]:
        if rule.keywords:
            # A QR code usually holds a URL, whose spaces are escaped.
            spelling = self._get_spelling(addresses.unescape_url if self.source == QR_CODE else str)
            for found in get_index(rule.keywords).find_occurrences(spelling.skeletons):
                subject = f"the keyword {_quote_text(found.keyword)}"
                yield subject, spelling.get_lines(found.start, found.end)
        if rule.domains:
            spelling = self._get_spelling(addresses.reveal_addresses)
            for found in get_index(rule.domains).find_occurrences(spelling.skeletons):
                if addresses.is_whole_domain(found, spelling.text):
                    subject = f"the domain {_quote_text(found.keyword)}"
                    yield subject, spelling.get_lines(found.start, found.end)
        for pattern, (noun, reveal, find_spans) in _PATTERNS.items():
            if pattern in rule.patterns:
                spelling = self._get_spelling(reveal)
                for start, end in find_spans(spelling.text):
                    subject = f"the {noun} {_quote_text(clean_text(spelling.text[start:end]))}"
                    yield subject, spelling.get_lines(start, end)
        if "qr_code" in rule.patterns and self.source == QR_CODE:
            content = self.lines[0].text
            yield f"the content {_quote_text(content.partition('://')[2] or content)}", self.lines

    def _get_spelling(self, reveal: Callable[[str], str]) -> _Spelling:
        if reveal not in self._spellings:
            self._spellings[reveal] = _Spelling(self.lines, reveal)
        return self._spellings[reveal]


_PATTERNS = {
    "phone": ("phone number", phones.reveal_digits, phones.find_phones),
    "email": ("email address", addresses.reveal_addresses, addresses.find_emails),
    "url": ("URL", addresses.reveal_addresses, addresses.find_urls),
}


def list_passages(findings: Findings | None, caption: str | None) -> list[Passage]:
    """Return the passage of `caption`, and then those that `findings` stored."""
    passages = [Passage(CAPTION, WHOLE, [TextLine(caption, ())])] if caption else []
    if findings and findings.has_text:
        for view, detection in findings.iter_detections(findings.results[OCR]):
            passages.append(Passage(OCR, view, detection.lines))
        for view, detection in findings.iter_detections(findings.results[QR_CODE]):
            passages += (Passage(QR_CODE, view, [line]) for line in detection.lines)
    return passages


def match_rules(
    rules: Sequence[TextRule], passages: Sequence[Passage]
) -> Iterator[tuple[TextRule, list[TextMatch]]]:
    """Yield each of `rules` that matches in `passages`, with its matches."""
    for rule in rules:
        if matches := [match for passage in passages for match in passage.find_matches(rule)]:
            yield rule, matches


def describe_matches(matches: Sequence[TextMatch]) -> str:
    """Return a phrase that names the first few of `matches` in each source."""
    phrases = []
    for source, name in _SOURCE_NAMES.items():
        subjects = list(dict.fromkeys(x.subject for x in matches if x.source == source))
        if omitted := subjects[MAX_DESCRIBED:]:
            subjects[MAX_DESCRIBED:] = [f"{len(omitted)} more"]
        phrases += [f"{' and '.join(subjects)} in {name}"] * bool(subjects)
    return ", and ".join(phrases)


def _quote_text(text: str) -> str:
    """Return `text` in quotation marks, shortened, on one line and without control characters."""
    shortened = text if len(text) <= MAX_QUOTED_LENGTH else f"{text[:MAX_QUOTED_LENGTH]}…"
    return '"' + "".join(x if x.isprintable() else " " for x in shortened) + '"'
