"""Converts a file's colours to sRGB, the colour space that the skin tables are fitted in."""

import io
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Self, cast

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from figleaf.media.pixels import Rgb

Conversion = Callable[[Rgb], Rgb]
Floats = NDArray[np.float64]
Point = tuple[float, float]  # a chromaticity

LEVELS = np.arange(256) / 255
WHITE = 65535  # linear light is carried in 16 bits
MAX_PROFILE_BYTES = 4 * 2**20  # the largest printing profiles have about 3 MB

# Chromaticities of red, green and blue by their code in ITU-T H.273. White is D65 in all.
PRIMARIES = {
    1: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),  # sRGB
    9: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),  # BT.2020
    12: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),  # Display P3
}
LINEAR, PQ, HLG = 8, 16, 18  # transfer codes; the others are close to the sRGB curve
ADOBE_RGB = (0.640, 0.330), (0.210, 0.710), (0.150, 0.060)
D65 = 0.3127, 0.3290
# From XYZ to the cone responses in which ICC profiles adapt a white point.
BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
# The gamuts of cameras and phones. Without its profile, such a photo only looks a little duller.
STANDARD_GAMUTS = PRIMARIES[1], PRIMARIES[12], ADOBE_RGB
# The tolerances around these, which admit Apple's older profiles with a gamma of 1.8.
STANDARD_CURVE_LEVELS, STANDARD_MATRIX_ERROR = 21, 0.06
SMALL_GAMUT_WEIGHT = 0.78  # of each channel in itself, in the profile of an older laptop's screen
STANDARD_GREY_LEVELS = 36  # admits the dot gain profiles of image editors

_PROFILE_CODES = re.compile(rb"cicp\0{4}(.)(.)", re.DOTALL)


@dataclass(frozen=True)
class CurvesAndMatrix:
    """The conversion that nearly every RGB profile describes, at eight times LittleCMS's speed."""

    to_linear: NDArray[np.uint16]
    matrix: Floats

    @classmethod
    def from_curve(cls, curve: Floats, matrix: Floats) -> Self:
        return cls(np.rint(curve.clip(0, 1) * WHITE).astype(np.uint16), matrix)

    def __call__(self, rgb: Rgb) -> Rgb:
        linear = cv2.transform(cv2.LUT(rgb, self.to_linear), self.matrix)
        return cast(Rgb, cv2.LUT(linear, _build_encoding_table()))

    @cached_property
    def is_standard(self) -> bool:
        levels = _build_encoding_table()[self.to_linear]
        errors = [np.abs(self.matrix - _compute_matrix(x)).max() for x in STANDARD_GAMUTS]
        errors.append(self._measure_small_gamut_error())
        curve_error = np.abs(levels - np.arange(256)).max()
        return bool(curve_error <= STANDARD_CURVE_LEVELS and min(errors) <= STANDARD_MATRIX_ERROR)

    def _measure_small_gamut_error(self) -> float:
        """Return how far the matrix is from one that keeps white, and desaturates only a little."""
        excess = np.eye(3) * SMALL_GAMUT_WEIGHT - self.matrix
        return float(max(excess.max(), np.abs(self.matrix.sum(axis=1) - 1).max()))


def is_standard(conversion: Conversion | None) -> bool:
    """Return whether `conversion` is from one of `STANDARD_GAMUTS`, and so can hide nothing."""
    return conversion is None or (
        isinstance(conversion, CurvesAndMatrix) and conversion.is_standard
    )


def is_mild_curve(conversion: Conversion | None) -> bool:
    """Return whether `conversion` is only a tone curve, and keeps most levels distinct."""
    if not isinstance(conversion, CurvesAndMatrix) or not np.allclose(conversion.matrix, np.eye(3)):
        return False
    return len(np.unique(_build_encoding_table()[conversion.to_linear])) > 128


def list_profile_conversions(profile: bytes | None) -> list[Conversion | None]:
    """Return the conversion of the ICC `profile`, and that of its H.273 codes if it has any."""
    if not profile:
        return []
    if profile.startswith(b"GRAY", 16):  # only some viewers apply it
        return [None, _from_grey_profile(profile) if len(profile) <= MAX_PROFILE_BYTES else None]
    codes = _PROFILE_CODES.search(profile)
    return [from_profile(profile), *([from_codes(ord(codes[1]), ord(codes[2]))] if codes else [])]


def from_profile(profile: bytes | None) -> Conversion | None:
    """Return the conversion for the RGB ICC `profile`, or None if it is a no-op or unreadable."""
    return _from_profile(profile) if profile and len(profile) <= MAX_PROFILE_BYTES else None


def from_cmyk(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Convert the CMYK `image` to sRGB, through the ICC `profile` if that is usable."""
    transform = profile and len(profile) <= MAX_PROFILE_BYTES and _build_transform(profile, "CMYK")
    return transform.apply(image) if transform else image.convert("RGB")


@lru_cache(maxsize=16)
def from_codes(primaries: int, transfer: int) -> Conversion | None:
    """Return the conversion for the H.273 codes `primaries` and `transfer`, or None for sRGB.

    HEIC, AVIF and PNG files may have these instead of an ICC profile.
    """
    if primaries not in (9, 12) and transfer not in (LINEAR, PQ, HLG):
        return None
    matrix = _compute_matrix(PRIMARIES.get(primaries, PRIMARIES[1]))
    return CurvesAndMatrix.from_curve(_compute_transfer_curve(transfer), matrix)


def from_gamma(gamma: float, coordinates: Sequence[float] = ()) -> Conversion | None:
    """Return the conversion for a PNG's gAMA and cHRM chunks, which browsers apply.

    `coordinates` are x and y of white, red, green and blue. A `gamma` of 0 means sRGB's curve.
    """
    matrix = np.eye(3)
    if coordinates:
        white, *primaries = zip(coordinates[::2], coordinates[1::2], strict=True)
        with suppress(ZeroDivisionError, np.linalg.LinAlgError):
            matrix = _compute_matrix(primaries, white)
    is_srgb_curve = gamma <= 0 or abs(gamma * 2.2 - 1) < 0.05
    if is_srgb_curve and np.allclose(matrix, np.eye(3), atol=0.01):
        return None
    curve = _compute_srgb_curve() if is_srgb_curve else LEVELS ** (1 / gamma)
    return CurvesAndMatrix.from_curve(curve, matrix)


@lru_cache(maxsize=16)
def _from_profile(profile: bytes) -> Conversion | None:
    if (transform := _build_transform(profile, "RGB")) is None:
        return None

    def convert_exactly(rgb: Rgb) -> Rgb:
        return np.asarray(transform.apply(Image.fromarray(rgb)))

    if b"A2B" in profile or b"D2B" in profile:  # a look-up table can do anything between probes
        return convert_exactly
    # Names and tags can be wrong, so a profile is classified by its effect on every level.
    probe = np.random.default_rng(0).integers(0, 256, (1, 4096, 3), np.uint8)
    expected = convert_exactly(probe)
    if _is_close(expected, probe, 0.5):
        return None
    cube = np.moveaxis(np.mgrid[0:256:17, 0:256:17, 0:256:17], 0, -1).reshape(1, -1, 3)
    cube = np.ascontiguousarray(cube, np.uint8)  # the fit is checked on other colours than its own
    fitted = _fit_conversion(convert_exactly, cube[0], convert_exactly(cube)[0])
    return fitted if _is_close(expected, fitted(probe), 0.75) else convert_exactly


@lru_cache(maxsize=16)
def _from_grey_profile(profile: bytes) -> Conversion | None:
    """Return the tone curve of the grey `profile`, or None if it is unreadable or a usual one."""
    if (transform := _build_transform(profile, "L")) is None:
        return None
    ramp = np.arange(256, dtype=np.uint8)
    levels = np.asarray(transform.apply(Image.fromarray(ramp[None])))[0, :, 1]
    if np.abs(levels - np.arange(256)).max() <= STANDARD_GREY_LEVELS:
        return None
    return CurvesAndMatrix.from_curve(_compute_srgb_curve()[levels], np.eye(3))


def _is_close(first: Rgb, second: Rgb, mean_levels: float) -> bool:
    difference = cv2.absdiff(first, second)
    return bool(difference.mean() < mean_levels and difference.max() < 24)


def _fit_conversion(exact: Conversion, inputs: Rgb, expected: Rgb) -> CurvesAndMatrix:
    """Approximate `exact`: fit the curve to greys, and the matrix to the unclipped `inputs`."""
    greys = np.repeat(np.arange(256, dtype=np.uint8), 3).reshape(1, 256, 3)
    light = _compute_srgb_curve()
    curve = light[exact(greys)[0]].mean(axis=1)
    is_unclipped = ((expected > 0) & (expected < 255)).all(axis=1)
    matrix = np.linalg.lstsq(curve[inputs[is_unclipped]], light[expected[is_unclipped]])[0]
    return CurvesAndMatrix.from_curve(curve, np.asarray(matrix.T, np.float64))


@lru_cache(maxsize=4)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None  # viewers also ignore a profile that is invalid or for another mode


def _compute_srgb_curve() -> Floats:
    return np.where(LEVELS <= 0.04045, LEVELS / 12.92, ((LEVELS + 0.055) / 1.055) ** 2.4)


@cache
def _build_encoding_table() -> NDArray[np.uint8]:
    levels = np.interp(np.arange(WHITE + 1) / WHITE, _compute_srgb_curve(), np.arange(256))
    return np.rint(levels).astype(np.uint8)


def _compute_transfer_curve(transfer: int) -> Floats:
    """Return the linear light of each level under the H.273 code `transfer`.

    For HDR, reference white (ITU-R BT.2408) maps to 1.
    """
    if transfer == PQ:
        root = LEVELS ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return ratio ** (1 / 0.1593017578125) * 10_000 / 203
    if transfer == HLG:
        bright = (np.exp((LEVELS - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(LEVELS <= 0.5, LEVELS**2 / 3, bright) ** 1.2 * 1_000 / 203
    return LEVELS if transfer == LINEAR else _compute_srgb_curve()


def _compute_matrix(primaries: Sequence[Point], white: Point = D65) -> Floats:
    """Return the matrix from linear `primaries` to linear sRGB, with `white` adapted to D65."""

    def to_xyz(x: float, y: float) -> Floats:
        return np.array([x / y, 1, (1 - x - y) / y])

    def compute_xyz_matrix(points: Sequence[Point], neutral: Point) -> Floats:
        columns = np.array([to_xyz(*point) for point in points]).T
        return cast(Floats, columns * np.linalg.solve(columns, to_xyz(*neutral)))

    scales = (BRADFORD @ to_xyz(*D65)) / (BRADFORD @ to_xyz(*white))
    adaptation = np.linalg.solve(BRADFORD, scales[:, None] * BRADFORD)
    adapted = adaptation @ compute_xyz_matrix(primaries, white)
    return np.asarray(np.linalg.solve(compute_xyz_matrix(PRIMARIES[1], D65), adapted), np.float64)
