"""The arithmetic of category heads, and the 8-bit form in which embeddings are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from figleaf.detectors.models import Model

HEADS = "heads.npz"
BACKGROUND_PROMPTS = "background.npy"  # of an embedding model: the vectors of ordinary subjects
SCORE_DECIMALS = 4  # every record stores every score

type Floats = NDArray[np.floating]


def quantise_embedding(embedding: Floats) -> bytes:
    """Return `embedding` as one signed byte per dimension. Its length is implied: it is 1."""
    if not 0 < (largest := np.abs(embedding).max()) < np.inf:
        raise ValueError("the embedding is zero or not finite")
    return bytes(np.round(embedding * (127 / largest)).astype(np.int8))


def restore_embeddings(content: bytes, dimension: int) -> Floats:
    """Return a row of unit length for each result of `quantise_embedding` in `content`."""
    rows = np.frombuffer(content, np.int8).reshape(-1, dimension).astype(np.float32)
    return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))


def compute_sigmoid(logits: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def convert_to_scores(logits: Floats) -> Floats:
    return compute_sigmoid(logits).round(SCORE_DECIMALS)


@dataclass(frozen=True)
class Head:
    """One category's classifier. Its logit is the sum of three terms.

    The first is the log odds of a softmax over the prompts, times `prompt_weight`. The other two
    are linear in the embedding: each has a weight per dimension, and then a bias.
    """

    positives: Floats  # a row per prompt, multiplied by the model's logit scale
    negatives: Floats
    prompt_weight: float
    example_term: Floats
    decision_term: Floats  # from moderators' decisions; retraining replaces it

    @classmethod
    def from_prompts(cls, positives: Floats, negatives: Floats, bias: float = 0) -> Self:
        zeros = np.zeros(positives.shape[1] + 1, np.float32)
        return cls(positives, negatives, 1, np.append(zeros[1:], np.float32(bias)), zeros)

    @classmethod
    def from_example_term(cls, example_term: Floats) -> Self:
        placeholder = np.zeros((1, len(example_term) - 1), np.float32)
        return cls(placeholder, placeholder, 0, example_term, np.zeros_like(example_term))

    @property
    def dimension(self) -> int:
        return len(self.example_term) - 1

    def compute_logits(self, embeddings: Floats) -> Floats:
        """Return the logit of each row of `embeddings`."""
        return HeadStack.from_heads({"": self}).compute_logits(embeddings)[:, 0]


@dataclass(frozen=True)
class HeadStack:
    """Several heads, arranged so that an embedding is multiplied by one matrix for all of them."""

    names: NDArray[np.str_]
    # The distinct prompts of all heads, then the example terms, then the decision terms.
    matrix: Floats
    biases: Floats  # of the example terms, then of the decision terms
    positive_mask: Floats  # by prompt and head
    negative_mask: Floats
    prompt_weights: Floats

    @classmethod
    def from_heads(cls, heads: Mapping[str, Head]) -> Self:
        """Stack `heads`, which must not be empty. A prompt that they share is stored once."""
        indices: dict[bytes, int] = {}

        def assign_indices(prompts: Floats) -> list[int]:
            keys = (row.tobytes() for row in prompts.astype(np.float32))
            return [indices.setdefault(key, len(indices)) for key in keys]

        pairs = [(assign_indices(x.positives), assign_indices(x.negatives)) for x in heads.values()]
        positive_mask, negative_mask = np.zeros((2, len(indices), len(heads)))
        for column, (positives, negatives) in enumerate(pairs):
            positive_mask[positives, column] = negative_mask[negatives, column] = 1
        terms = [head.example_term for head in heads.values()]
        linear = np.array(terms + [head.decision_term for head in heads.values()], np.float32)
        prompts = np.frombuffer(b"".join(indices), np.float32).reshape(len(indices), -1)
        matrix = np.vstack([prompts, linear[:, :-1]])
        weights = np.array([head.prompt_weight for head in heads.values()], float)
        return cls(np.array([*heads]), matrix, linear[:, -1], positive_mask, negative_mask, weights)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)

    def encode(self) -> bytes:
        """Return the npz file that `load` reads."""
        buffer = BytesIO()
        np.savez_compressed(buffer, **{x.name: getattr(self, x.name) for x in fields(self)})
        return buffer.getvalue()

    def to_heads(self) -> dict[str, Head]:
        prompts, linear = np.split(self.matrix, [len(self.positive_mask)])
        example_terms, decision_terms = np.split(np.column_stack([linear, self.biases]), 2)
        return {
            str(name): Head(
                prompts[self.positive_mask[:, index] > 0],
                prompts[self.negative_mask[:, index] > 0],
                float(self.prompt_weights[index]),
                example_terms[index],
                decision_terms[index],
            )
            for index, name in enumerate(self.names)
        }

    def compute_logits(self, embeddings: Floats) -> Floats:
        """Return a logit for each row of `embeddings` and each head."""
        prompt_count, head_count = self.positive_mask.shape
        products = embeddings @ self.matrix.T
        # A product is at most the logit scale, about 113, whose exponential fits in 64 bits.
        odds = np.exp(products[:, :prompt_count], dtype=np.float64)
        log_odds = np.log((odds @ self.positive_mask) / (odds @ self.negative_mask))
        linear = products[:, prompt_count:] + self.biases
        linear = linear[:, :head_count] + linear[:, head_count:]
        return np.asarray(self.prompt_weights * log_odds + linear)


def load_heads(sources: Mapping[str, Model]) -> dict[str, Head]:
    """Return the head of each category in `sources`, which maps its name to its model."""
    paths = {name: model.directory / HEADS for name, model in sources.items()}
    heads_by_path = {path: HeadStack.load(path).to_heads() for path in set(paths.values())}
    return {name: heads_by_path[path][name] for name, path in paths.items()}


def score_files(head: Head, contents: Sequence[bytes]) -> tuple[Floats, Floats]:
    """Return the highest score, and that view's embedding, for each file's stored `contents`."""
    embeddings = restore_embeddings(b"".join(contents), head.dimension)
    logits = head.compute_logits(embeddings)
    bounds = np.cumsum([0, *(len(content) // head.dimension for content in contents)])
    best = [start + logits[start:end].argmax() for start, end in pairwise(bounds)]
    return convert_to_scores(logits[best]), embeddings[best]
