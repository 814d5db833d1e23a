"""The real SigLIP 2, from the hub to verdicts. It downloads 1.5 GB, so it runs only in CI."""

import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageDraw

from figleaf.detectors.embedding.detector import EmbeddingDetector
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.registry.siglip.prompts import encode_prompts
from figleaf.settings import load_settings
from tests.needs import IS_CI, require_data_directory
from tests.service import FIGLEAF

pytestmark = pytest.mark.skipif(not IS_CI, reason="downloads 1.5 GB; set CI=true to run it")


@pytest.fixture
def models():
    result = subprocess.run([FIGLEAF, "models", "pull", "siglip2"], capture_output=True, text=True)
    if rejection := re.search(r"the hub answered 40[134]", result.stderr):
        pytest.skip(f"siglip2 is unavailable: {rejection[0]}")
    assert result.returncode == 0, result.stderr
    yield catalog.load_active_models(load_settings())
    shutil.rmtree(load_settings().home)  # pytest would keep its 1 GB


def draw_shape(colour, shape):
    image = Image.new("RGB", (300, 300), "white")
    draw = ImageDraw.Draw(image)
    (draw.ellipse if shape == "circle" else draw.rectangle)((60, 60, 240, 240), colour)
    return image


@pytest.mark.timeout(600)
def test_real_weights_match_prompts_and_flag_categories(models):
    shapes = [(colour, shape) for colour in ("red", "blue") for shape in ("circle", "square")]
    prompts = encode_prompts(models.embedding, [f"a {colour} {shape}" for colour, shape in shapes])
    encoder = EmbeddingDetector(models.embedding).encoder
    images = np.array([encoder.encode(draw_shape(*each)) for each in shapes])
    assert (images @ prompts.T).argmax(axis=1).tolist() == [0, 1, 2, 3]

    pipeline, data = ModerationPipeline(models), require_data_directory()

    def list_reason_codes(directory):
        paths = sorted((data / directory).iterdir())[::5][:5]
        decisions = (pipeline.moderate(path.read_bytes()).verdict.decision for path in paths)
        return [reason.code for decision in decisions for reason in decision.reasons]

    for name in ("firearms", "drugs"):
        assert list_reason_codes(f"categories/{name}").count(name) >= 4
    assert not models.embedding.score_names & set(list_reason_codes("photos/nature"))
