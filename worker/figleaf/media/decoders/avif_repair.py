"""Repairs AVIF files that browsers show and libavif rejects."""

import io
import struct

from figleaf.media.containers import iter_boxes

_IPMA_HEADER_BYTES = 16  # size, type, version and flags, entry count


def merge_association_boxes(data: bytes) -> bytes:
    """Return `data` with its `ipma` boxes merged into one, if they have equal versions and flags.

    Early encoders wrote one box for each item. A `free` box keeps every offset unchanged.
    """
    file, start, end = io.BytesIO(data), 0, len(data)
    for parent, header_bytes in ((b"meta", 12), (b"iprp", 8)):
        box = next((each for each in iter_boxes(file, start, end) if each[0] == parent), None)
        if box is None:
            return data
        start, end = box[1] + header_bytes, min(box[1] + box[2], end)
    children = [data[offset : offset + size] for _, offset, size in iter_boxes(file, start, end)]
    boxes = [child for child in children if child[4:8] == b"ipma"]
    if len(boxes) < 2 or len({box[8:12] for box in boxes}) > 1:
        return data
    entries = b"".join(box[_IPMA_HEADER_BYTES:] for box in boxes)
    count = sum(int.from_bytes(box[12:16]) for box in boxes)
    header = struct.pack(">I8sI", _IPMA_HEADER_BYTES + len(entries), boxes[0][4:12], count)
    merged = b"".join(child for child in children if child[4:8] != b"ipma") + header + entries
    padding_bytes = end - start - len(merged)
    if padding_bytes < 8:
        return data
    file.seek(start)
    file.write(merged + struct.pack(">I4s", padding_bytes, b"free").ljust(padding_bytes, b"\0"))
    # libavif admits only `ipco` and `ipma` inside `iprp`, so the padding becomes its sibling.
    file.seek(start - 8)
    file.write((8 + len(merged)).to_bytes(4))
    return file.getvalue()
