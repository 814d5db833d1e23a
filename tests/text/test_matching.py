"""What text rules match, on captions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from figleaf.core.text import addresses, matching, phones
from figleaf.core.text.rules import TextRule
from figleaf.core.upload_options import MAX_CAPTION_LENGTH


def find_subjects(text, **entries):
    rule = TextRule("rule", **{key: tuple(values) for key, values in entries.items()})
    (passage,) = matching.list_passages(None, text)
    return [match.subject for match in passage.find_matches(rule)]


def split_cases(text):
    return [
        case.strip() for line in text.splitlines() for case in line.split(" | ") if case.strip()
    ]


KEYWORD_SPELLINGS = {
    "free bitcoin": """
        Get FREE Bitcoin! | frée bítcoin | fr33 b1tc0in | f r e e  b i t c o i n
        F.R.E.E. B.I.T.C.O.I.N. | fr ee bit coin | #freebitcoin | free_bitcoin | free! bitcoin
        free ★ bitcoin | free b!tcoin | fr\u0435\u0435 b\u0456t\u0441\u043ein
        FR\u0395\u0395 \u0392\u0399\u03a4C\u039f\u0399\u039d | fr\u200bee bit\u00adco\u2060in
        f\u0336r\u0336e\u0336e\u0336 bitcoin | FREE BlTCOlN | free bitcoin™
        \uff46\uff52\uff45\uff45 bitcoin | \U0001d41f\U0001d42b\U0001d41e\U0001d41e bitcoin
        ⓕⓡⓔⓔ bitcoin | 🅵🆁🅴🅴 bitcoin | \ua730\u0280\u1d07\u1d07 bitcoin | 🎉free bitcoin🎉
        快来free bitcoin吧 | fr€€ ₿itcoin
    """,
    "cash": "ca$h | C@SH | c-a-s-h | ca sh | (cash) | cash's",
    "loan": "Ioan | 1oan | LOAN",
    "Straße": "STRASSE | strasse",
    "café": "CAFE | cafe\u0301",
    "казино": "Лучшее КАЗИНО | к а з и н о | KA3ИHO | кaзинo",  # noqa: RUF001
    "καζίνο": "ΚΑΖΙΝΟ | καζινο",  # noqa: RUF001
    "赌场": "欢迎来赌场玩 | 赌 场",
    "カジノ": "オンラインカジノで | ｶｼﾞﾉ",
    "카지노": "온라인 카지노에서",
    "كازينو": "أفضل كَازيـنو هنا",
    "जुआ": "यह जुआ है",
    "c++": "I like C++.",
    "18+": "only 18+ here",
    "🍀": "luck🍀🍀",
}
OTHER_WORDS = {
    "free bitcoin": "carefree bitcoin | free bitcoins | free of bitcoin | bitcoin free",
    "ass": "class | assume | cl@ss | cl4ss | cl\u00adass | 455 | was sad | a$$ume",
    "scam": "scampi | it's cam | his camera",
    "heroin": "a hero in town | heroine",
    "hell": "he'll | hello",
    "mail": "mall | MALL | Mall",
    "420": "azo | 4200",
    "c++": "c | vitamin c",
    "кот": "который | скот | кит",
    "пир": "иир",
    "कम": "काम | कमी",
    "カシノ": "カジノ",
}


@pytest.mark.parametrize("keyword", KEYWORD_SPELLINGS)
def test_keyword_matches_its_spellings(keyword):
    cases = split_cases(KEYWORD_SPELLINGS[keyword])
    assert [text for text in cases if not find_subjects(text, keywords=[keyword])] == []


@pytest.mark.parametrize("keyword", OTHER_WORDS)
def test_keyword_does_not_match_other_words(keyword):
    cases = split_cases(OTHER_WORDS[keyword])
    assert [text for text in cases if find_subjects(text, keywords=[keyword])] == []


CASES = {
    "domain": (
        {"domains": ["prize.example", addresses.parse_domain("xn--bcher-kva.example")]},
        """
        prize.example | Visit PRIZE.EXAMPLE. | https://win.prize.example:8080/a?b
        a@prize.example | prize[.]example | prize (dot) example | prize dot example
        prize . example | pr1ze.example | p r i z e . e x a m p l e | pri\u200bze\u3002example
        prize%2Eexample | prize.example.Hurry | https://xn--bcher-kva.example/ | BÜCHER.example
        xn--rize-f6d.example | 访问prize.example吧 | http://good.example/?to=prize.example
        http://good.example@prize.example/ | visit prize,example/win
        """,
        """
        notprize.example | not-prize.example | prize.examples | prize.example.com | prize example
        prize.example-shop.com | pri-ze.example | Win a prize. Example follows
        prize.example.evil.test | a prize, example included
        """,
    ),
    "url": (
        {"patterns": ["url"]},
        """
        http://10.0.0.1/x | hxxps://a.example | www.shop.de | see example.com. | bit.ly/abc
        t.me/name | example dot com | example[.]org | Shop at store.example | Example.Com
        пример.рф | shop.xyz
        """,
        """
        photo.jpg | main.py | It ended.It was late | 3.14 | e.g. this | the dot com bubble
        St.Louis | polka dot top | name@example.com | Hello. World | $4.99/kg | U.S.A.
        9 a.m. to 5 p.m.
        """,
    ),
    "email": (
        {"patterns": ["email"]},
        """
        Write to jo.e+x@mail.example.co.uk. | name at example dot com
        name [at] example [dot] com | name(at)example.com | name @ example . com
        NAME AT GMAIL.COM | joe99 at example.org | name\uff20example.com
        n a m e @ e x a m p l e . c o m | win@prize.example | 请联系a@qq.com吧
        k@example, org | anna@example,com
        """,
        """
        @handle | follow @some.body | 3 @ 4.99 | look at example.com | find us at example dot com
        see you at 5.30 | me@home | icon@2x.png | thanks @anna.de | obrigado @anna, com amor
        """,
    ),
    "phone": (
        {"patterns": ["phone"]},
        """
        +1 202 555 0143 | (202) 555-0143 | 202.555.0143 | 2025550143 | 1-800-555-0199
        555-123-4567 | +1 (555) 123-4567 | 555-0199 | +44 20 7946 0958 | +44 (0)20 7946 0958
        020 7946 0958 | 07700 900123 | 07911123456 | 0044 7911 123456 | 030 901820 | 0151/23456789
        +49-151-23456789 | 06 12 34 56 78 | 06.12.34.56.78 | 612 34 56 78 | 612 345 678
        312 345 6789 | 06-12345678 | (11) 91234-5678 | 98765 43210 | 9876543210 | 138 0013 8000
        13812345678 | 090-1234-5678 | 8 (912) 345-67-89 | +7 912 345-67-89 | 55 1234 5678
        0412 345 678 | (02) 9876 5432 | 8123 4567 | 0803 123 4567 | 010-1234-5678 | 0812-3456-7890
        +971501234567 | 0532 123 45 67 | 082 123 4567 | Tel: 4567890 | Phone #2025550143
        WhatsApp 447911123456 | 2 0 2 5 5 5 0 1 4 3 | 2O2-555-Ol43 | two zero two 555 0143
        202\u2013555\u20130143 | 202-555-0143 24 hours | $50 202-555-0143
        \u0660\u0665\u0660\u0661\u0662\u0663\u0664\u0665\u0666\u0667 | 12.05.2026 020 7946 0958
        To order call 202 555 0143 | CALL2025550143 | to order: 202-555-0143 | 01.23.45.67.89
        Best price (415) 555-2671 | Order: 202-555-0143 | 02 123.45.67 | 9.99 020 7946 0958
        44 20 7946 0958 | 442079460958 | 49 1512 3456789
        """,
        """
        $1,299.99 | 1.299,00 € | 1 000 000 | 12 345 678 € | 612.345.678 | 19.99 24.99 29.99
        $2025550143 | 2026-03-14 | 14.03.2026 | 03/14/2026 10:30 | 01-02-2026 | 1999-2026
        2026 03 14 | 20260314 | 09.00-17.30 | 10:30 - 11:45 | 2026-03-14 09:15:00 | 192.168.10.100
        3.14159265 | 0.123456789 | Order #2025550143 | order number 2025550143
        Invoice no. 0123456780 | Order 112-4567890-1234567 | INV-2026-004512
        ISBN 978-3-16-148410-0 | 4111 1111 1111 1111 | 1Z999AA10123456784 | 500-1000
        1 2 3 4 5 6 7 8 9 10 | 1920x1080 | 48.858370, 2.294481 | 90210-1234 | +1 000 000
        123456789 | Call us on 14.03.2026 | call about order 2025550143 | 4006381333931
        036000291452 | v10.0.19045 | 0.99 1.99 2.99 | 05.01-07.01.2026 | 05.01.-07.01.
        05/01 - 07/01/2026 | from 300-1250 | Order #415-555-2671 | order 112-456-7890
        44 20 79 46 09 58 | order 442079460958
        """,
    ),
}


@pytest.mark.parametrize("kind", CASES)
def test_entry_matches_only_what_it_names(kind):
    entries, positives, negatives = CASES[kind]
    missed = [text for text in split_cases(positives) if not find_subjects(text, **entries)]
    flagged = [text for text in split_cases(negatives) if find_subjects(text, **entries)]
    assert (missed, flagged) == ([], [])


def test_subject_quotes_the_match_without_its_scheme_or_control_characters():
    subjects = find_subjects(
        "https://a.example/x\x1b[2J or (202) 555-0143", patterns=["url", "phone"]
    )
    assert subjects[:2] == ['the phone number "(202) 555-0143"', 'the URL "a.example/x [2J"']


@pytest.mark.parametrize("unit", ["a", "a.", "1 ", "1-", "a@", "a dot ", "(", "ﷺ", "xn--", "+1 "])
def test_repetitive_caption_at_the_limit_has_bounded_matches(unit, monkeypatch):
    calls = []
    check_number = phones._is_marked_phone
    monkeypatch.setattr(phones, "_is_marked_phone", lambda x: calls.append(x) or check_number(x))
    text = (unit * MAX_CAPTION_LENGTH)[:MAX_CAPTION_LENGTH]
    entries = {"keywords": ["a", "aaa"], "domains": ["a.a"], "patterns": ["phone", "url", "email"]}
    assert len(find_subjects(text, **entries)) <= matching.MAX_MATCHES
    assert len(calls) <= phones.MAX_DIGITS * MAX_CAPTION_LENGTH


FRAGMENTS = (
    "xn--",
    " dot ",
    " at ",
    "@",
    ".",
    "com",
    "%",
    "%00",
    "+",
    "0",
    "44",
    "(",
    "-",
    " ",
    "\n",
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=4), max_size=20).map("".join))
def test_any_text_matches_itself_as_a_keyword_and_gives_printable_subjects(text):
    patterns = "phone", "url", "email"
    subjects = find_subjects(
        f"go {text} ", keywords=[f"go {text}"], domains=["a.b"], patterns=patterns
    )
    assert subjects[0].startswith("the keyword")
    assert all(subject.isprintable() for subject in subjects)
