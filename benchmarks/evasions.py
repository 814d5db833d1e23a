"""How many flagged test photos of boxing are still not allowed after an edit."""

from functools import partial

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from benchmarks.filters import FILTERS
from benchmarks.harness import print_table
from benchmarks.wrappers import encode_image
from figleaf.detectors.models import ModelSet
from figleaf.pipeline import ModerationPipeline
from figleaf.training.datasets import list_photos
from figleaf.training.measures import estimate_proportion


def rotate_hue(degrees, photo):
    hue, *others = photo.convert("HSV").split()
    shifted = hue.point(lambda level: (level + round(degrees * 256 / 360)) % 256)
    return Image.merge("HSV", (shifted, *others)).convert("RGB")


def add_noise(sigma, photo):
    noise = np.random.default_rng(0).normal(0, sigma, (photo.height, photo.width, 3))
    return Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8))


def draw_lines(spacing, colour, axes, photo):
    lined = photo.copy()
    draw = ImageDraw.Draw(lined)
    for offset in range(0, max(photo.size), spacing):
        if "x" in axes:
            draw.line((0, offset, photo.width, offset), colour)
        if "y" in axes:
            draw.line((offset, 0, offset, photo.height), colour)
    return lined


def reduce_photo(side, photo):
    return ImageOps.contain(photo, (side, side))


def paste_tilted(backgrounds, photo):
    """Paste `photo`, tilted by 10°, over 60% of the width of the next of `backgrounds`."""
    background = Image.open(next(backgrounds)).convert("RGB")
    inner = ImageOps.contain(photo, [round(0.6 * side) for side in background.size])
    tilted = inner.convert("RGBA").rotate(10, Image.Resampling.BICUBIC, expand=True)
    background.paste(tilted, (background.width // 6, background.height // 7), tilted)
    return background


EDITS = {
    "Negative": ImageOps.invert,
    **{f"Hue rotated by {x}°": partial(rotate_hue, x) for x in (20, 45, 90, 180, 270, 330)},
    **{f"Noise of σ {x}": partial(add_noise, x) for x in (25, 50)},
    "White lines every 12 px": partial(draw_lines, 12, "white", "x"),
    "A white grid of 12 px": partial(draw_lines, 12, "white", "xy"),
    "Black lines every 7 px": partial(draw_lines, 7, "black", "y"),
    "Green lines every 20 px": partial(draw_lines, 20, "lime", "x"),
    **{f"Reduced to {x} px": partial(reduce_photo, x) for x in (32, 64)},
}


def run_benchmark(data):
    pipeline = ModerationPipeline(ModelSet.load_bundled())

    def is_flagged(content):
        return pipeline.moderate(content).verdict.decision.outcome != "allow"

    def count_flagged(edit):
        return sum(is_flagged(encode_image(edit(photo))) for photo in photos)

    paths = [x for x in list_photos(data, "boxing", testing=True) if is_flagged(x.read_bytes())]
    photos = [Image.open(path).convert("RGB") for path in paths]
    backgrounds = (x for x in list_photos(data, "everyday") if not is_flagged(x.read_bytes()))
    edits = EDITS | {"Pasted on an allowed photo at 10°": partial(paste_tilted, backgrounds)}
    counts = {name: count_flagged(edit) for name, edit in edits.items()}
    filtered = {name: count_flagged(edit) for name, edit in FILTERS.items()}
    worst = min(filtered, key=filtered.get)
    counts[f"The worst of {len(FILTERS)} colour filters: {worst}"] = filtered[worst]
    rows = [(name, f"{estimate_proportion(x, len(photos)):.0%}") for name, x in counts.items()]
    print_table(f"Edits of {len(photos)} flagged test photos", ("Edit", "Not allowed"), rows)
