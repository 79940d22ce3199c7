"""From the hash of a receipt's key to the pages that may hold it.

An entry is one integer, the hash above the page's id, since integers sort and merge many times
faster than receipts do. In front of the entries stands a filter, which most new keys do not pass.
"""

import mmap
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import combinations, cycle, islice
from typing import Final
from zlib import crc32

import msgspec

from .blocks import Blocks, Job, merge_start, sort_in_steps

_PAGE_BITS: Final = 32
_PAGE_MASK: Final = 2**_PAGE_BITS - 1
_BLOCK_ENTRIES: Final = 2048
# A key sets three bits in one byte of the filter.
_BITS: Final = bytes(islice(cycle(map(sum, combinations([1 << n for n in range(8)], 3))), 256))
_FILTER_BYTES_A_KEY: Final = 4
_FILTER_GROWTH: Final = 4

_INTEGERS: Final = msgspec.msgpack.Decoder(list[int])
_FENCES: Final = msgspec.msgpack.Decoder(tuple[list[int], list[int]])


class Shelf(msgspec.Struct, array_like=True):
    """A run of entries in order, as the manifest has it."""

    id: int  # of its fences
    count: int
    first_page: int
    last_page: int


class _Run:
    def __init__(self, blocks: Blocks, shelf: Shelf) -> None:
        self._blocks = blocks
        self.shelf = shelf
        self.loaded: dict[int, array[int]] = {}

    @cached_property
    def fences(self) -> tuple[list[int], list[int]]:
        """The id and the last entry of each block."""
        ids, lasts = self._blocks.read(self.shelf.id, _FENCES)
        return ids, lasts

    def block(self, id: int) -> "array[int]":
        if id not in self.loaded:
            self.loaded[id] = array("Q", self._blocks.read(id, _INTEGERS))
        return self.loaded[id]

    def between(self, low: int, high: int) -> list[int]:
        """The entries with `low <= entry <= high`."""
        ids, lasts = self.fences
        entries: list[int] = []
        for id in ids[bisect_left(lasts, low) : bisect_left(lasts, high) + 1]:
            block = self.block(id)
            entries += block[bisect_left(block, low) : bisect_right(block, high)]
        return entries


def entries_for(keys: list[bytes], page: int) -> list[int]:
    if page > _PAGE_MASK:
        raise OverflowError(f"a store may write {_PAGE_MASK:,} blocks. Export it to a new one")
    return [hash << _PAGE_BITS | page for hash in map(crc32, keys)]


class Locator:
    def __init__(self, blocks: Blocks, shelves: list[Shelf], least_capacity: int) -> None:
        self._blocks = blocks
        self._runs = [_Run(blocks, shelf) for shelf in shelves]  # oldest first
        self._least_capacity = least_capacity
        self._filter: mmap.mmap | None = None  # until there is one, every key is a suspect
        self._next_filter: mmap.mmap | None = None
        self._room = 0

    def shelves(self) -> list[Shelf]:
        return [run.shelf for run in self._runs]

    def pages(self, key: bytes, after: int) -> Iterator[int]:
        """The pages past one that may hold the key, newest first."""
        hash = crc32(key) << _PAGE_BITS
        for run in reversed(self._runs):
            if run.shelf.last_page <= after:
                return
            for entry in reversed(run.between(hash + after + 1, hash | _PAGE_MASK)):
                yield entry & _PAGE_MASK

    def add(self, entries: list[int]) -> Job:
        """The entries come in the order of their pages."""
        in_order = yield from sort_in_steps(entries)
        cuts = range(0, len(in_order), _BLOCK_ENTRIES)
        windows = (in_order[cut : cut + _BLOCK_ENTRIES] for cut in cuts)
        shelf = Shelf(0, 0, entries[0] & _PAGE_MASK, entries[-1] & _PAGE_MASK)
        yield from self._write(shelf, windows, len(self._runs), [])

    def forget(self, last_page: int) -> None:
        """The pages up to this one are gone."""
        while self._runs and self._runs[0].shelf.last_page <= last_page:
            self._discard(self._runs.pop(0))

    def _discard(self, run: _Run) -> None:
        self._blocks.garbage += run.shelf.id, *run.fences[0]

    def merge(self, first_page: int) -> Job | None:
        """The merge that is worth doing, if any. It leaves out the pages before the first."""
        if (start := merge_start([run.shelf.count for run in self._runs])) is None:
            return None
        old = self._runs[start:]
        # Hashes are spread evenly, so equal ranges of them make blocks of about equal size.
        width = 2**64 * _BLOCK_ENTRIES // sum(run.shelf.count for run in old)

        def window(low: int) -> list[int]:
            entries = []
            for run in old:
                entries += run.between(low, low + width - 1)
            if old[0].shelf.first_page < first_page:
                entries = [it for it in entries if it & _PAGE_MASK >= first_page]
            entries.sort()
            return entries

        shelf = Shelf(0, 0, max(first_page, old[0].shelf.first_page), old[-1].shelf.last_page)
        return self._write(shelf, map(window, range(0, 2**64, width)), start, old)

    def _write(
        self, shelf: Shelf, windows: Iterable[list[int]], place: int, old: list[_Run]
    ) -> Job:
        run = _Run(self._blocks, shelf)
        ids, lasts = run.fences = [], []
        with self._blocks.unlisted(ids):
            for entries in windows:
                if entries:
                    ids.append(id := self._blocks.write(entries))
                    lasts.append(entries[-1])
                    run.loaded[id] = array("Q", entries)
                    shelf.count += len(entries)
                yield _BLOCK_ENTRIES // 4
        shelf.id = self._blocks.write(run.fences)
        self._runs[place : place + len(old)] = [run]
        for gone in old:
            self._discard(gone)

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

    def build_filter(self, keys: list[bytes]) -> Job:
        """From the entries, and the keys that have none yet. Take its first step at once."""
        runs = self._runs.copy()
        count = sum(run.shelf.count for run in runs) + len(keys)
        capacity = _FILTER_GROWTH * count + self._least_capacity
        self._room = capacity - count
        # Unlike a bytearray, this is not zeroed all at once.
        size = _FILTER_BYTES_A_KEY * capacity | 1
        self._next_filter = filter = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
        for start in range(0, len(keys), _BLOCK_ENTRIES):
            _admit(filter, map(crc32, keys[start : start + _BLOCK_ENTRIES]))
            yield _BLOCK_ENTRIES // 4
        for run in runs:
            for id in run.fences[0]:
                _admit(filter, [entry >> _PAGE_BITS for entry in run.block(id)])
                yield _BLOCK_ENTRIES // 4
        self._filter, self._next_filter = filter, None


def _admit(filter: mmap.mmap, hashes: Iterable[int]) -> None:
    size = len(filter)
    for hash in hashes:
        filter[hash % size] |= _BITS[hash & 255]
