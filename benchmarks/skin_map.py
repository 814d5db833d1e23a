"""The figures of docs/accuracy.md: what each departure from the paper brings, in 8-bit maps."""

import subprocess
import tempfile
from dataclasses import replace
from functools import partial

import cv2
import numpy as np

from benchmarks.harness import create_installation, print_table
from figleaf.detectors.models import BUNDLED
from figleaf.detectors.skin.model import SkinModel, context, tfom
from figleaf.training.skin import dataset, tables
from figleaf.training.skin.evaluation import Roc, count_levels
from tests.service import FIGLEAF

SETS = ("ccp-test", "hgr")


def run_benchmark(data):
    model = SkinModel.load(BUNDLED / "skin")
    fitted_on = dataset.find_examples(data / "skin" / "ccp-train")[::4]
    pairs = sum(tables.count_pairs(dataset.load_example(example).whole) for example in fitted_on)
    fine = replace(model, network=None)
    methods = {
        "Colour alone (depth 0)": replace(model, depth=0).compute_map,
        "Equations 8 and 10 to the letter, one sweep": partial(compute_literal_map, model, pairs),
        "Tempered, two sweeps": replace(fine, calibration=np.float32([(1, 0)] * 6)).compute_map,
        "Tempered and calibrated": fine.compute_map,
    }
    columns = [measure_recall(data / "skin" / name, methods.values()) for name in SETS]
    rows = zip([*methods, "With the coarse scale: `scan --maps`"], *columns, strict=True)
    print_table("Skin found at 5% false positives", ("Map", *SETS), rows)


def measure_recall(directory, methods):
    counts = 0
    with create_installation(), tempfile.TemporaryDirectory() as maps:
        subprocess.run([FIGLEAF, "scan", directory / "images", "--maps", maps], capture_output=True)
        for example in dataset.find_examples(directory):
            marked = dataset.load_example(example).whole
            written = cv2.imread(f"{maps}/{example.image.name}.png", cv2.IMREAD_GRAYSCALE)
            made = [*(method(marked.pixels) for method in methods), written]
            fitted = (dataset.LabelledImage.from_mask(each, marked.skin) for each in made)
            counts += np.array([count_levels(each.pixels, each.skin) for each in fitted])
    return [f"{Roc.from_counts(each).found:.1%}" for each in counts]


def compute_literal_map(model, pairs, pixels):
    """Apply equations 8 and 10 literally: the neighbour's colour cancels, leaving q(Δ | y_s).

    It gets the calibration of one sweep, so that 8 bits are no handicap.
    """
    other, skin = tables.estimate_densities(pairs.sum(axis=1)) + 1e-7
    odds = replace(model, depth=0, calibration=np.float32([(1, 0)] * 6)).compute_log_odds(pixels)
    for turns in range(4):
        turned = np.rot90(pixels, turns).copy()
        bins = np.zeros(odds.size, np.uint16)
        tfom.compute_gradient_bins(turned.ravel(), 1, bins)
        bins = bins.reshape(turned.shape[:2])[:, :-1]
        np.rot90(odds, turns)[:, :-1] += np.log(skin / other)[bins]
    slope, offset = model.calibration[1]
    return context.to_skin_map(slope * odds + offset)
