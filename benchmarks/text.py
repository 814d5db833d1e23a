"""The CPU time of reading text beside RapidOCR's defaults, and that of a long keyword list."""

import random
import string
from collections import Counter
from dataclasses import replace
from functools import partial
from statistics import median

from rapidocr import RapidOCR

from benchmarks.harness import limit_cores, measure_call, print_table, read_photos
from benchmarks.text_accuracy import count_words, read_labelled
from figleaf.core.decision import decide_outcome
from figleaf.core.findings import OCR
from figleaf.core.upload_options import MAX_CAPTION_LENGTH
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from tests.text.drawing import POLICY, SCAM

KEYWORD_COUNT = 10_000
ROUNDS = 50
PEER_OPTIONS = {
    "EngineConfig.onnxruntime.intra_op_num_threads": 1,
    "EngineConfig.onnxruntime.inter_op_num_threads": 1,
    "Global.log_level": "error",
}


def run_benchmark(data):
    pipeline, peer = ModerationPipeline(ModelSet.load_bundled()), RapidOCR(params=PEER_OPTIONS)
    readers = {
        "RapidOCR": lambda file: peer(file).txts or (),
        "Figleaf": lambda file: pipeline.moderate(file, POLICY).verdict.findings.list_texts(OCR),
    }
    sets = {
        "photos/everyday": [(photo, "") for photo in read_photos(data, "everyday")[3::8]],
        "text/words": read_labelled(data / "text" / "words")[::2],
    }
    with limit_cores(1):
        rows = [(name, *compare_readers(readers, images)) for name, images in sets.items()]
        header = "Images", "RapidOCR", "Figleaf, bytes to verdict", "Ratio"
        print_table("Reading text, one core", header, rows)
        measure_keywords(pipeline.moderate(sets["text/words"][1][0], POLICY).verdict.findings)


def compare_readers(readers, images):
    """Run `readers` in turns on `images`. Return a cell for each, and the ratio of their times."""
    milliseconds, words = Counter(), {name: Counter() for name in readers}
    for read in readers.values():
        read(images[0][0])  # loads the networks
    for image_file, label in images:
        for name, read in readers.items():
            seconds, texts = measure_call(read, image_file)
            milliseconds[name] += 1000 * seconds / len(images)
            words[name] += count_words(label, " ".join(texts))
    cells = [
        f"{milliseconds[name]:.0f} ms" + (f", {x['read'] / x['total']:.1%} of words" if x else "")
        for name, x in words.items()
    ]
    return *cells, f"{milliseconds['RapidOCR'] / milliseconds['Figleaf']:.1f}×"


def measure_keywords(findings):
    rng = random.Random(0)

    def create_words(count, min_length):
        lengths = rng.choices(range(min_length, 12), k=count)
        return tuple("".join(rng.choices(string.ascii_lowercase, k=x)) for x in lengths)

    rule = replace(SCAM, keywords=create_words(KEYWORD_COUNT, 4))
    policies, rows = (POLICY, replace(POLICY, text_rules=(rule,))), []
    for length in 280, MAX_CAPTION_LENGTH:
        caption = " ".join(create_words(length, 2))[:length]
        calls = [partial(decide_outcome, findings, x, caption=caption) for x in policies]
        rounds = [[1000 * measure_call(call)[0] for call in calls] for _ in range(ROUNDS)]
        rows.append((f"{length:,}", *(f"{median(x):.2f} ms" for x in zip(*rounds, strict=True))))
    header = "Characters of the caption", "1 keyword", f"{KEYWORD_COUNT:,} keywords"
    print_table("One decision, with a domain, `phone` and `email`", header, rows)
