"""Receipts, behind a filter that tells most new requests from retries without a search."""

from collections.abc import Iterator
from struct import iter_unpack
from typing import Final
from zlib import crc32

from wow._stores.protocol import Receipt

from .blocks import Blocks, encode
from .table import Run, Table

_BITS: Final = bytes(1 << n % 8 | 1 << n // 8 % 8 | 1 << n // 32 for n in range(256))
_FILTER_BYTES_A_RECEIPT: Final = 8


class Receipts(Table):
    def __init__(self, blocks: Blocks, runs: list[Run], tail_limit: int) -> None:
        super().__init__(blocks, Receipt, runs)
        self._tail_limit = tail_limit
        self._filter: bytearray | None = None  # until there is one, every request is searched for
        self._next_filter: bytearray | None = None
        self._room = 0

    def live(self, key: bytes, now: float) -> Receipt | None:
        receipt: Receipt | None = self.get(key)
        return receipt if receipt is not None and now < receipt.expires else None

    def suspects(self, keys: list[bytes]) -> list[bytes]:
        """The keys that may have a receipt. All of them are then taken to have one."""
        self._room -= len(keys)
        if self._next_filter is not None:
            _admit(self._next_filter, keys)
        return keys if self._filter is None else _admit(self._filter, keys)

    @property
    def needs_filter(self) -> bool:
        return self._room < 0

    def build_filter(self) -> Iterator[None]:
        count = sum(run.count for run in self.runs) + self._tail_limit
        self._next_filter = bits = bytearray(size := _FILTER_BYTES_A_RECEIPT * count | 1)
        self._room = 2 * count
        stored = [hashes for run in self.runs for hashes in self.fences[run].hashes]
        _admit(bits, [*self.recent.values, *self.frozen.values])
        for hashes in stored:
            for (hash,) in iter_unpack(">I", hashes):
                bits[hash % size] |= _BITS[hash & 255]
            yield
        self._filter, self._next_filter = bits, None

    def erase(self, program: int, id: str) -> None:
        prefix = encode((program, id, b""))[:-2]
        self.recent.values.update({key: None for key, _ in self.scan(prefix, prefix + b"\xff")})

    def expired_in_memory(self, now: float) -> list[tuple[dict[bytes, object], bytes]]:
        layers = self.recent.values, self.frozen.values
        return [(it, key) for it in layers for key, r in it.items() if r and r.expires <= now]

    def expire(self, now: float) -> None:
        for values, key in self.expired_in_memory(now):
            values[key] = None
        for run in self.runs + self.growing:
            run.horizon = max(run.horizon, now)


def _admit(filter: bytearray, keys: list[bytes]) -> list[bytes]:
    size, present = len(filter), []
    for key in keys:
        hash = crc32(key)
        old = filter[slot := hash % size]
        filter[slot] = new = old | _BITS[hash & 255]
        if new == old:
            present.append(key)
    return present
