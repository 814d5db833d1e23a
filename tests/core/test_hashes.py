import pytest
from PIL import Image

from figleaf.core.decision import decide_outcome
from figleaf.core.hashes import TEST_IMAGE_HASHES, TEST_IMAGE_PATH, HashLists, HashSet
from tests.findings import FINDINGS
from tests.hashing import (
    compute_fingerprint,
    compute_pdq,
    compute_sha256,
    create_skinless_image,
    encode_file,
)

ORIGINAL, COPY = (
    encode_file(create_skinless_image(1)),
    encode_file(create_skinless_image(1), "JPEG"),
)


def match_file(hashes, data):
    return hashes.match(compute_sha256(data).value.hex(), compute_fingerprint(data))


def test_sha256_matches_only_identical_bytes():
    hash_set = HashSet([compute_sha256(ORIGINAL)])
    assert match_file(hash_set, ORIGINAL).listed == compute_sha256(ORIGINAL)
    assert match_file(hash_set, COPY) is None


def test_pdq_matches_a_recompressed_copy_and_names_its_view():
    assert match_file(HashSet([compute_pdq(ORIGINAL)]), COPY).view_label == "whole"


def test_built_in_hashes_are_those_of_the_test_image():
    data = TEST_IMAGE_PATH.read_bytes()
    sha256, pdq = TEST_IMAGE_HASHES
    assert compute_sha256(data) == sha256
    assert HashSet([pdq]).match(None, compute_fingerprint(data)).distance <= 10


@pytest.mark.parametrize("factor", [1, 2, 4])
def test_recompressed_test_image_is_blocked_despite_the_allow_list(factor):
    with Image.open(TEST_IMAGE_PATH) as image:
        copy = encode_file(image.convert("RGB").reduce(factor), "JPEG", quality=60)
    matches = match_file(HashLists(allow=HashSet([compute_sha256(copy)])), copy)
    decision = decide_outcome(FINDINGS, matches=matches)
    assert (decision.outcome, decision.reasons[0].code) == ("block", "test_picture")
