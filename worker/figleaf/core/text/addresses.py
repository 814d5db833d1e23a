"""Finds domains, URLs and email addresses, also where they are disguised. None is ever opened."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from urllib.parse import unquote, urlsplit

from publicsuffixlist import PublicSuffixList

from figleaf.core.text.folding import clean_text
from figleaf.core.text.keywords import FUNCTION_WORDS, Occurrence

type Span = tuple[int, int]

MAX_DOMAIN_LENGTH = 253

# Marks a dot that was written as a word or between spaces. No clean text contains it.
_LOOSE_DOT = "\N{ONE DOT LEADER}"
_RESERVED_SUFFIXES = frozenset(("example", "invalid", "onion", "test"))
# After a loose dot, any other suffix is more likely a word: "polka dot top".
_COMMON_SUFFIXES = frozenset(
    "biz br ca cc cn co com de edu eu example fr gg gov info io jp ly net nl org pl ru"  # noqa: SIM905
    " tv uk xyz".split()
)
_FILE_EXTENSIONS = frozenset(("java", "md", "mov", "ps", "py", "rs", "sh", "zip"))
_MAIL_PROVIDERS = re.compile(
    r"(?:aol|gmail|gmx|hotmail|icloud|live|mail|outlook|proton|protonmail|qq|yahoo|yandex)\b", re.I
)

_BRACKETED_DOT = re.compile(r" ?[\[({<] ?(?:\.|d[o0]t) ?[\])}>] ?|。(?=[a-z]{2})", re.I)
_BRACKETED_AT = re.compile(r" ?[\[({<] ?(?:@|at) ?[\])}>] ?", re.I)
_SPELLED_DOT = re.compile(r"(?<=\w) (?:d[o0]t |\. ?)(?=\w)", re.I)
_SPACE_BEFORE_SUFFIX = re.compile(r"(?<=\w)\. (?=(?:com|net|org|COM|NET|ORG)\b)")  # OCR adds it
_COMMA_IN_EMAIL = re.compile(r"(?<=\w)(@[\w-]++) ?, ?(?=(?:com|net|org)\b)", re.I)  # OCR again
_SPACED_CHARACTERS = re.compile(r"(?<!\S)(?:\S ){5,}\S(?!\S)")
_PUNYCODE = re.compile(r"\bxn--([a-z0-9-]{1,59})", re.I)
# The lookbehinds and the possessive quantifiers keep each search linear.
_HOST = rf"[\w-]++(?:[.{_LOOSE_DOT}][\w-]++)++"
_HOSTS = re.compile(rf"(?<![\w-]){_HOST}")
_SCHEME_URLS = re.compile(r"(?:h[tx]{2}ps?|ftp) ?: ?/ ?/ ?([\w\[][^\s\"<>]*)", re.I)
_PATH = re.compile(r"/[\w@#?][^\s\"<>]*")
_MAILBOX = re.compile(rf"(?<![\w.+-])([\w.+{_LOOSE_DOT}-]++)( ?@ ?| at )\Z", re.I)
_MAX_MAILBOX_LENGTH = 80
_HOST_TAIL = re.compile(r"(?:[.-][\w-]++)++")
_NON_ASCII_EDGES = re.compile(r"(?<=[a-z])(?=[\u3040-\u9fff])|(?<=[\u3040-\u9fff])(?=[a-z]{2})")


def unescape_url(text: str) -> str:
    """Return the clean `text` with its percent escapes and punycode labels decoded."""
    return clean_text(_PUNYCODE.sub(_decode_label, unquote(text)))


def reveal_addresses(text: str) -> str:
    """Return the clean `text` without the disguises of addresses: "[.]", "dot", "%2E", punycode."""
    text = _SPACED_CHARACTERS.sub(lambda match: _join_address(match[0]), unescape_url(text))
    text = _BRACKETED_AT.sub("@", _BRACKETED_DOT.sub(".", " ".join(text.split())))
    text = _SPACE_BEFORE_SUFFIX.sub(_LOOSE_DOT, _COMMA_IN_EMAIL.sub(r"\1.", text))
    return _SPELLED_DOT.sub(_LOOSE_DOT, _NON_ASCII_EDGES.sub(" ", text))


def parse_domain(entry: str) -> str:
    """Return the host of a policy's `entry`, which may be a URL. Raises `ValueError`."""
    address = _BRACKETED_DOT.sub(".", entry.strip())
    parts = urlsplit(address if "://" in address else f"//{address}")
    host = (parts.hostname or "").removeprefix("*").strip(".").removeprefix("www.")
    if parts.path.strip("/") or parts.query:
        raise ValueError(f"{entry!r} has a path; list it under keywords, or give only the domain")
    if len(host) > MAX_DOMAIN_LENGTH or not _HOSTS.fullmatch(_strip_marks(host)):
        raise ValueError(f"{entry!r} is not a domain, such as prize.example")
    return _PUNYCODE.sub(_decode_label, host)


def is_whole_domain(occurrence: Occurrence, text: str) -> bool:
    """Return whether `occurrence` in `text` is that domain or a subdomain, and not another host."""
    start, end = occurrence.start, occurrence.end
    for expected, found in occurrence.gaps:
        # OCR takes a small dot for a comma, which in prose has a space after it.
        separator = "." if found == "," else found.replace(_LOOSE_DOT, ".").strip()
        if separator != expected and (expected or separator != "."):
            return False
    found = text[start:end]
    if re.search(r"[a-z]\.\s[A-Z]", found):
        return False  # the end of a sentence
    if start > 1 and text[start - 1] in "-_" and text[start - 2].isalnum():
        return False
    tail = _HOST_TAIL.match(text, end, end + MAX_DOMAIN_LENGTH)
    return not (tail and (tail[0][0] == "-" or _is_suffix(tail[0].rpartition(".")[2])))


def find_urls(text: str) -> Iterator[Span]:
    """Yield the span of each URL in the revealed `text`, from its host on."""
    yield from (match.span(1) for match in _SCHEME_URLS.finditer(text))
    for start, end in _find_hosts(text):
        if not _find_mailbox(text, start, end):
            path = _PATH.match(text, end, end + MAX_DOMAIN_LENGTH)
            yield start, path.end() if path else end


def find_emails(text: str) -> Iterator[Span]:
    """Yield the span of each email address in the revealed `text`."""
    for start, end in _find_hosts(text):
        if mailbox := _find_mailbox(text, start, end):
            yield mailbox.start(), end


def _find_hosts(text: str) -> Iterator[Span]:
    for match in _HOSTS.finditer(text):
        start, host = match.start(), match[0][:MAX_DOMAIN_LENGTH]
        is_marked = text[start - 1 : start] == "@" or host.lower().startswith("www")
        has_path = bool(_PATH.match(text, match.end(), match.end() + 2))
        parts = re.split(f"([.{_LOOSE_DOT}])", host)
        # The next sentence may follow without a space.
        for count in range(len(parts), 2, -2):
            if _is_host(parts[:count], is_marked=is_marked or has_path):
                yield start, start + sum(map(len, parts[:count]))
                break


def _is_host(parts: list[str], *, is_marked: bool) -> bool:
    """Return whether `parts`, labels and their dots, are a host name and not prose or a file name.

    `is_marked` tells that it follows "@" or "www", or has a path.
    """
    name, dot, suffix = parts[-3:]
    if not _is_suffix(suffix):
        return False
    is_common = suffix.lower() in _COMMON_SUFFIXES
    if is_marked:
        return True
    if dot == _LOOSE_DOT:
        return is_common and name.lower() not in FUNCTION_WORDS
    if is_common and len(suffix) > 2:
        return True
    is_prose = suffix.istitle() or len(name) < 3 or name.isdigit()
    return not is_prose and suffix.lower() not in _FILE_EXTENSIONS


def _find_mailbox(text: str, start: int, end: int) -> re.Match[str] | None:
    """Return the name and the "@" that precede the host from `start` to `end`, if any."""
    if not (match := _MAILBOX.search(text, max(start - _MAX_MAILBOX_LENGTH, 0), start)):
        return None
    name, separator = match.groups()
    if separator.startswith("@"):
        return match
    if name.lower() in FUNCTION_WORDS:
        return None
    # "Shop at store.example" is a URL, so "at" needs another sign of an address.
    is_disguised = _LOOSE_DOT in text[start:end] or not name.rstrip(".").isalpha()
    return (
        match if is_disguised or separator == " @ " or _MAIL_PROVIDERS.match(text, start) else None
    )


def _is_suffix(label: str) -> bool:
    label = label.lower()
    return label in _RESERVED_SUFFIXES or _load_suffix_list().is_public(label)


@cache
def _load_suffix_list() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False, only_icann=True)  # the package's own copy


def _decode_label(match: re.Match[str]) -> str:
    with suppress(UnicodeError):
        return match[1].lower().encode().decode("punycode")
    return match[0]


def _join_address(spaced: str) -> str:
    return spaced.replace(" ", "") if "." in spaced else spaced


def _strip_marks(host: str) -> str:
    """Return `host` without the vowel signs of Indic scripts, which are not in `re`'s `\\w`."""
    return "".join(x for x in host if x.isascii() or x.isalnum())
