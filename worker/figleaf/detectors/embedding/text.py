"""The text tower of an embedding model. Workers never load it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from figleaf.core.errors import FigleafError
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.runtime.terminal import track_progress

TEXT_GRAPH = "text.onnx"
TOKENIZER = "tokenizer.json"
TEMPLATE = "this is a photo of {}."
MAX_PROMPT_LENGTH = 1000  # in characters; checked before tokenizing


class TextEncoder:
    """An inference session of a text tower, with its tokenizer."""

    def __init__(self, graph: Path | bytes, tokenizer_json: bytes) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json.decode()).compile()
        self._session = create_session(graph)

    def encode(self, prompts: Sequence[str]) -> NDArray[np.float32]:
        """Return a unit vector for each of `prompts`. Raises if one is empty or too long."""
        rows = [self.tokenize(prompt) for prompt in prompts]
        progress = track_progress(rows, "Encoding prompts")
        vectors = [self._session.run(None, {"tokens": row})[0][0] for row in progress]
        width = self._session.get_outputs()[0].shape[-1]
        return np.array(vectors, np.float32).reshape(len(rows), width)

    def tokenize(self, prompt: str) -> NDArray[np.int64]:
        """Return the token ids of `prompt` in `TEMPLATE`, padded to the tower's input length."""
        text = format_prompt(prompt)
        # A literal "<eos>" in a prompt is text, and not the end of the sequence.
        ids = self._tokenizer.encode(text, encode_special_tokens=True).ids
        if len(ids) > (limit := len(self._tokenizer.encode("").ids)):  # it pads to a fixed length
            raise FigleafError(
                f"the prompt {prompt[:40]!r}… is too long: it has {len(ids)} tokens, and the "
                f"limit is {limit}. Split it into several prompts"
            )
        return np.array(ids, np.int64)


def format_prompt(prompt: str) -> str:
    """Return `prompt` as the model was trained to read it: a lower-case sentence."""
    if len(prompt) > MAX_PROMPT_LENGTH:
        raise FigleafError(
            f"the prompt {prompt[:40]!r}… is too long: it has {len(prompt):,} characters. "
            "Split it into several short prompts"
        )
    words = " ".join(prompt.lower().split()).strip(". ")
    if not words:
        raise FigleafError("a prompt is empty. Describe what the image shows, such as 'a dog'")
    try:
        words.encode()
    except UnicodeEncodeError:
        raise FigleafError(f"the prompt {prompt!r} is not valid UTF-8") from None
    return TEMPLATE.format(words)
