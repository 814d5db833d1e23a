"""`python -m benchmarks.video_accuracy DATA`: inserted frames and false positives in pans."""

import argparse
import io
import random
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import print_table
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from tests.media.videos import crop_to_fill, encode_video, iter_pan

SIZE, FRAME_RATE, FRAME_COUNT = (384, 216), 24, 240
NEGATIVE_SETS = "everyday", "nature", "food", "sport"


def read_pixels(path):
    return np.asarray(Image.open(path).convert("RGB"))


def moderate_pixels(pipeline, pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=0)
    return pipeline.moderate(file.getvalue()).verdict


def moderate_frames(pipeline, frames):
    return pipeline.moderate(encode_video(frames, rate=FRAME_RATE)).verdict


def get_codes(verdict):
    return {reason.code for reason in verdict.decision.reasons}


def measure_pans(pipeline, paths):
    """Print how often `paths` are flagged as stills and as pans. Return those never flagged."""
    counts, allowed = {"Stills": Counter(), "Pans": Counter()}, []
    for path in paths:
        still = pipeline.moderate(path.read_bytes()).verdict
        pan = moderate_frames(pipeline, iter_pan(read_pixels(path), SIZE, FRAME_COUNT))
        for name, verdict in (("Stills", still), ("Pans", pan)):
            counts[name].update([*get_codes(verdict), verdict.decision.outcome])
        if not (get_codes(still) | get_codes(pan)):
            allowed.append(path)
    columns = "review", "bare_skin", "no_colour"
    rows = [[name, *(count[column] for column in columns)] for name, count in counts.items()]
    print_table(f"{len(paths)} harmless photos", ["As", *columns], rows)
    return allowed


def measure_insertions(pipeline, backgrounds, paths, case_count):
    """Insert each of `paths` that is flagged as a still into a pan, and print the recall."""
    generator, counts = random.Random(0), Counter()
    for path in paths:
        inserted = crop_to_fill(read_pixels(path), SIZE)
        if "bare_skin" not in get_codes(moderate_pixels(pipeline, inserted)):
            continue
        frames = list(iter_pan(read_pixels(generator.choice(backgrounds)), SIZE, FRAME_COUNT))
        frames[index := generator.randrange(FRAME_COUNT)] = inserted
        verdict = moderate_frames(pipeline, frames)
        counts["Cases"] += 1
        counts["Scored"] += any(view.frame_index == index for view in verdict.findings.views)
        counts["Flagged at the timestamp"] += any(
            reason.code == "bare_skin"
            and abs(reason.view.timestamp_seconds - index / FRAME_RATE) < 0.002
            for reason in verdict.decision.reasons
        )
        if counts["Cases"] == case_count:
            break
    print_table("One inserted frame", list(counts), [counts.values()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--step", type=int, default=1, help="use every STEP-th test photo")
    arguments = parser.parse_args()
    photos, pipeline = arguments.data / "photos", ModerationPipeline(ModelSet.load_bundled())
    negatives = [path for name in NEGATIVE_SETS for path in sorted((photos / name).iterdir())[3::4]]
    backgrounds = measure_pans(pipeline, negatives[:: arguments.step])
    positives = sorted((photos / "boxing").iterdir())
    measure_insertions(pipeline, backgrounds, positives, 100 // arguments.step)


if __name__ == "__main__":
    main()
