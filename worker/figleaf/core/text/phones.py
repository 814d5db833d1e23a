"""Finds the phone numbers of any country.

Nearly every run of 7 to 11 digits is a valid number somewhere. So a number without a country code
also needs a word such as "call", a trunk prefix, or the grouping that its country writes.
"""

import re
from collections.abc import Iterator, Sequence

import phonenumbers
from phonenumbers import PhoneNumber, PhoneNumberFormat

from figleaf.core.text.addresses import Span

MIN_DIGITS, MAX_DIGITS = 7, 15
MIN_CODED_DIGITS = 11  # of a number with a country code and no "+"
CONTEXT_LENGTH = 32  # characters before a number, in which a word tells what it is

# Countries whose numbers are written without a leading 0, and those with many of 10 or 11 digits.
_GROUPED_CODES = 1, 7, 30, 34, 36, 39, 45, 47, 48, 51, 52, 55, 56, 57, 65, 86, 90, 91, 351, 420, 852
_UNGROUPED_CODES = 1, 7, 55, 86, 91
_STRICT_CODES = 33, 34, 44, 91  # their numbers have a fixed length, so few references resemble one

_DIGIT_NAMES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_SPELLED_DIGIT = re.compile(
    r"\b({0})\b(?: (?=(?:{0})\b))?".format("|".join(_DIGIT_NAMES)), re.I | re.A
)
_MIXED_GROUP = re.compile(r"(?<![A-Za-z0-9])[0-9OoIl]{2,}+(?![A-Za-z])")
_LOOK_ALIKES = str.maketrans("OoIl", "0011")
_DASHES = re.compile("[\u2010-\u2015\u2212\u30fc\u00b7\u2022*_]")

_DAY, _YEAR = r"(?:[0-2]?[0-9]|3[01])", r"(?:19|20)[0-9]{2}"
_OTHER_NUMBERS = re.compile(
    r"(?<![0-9+])(?<![0-9][-./])(?:"
    rf"{_DAY}([-./]) ?{_DAY}\1 ?(?:{_YEAR}|[0-9]{{2}})|{_YEAR}([-./]){_DAY}\2{_DAY}"  # dates
    rf"|(?<![0-9] )(?:{_DAY} {_DAY} {_YEAR}|{_YEAR} {_DAY} {_DAY}|{_YEAR} ?[-/ ] ?{_YEAR})"
    r"(?! [0-9])"
    rf"|{_DAY}([./]){_DAY}\.? ?- ?{_DAY}\3{_DAY}(?:\3{_YEAR})?"  # date ranges
    r"|(?<![0-9] )(?<!\) )[0-9]{5}-[0-9]{4}"  # postal codes
    r"|[0-2]?[0-9](?::[0-5][0-9]){1,2}"  # times
    r"|[0-2]?[0-9]\.[0-5][05] ?- ?[0-2]?[0-9]\.[0-5][05]"
    r"|(?:(?:1?[0-9]?[0-9]|2[0-5][0-9])\.){3}[0-9]{1,3}"  # IP addresses
    r"|[0-9]{1,3}(?:,[0-9]{3})+(?:\.[0-9]+)?|[0-9]+,[0-9]{2}|[0-9]{1,4}\.[0-9]{2}"  # amounts
    r")(?![0-9]|[-./][0-9])"
)
_NUMBERS = re.compile(r"(?:\(?\+ ?)?\(?[0-9]++(?:(?:\) ?-?|\)?\s?[-./]\s?| {1,2})?\(?[0-9]++)*+")
_CHUNKS = re.compile(r"[^ ]+")
_CURRENCY = r"[$€£¥₹₽₩₺฿₿]|\b(?:usd|eur|gbp|chf|inr|jpy|cny|rub|brl|idr|rs|rp|kr)\b\.?"
_PHONE_WORDS = re.compile(
    r"(?:\b(?:call|cell|cel|celular|contact|dial|fax|handy|hotline|llama\w*|ligue|appel\w*|mob"
    r"|mobile?|movil|ph|phone|ring|ruf\w*|signal|sms|tel|tele[fgp]\w+|text|txt|viber|wa|wechat"
    r"|whats ?app|my number|тел\w*|звони\w*)\b|电话|電話|手机|전화|[☎📞📱📲])[^0-9]{0,16}\Z",
    re.I,
)
_OTHER_PREFIXES = re.compile(
    rf"(?:{_CURRENCY}|#|№|\b(?<!to )"
    r"(?:account|acct|barcode|booking|build|card|code|confirmation|ean|iban|id"
    r"|inv|invoice|isbn(?:-1[03])?|item|model|order|part|policy|price|receipt|ref|reference|serial|s/n|sku|ssn"
    r"|ticket|total|tracking|transaction|upc|version|zip|bestell\w+|commande|pedido|заказ\w*)"
    r"(?:\W{0,3}(?:number|num|no|nr|id|is|code)\b){0,2})\W{0,4}\Z",
    re.I,
)
_OTHER_SUFFIXES = re.compile(
    rf",[0-9]{{2}}\b| ?(?:(?:{_CURRENCY})(?! ?[0-9])|%|(?:dollars|euros?|followers|km|kg|likes"
    r"|people|points|views|zl)\b)",
    re.I,
)
_DOTTED_AMOUNT = re.compile(r"[0-9]+\.[0-9]+|[0-9]{1,3}(?:\.[0-9]{3})+")
_CODE_PREFIX = re.compile(r"(?:[A-Z]-|[A-Za-z])\Z")
_NORTH_AMERICAN = re.compile(
    r"(?:1[-. ]?)?(?:\([0-9]{3}\) ?-?[0-9]{3}[-. ]?|[2-9][0-9]{2}[-. ][0-9]{3}[-. ])[0-9]{4}"
    r"|[0-9]{3}-[0-9]{3}-[0-9]{4}|[2-9][0-9]{2}-(?![0-9]{2}[05]0)[0-9]{4}"
)


def reveal_digits(text: str) -> str:
    """Return the clean `text` with digits for their names and look-alikes, and plain hyphens."""

    def replace_letters(match: re.Match[str]) -> str:
        return match[0] if match[0].isalpha() else match[0].translate(_LOOK_ALIKES)

    text = _SPELLED_DIGIT.sub(lambda match: str(_DIGIT_NAMES.index(match[1].lower())), text)
    return _MIXED_GROUP.sub(replace_letters, _DASHES.sub("-", text))


def find_phones(text: str) -> Iterator[Span]:
    """Yield the span of each phone number in the revealed `text`."""
    masked = _OTHER_NUMBERS.sub(lambda match: ";" * len(match[0]), text)
    for match in _NUMBERS.finditer(masked):
        start, end = match.span()
        if end - start < MIN_DIGITS:
            continue
        before = text[max(start - CONTEXT_LENGTH, 0) : start]
        word, other = _PHONE_WORDS.search(before), _OTHER_PREFIXES.search(before)
        # "Phone #" names a phone number, and "call about order" does not.
        is_named = bool(word) and not (other and other[0].strip() != "#")
        is_code = _CODE_PREFIX.search(before) and " " not in match[0]
        is_other = other or is_code or _OTHER_SUFFIXES.match(text, end)
        number = match[0].replace("\n", "")  # OCR may split a number at a hyphen
        # No price or reference is written like "(202) 555-0143", unless "#" precedes it.
        is_formatted = _is_formatted_phone(number) and not before.rstrip().endswith("#")
        if is_other and not (is_named or is_formatted or "+" in number):
            yield from (span for span in _find_inner_phones(masked, start, end) if span[0] > start)
        elif _is_phone(number, is_named=is_named):
            yield start, end
        else:
            yield from _find_inner_phones(masked, start, end)


def _find_inner_phones(text: str, start: int, end: int) -> Iterator[Span]:
    """Yield the numbers that adjoin other digits, as in "202-555-0143 24 hours"."""
    chunks = [match.span() for match in _CHUNKS.finditer(text, start, end)]
    for index, (first, _) in enumerate(chunks):
        for _, last in reversed(chunks[index : index + MAX_DIGITS // 2]):
            number = text[first:last]
            has_prefix = number.startswith("+") or (first == start and number.startswith("0"))
            is_marked = has_prefix or "-" in number
            if is_marked and last - first < end - start and _is_marked_phone(number):
                yield first, last
                break


def _is_formatted_phone(number: str) -> bool:
    """Return whether `number` is a valid North American one, in that region's format."""
    digits = re.sub(r"[^0-9]", "", number)
    return bool(_NORTH_AMERICAN.fullmatch(number)) and any(_parse_national(digits, [1]))


def _is_marked_phone(number: str) -> bool:
    """Return whether `number` has a country code, a trunk prefix or the North American format."""
    digits = re.sub(r"[^0-9]", "", number)
    if not MIN_DIGITS <= len(digits) <= MAX_DIGITS + 2:
        return False
    if "+" in number or (digits.startswith("00") and len(digits) > 10):
        return _is_international(digits.removeprefix("00"), must_be_valid="+" not in number)
    if re.fullmatch(r"0[1-9][0-9]{7,10}", digits) and not _DOTTED_AMOUNT.fullmatch(number):
        return number not in "0123456789" and (len(digits) < 12 or digits != number)
    return bool(_NORTH_AMERICAN.fullmatch(number))


def _is_phone(number: str, *, is_named: bool) -> bool:
    groups = re.findall(r"[0-9]+", number)
    digits = "".join(groups)
    if _is_marked_phone(number):
        return True
    if not MIN_DIGITS <= len(digits) <= MAX_DIGITS or is_named:
        return MIN_DIGITS <= len(digits) <= MAX_DIGITS
    if groups[-1] == "000" or digits.endswith("00000") or _DOTTED_AMOUNT.fullmatch(number):
        return False  # an amount
    if _has_bare_country_code(groups):
        return True
    if len(groups) in (1, len(digits)):
        return len(digits) in (10, 11) and any(_parse_national(digits, _UNGROUPED_CODES))
    return any(_has_grouping(x, groups) for x in _parse_national(digits, _GROUPED_CODES))


def _has_bare_country_code(groups: list[str]) -> bool:
    """Return whether `groups` are a number with its country code, whose "+" OCR may have missed."""
    digits = "".join(groups)
    if len(digits) < MIN_CODED_DIGITS or not _is_international(digits, must_be_valid=True):
        return False
    number = phonenumbers.parse(f"+{digits}")
    if len(groups) == 1:
        return number.country_code in _STRICT_CODES
    formatted = phonenumbers.format_number(number, PhoneNumberFormat.INTERNATIONAL)
    return groups == re.findall(r"[0-9]+", formatted)


def _is_international(digits: str, *, must_be_valid: bool) -> bool:
    try:
        parsed = phonenumbers.parse(f"+{digits}")
    except phonenumbers.NumberParseException:
        return False
    is_possible = phonenumbers.is_possible_number(parsed) and len(digits) > MIN_DIGITS + 1
    return phonenumbers.is_valid_number(parsed) or (is_possible and not must_be_valid)


def _parse_national(digits: str, country_codes: Sequence[int]) -> Iterator[PhoneNumber]:
    """Yield `digits` as a number of each of `country_codes` in which it is valid."""
    for code in country_codes:
        prefix = {1: "1", 7: "8"}.get(code, "") if len(digits) == 11 else ""  # their trunk prefixes
        number = PhoneNumber(code, int(digits.removeprefix(prefix)))
        if phonenumbers.is_valid_number(number):
            yield number


def _has_grouping(number: PhoneNumber, groups: Sequence[str]) -> bool:
    """Return whether each of `groups` ends where a group of the formatted `number` does."""
    formatted = phonenumbers.format_number(number, PhoneNumberFormat.NATIONAL)
    expected = re.findall(r"[0-9]+", formatted)

    def get_breaks(parts: Sequence[str]) -> set[int]:
        return {len("".join(parts[index:])) for index in range(1, len(parts))}

    # People split the last group further, as in "612 34 56 78" for "612 345 678".
    found, usual = get_breaks(groups), get_breaks(expected)
    return found <= usual or (len(groups) > 2 and max(found) in usual and min(map(len, groups)) > 1)
