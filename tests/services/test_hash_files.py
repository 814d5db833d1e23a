import hashlib

import pytest

from figleaf.core.errors import FigleafError
from figleaf.core.hashes import Hash
from figleaf.services import hash_files

A, B = (hashlib.sha256(data).hexdigest() for data in (b"a", b"b"))
MIXED = [Hash("sha256", bytes.fromhex(A)), Hash("pdq", bytes.fromhex(B))]


@pytest.mark.parametrize(
    "text",
    [
        f"sha256:{A}\npdq:{B}\n",
        f"SHA-256 {A.upper()}\r\n\r\nPDQ = 0x{B}\r\nsha256:{A}",
        f"# From a partner\rsha256:{A} # {B}\r  pdq: {B}  \r#pdq:{A}",
        f'Blocked images, March\n\nNote;SHA256;PDQ hash\n"café; #3";{A};\n;;\nx;;"{B}"\n',
        f"sha256,pdq\n{A},{B}\n",
        f"ticket,sha256,pdq\n#N/A,{A},n/a\n#7,{B},\n#REF!,,{B}\n",
        f'note,sha256,pdq\nthis; not that,{A},\n"two\nlines, ""quoted""",,{B}\n',
        f"hash\tsignal_type\n{A}\tsha256\n{B}\tHASH_PDQ\nhash\tsignal_type\n",
        f"SHA256 (a.jpg) = {A}\n\ufeffpdq {B}",
        f'{{"sha256": "{A}", "pdq": "{B}"}}',
        f"SHA-256\n{A}\nPDQ hashes:\n{B}",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_labelled_hashes_are_parsed_in_common_formats(text, encoding):
    assert hash_files.parse_hashes(text.encode(encoding)) == MIXED


@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n",
        f"{A}  photos/{B}\n",
        f"{A} *{B}.jpg\n",
        f"{A},100,a.jpg\n",
        f"hash={A},norm=128,delta=0,quality=100,filename=pdq.jpg\n",
        f"hash,note\n{A},not pdq\n",
    ],
)
@pytest.mark.parametrize("kind", ["sha256", "pdq"])
def test_unlabelled_hash_requires_an_explicit_kind(text, kind):
    assert hash_files.parse_hashes(text.encode(), kind) == [Hash(kind, bytes.fromhex(A))]
    with pytest.raises(FigleafError, match=r"line \d could be SHA-256 or PDQ"):
        hash_files.parse_hashes(text.encode())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{A[:-1]}\n{B}", "line 1 has no hash"),
        (f"{A}\n{B}0", "line 2 has no hash"),
        (f"{A}\n{B[:32]}", "line 2 has no hash"),
        (f"1.23457E+63\n{B}", "line 1 has no hash"),
        (f"{A}\nnext one to come", "line 2 has no hash"),
        (f"kind,hash\npdq,lost\npdq,{B}", "line 2 has no hash"),
        (f"sha256,pdq\n{A},{B[:-1]}", "line 2 has a pdq hash without 64"),
        (f"sha256;pdq\n1,23457E+63;{B}", "line 2 has a sha256 hash without 64"),
        (f"{A},{B}", "line 1 could be"),
        (f"{A} " * 2000, "line 1 has more than"),
        (f'note,pdq\n"a\nb",{A}\nc,lost', "line 4 has no hash"),
        ("", "no line has a hash"),
        ("\x89PNG\0\0\0", "not text"),
    ],
)
def test_one_invalid_line_rejects_the_file(text, message):
    with pytest.raises(FigleafError, match=message):
        hash_files.parse_hashes(text.encode(), "pdq")


def test_formatted_hashes_round_trip():
    assert hash_files.parse_hashes("".join(hash_files.format_hashes(MIXED * 2)).encode()) == MIXED
    assert list(hash_files.format_hashes(MIXED, "pdq")) == [f"{B}\n"]


def test_hashes_of_the_other_kind_produce_a_warning():
    digests = [hashlib.sha256(bytes([n])).digest() for n in range(20)]
    balanced = [digest[:16] + bytes(255 - byte for byte in digest[:16]) for digest in digests]
    assert hash_files.detect_wrong_kind([Hash("sha256", digest) for digest in digests]) is None
    assert hash_files.detect_wrong_kind([Hash("pdq", digest) for digest in balanced]) is None
    assert "look like SHA-256" in hash_files.detect_wrong_kind(
        [Hash("pdq", digest) for digest in digests]
    )
    assert "look like PDQ" in hash_files.detect_wrong_kind(
        [Hash("sha256", digest) for digest in balanced]
    )
