import random

import pytest

from figleaf.core.hash_index import MAX_LINEAR_SCAN, HashIndex


def flip_bits(value, bits):
    return (int.from_bytes(value) ^ sum(1 << bit for bit in bits)).to_bytes(32)


def find_nearest(index, queries):
    return next(iter(index.find_all(queries)), None)


def find_nearest_naively(hashes, queries):
    distance, query, position = min(
        ((int.from_bytes(query) ^ int.from_bytes(value)).bit_count(), index, position)
        for index, query in enumerate(queries)
        for position, value in enumerate(hashes)
    )
    return (distance, query, position) if distance <= 31 else None


@pytest.fixture(
    scope="module", params=[1, MAX_LINEAR_SCAN, MAX_LINEAR_SCAN + 1, 3 * MAX_LINEAR_SCAN]
)
def indexed(request):
    generator = random.Random(request.param)
    hashes = [generator.randbytes(32) for _ in range(request.param)]
    return hashes, HashIndex(b"".join(hashes))


def test_index_agrees_with_a_linear_scan(indexed):
    hashes, index = indexed
    generator = random.Random(0)
    for distance in range(0, 40):
        near = flip_bits(generator.choice(hashes), generator.sample(range(256), distance))
        queries = [generator.randbytes(32), near, generator.randbytes(32)]
        assert find_nearest(index, b"".join(queries)) == find_nearest_naively(hashes, queries)


def test_evenly_spread_distance_of_31_matches_and_32_does_not(indexed):
    hashes, index = indexed
    two_bits_per_chunk = list(range(0, 256, 8))
    assert find_nearest(index, flip_bits(hashes[-1], two_bits_per_chunk)) is None
    for omitted in two_bits_per_chunk:
        query = flip_bits(hashes[-1], set(two_bits_per_chunk) - {omitted})
        assert find_nearest(index, query) == (31, 0, len(hashes) - 1)


@pytest.mark.parametrize("value", [bytes(32), b"\xff" * 32])
def test_minimum_and_maximum_chunk_values_are_found(indexed, value):
    assert find_nearest(HashIndex(b"".join([*indexed[0], value])), value) == (0, 0, len(indexed[0]))


def test_complement_matches_within_the_same_distance(indexed):
    hashes, index = indexed
    complement = flip_bits(hashes[-1], range(256))
    # Each bit of a chunk is probed differently, the top one above all.
    for bit in range(16):
        flipped = {*range(bit, 256, 16), *range((bit + 5) % 16, 256, 16)}
        assert find_nearest(index, flip_bits(complement, flipped)) is None
        query = flip_bits(complement, flipped - {(bit + 5) % 16})
        assert find_nearest(index, query) == (31, 0, len(hashes) - 1)
