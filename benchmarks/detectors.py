"""The CPU time of each detector for one image, and of the usual sets of detectors."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from unittest.mock import patch

from benchmarks.harness import (
    create_installation,
    limit_cores,
    measure_call,
    print_table,
    read_photos,
)
from benchmarks.siglip import load_models
from figleaf.core.findings import OCR, QR_CODE
from figleaf.core.policy import DEFAULT_POLICY
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from figleaf.registry import catalog
from figleaf.settings import load_settings
from tests.text.drawing import POLICY as TEXT_POLICY

SKIN, NETWORK, SIGLIP = "Skin stack", "With `open-nsfw`", "With `siglip2`"
BOTH, TEXT = "With both", "With a text rule"
STAGES = {  # by row: the set-up that it is measured in, and its stages
    "Decoding and views": (SKIN, "decode"),
    "Skin map and features": (SKIN, "skin_map", "features"),
    "`bare_skin`": (SKIN, "classifiers"),
    "PDQ": (SKIN, "pdq"),
    "`open-nsfw`": (NETWORK, "network"),
    "`siglip2`": (SIGLIP, "embedding"),
    "Ten categories": (SIGLIP, "categories"),
    "OCR": (TEXT, OCR),
    "QR codes": (TEXT, QR_CODE),
}
SKIN_ROUNDS = 5  # it is so short that one round would mostly time cold caches


def create_set_ups():
    with create_installation(network=True):
        models = catalog.load_active_models(load_settings())
        skin = ModerationPipeline(ModelSet.load_bundled())
        both = replace(load_models(), networks=models.networks)
        return {
            SKIN: (skin, DEFAULT_POLICY),
            NETWORK: (ModerationPipeline(models), DEFAULT_POLICY),
            SIGLIP: (ModerationPipeline(load_models()), DEFAULT_POLICY),
            BOTH: (ModerationPipeline(both), DEFAULT_POLICY),
            TEXT: (skin, TEXT_POLICY),
        }


def measure_set_ups(set_ups, image_files):
    """Return the mean milliseconds of each stage and of the whole verdict, by set-up."""
    milliseconds = defaultdict(Counter)
    for name, (pipeline, policy) in set_ups.items():
        pipeline.moderate(image_files[0], policy)  # loads what the policy needs
        sample = image_files * (SKIN_ROUNDS if name == SKIN else 1)
        for image_file in sample:
            seconds, result = measure_call(pipeline.moderate, image_file, policy)
            for stage, value in (result.verdict.stage_seconds | {"total": seconds}).items():
                milliseconds[name][stage] += 1000 * value / len(sample)
    return milliseconds


def run_benchmark(data):
    samples = read_photos(data, "everyday")[3::4], read_photos(data, "phone")
    with limit_cores(1), patch("figleaf.detectors.base.perf_counter", time.process_time):
        set_ups = create_set_ups()
        results = [measure_set_ups(set_ups, image_files) for image_files in samples]
    rows = STAGES | {f"Whole verdict: {name.lower()}": (name, "total") for name in set_ups}
    print_table(
        "CPU milliseconds for one image",
        ["Detector", "Web photo", "12 MP"],
        [
            [row, *(f"{sum(each[name][x] for x in stages):.2f}" for each in results)]
            for row, (name, *stages) in rows.items()
        ],
    )
