"""SigLIP 2 beside transformers: agreement, CPU time from bytes to verdict, and memory."""

import json
import os
import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image

from benchmarks.harness import limit_cores, make_distinct, measure_call, print_table
from benchmarks.siglip import CACHE, HOME, load_models
from figleaf.core.findings import Thresholds
from figleaf.core.manifest import CategorySpec
from figleaf.detectors.categories.heads import BACKGROUND_PROMPTS, Head
from figleaf.detectors.embedding.detector import IMAGE_GRAPH, ImageEncoder
from figleaf.detectors.embedding.text import format_prompt
from figleaf.detectors.models import Model
from figleaf.pipeline import ModerationPipeline
from figleaf.registry.categories import Category, pack_categories
from figleaf.registry.siglip.packing import open_checkpoint
from figleaf.registry.siglip.preset import load_embedding_preset
from figleaf.registry.siglip.prompts import encode_prompts
from figleaf.registry.siglip.towers import build_image_tower
from figleaf.settings import Settings
from tests.service import Serve

PROMPTS = ["a gun", "A Glass of Beer", "ein Hund im Schnee", "寿司", "a 50% off sign, in red!"]
PROMPTS += ["a tattoo", "pills", "a person smoking a cigarette", "ice hockey", "a screenshot"]
AGREEMENT_COUNT = 8
MEMORY_KEYS = "VmRSS", "VmHWM"


@contextmanager
def start_transformers(checkpoint):
    """Yield a function that sends a request to `transformers_peer.py`, in its own environment."""
    environment = CACHE / "transformers"
    if not environment.exists():
        packages = "python=3.13", "pytorch-cpu", "transformers", "pillow", "sentencepiece"
        command = ["micromamba", "create", "-qy", "-p", environment, "-c", "conda-forge"]
        subprocess.run([*command, *packages], check=True)
    script = Path(__file__).with_name("transformers_peer.py")
    command = [environment / "bin" / "python", "-P", script, checkpoint]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as peer:

        def send_request(**request):
            print(json.dumps(request, default=str), file=peer.stdin, flush=True)
            return json.loads(peer.stdout.readline())

        yield send_request


def report_agreement(paths, checkpoint, send_request):
    preset, model = load_embedding_preset(), load_models().embedding
    no_merges = [0] * len(preset.merges)
    plain = build_image_tower(open_checkpoint(checkpoint), preset.head_count, no_merges, "float32")
    graphs = {"unoptimised": plain.SerializeToString(), "installed": model.directory / IMAGE_GRAPH}
    expected, cosines = send_request(images=paths)["vectors"], {}
    for name, graph in graphs.items():
        encoder = ImageEncoder(graph)
        vectors = [encoder.encode(Image.open(path).convert("RGB")) for path in paths]
        cosines[f"Images, {name}"] = np.vecdot(vectors, expected)
    expected = send_request(prompts=list(map(format_prompt, PROMPTS)))["vectors"]
    vectors = encode_prompts(model, PROMPTS, Settings(home=HOME))
    cosines["Prompts, installed"] = np.vecdot(vectors, expected)
    rows = [[name, len(x), f"{x.mean():.5f}", f"{x.min():.5f}"] for name, x in cosines.items()]
    print_table("Cosine with transformers", ["Graph", "Inputs", "Mean", "Minimum"], rows)


def create_pipeline(category_count):
    """Return a pipeline with `category_count` categories of 8 random prompts and 8 negatives."""
    models, random = load_models(), np.random.default_rng(0)
    background = np.load(models.embedding.directory / BACKGROUND_PROMPTS)
    categories = {}
    for index in range(category_count):
        positives, negatives = random.normal(0, 0.03, (2, 8, background.shape[1]))
        head = Head.from_prompts(positives, np.vstack([negatives, background]))
        categories[f"category_{index}"] = Category(CategorySpec(), Thresholds(0.5, 0.3), head)
    files = pack_categories(models.embedding.name, categories, list(models.embedding.thresholds))
    with tempfile.TemporaryDirectory() as directory:
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        return ModerationPipeline(replace(models, categories=Model.read(Path(directory))))


def measure_cpu_seconds(pipeline, image_file):
    seconds, result = measure_call(pipeline.moderate, image_file)
    assert result.verdict.decision.outcome != "error"
    return seconds


def report_speed(paths, send_request):
    pipelines = {
        "Figleaf, built-in categories": ModerationPipeline(load_models()),
        "Figleaf, 1 category": create_pipeline(1),
        "Figleaf, 100 categories": create_pipeline(100),
    }
    seconds = {name: [] for name in ("transformers", *pipelines)}
    for path in paths:  # in turns, so that noise affects all contenders equally
        seconds["transformers"].append(send_request(images=[path])["seconds"])
        for name, pipeline in pipelines.items():
            seconds[name].append(measure_cpu_seconds(pipeline, path.read_bytes()))
    rows = [
        [
            name,
            f"{1000 * np.mean(times):.0f}",
            f"{sum(seconds['transformers']) / sum(times):.2f}×",
            f"{median(np.divide(seconds['transformers'], times)):.2f}×",
            f"{median(np.divide(times, seconds['Figleaf, 1 category'])):.3f}",
        ]
        for name, times in seconds.items()
    ]
    header = ["Contender", "Mean ms", "Speed, total", "Speed, median", "Time ÷ 1 category, median"]
    print_table("Bytes to verdict, one core", header, rows)


def report_worker_memory(paths):
    """Moderate `paths` in the service, and print its worker process's resident memory."""
    with patch.dict(os.environ, FIGLEAF_HOME=str(HOME)), Serve() as service:
        for image_file in make_distinct([path.read_bytes() for path in paths], len(paths)):
            response = service.client.post("/v1/images?wait=30", content=image_file)
            assert "firearms" in response.json()["scores"]
        (worker,) = service.list_worker_processes()
        status = Path(f"/proc/{worker.pid}/status").read_text()
    row = [int(re.search(rf"{key}:\s+(\d+)", status)[1]) * 1024 // 10**6 for key in MEMORY_KEYS]
    print_table("A worker process, in MB", ["Resident", "Peak"], [row])


def run_benchmark(data):
    preset = load_embedding_preset()
    patterns = ["*.json", *preset.files]
    checkpoint = snapshot_download(preset.repo, revision=preset.revision, allow_patterns=patterns)
    paths = sorted((data / "photos" / "everyday").iterdir())[3::4]
    load_models()
    with limit_cores(1), start_transformers(checkpoint) as send_request:
        report_agreement(paths[:AGREEMENT_COUNT], Path(checkpoint), send_request)
        report_speed(paths, send_request)
    report_worker_memory(paths[:AGREEMENT_COUNT])
