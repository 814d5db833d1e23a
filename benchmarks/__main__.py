"""`python -m benchmarks DATA [PART…]`: the figures of docs/performance.md."""

import argparse
import importlib
import os
from pathlib import Path

PARTS = (
    *("peers", "formats", "costly", "kernel", "lists", "training", "video"),
    *("detectors", "interfaces", "compat"),
    *("text", "text_accuracy"),
    *("embedding", "category_accuracy", "category_heads", "reevaluation", "tenfold"),
    *("throughput", "latency", "lanes", "growth", "million", "review", "sizing", "overload"),
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("data", type=Path, help="the directory of image sets that the model card names")
parser.add_argument("parts", nargs="*", default=PARTS, help=f"default: {' '.join(PARTS)}")
arguments = parser.parse_args()

for name in [name for name in os.environ if name.startswith("FIGLEAF_")]:
    del os.environ[name]  # never a real installation
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
for part in arguments.parts:
    importlib.import_module(f"benchmarks.{part}").run_benchmark(arguments.data.resolve())
