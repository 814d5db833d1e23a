"""SHA-256 and PDQ hashes, and look-ups in lists of them."""

import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    from figleaf.core.hash_index import HashIndex

ListName = Literal["block", "allow"]
HashKind = Literal["sha256", "pdq"]
HASH_BYTES = 32  # of either kind
ORIENTATIONS = 8
REGION_BYTES = ORIENTATIONS * HASH_BYTES  # the hashes of one region, the upright one first
MAX_DISTANCE = 31  # the Hamming distance up to which two PDQ hashes match
MIN_QUALITY = 50  # below it, an image has too little detail for a meaningful PDQ hash
GRID_SIDE = 20  # enough for PDQ's 16 frequencies after a crop
# Of one file. Each takes about 130 hashes, so a video's frames would otherwise swamp the list.
MAX_DERIVED_VIEWS = 8

_VERSION_PREFIX = b"\0"  # a fingerprint without it has one region for each view, and no grids
_VIEW_HEADER = struct.Struct("<BB")  # the numbers of regions and of grids
_GRID = struct.Struct(f"<f{GRID_SIDE**2}s")


@dataclass(frozen=True, slots=True)
class Hash:
    kind: HashKind
    value: bytes
    # Concatenated PDQ hashes of edited copies. A match with one of them is a match with this hash.
    derived: bytes = field(default=b"", compare=False, repr=False)
    policies: tuple[str, ...] = field(default=(), compare=False)  # to which it is limited, if any

    @classmethod
    def from_hex(cls, kind: HashKind, digits: str) -> Self:
        return cls(kind, bytes.fromhex(digits))

    def __str__(self) -> str:
        return f"{self.kind}:{self.value.hex()}"


# A harmless image that is always blocked, so that a platform can test its integration. The PDQ
# hash covers a copy that the platform resized or recompressed.
TEST_IMAGE_PATH = Path(__file__).with_name("test-image.png")
TEST_IMAGE_HASHES = (
    Hash.from_hex("sha256", "14e7b9983dd72b1c7a613f09d457eec753f293ca0bc121251e9345dc411a9ff1"),
    Hash.from_hex("pdq", "2249bf96f418edcc75b4654e12e0f36087ed0b194f99ad9a68736ee60ad35a24"),
)


def merge_policies(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `Hash.policies` that covers both `first` and `second`. Empty means all."""
    return tuple(sorted({*first, *second})) if first and second else ()


def merge_hashes(hashes: Iterable[Hash]) -> list[Hash]:
    """Return the distinct `hashes`, each with the policies of all of its occurrences."""
    merged: dict[Hash, Hash] = {}
    for entry in hashes:
        if (known := merged.setdefault(entry, entry)).policies != entry.policies:
            merged[entry] = replace(known, policies=merge_policies(known.policies, entry.policies))
    return list(merged.values())


@dataclass(frozen=True)
class LuminanceGrid:
    """A region's low frequencies, from which the hashes of its crops and tilts are derived."""

    aspect_ratio: float  # width / height
    levels: bytes  # `GRID_SIDE` rows of `GRID_SIDE`


@dataclass(frozen=True)
class ViewHashes:
    """The hashes of a view, followed by those of each candidate for its content inside bars."""

    regions: bytes  # `REGION_BYTES` for each
    grids: tuple[LuminanceGrid, ...] = ()  # of the first regions


@dataclass(frozen=True)
class Fingerprint:
    """The PDQ hashes of a file's views, by label. A featureless view has none."""

    views: dict[str, bytes]  # see `ViewHashes.regions`
    grids: dict[str, tuple[LuminanceGrid, ...]] = field(default_factory=dict)

    @classmethod
    def from_views(cls, views: Mapping[str, ViewHashes]) -> Self:
        regions = {label: view.regions for label, view in views.items()}
        return cls(regions, {label: view.grids for label, view in views.items() if view.grids})

    def get_upright_hash(self, label: str) -> Hash | None:
        return Hash("pdq", self.views[label][:HASH_BYTES]) if label in self.views else None

    def get_upright_hashes(self) -> list[Hash]:
        """Return the distinct upright hashes of all views, without derived hashes."""
        return list(dict.fromkeys(filter(None, map(self.get_upright_hash, self.views))))

    def build_entries(self, labels: Iterable[str]) -> list[Hash]:
        """Return the distinct upright hashes of the views `labels`, with their derived hashes."""
        from figleaf.core.derived_hashes import derive_hashes  # imports NumPy

        entries: dict[bytes, Hash] = {}
        for label in labels:
            regions = self.views.get(label, b"")
            upright = [regions[at : at + HASH_BYTES] for at in range(0, len(regions), REGION_BYTES)]
            if upright and upright[0] not in entries:
                grids = self.grids.get(label, ()) if len(entries) < MAX_DERIVED_VIEWS else ()
                derived = b"".join([*upright[1:], *map(derive_hashes, grids)])
                entries[upright[0]] = Hash("pdq", upright[0], derived)
        return list(entries.values())

    def to_bytes(self) -> bytes:
        parts = [_VERSION_PREFIX] if self.views else []
        for label, regions in self.views.items():
            grids = self.grids.get(label, ())
            header = _VIEW_HEADER.pack(len(regions) // REGION_BYTES, len(grids))
            parts += label.encode(), b"\0", header, regions
            parts += (_GRID.pack(grid.aspect_ratio, grid.levels) for grid in grids)
        return b"".join(parts)

    @classmethod
    def from_bytes(cls, data: bytes | None) -> Self:
        data, views = data or b"", {}
        has_headers = data.startswith(_VERSION_PREFIX)
        offset = len(_VERSION_PREFIX) if has_headers else 0
        while offset < len(data):
            label_end = data.index(b"\0", offset)
            label, start = data[offset:label_end].decode(), label_end + 1
            region_count, grid_count = 1, 0
            if has_headers:
                region_count, grid_count = _VIEW_HEADER.unpack_from(data, start)
                start += _VIEW_HEADER.size
            end = start + region_count * REGION_BYTES
            offset = end + grid_count * _GRID.size
            grids = tuple(LuminanceGrid(*each) for each in _GRID.iter_unpack(data[end:offset]))
            views[label] = ViewHashes(data[start:end], grids)
        return cls.from_views(views)


@dataclass(frozen=True)
class Match:
    listed: Hash
    distance: int = 0  # in bits
    view_label: str = ""  # empty for a SHA-256 match


class HashSet:
    """A set of hashes of both kinds."""

    def __init__(self, hashes: Iterable[Hash] = ()) -> None:
        self.sha256: set[bytes] = set()
        self.pdq = bytearray()  # concatenated: each entry, followed by its derived hashes
        self._entry_offsets = array("Q")  # in `pdq`
        for each in hashes:
            self.add(each)

    def add(self, entry: Hash) -> None:
        if entry.kind == "sha256":
            self.sha256.add(entry.value)
        else:
            self._entry_offsets.append(len(self.pdq))
            self.pdq += entry.value + entry.derived
            vars(self).pop("_index", None)

    def match(self, sha256: str | None, fingerprint: Fingerprint | None = None) -> Match | None:
        """Return the entry for `sha256`, or else the PDQ entry nearest to any view."""
        if sha256 and self.sha256 and (digest := bytes.fromhex(sha256)) in self.sha256:
            return Match(Hash("sha256", digest))
        return next(iter(self.match_all(None, fingerprint)), None) if self.pdq else None

    def match_all(self, sha256: str | None, fingerprint: Fingerprint | None) -> tuple[Match, ...]:
        """Return the closest match of each entry that `match` considers, the nearest first."""
        matches = {exact.listed: exact} if sha256 and (exact := self.match(sha256)) else {}
        if not (self.pdq and fingerprint and fingerprint.views):
            return tuple(matches.values())
        labels, regions = list(fingerprint.views), fingerprint.views.values()
        view_ends, offsets = list(accumulate(map(len, regions))), self._entry_offsets
        for distance, query_index, hash_index in self._index.find_all(b"".join(regions)):
            offset = offsets[bisect_right(offsets, hash_index * HASH_BYTES) - 1]
            listed = Hash("pdq", bytes(self.pdq[offset : offset + HASH_BYTES]))
            if listed not in matches:
                label = labels[bisect_right(view_ends, query_index * HASH_BYTES)]
                matches[listed] = Match(listed, distance, label)
        return tuple(matches.values())

    @cached_property
    def _index(self) -> HashIndex:
        from figleaf.core.hash_index import (
            HashIndex,  # imports NumPy, which most commands do not need
        )

        return HashIndex(bytes(self.pdq))


@dataclass(frozen=True)
class HashMatches:
    blocked: Match | None = None
    allowed: Match | None = None
    held: Match | None = None
    all_blocked: tuple[Match, ...] = ()  # `blocked`, and the more distant matches
    decided: Literal["allow", "block"] | None = None  # by a moderator, for these bytes and policy
    was_listed: bool = False  # the block list or a hold matched this record earlier
    decided_rule: str | None = None  # the rule that the decision in `decided` names
    is_caption_allowed: bool = False  # a moderator allowed these bytes with this very caption
    uploader_block_count: int = 0  # see `Policy.review_after_blocks`


NO_MATCHES = HashMatches()


@dataclass(frozen=True)
class HashLists:
    """The block list, the allow list, and the hashes of held images."""

    block: HashSet = field(default_factory=lambda: HashSet(TEST_IMAGE_HASHES))
    allow: HashSet = field(default_factory=HashSet)
    held: HashSet = field(default_factory=HashSet)
    # The entries that are limited to policies, by list and policy name.
    limited: dict[tuple[ListName, str], HashSet] = field(default_factory=dict)
    # These two are set by `bind_upload`.
    policy_name: str = ""
    uploader_block_count: int = 0

    def add(self, name: ListName, entry: Hash) -> None:
        if not entry.policies:
            (self.block if name == "block" else self.allow).add(entry)
        for policy_name in entry.policies:
            self.limited.setdefault((name, policy_name), HashSet()).add(entry)

    @property
    def has_pdq_entries(self) -> bool:
        """Whether any list has a PDQ hash other than the test image's."""
        others = self.held, *self.limited.values()
        return len(self.block.pdq) > HASH_BYTES or any(hashes.pdq for hashes in others)

    def bind_upload(self, policy_name: str, uploader_block_count: int = 0) -> Self:
        """Return the lists as they apply to an upload that requested `policy_name`."""
        return replace(self, policy_name=policy_name, uploader_block_count=uploader_block_count)

    def match(self, sha256: str | None, fingerprint: Fingerprint | None = None) -> HashMatches:
        blocked = self.block.match_all(sha256, fingerprint)
        allowed, held = self.allow.match(sha256), self.held.match(sha256, fingerprint)
        if entries := self.limited.get(("block", self.policy_name)):
            blocked += entries.match_all(sha256, fingerprint)
            blocked = tuple(sorted(blocked, key=lambda x: (x.listed.kind == "pdq", x.distance)))
        if entries := self.limited.get(("allow", self.policy_name)):
            allowed = allowed or entries.match(sha256)
        nearest, count = next(iter(blocked), None), self.uploader_block_count
        return HashMatches(nearest, allowed, held, blocked, uploader_block_count=count)


NO_HASH_LISTS = HashLists(block=HashSet())  # to measure the detectors alone
