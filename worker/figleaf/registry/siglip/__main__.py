"""The child process of `isolation.encode_prompts`. Its input and its output are pickles."""

import pickle
import sys

from figleaf.core.errors import FigleafError
from figleaf.registry.siglip.prompts import encode_prompts

if __name__ == "__main__":
    try:
        result: object = encode_prompts(*pickle.load(sys.stdin.buffer))
    except FigleafError as error:
        result = error
    pickle.dump(result, sys.stdout.buffer)
