"""Skin segmentation datasets: images/NAME.jpg with masks/NAME.png."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from stat import S_ISDIR

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from figleaf.core.errors import FigleafError, ModerationError
from figleaf.core.limits import DEFAULT_LIMITS
from figleaf.media import files
from figleaf.media.pixels import SIDE, Floats, Rgb
from figleaf.media.stream import ViewStream
from figleaf.runtime import parallel, terminal
from figleaf.runtime.paths import get_file_mode, read_regular_file
from figleaf.training.datasets import SkippedImage

type Mask = NDArray[np.bool_]

LAYOUT_HINT = "a skin dataset has images/NAME.jpg and masks/NAME.png, in which white is skin"
MASK_FORMATS = ["PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM"]
DETAIL_SIDE = 2 * SIDE  # the short side kept for close crops, if the image is that large
MASK_ERRORS = ModerationError, OSError, ValueError, SyntaxError, Image.DecompressionBombError
TONES = ("dark", "brown", "tan", "intermediate", "light", "very light")
TONE_BOUNDS = (-30, 10, 28, 41, 55)  # the conventional bounds between TONES, in degrees


@dataclass(frozen=True)
class Example:
    """The paths of an image and its mask."""

    image: Path
    mask: Path | None  # None for an image without skin


@dataclass(frozen=True)
class LabelledImage:
    """RGB pixels, shape (height, width, 3), and their skin mask, shape (height, width)."""

    pixels: Rgb
    skin: Mask

    @classmethod
    def from_mask(cls, pixels: Rgb, skin: Mask) -> LabelledImage:
        """Return `pixels` with the mask `skin` resized to match, by majority of area."""
        levels = skin.astype(np.uint8) * np.uint8(255)
        resized = cv2.resize(levels, pixels.shape[1::-1], interpolation=cv2.INTER_AREA)
        return cls(pixels, resized > 127)


@dataclass(frozen=True)
class LoadedExample:
    """An example decoded at two resolutions."""

    example: Example
    whole: LabelledImage  # at the resolution that the skin model runs at
    detail: LabelledImage  # with a short side of up to DETAIL_SIDE


def is_skin_dataset(directory: Path) -> bool:
    return bool(_find_subdirectory(directory, "images") and _find_subdirectory(directory, "masks"))


def find_examples(directory: Path) -> list[Example]:
    """Return the examples in `directory` by name, then those of its optional no-skin/."""
    images, masks = _find_subdirectory(directory, "images"), _find_subdirectory(directory, "masks")
    if not images or not masks:
        missing = "masks/" if images else "images/"
        cause = f"has no {missing} directory" if directory.is_dir() else "is not a directory"
        raise FigleafError(f"{directory} {cause}; {LAYOUT_HINT}")
    masks_by_name = defaultdict(list)
    for mask in files.list_images(masks):
        masks_by_name[_to_match_key(mask.relative_to(masks).with_suffix(""))].append(mask)

    examples, unlabelled = [], []
    for image in files.list_images(images):
        name = image.relative_to(images)
        stem = _to_match_key(name.with_suffix(""))
        matches = (
            masks_by_name[_to_match_key(name)]
            or masks_by_name[stem]
            or masks_by_name[f"{stem}_mask"]
        )
        if len(matches) > 1:
            raise FigleafError(f"{image} has two masks, {matches[0]} and {matches[1]}")
        if matches:
            examples.append(Example(image, matches[0]))
        else:
            unlabelled.append(image)
    if unlabelled:
        suffix = f" (nor have {len(unlabelled) - 1:,} more)" if unlabelled[1:] else ""
        raise FigleafError(f"{unlabelled[0]} has no mask in {masks}{suffix}; {LAYOUT_HINT}")
    if not examples:
        raise FigleafError(f"{images} contains no images")
    if no_skin := _find_subdirectory(directory, "no-skin"):
        examples += [Example(path, None) for path in files.list_images(no_skin)]
    return examples


def map_examples[Result](
    function: Callable[[LoadedExample], Result],
    examples: Sequence[Example],
    description: str,
    jobs: int | None,
    on_skip: Callable[[SkippedImage], object] | None = None,
) -> Iterator[Result]:
    """Yield `function` of each loaded example, in order, computed in `jobs` processes.

    Each process loads one example at a time. Unreadable examples are passed to `on_skip` instead.
    """
    task = partial(_load_and_apply, function)
    results = parallel.map_in_processes(task, examples, jobs, on_crash=_skip_crashed_example)
    for result in terminal.track_progress(results, description, len(examples)):
        if not isinstance(result, SkippedImage):
            yield result
        elif on_skip:
            on_skip(result)


def _load_and_apply[Result](
    function: Callable[[LoadedExample], Result], example: Example
) -> Result | SkippedImage:
    try:
        loaded = load_example(example)
    except ModerationError as error:
        return SkippedImage(str(example.image), error.reason.detail)
    return function(loaded)


def _skip_crashed_example(example: Example, cause: str) -> SkippedImage:
    return SkippedImage(str(example.image), f"the process that read it {cause}")


def load_example(example: Example) -> LoadedExample:
    """Decode the image and the mask of `example`.

    Raises ModerationError for an unreadable file, and FigleafError for an invalid mask.
    """
    content = read_regular_file(example.image, DEFAULT_LIMITS.max_bytes)
    stream = ViewStream(content, min_side=DETAIL_SIDE)
    view, *_ = stream
    size = stream.image.width, stream.image.height
    skin = _read_mask(example.mask, size) if example.mask else np.zeros((1, 1), bool)
    whole = LabelledImage.from_mask(view.pixels, skin)
    return LoadedExample(example, whole, LabelledImage.from_mask(np.array(view.detail), skin))


def _read_mask(path: Path, size: tuple[int, int]) -> Mask:
    """Return the boolean mask at `path`, whose upright (width, height) must equal `size`."""
    try:
        content = read_regular_file(path, DEFAULT_LIMITS.max_bytes)
        with Image.open(io.BytesIO(content), formats=MASK_FORMATS) as file:
            if sorted(file.size) == sorted(size):  # a mask of the wrong size is not decoded
                ImageOps.exif_transpose(file, in_place=True)
            if file.size != size:
                raise FigleafError(
                    f"the mask {path} is {file.width}×{file.height}, "
                    f"but its image, when upright, is {size[0]}×{size[1]}"
                )
            levels = _extract_levels(file)
    except MASK_ERRORS as error:
        cause = "it is not an image" if isinstance(error, UnidentifiedImageError) else error
        raise ModerationError("unreadable", f"its mask {path} cannot be read: {cause}") from None

    max_level = float(levels.max())
    is_intermediate = ((levels > 0.1 * max_level) & (levels < 0.8 * max_level)).astype(np.uint8)
    # Soft edges and JPEG ringing are thin, so erosion removes them but not a third class.
    if cv2.erode(is_intermediate, np.ones((5, 5), np.uint8)).mean() > 0.01:
        raise FigleafError(f"the mask {path} has more than two shades; skin is white on black")
    return levels > max_level / 2


def _extract_levels(mask: Image.Image) -> Floats:
    """Return each pixel's brightness, or its opacity if `mask` is a transparent layer."""
    if mask.mode in ("L", "I", "I;16", "I;16B", "F") and not mask.has_transparency_data:
        return np.asarray(mask, np.float32)
    rgba = np.asarray(mask.convert("RGBA"))
    alpha, light = rgba[..., 3], rgba[..., :3].sum(axis=2, dtype=np.uint16)
    painted = light[alpha > 0]
    is_layer = alpha.min() == 0 and (not painted.size or np.ptp(painted) <= painted.max() / 2)
    return np.asarray(alpha if is_layer else np.where(alpha > 0, light, 0), np.float32)


def _find_subdirectory(directory: Path, name: str) -> Path | None:
    """Return the subdirectory of `directory` whose case-folded name is `name`, or None."""
    entries = directory.iterdir() if S_ISDIR(get_file_mode(directory)) else ()
    matches = (path for path in entries if path.name.casefold() == name)
    return min((path for path in matches if S_ISDIR(get_file_mode(path))), default=None)


def _to_match_key(name: Path) -> str:
    return name.as_posix().casefold()


def classify_tone(image: LabelledImage) -> int | None:
    """Return the index into TONES of the skin in `image`, or None if it has no skin.

    The tone is the individual typology angle of the skin's median colour, which depends on exposure
    and lighting as much as on the person.
    """
    if not image.skin.any():
        return None
    skin = image.pixels[image.skin].astype(np.float32) / 255
    lightness, _, yellow = np.median(cv2.cvtColor(skin[None], cv2.COLOR_RGB2Lab)[0], axis=0)
    return int(np.digitize(math.degrees(math.atan2(lightness - 50, yellow)), TONE_BOUNDS))
