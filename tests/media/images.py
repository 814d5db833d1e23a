"""Abstract images with the shading and detail of a photo, and functions to compare them."""

from functools import cache

import cv2
import numpy as np
import pytest
from PIL import Image

from benchmarks.wrappers import encode_image
from figleaf.core.errors import ModerationError
from figleaf.core.limits import DEFAULT_LIMITS, Limits
from figleaf.detectors.models import ModelSet
from figleaf.media.stream import ViewStream
from figleaf.pipeline import ModerationPipeline


def create_texture(seed=0, size=(320, 240)):
    """Return coarse noise of every hue, with fine luminance noise on top."""
    random = np.random.default_rng(seed)
    coarse = cv2.resize(random.uniform(45, 210, (6, 8, 3)), size)
    fine = cv2.resize(random.uniform(-45, 45, (size[1] // 4 + 1, size[0] // 4 + 1)), size)
    return Image.fromarray((coarse + fine[..., None]).astype(np.uint8))


def encode_animation(frames, format="GIF", **options):
    return encode_image(frames[0], format, save_all=True, append_images=frames[1:], **options)


def measure_distance(pixels, image):
    """Return the mean difference in levels at 32 × 32, where compression has little effect."""
    small = (cv2.resize(np.asarray(item), (32, 32), interpolation=3) for item in (pixels, image))
    return cv2.absdiff(*small).mean()


def decode_file(file, limits=DEFAULT_LIMITS, min_side=0):
    """Return the exhausted stream of `file`, with its views in `views`."""
    stream = ViewStream(file, limits, min_side)
    stream.views = list(stream)
    return stream


def find_view(file, image):
    """Return the view of `file` that shows `image`, or None."""
    return next(
        (view for view in decode_file(file).views if measure_distance(view.pixels, image) < 6), None
    )


def get_rejection(file, **limits):
    """Return the reason for which decoding `file` under `limits` fails."""
    with pytest.raises(ModerationError) as raised:
        decode_file(file, Limits(**limits))
    return raised.value.reason


@cache
def get_pipeline():
    return ModerationPipeline(ModelSet.load_bundled())


def get_findings(file):
    return get_pipeline().moderate(file).verdict.findings


def get_decision(file):
    return get_pipeline().moderate(file).verdict.decision
