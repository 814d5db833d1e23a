"""The image datasets that the bundled models are trained on, in the layout of their model cards."""

from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from figleaf.core.errors import FigleafError
from figleaf.media.pixels import Rgb
from figleaf.runtime.paths import get_file_mode

CLOTHES, HAIR, SKIN = 85, 170, 255  # the levels of a parts image; 0 is background
type PartLabels = NDArray[np.uint8]


@dataclass(frozen=True)
class Photo:
    kind: str  # the name of its set
    pixels: Rgb
    fold: int
    labels: NDArray[np.uint8] | None = None  # the teacher's, as in `skin/crops.py`


def list_photos(data_root: Path, name: str, *, testing: bool = False) -> list[Path]:
    """Return the test split of `photos/name` (every fourth file) if `testing`, else the rest."""
    paths = _list_files(data_root / "photos" / name)
    return [path for number, path in enumerate(paths, 1) if (number % 4 == 0) == testing]


def list_figures(data_root: Path, *, testing: bool = False) -> list[Path]:
    """Return the images of `skin/ccp-test` if `testing`, else those of `skin/ccp-train`."""
    return _list_files(data_root / "skin" / ("ccp-test" if testing else "ccp-train") / "images")


def read_figure(path: Path) -> tuple[Rgb, PartLabels]:
    """Return the photo at `path` at full size, and its part labels, shape (height, width)."""
    labels_path = path.parents[1] / "parts" / f"{path.stem}.png"
    try:
        with Image.open(path) as photo, Image.open(labels_path) as labels:
            return np.asarray(photo.convert("RGB")), np.asarray(labels.convert("L"))
    except OSError as error:
        raise FigleafError(f"cannot read {path} or its part labels: {error}") from error


def _list_files(directory: Path) -> list[Path]:
    entries = directory.iterdir() if S_ISDIR(get_file_mode(directory)) else ()
    if not (paths := sorted(path for path in entries if not path.name.startswith("."))):
        raise FigleafError(f"{directory} contains no images; the bare_skin card has the layout")
    return paths


@dataclass(frozen=True)
class SkippedImage:
    """An image that is excluded from training and evaluation, and the reason."""

    name: str
    cause: str
