"""A Bloom filter over 32-bit hashes, in which a hash sets three bits of one byte."""

import mmap
from collections.abc import Iterable
from itertools import combinations, cycle, islice
from typing import Final, TypeAlias

from xxhash import xxh32_intdigest

Filter: TypeAlias = mmap.mmap | bytearray

hash_of: Final = xxh32_intdigest
_BITS: Final = tuple(islice(cycle(map(sum, combinations([1 << n for n in range(8)], 3))), 256))


def filter_bytes(keys: int) -> int:
    """With so many keys in it, about one other in a hundred passes."""
    return 4 * keys | 1  # odd, so that the byte says nothing of the bits


def may_hold(filter: Filter, hash: int) -> bool:
    bits = _BITS[hash & 255]
    return filter[hash % len(filter)] & bits == bits


def admit(filter: Filter, hashes: Iterable[int]) -> list[int]:
    """Add the hashes, and give those that it may have held already."""
    size, held = len(filter), []
    for hash in hashes:
        old = filter[slot := hash % size]
        filter[slot] = new = old | _BITS[hash & 255]
        if new == old:
            held.append(hash)
    return held
