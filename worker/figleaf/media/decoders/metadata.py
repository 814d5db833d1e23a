"""The metadata that changes what a viewer shows, in a form that all containers share."""

from dataclasses import dataclass, field, replace

from figleaf.core.findings import Reason
from figleaf.media import srgb
from figleaf.media.decoders.jpeg import open_thumbnails
from figleaf.media.frame import MAX_ALTERNATIVES, TOO_MUCH_METADATA, Frame, read_orientation


@dataclass(frozen=True)
class Metadata:
    """In each list, a browser applies the first item, and other software may apply any."""

    conversions: list[srgb.Conversion | None] = field(default_factory=lambda: [None])
    exif_blocks: list[bytes] = field(default_factory=lambda: [b""])
    xmp: bytes = b""


def apply_metadata(frame: Frame, metadata: Metadata, is_first: bool, gaps: list[Reason]) -> Frame:
    """Return `frame` with the colours and orientations of `metadata`.

    If the frame `is_first`, it also gets the thumbnails.
    """
    blocks = metadata.exif_blocks[:MAX_ALTERNATIVES]
    if len(metadata.exif_blocks) > MAX_ALTERNATIVES:
        gaps.append(TOO_MUCH_METADATA)
    orientation, *others = dict.fromkeys(map(read_orientation, blocks))
    to_srgb, *conversions = metadata.conversions
    frame = replace(frame, to_srgb=to_srgb, other_conversions=conversions, orientation=orientation)
    variants = {f"in orientation {each}": replace(frame, orientation=each) for each in others}
    thumbnails = open_thumbnails(blocks, metadata.xmp, orientation, gaps) if is_first else []
    return replace(frame, variants=variants, thumbnails=thumbnails)
