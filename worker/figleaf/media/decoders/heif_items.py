"""Finds the images of an AVIF or HEIC file that decoders skip: thumbnails, gain maps and stills.

A decoder reads the primary item or the track, so each image is returned as a copy of the file in
which it is the primary item. The boxes are those of ISO/IEC 14496-12 and 23008-12.
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from figleaf.media import gain_map
from figleaf.media.containers import iter_box_contents

IMAGE_TYPES = b"av01", b"grid"


@dataclass
class ExtraItems:
    """Item ids. Tiles, alpha planes and depth maps are no images of their own."""

    stills: list[int] = field(default_factory=list)
    thumbnails: list[int] = field(default_factory=list)
    gain_maps: list[tuple[int, gain_map.Parameters]] = field(default_factory=list)


class ItemIndex:
    """The `meta` box of the file `data`. Raises `LookupError` or `struct.error` if invalid."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        top = dict(iter_box_contents(data, slice(0, len(data))))
        self._has_track = b"moov" in top
        meta = top.get(b"meta", slice(0, 0))
        self._boxes = dict(iter_box_contents(data, slice(meta.start + 4, meta.stop)))
        # Where these types are overwritten, libavif takes the file for a plain still.
        self._masked_offsets = [top[b"moov"].start - 4] if self._has_track else []
        self._flag_offsets: dict[int, int] = {}  # by item; the lowest bit hides it
        self._brands = slice(8, top[b"ftyp"].stop)

    def find_extra_items(self) -> ExtraItems:
        extras = ExtraItems()
        if b"pitm" not in self._boxes:
            return extras
        types = dict(self._iter_item_types())
        parts = set() if self._has_track else {int.from_bytes(self._data[self._get_primary()])}
        for kind, box, source, targets in self._iter_references():
            if kind == b"thmb":
                extras.thumbnails.append(source)
                self._masked_offsets.append(box.start - 4)
            elif kind == b"dimg" and types.get(source) == b"tmap":  # the base, then the gain map
                parameters = gain_map.parse_iso_parameters(self._read_item(source)[1:])
                extras.gain_maps.append((targets[1], parameters or gain_map.Parameters()))
                parts.add(targets[1])
            elif kind == b"dimg":
                parts.update(targets)
            if kind in (b"thmb", b"auxl"):
                parts.add(source)
        extras.stills = [x for x, kind in types.items() if kind in IMAGE_TYPES and x not in parts]
        return extras

    def build_file(self, item_id: int) -> bytes:
        """Return a copy of the file that is a still of the item `item_id`."""
        file, primary = bytearray(self._data), self._get_primary()
        file[primary] = item_id.to_bytes(primary.stop - primary.start)
        file[self._brands] = file[self._brands].replace(b"avis", b"avif").replace(b"tmap", b"mif1")
        if item_id in self._flag_offsets:
            file[self._flag_offsets[item_id]] &= 0xFE
        for offset in self._masked_offsets:
            file[offset : offset + 4] = b"free"
        return bytes(file)

    def _get_primary(self) -> slice:
        start = self._boxes[b"pitm"].start
        return slice(start + 4, start + (8 if self._data[start] else 6))

    def _iter_item_types(self) -> Iterator[tuple[int, bytes]]:
        box = self._boxes[b"iinf"]
        entries = slice(box.start + (8 if self._data[box.start] else 6), box.stop)
        for _, entry in iter_box_contents(self._data, entries):
            layout = ">4xL2x4s" if self._data[entry.start] > 2 else ">4xH2x4s"
            item_id, kind = struct.unpack_from(layout, self._data, entry.start)
            self._flag_offsets[item_id] = entry.start + 3
            yield item_id, kind

    def _iter_references(self) -> Iterator[tuple[bytes, slice, int, tuple[int, ...]]]:
        """Yield the type, box, source item and target items of each reference."""
        if box := self._boxes.get(b"iref"):
            code = "L" if self._data[box.start] else "H"
            for kind, entry in iter_box_contents(self._data, slice(box.start + 4, box.stop)):
                source, count = struct.unpack_from(f">{code}H", self._data, entry.start)
                targets = struct.unpack_from(f">{code}H{count}{code}", self._data[entry])[2:]
                yield kind, entry, source, targets

    def _read_item(self, item_id: int) -> bytes:
        """Return the first kilobyte of each extent of `item_id`, as the `iloc` box locates them."""
        table = io.BytesIO(self._data[self._boxes[b"iloc"]])

        def read_number(size: int) -> int:
            if len(content := table.read(size)) < size:
                raise IndexError("the iloc box is truncated")
            return int.from_bytes(content)

        version = read_number(4) >> 24
        offset_size, length_size = divmod(read_number(1), 16)
        base_size, index_size = divmod(read_number(1), 16)
        id_size = 4 if version == 2 else 2
        for _ in range(read_number(id_size)):
            current_id, is_inline = read_number(id_size), version and read_number(2) & 15 == 1
            table.read(2)  # the data reference
            base = read_number(base_size) + (self._boxes[b"idat"].start if is_inline else 0)
            extent_count, skipped = read_number(2), index_size if version else 0
            if current_id != item_id:
                table.read(extent_count * (skipped + offset_size + length_size))
                continue
            parts = []
            for _ in range(min(extent_count, 1024)):
                table.read(skipped)
                start, length = base + read_number(offset_size), read_number(length_size)
                parts.append(self._data[start : start + min(length or 1024, 1024)])
            return b"".join(parts)
        return b""
