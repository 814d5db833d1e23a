"""Nearest-neighbour search over PDQ hashes without a linear scan.

When two hashes within 31 bits are split into 16 chunks of 16 bits, some chunk differs in at most
one bit. So only hashes with such a chunk are compared, and no match is missed (multi-index hashing:
Norouzi, Punjani and Fleet, 2012).

The hash of a negative is the complement of the original's, and matches too. So a chunk and its
complement share a bucket, and one probe finds both.
"""

from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from figleaf.core.hashes import HASH_BYTES, MAX_DISTANCE

CHUNK_COUNT = 16
CHUNK_VALUES = 2**15  # distinct values of a chunk, up to its complement
MAX_INTEGER_SCAN = 16  # up to this many hashes, Python rules out a match faster than NumPy
MAX_LINEAR_SCAN = 1000  # up to this many hashes, a linear scan is faster than the index

type _Pairs = tuple[NDArray[np.integer], NDArray[np.integer]]  # indices of queries and of hashes

# Flipping the top bit gives the complement of flipping all the others.
_BIT_FLIPS = np.array([0, *(1 << bit for bit in range(15)), CHUNK_VALUES - 1])
_TABLE_STARTS = (CHUNK_VALUES * np.arange(CHUNK_COUNT))[:, None]


class HashIndex:
    def __init__(self, hashes: bytes) -> None:
        """Index `hashes`, a concatenation of 32-byte hashes."""
        self._words = _to_words(hashes)
        self._integers = _to_integers(hashes) if len(self._words) <= MAX_INTEGER_SCAN else []
        if len(self._words) > MAX_LINEAR_SCAN:
            chunks = _to_chunks(hashes).T
            # For each chunk: the hash indices sorted by its value, and the offset of each value.
            orders = [np.argsort(chunk, kind="stable").astype(np.int32) for chunk in chunks]
            self._hash_ids = np.concatenate(orders)
            sizes = (np.bincount(chunk, minlength=CHUNK_VALUES) for chunk in chunks)
            self._starts = np.concatenate([[0], *sizes], dtype=np.int32).cumsum(dtype=np.int32)

    def find_all(self, queries: bytes) -> list[tuple[int, int, int]]:
        """Return every match of `queries`, the nearest first. A pair may occur repeatedly.

        A match is the Hamming distance, the index of the query, and the index of the hash.
        """
        if self._integers and not self._has_match(queries):
            return []
        query_ids, hash_ids = self._find_candidates(queries)
        query_words = _to_words(queries).take(query_ids, axis=0)
        counts = np.bitwise_count(self._words.take(hash_ids, axis=0) ^ query_words)
        distances = counts[:, 0].astype(np.int16) + counts[:, 1] + counts[:, 2] + counts[:, 3]
        distances = np.minimum(distances, 8 * HASH_BYTES - distances)
        indexes = sorted((distances <= MAX_DISTANCE).nonzero()[0].tolist(), key=distances.item)
        return [(int(distances[at]), int(query_ids[at]), int(hash_ids[at])) for at in indexes]

    def _has_match(self, queries: bytes) -> bool:
        for query, listed in product(_to_integers(queries), self._integers):
            if not MAX_DISTANCE < (query ^ listed).bit_count() < 8 * HASH_BYTES - MAX_DISTANCE:
                return True
        return False

    def _find_candidates(self, queries: bytes) -> _Pairs:
        """Return the pairs of a query and a hash that may be within `MAX_DISTANCE`."""
        count = len(queries) // HASH_BYTES
        if len(self._words) <= MAX_LINEAR_SCAN:
            return _list_all_pairs(count, len(self._words))
        keys = ((_to_chunks(queries)[..., None] ^ _BIT_FLIPS) + _TABLE_STARTS).ravel()
        ends = self._starts.take(keys + 1)
        sizes = ends - self._starts.take(keys)
        # Concatenate the ranges from each start to its end.
        positions = np.repeat(ends - sizes.cumsum(), sizes)
        positions += np.arange(len(positions))
        per_query = sizes.reshape(count, CHUNK_COUNT * len(_BIT_FLIPS)).sum(axis=1)
        return np.repeat(np.arange(count), per_query), self._hash_ids.take(positions)


@lru_cache(maxsize=4)
def _list_all_pairs(query_count: int, hash_count: int) -> _Pairs:
    query_ids, hash_ids = np.indices((query_count, hash_count)).reshape(2, -1)
    return query_ids, hash_ids


def _to_integers(hashes: bytes) -> list[int]:
    return [
        int.from_bytes(hashes[at : at + HASH_BYTES]) for at in range(0, len(hashes), HASH_BYTES)
    ]


def _to_words(hashes: bytes) -> NDArray[np.uint64]:
    return np.frombuffer(hashes, np.uint64).reshape(-1, HASH_BYTES // 8)


def _to_chunks(hashes: bytes) -> NDArray[np.uint16]:
    """Return the chunks of `hashes`, each complemented if its top bit is set."""
    chunks = np.frombuffer(hashes, np.uint16).reshape(-1, CHUNK_COUNT)
    return np.minimum(chunks, ~chunks)
