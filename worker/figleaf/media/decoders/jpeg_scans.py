"""Finds where a JPEG's pixel data ends, for a file that libjpeg does not decode without warning."""

import re
from itertools import product

# Like libjpeg, this skips padding and the markers that have no payload.
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd7\xff])")
_SCAN, _END = 0xDA, 0xD9
# Tables, the line count, comments and application data. Any other marker is fatal to libjpeg.
_BETWEEN_SCANS = {0xC4, 0xCC, 0xDB, 0xDC, 0xDD, 0xFE, *range(0xE0, 0xF0)}
COEFFICIENT_COUNT = 64


def find_data_end(data: bytes, offset: int, channel_count: int) -> tuple[int, bool]:
    """Return the offset after the last scan of `data`, and whether no further scan is missing.

    `offset` is that of the first scan's marker. Cameras omit the end marker, and append a video.
    """
    coefficients: set[tuple[int, int]] = set()  # those whose last bit was sent, by channel
    end, is_first = offset, True
    while marker := _MARKER.search(data, offset):
        kind, start = marker[1][0], marker.end()
        offset = start + max(int.from_bytes(data[start : start + 2]), 2)
        if kind == _END:
            return end, True
        if kind in _BETWEEN_SCANS:
            continue
        fields = data[start + 2 : offset]
        if kind != _SCAN or not fields or len(fields) != 4 + 2 * fields[0]:
            break
        following = _MARKER.search(data, offset)
        end = offset = following.start() if following else len(data)
        first, last, bits = fields[-3:]
        if not bits & 15:
            indices = range(first, min(last + 1, COEFFICIENT_COUNT))
            coefficients.update(product(fields[1:-3:2][:channel_count], indices))
        if is_first and len(coefficients) == channel_count * COEFFICIENT_COUNT:
            break  # libjpeg reads no second scan of a baseline file
        is_first = False
    return end, len(coefficients) >= channel_count * COEFFICIENT_COUNT
