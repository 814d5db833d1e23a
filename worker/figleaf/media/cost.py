"""Rejects a file whose decoding would cost time or memory out of proportion to its size.

Costs are estimated from headers, in CPU nanoseconds of one x86 core, so that a file gets the same
verdict on every machine. `python -m benchmarks DATA costly` checks the estimates.
"""

from collections.abc import Iterable

from figleaf.core.errors import ModerationError
from figleaf.media import srgb
from figleaf.media.views import CROP_PIXELS

SMALL_FILE_BYTES = 1_000_000
# The budgets of a small file. Both are less than a 200 MP HEIC photo takes.
MAX_NANOSECONDS = 2_500_000_000
MAX_MEMORY_BYTES = 700_000_000
BYTES_PER_BUDGET = 500_000  # a larger file has both budgets once for each of these
MAX_SEGMENTS = 500_000  # chunks of a PNG or segments of a JPEG, which each take memory
MATRIX_NANOSECONDS, TABLE_NANOSECONDS = 20, 100  # per pixel, for each kind of colour conversion
FRAME_NANOSECONDS = 500_000  # for a frame of any size


def count_budgets(file_bytes: int) -> float:
    """Return the multiple of the small file's budgets that a file of `file_bytes` has."""
    return 1 if file_bytes < SMALL_FILE_BYTES else file_bytes / BYTES_PER_BUDGET


def estimate_conversions(
    conversions: Iterable[srgb.Conversion | None], sizes: Iterable[tuple[int, int]]
) -> int:
    """Return the nanoseconds of the renderings that `conversions` add to frames of `sizes`."""
    per_pixel = sum(
        MATRIX_NANOSECONDS if isinstance(each, srgb.CurvesAndMatrix) else TABLE_NANOSECONDS
        for each in conversions
        if not srgb.is_standard(each)
    )
    return per_pixel and per_pixel * sum(
        min(width * height, CROP_PIXELS) for width, height in sizes
    )


def check_cost(file_bytes: int, nanoseconds: int, memory_bytes: int = 0) -> None:
    """Raise `ModerationError` if `nanoseconds` or `memory_bytes` is too much for `file_bytes`."""
    budgets = count_budgets(file_bytes)
    if nanoseconds > budgets * MAX_NANOSECONDS:
        raise build_cost_error(file_bytes, "CPU time")
    if memory_bytes > budgets * MAX_MEMORY_BYTES:
        raise build_cost_error(file_bytes, "memory")


def build_cost_error(file_bytes: int, resource: str) -> ModerationError:
    detail = f"Decoding needs more {resource} than the limit for a file of {file_bytes:,} bytes."
    return ModerationError("too_much_work", detail)
