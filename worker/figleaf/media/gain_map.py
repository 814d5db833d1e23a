"""Applies an HDR gain map: a second image that scales each pixel of the base image.

The parameters are those of ISO 21496-1, stored in its binary form or in Adobe's XMP.
"""

import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast
from xml.etree import ElementTree

import cv2
import numpy as np

from figleaf.media.pixels import Floats, Rgb

type Channels = tuple[float, ...]  # one value for all channels, or three

# The headroom of each display in stops. The last one applies any gain map in full.
DISPLAY_HEADROOMS = {"an SDR display": 0, "an HDR display": 2, "the brightest display": 64}
MIN_WEIGHT_STEP = 0.1  # displays whose weights differ by less show the same image
DISPLAY_GAMMA = 2.2
# A camera's gain map brightens what the base image shows. One that changes the local contrast by
# more than this factor plus these levels, or the hue, in this fraction of the area adds content.
CONTRAST_FACTOR, CONTRAST_LEVELS, HUE_LEVELS, CHANGED_FRACTION = 2, 16, 24, 0.03

_XMP_NAMESPACE = "{http://ns.adobe.com/hdr-gain-map/1.0/}"
_XMP_PACKET = re.compile(rb"<[\w:]*xmpmeta.*xmpmeta\s*>", re.DOTALL)
_LINEAR_LEVELS = (np.arange(256, dtype=np.float32) / 255) ** DISPLAY_GAMMA
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


@dataclass(frozen=True)
class Parameters:
    """Gains and headrooms are in stops. The defaults serve for a map without parameters."""

    base_headroom: float = 0
    alternate_headroom: float = 2
    minimum: Channels = (0,)
    maximum: Channels = (2,)
    gamma: Channels = (1,)
    base_offset: Channels = (0,)
    alternate_offset: Channels = (0,)

    def compute_weight(self, headroom: float) -> float:
        """Return the multiplier of the gains, from -1 to 1, on a display with `headroom`."""
        span = self.alternate_headroom - self.base_headroom
        fraction = min(max((headroom - self.base_headroom) / span, 0), 1) if span else 1
        return -fraction if span < 0 else fraction


def parse_iso_parameters(data: bytes) -> Parameters | None:
    """Return the parameters in the ISO 21496-1 record `data`, or None if it is invalid."""
    with suppress(struct.error, IndexError, ZeroDivisionError):
        flags = data[4]  # after two version numbers
        count = 2 + 5 * (3 if flags & 0x80 else 1)
        if flags & 0x08:  # a draft's form, with one denominator
            denominator, *numerators = struct.unpack_from(f">L{count}l", data, 5)
            values = [numerator / denominator for numerator in numerators]
        else:
            numbers = struct.unpack_from(">" + "lL" * count, data, 5)
            values = [a / b for a, b in zip(numbers[::2], numbers[1::2], strict=True)]
        return Parameters(values[0], values[1], *(tuple(values[n::5]) for n in range(2, 7)))
    return None


def parse_xmp_parameters(data: bytes) -> Parameters | None:
    """Return the parameters in the XMP packet `data`, or None if it has no valid ones."""
    if not (packet := _XMP_PACKET.search(data)):
        return None
    fields: dict[str, str] = {}

    def get_values(name: str, default: float) -> Channels:
        values = tuple(map(float, fields.get(_XMP_NAMESPACE + name, "").split())) or (default,)
        return values if len(values) == 3 else values[:1]

    with suppress(ElementTree.ParseError, ValueError):
        for element in ElementTree.fromstring(packet[0]).iter():
            fields |= element.attrib
            if element.tag.startswith(_XMP_NAMESPACE):
                fields[element.tag] = " ".join(element.itertext())
        if not any(name.startswith(_XMP_NAMESPACE) for name in fields):
            return None
        headrooms = get_values("HDRCapacityMin", 0)[0], get_values("HDRCapacityMax", 1)[0]
        offsets = get_values("OffsetSDR", 1 / 64), get_values("OffsetHDR", 1 / 64)
        if fields.get(_XMP_NAMESPACE + "BaseRenditionIsHDR", "").strip().lower() == "true":
            headrooms, offsets = headrooms[::-1], offsets[::-1]
        gains = get_values("GainMapMin", 0), get_values("GainMapMax", 1), get_values("Gamma", 1)
        return Parameters(*headrooms, *gains, *offsets)
    return None


def list_display_renderers(parameters: Parameters) -> dict[str, Callable[[Rgb, Rgb], Rgb]]:
    """Return, by display, the function that applies a map with `parameters` to a base image."""
    renderers: dict[str, Callable[[Rgb, Rgb], Rgb]] = {}
    weights: list[float] = []
    for display, headroom in DISPLAY_HEADROOMS.items():
        weight = parameters.compute_weight(headroom)
        if weight and all(abs(weight / other - 1) > MIN_WEIGHT_STEP for other in weights):
            weights.append(weight)
            renderers[display] = partial(_apply_gains, parameters, weight, 2.0**headroom)
    return renderers


def _apply_gains(parameters: Parameters, weight: float, peak: float, base: Rgb, gains: Rgb) -> Rgb:
    """Return `base` scaled by `gains` and clipped at `peak`, exposed for an 8-bit image."""
    levels = np.arange(256)[:, None] / 255
    with np.errstate(all="ignore"):  # the parameters may be any number
        fraction = levels ** (1 / np.array(parameters.gamma)) * np.ones(3)
        stops = (1 - fraction) * parameters.minimum + fraction * parameters.maximum
        table = np.exp2(weight * stops).astype(np.float32).reshape(256, 1, 3)
        light = cast(Floats, cv2.LUT(base, _LINEAR_LEVELS))
        light += np.array(parameters.base_offset, np.float32)
        light *= cv2.LUT(cv2.resize(gains, base.shape[1::-1]), table)
        light -= np.array(parameters.alternate_offset, np.float32)
    light = np.fmin(np.fmax(light, 0), peak)  # unlike `clip`, these replace NaN
    white = np.sort(light[::3, ::3], axis=None)[-1 - light.size // 900]  # the 99th percentile
    encoded = (light / max(white, 1)) ** (1 / DISPLAY_GAMMA)
    return cast(Rgb, cv2.convertScaleAbs(encoded, alpha=255))


def has_new_content(base: Rgb, rendered: Rgb) -> bool:
    """Return whether `rendered` shows anything but `base` with other brightness."""
    greys = [cv2.cvtColor(each, cv2.COLOR_RGB2GRAY) for each in (base, rendered)]
    first, second = (cv2.morphologyEx(x, cv2.MORPH_GRADIENT, _NEIGHBOURHOOD) for x in greys)
    limit = np.minimum(first, second) * np.float32(CONTRAST_FACTOR) + CONTRAST_LEVELS
    brightness = (greys[1] + np.float32(1)) / (greys[0] + np.float32(1))
    expected = cv2.convertScaleAbs(base * brightness[..., None])
    hue_change = np.maximum.reduce(cv2.split(cv2.absdiff(expected, rendered)))
    is_changed = (np.maximum(first, second) > limit) | (hue_change > HUE_LEVELS)
    # A map can also replace one image by another that has the same contrast.
    correlation = cv2.matchTemplate(greys[0], greys[1], cv2.TM_CCOEFF_NORMED)[0, 0]
    return bool(is_changed.mean() > CHANGED_FRACTION or correlation < 0.85)
