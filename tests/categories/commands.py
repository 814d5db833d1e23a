"""Runs `figleaf categories`, and creates abstract images for it."""

import json

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from figleaf.cli.main import app
from tests.media.images import encode_image

BLUE, GREEN = (30, 60, 200), (40, 190, 60)


def run_categories(*arguments):
    return CliRunner().invoke(app, ["categories", *map(str, arguments)], catch_exceptions=False)


def read_json_lines(*arguments):
    return list(map(json.loads, run_categories(*arguments, "--json").stdout.splitlines()))


def list_names():
    return [row["name"] for row in read_json_lines("list")]


def create_noise(colour, seed):
    """Return a PNG of coarse noise around `colour`."""
    cells = np.random.default_rng(seed).normal(colour, 15, (4, 4, 3)).clip(0, 255)
    return encode_image(Image.fromarray(cells.astype(np.uint8)).resize((64, 64)), "PNG")


def write_examples(directory, colour, count):
    for seed in range(count):
        (directory / f"{seed}.png").write_bytes(create_noise(colour, 1000 + seed))
    return directory
