import numpy as np
from scipy.special import logsumexp

from figleaf.detectors.categories import heads
from figleaf.detectors.categories.heads import Head, HeadStack
from figleaf.services.categories import combine_prompts


def create_unit_vectors(count, seed):
    rows = np.random.default_rng(seed).normal(size=(count, 48)).astype(np.float32)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def create_heads():
    background, terms = 112.7 * create_unit_vectors(5, 0), np.random.default_rng(0).random((2, 49))
    return {
        "plain": Head.from_prompts(112.7 * create_unit_vectors(2, 1), background),
        "mixed": Head(112.7 * create_unit_vectors(3, 2), background[1:], 0.5, *terms),
        "examples": Head.from_example_term(terms[0]),
    }


def test_stack_agrees_with_the_formula_of_each_head_also_after_a_round_trip(tmp_path):
    originals = create_heads()
    # The second row equals a prompt, which gives the largest possible product.
    embeddings = np.vstack([create_unit_vectors(1, 9), create_unit_vectors(1, 1)])
    (tmp_path / "heads.npz").write_bytes(HeadStack.from_heads(originals).encode())
    stack = HeadStack.from_heads(HeadStack.load(tmp_path / "heads.npz").to_heads())
    assert len(stack.positive_mask) == 5 + 2 + 3 + 1  # the shared background is stored once
    for logits, head in zip(stack.compute_logits(embeddings).T, originals.values(), strict=True):
        positive, negative = (
            logsumexp(embeddings @ x.T, 1) for x in (head.positives, head.negatives)
        )
        term = head.example_term + head.decision_term
        expected = head.prompt_weight * (positive - negative) + embeddings @ term[:-1] + term[-1]
        np.testing.assert_allclose(logits, expected, atol=1e-3)


def test_stored_embedding_is_one_byte_per_dimension_and_stable():
    for vector in create_unit_vectors(20, 3):
        content = heads.quantise_embedding(vector)
        (restored,) = heads.restore_embeddings(content, 48)
        assert len(content) == 48
        assert restored @ vector > 0.9999
        assert heads.quantise_embedding(restored) == content


def test_file_is_scored_by_its_highest_view():
    low, high = map(heads.quantise_embedding, create_unit_vectors(2, 4))
    head = Head.from_example_term(np.append(20 * create_unit_vectors(2, 4)[1], -10))
    scores, _ = heads.score_files(head, [low, low + high + low, high])
    assert scores[0] < 0.1 < 0.9 < scores[1] == scores[2]


def test_related_background_prompts_do_not_hide_a_category():
    common, own, related, other, visual = np.eye(5)
    prompt = 0.96**0.5 * common + 0.2 * own  # it is also among the background prompts
    sibling, unrelated = 0.96**0.5 * common + 0.2 * related, 0.8 * common + 0.6 * other
    background = np.array([prompt, sibling * 0.96 + 0.28 * other, unrelated])
    head = combine_prompts(prompt[None], background[:0], background, 112.7)
    images = np.array([0.1 * own + 0.12 * related, 0.3 * related, 0.1 * other]) + 0.1 * common
    scores = heads.convert_to_scores(head.compute_logits(images + 0.95 * visual))
    assert scores[0] > 0.9 and max(scores[1:]) < 0.5
