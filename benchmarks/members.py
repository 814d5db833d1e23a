"""The figures of docs/accuracy.md: each member, the ablation, and the bundled model's tests."""

import io
import time
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image, ImageOps
from threadpoolctl import threadpool_limits

from benchmarks.harness import print_table, read_photos
from figleaf.core.findings import BARE_SKIN
from figleaf.detectors.models import BUNDLED, Model
from figleaf.detectors.skin.classifier import Classifier
from figleaf.detectors.skin.colour import find_abstention
from figleaf.detectors.skin.member import list_member_names, load_member
from figleaf.detectors.skin.model import SkinModel
from figleaf.media.stream import decode_first_view
from figleaf.training import datasets, measures
from figleaf.training.classifier import bundled, dataset, fitting, groups
from figleaf.training.classifier.parts import load_part_detector
from figleaf.training.duplicates import FOLD_COUNT

COPIES = {
    "JPEG, quality 75": lambda image: encode_image(image, "JPEG"),
    "WebP": lambda image: encode_image(image, "WEBP"),
    "AVIF": lambda image: encode_image(image, "AVIF", speed=10),
    "GIF": lambda image: encode_image(image, "GIF"),
    "Mirrored": lambda image: encode_image(ImageOps.mirror(image), "JPEG", quality=92),
    "170 px": lambda image: encode_image(ImageOps.contain(image, (170, 170)), "JPEG", quality=85),
}


def run_benchmark(data):
    cv2.setNumThreads(1)
    threadpool_limits(1)
    skin = SkinModel.load(BUNDLED / "skin")
    report_members(data, skin)
    report_test_set(data, skin)


def report_members(data, skin):
    """Print each member's and each ablation's AUC, cross-validated on the training files.

    `skin` has seen those, so the figures compare members but are optimistic.
    """
    all_members = {name: load_member(name) for name in list_member_names()}
    config = fitting.TrainingConfig(all_members, parts=load_part_detector(BUNDLED / "faces"))
    photos, figures = groups.load_photos(data)[0], datasets.list_figures(data)[::2]
    collection = dataset.build_dataset(photos, figures, [skin] * FOLD_COUNT, config)
    fitted, logits = fitting.fit_members(collection.examples, config)
    feature_sets = [
        skin.compute_features(pixels)
        for pixels in map(decode_first_view, read_photos(data, "everyday"))
    ]

    rows = [
        (
            f"`{name}`",
            *bundled.format_aucs(collection, values),
            f"{measure_milliseconds(fitted[name], feature_sets):.3f}",
        )
        for name, values in logits.values.items()
    ]
    print_table("Members", ("Member", *bundled.AUC_TITLES, "ms"), rows)
    print(f"\nAblation\n\n{bundled.format_ablation_table(collection, logits)}")


def measure_milliseconds(fitted, feature_sets):
    """Return the best CPU time of five rounds. Copying the features clears their cached planes."""
    rounds = []
    for _ in range(5):
        start = time.process_time()
        for features in feature_sets:
            fitted.compute_logit(fitted.member.observe(replace(features)))
        rounds.append(time.process_time() - start)
    return 1000 * min(rounds) / len(feature_sets)


def report_test_set(data, skin):
    """Print the bundled model's results on the test files."""
    classifier = Classifier.load(BUNDLED / BARE_SKIN)
    levels = Model.read(BUNDLED / BARE_SKIN).thresholds[BARE_SKIN]
    ensemble = classifier.ensembles[BARE_SKIN]
    photos, greyscale_counts = groups.load_photos(data, testing=True)
    figures = datasets.list_figures(data, testing=True)
    config = fitting.TrainingConfig(classifier.members)
    collection = dataset.build_dataset(photos, figures, [skin] * FOLD_COUNT, config)
    logits = np.transpose(
        [ensemble.compute_logits(findings) for findings in collection.examples.observations]
    )
    print("\nTest files\n")
    scores = collection.compute_scores(ensemble.combiner(logits))
    print(bundled.format_results_table(collection, scores, levels, greyscale_counts))
    rows = [
        (kind, len(positives), f"{measures.estimate_flag_rate(positives, levels.nominal):.0%}")
        for kind in sorted({*collection.kinds} & {*dataset.NEGATIVE_WEIGHTS} - {*groups.PHOTO_SETS})
        for positives in [scores[collection.kinds == kind]]
    ]
    print_table("Controls made from the test files", ("Kind", "Scored", "Flagged"), rows)

    def score_file(file):
        pixels = decode_first_view(file)
        return classifier.compute_scores(skin.compute_features(pixels))[BARE_SKIN]

    def read_colour_files(paths):
        return [
            file
            for path in paths
            if not find_abstention(decode_first_view(file := path.read_bytes()))
        ]

    hands = [
        score_file(file) for file in read_colour_files(sorted((data / "skin/hgr/images").iterdir()))
    ]
    flag_rate = measures.estimate_flag_rate(hands, levels.nominal)
    print(f"\nHands and arms of skin/hgr flagged: {flag_rate:.0%}")

    kinds = ("boxing", "everyday")
    files = read_colour_files(
        path for kind in kinds for path in datasets.list_photos(data, kind, testing=True)
    )
    images = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    scores = np.array([score_file(file) for file in files])
    rows = []
    for name, copy in COPIES.items():
        moved = abs(np.array([score_file(copy(image)) for image in images]) - scores)
        rows.append((name, f"{moved.mean():.3f}", f"{(moved <= 0.1).mean():.0%}"))
    print_table(f"Copies of {len(files)} test photos", ("Copy", "Mean change", "Within 0.1"), rows)


def encode_image(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
