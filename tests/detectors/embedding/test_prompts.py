"""Encoding prompts, and the built-in categories' data."""

import numpy as np
import pytest

from figleaf.core.errors import FigleafError
from figleaf.detectors.embedding.prompts import load_built_in_categories
from figleaf.detectors.embedding.text import TEXT_GRAPH
from figleaf.registry.siglip.prompts import encode_prompts
from tests.registry.embeddings import WIDTH, install_embedding


def test_text_tower_is_fetched_only_to_encode_prompts():
    model = install_embedding()
    assert not (model.directory / TEXT_GRAPH).exists()
    dog, same, cat = encode_prompts(model, ["a dog", " A  Dog. ", "a cat"])
    assert np.array_equal(dog, same) and not np.allclose(dog, cat, atol=1e-3)
    assert np.linalg.norm(dog) == pytest.approx(1)
    assert encode_prompts(model, []).shape == (0, WIDTH)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        (" .\n", "empty"),
        ("a " * 70, "tokens"),
        ("a" * 2000, "characters"),
        ("a\udcff", "UTF-8"),
    ],
)
def test_invalid_prompt_is_rejected(prompt, cause):
    with pytest.raises(FigleafError, match=cause):
        encode_prompts(install_embedding(), ["a dog", prompt])


def test_built_in_categories_never_block():
    categories = load_built_in_categories().categories
    assert {each.name: each.is_reviewed_by_default for each in categories} == {
        **dict.fromkeys(["firearms", "drugs", "nudity", "injury"], True),
        **dict.fromkeys(["self_harm", "hate_symbols"], True),
        **dict.fromkeys(["knives", "alcohol", "smoking", "gambling"], False),
    }
    for thresholds in (each.thresholds for each in categories):
        assert 0 < thresholds.strict <= thresholds.review < 1 and thresholds.block is None
