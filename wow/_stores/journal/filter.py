"""Bloom filters over 32-bit hashes, in which a hash sets three bits of one byte.

A higher hash has a later byte, so hashes that come in order seldom miss the processor's cache.
"""

import mmap
from collections.abc import Iterable
from itertools import combinations, cycle, islice
from typing import Final

from xxhash import xxh32_intdigest

hash_of: Final = xxh32_intdigest
HASHES: Final = 2**32
BYTES_A_KEY: Final = 4  # then about one absent key in a hundred passes
_MASKS: Final = tuple(islice(cycle(map(sum, combinations([1 << n for n in range(8)], 3))), 256))


class Filter:
    def __init__(self, bits: mmap.mmap | bytearray) -> None:
        self.bits = bits
        self._width = HASHES // len(bits) + 1  # of the range of hashes that share a byte

    def may_hold(self, hash: int) -> bool:
        mask = _MASKS[hash & 255]
        return self.bits[hash // self._width] & mask == mask

    def admit(self, hashes: Iterable[int]) -> list[int]:
        """Add the hashes, and give those that it may have held already."""
        bits, width, held = self.bits, self._width, []
        for hash in hashes:
            old = bits[slot := hash // width]
            bits[slot] = new = old | _MASKS[hash & 255]
            if new == old:
                held.append(hash)
        return held


def _large_filter(size: int) -> Filter:
    # Unlike a bytearray, this is not zeroed all at once.
    return Filter(mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY))


class Census:
    """Which hashes may have come, and which of them more than once."""

    def __init__(self, capacity: int) -> None:
        self._once, self._twice = (
            _large_filter(BYTES_A_KEY * capacity),
            _large_filter(capacity // 2),
        )
        self.counted = 0  # of the hashes from this one up, any may have come uncounted

    def count(self, hashes: Iterable[int]) -> list[int]:
        """Gives those that it may have counted before."""
        if held := self._once.admit(hashes):
            self._twice.admit(held)
        return held

    def may_have(self, hash: int) -> bool:
        return hash >= self.counted or self._once.may_hold(hash)

    def may_repeat(self, hash: int) -> bool:
        return hash >= self.counted or self._twice.may_hold(hash)
