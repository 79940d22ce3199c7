"""Receipts, behind a filter that tells most new requests from retries without a search."""

import mmap
import struct
from collections.abc import Iterable
from itertools import combinations, cycle, islice
from math import inf
from typing import Final
from zlib import crc32

import msgspec

from wow._stores.protocol import Receipt

from .blocks import Blocks, Job, encode
from .runs import Listing, Shape
from .table import Table

_SHAPE: Final = Shape(
    msgspec.msgpack.Decoder(tuple[list[bytes], list[Receipt | None]]),
    lambda receipts: sum([len(it.body) for it in receipts if it]) // 4,  # they are seldom read
    block_keys=512,
    merge_ratio=8,
)
# A key sets three bits in one byte of the filter.
_BITS: Final = bytes(islice(cycle(map(sum, combinations([1 << n for n in range(8)], 3))), 256))
_FILTER_BYTES_A_RECEIPT: Final = 4
_FILTER_GROWTH: Final = 4
_KEYS_A_STEP: Final = 4096


class Receipts(Table):
    def __init__(self, blocks: Blocks, listings: list[Listing], tail_limit: int) -> None:
        super().__init__(blocks, _SHAPE, listings)
        self._tail_limit = tail_limit
        self._filter: mmap.mmap | None = None  # until there is one, every request is searched for
        self._next_filter: mmap.mmap | None = None
        self._room = 0
        self._frozen_horizons: dict[int, float] = {}

    def live(self, key: bytes, now: float) -> Receipt | None:
        receipt: Receipt | None = self.get(key)
        return receipt if receipt is not None and now < receipt.expires else None

    def suspects(self, keys: list[bytes]) -> list[bytes]:
        """The keys that may have a receipt. All of them are then taken to have one."""
        self._room -= len(keys)
        if self._next_filter is not None:
            _admit(self._next_filter, map(crc32, keys))
        if (filter := self._filter) is None:
            return keys
        size, present = len(filter), []
        for key in keys:
            hash = crc32(key)
            old = filter[slot := hash % size]
            filter[slot] = new = old | _BITS[hash & 255]
            if new == old:
                present.append(key)
        return present

    @property
    def needs_filter(self) -> bool:
        return self._room < 0

    def build_filter(self) -> Job:
        """No merge may run meanwhile."""
        runs, keys = self.runs.copy(), [*self.recent.values, *self.frozen.values]
        count = sum(run.listing.count for run in runs) + len(keys)
        capacity = _FILTER_GROWTH * (count + 4 * self._tail_limit)
        self._room = capacity - count
        # Unlike a bytearray, this is not zeroed all at once.
        size = _FILTER_BYTES_A_RECEIPT * capacity | 1
        self._next_filter = filter = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        for start in range(0, len(keys), _KEYS_A_STEP):
            _admit(filter, map(crc32, keys[start : start + _KEYS_A_STEP]))
            yield _KEYS_A_STEP // 4
        for run in runs:
            for place in range(len(run.fences.ids)):
                count = len(hashes := run.hashes(place)) // 4
                _admit(filter, struct.unpack(f">{count}I", hashes))
                yield count // 4
        self._filter, self._next_filter = filter, None

    def erase(self, program: int, id: str) -> None:
        prefix = encode((program, id, b""))[:-2]
        self.recent.values.update({key: None for key, _ in self.scan(prefix, prefix + b"\xff")})

    def expired_in_memory(self, now: float) -> list[bytes]:
        values = self.frozen.values | self.recent.values
        return [key for key, receipt in values.items() if receipt and receipt.expires <= now]

    @property
    def is_half_expired(self) -> bool:
        return any(run.horizon >= run.half_life for run in self.listings())

    def expire(self, now: float) -> None:
        self.recent.values.update(dict.fromkeys(self.expired_in_memory(now)))
        for run in self.runs + self.growing:
            run.listing.horizon = max(run.listing.horizon, now)

    def freeze(self) -> None:
        super().freeze()
        self._frozen_horizons = {run.id: run.horizon for run in self.listings()}

    def frozen_listings(self) -> list[Listing]:
        """Without later expiry, since replaying a release must find the receipt that it found."""
        return [
            msgspec.structs.replace(run, horizon=self._frozen_horizons.get(run.id, -inf))
            for run in self.listings()
        ]


def _admit(filter: mmap.mmap, hashes: Iterable[int]) -> None:
    size = len(filter)
    for hash in hashes:
        filter[hash % size] |= _BITS[hash & 255]
