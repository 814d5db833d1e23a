"""Runs the text tower in a child process, so that the API never holds it or its libraries."""

import logging
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache

from figleaf.core.errors import FigleafError
from figleaf.core.manifest import Manifest
from figleaf.detectors.embedding.prompts import Vectors
from figleaf.settings import Settings

TIMEOUT_SECONDS = 300  # includes this host's first download of the tower from the storage

log = logging.getLogger(__name__)
_lock = threading.Lock()  # each child takes about 1 GB


def encode_prompts(model: Manifest, prompts: Sequence[str], settings: Settings) -> Vectors:
    """Return the result of `prompts.encode_prompts`, which runs in a child process."""
    with _lock:
        return _run_child(pickle.dumps((model, tuple(prompts), settings)))


@lru_cache(maxsize=8)  # a category is usually added right after its preview
def _run_child(request: bytes) -> Vectors:
    command = [sys.executable, "-P", "-m", "figleaf.registry.siglip"]
    try:
        child = subprocess.run(
            command, input=request, capture_output=True, timeout=TIMEOUT_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        raise FigleafError(f"encoding the prompts took over {TIMEOUT_SECONDS} seconds") from None
    except subprocess.CalledProcessError as error:
        log.error("the text tower failed: %s", error.stderr.decode(errors="replace"))
        raise FigleafError(
            f"the process that encodes prompts exited with status {error.returncode}. It needs "
            "about 1 GB of memory; see the server's log"
        ) from None
    result: Vectors | FigleafError = pickle.loads(child.stdout)
    if isinstance(result, FigleafError):
        raise result
    return result
