"""Abstract images with enough detail for a PDQ hash, and their hashes."""

import hashlib
from functools import cache

import numpy as np
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.core.hashes import Hash
from figleaf.detectors import pdq
from figleaf.media.stream import ViewStream


@cache
def create_skinless_image(seed, size=(320, 240)):
    """Return a blue and green texture, which the skin detector can score and finds no skin in."""
    coarse = np.random.default_rng(seed).integers(0, 256, (18, 24, 3), np.uint8)
    coarse[..., 0] = coarse[..., 1:].min(axis=2)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encode_file(image, format="PNG", **options):
    return encode_image(image, format, **options)


def compute_fingerprint(data):
    return pdq.compute_fingerprint(ViewStream(data))


def compute_pdq(data):
    return compute_fingerprint(data).get_upright_hash("whole")


def compute_sha256(data):
    return Hash("sha256", hashlib.sha256(data).digest())
