"""From the hash of a receipt's key to the pages that may hold it.

An entry is one float, since nothing else in Python sorts and merges so fast. Its whole part is the
hash, and its fraction the last 21 bits of the page's number. In front of the entries stands a
filter, which most new keys do not pass.
"""

import mmap
from array import array
from bisect import bisect_left, insort
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat
from math import floor
from operator import add
from typing import Final

import msgspec

from .filter import admit, filter_bytes, may_hold
from .jobs import Job, merge_start
from .volumes import Library, Volume, encode

_HASHES: Final = 2**32
_CYCLE: Final = 2**21  # a run's pages lie closer together than this
_BLOCK_ENTRIES: Final = 2048
_FILTER_GROWTH: Final = 4
_ENTRIES: Final = msgspec.msgpack.Decoder(list[float])


def _page(entry: float, last_page: int) -> int:
    return last_page - (last_page - int(entry % 1 * _CYCLE)) % _CYCLE


def _between(entries: Sequence[float], low: float, high: float) -> Sequence[float]:
    start = bisect_left(entries, low)
    if start == len(entries) or entries[start] >= high:
        return ()
    return entries[start : bisect_left(entries, high, start)]


class Shelf(msgspec.Struct, array_like=True, gc=False):
    """A run of entries, as the manifest has it."""

    id: int = 0
    count: int = 0
    first_page: int = 0
    last_page: int = 0


class _Run:
    """Entries in order, in blocks that stay in memory once they are read."""

    def __init__(self, library: Library, shelf: Shelf) -> None:
        self.volume = Volume(library, shelf.id)
        self.shelf = shelf
        self.loaded: dict[int, array[float]] = {}

    @cached_property
    def lasts(self) -> list[float]:
        """The last entry of each block."""
        return _ENTRIES.decode(self.volume.last_page())

    def block(self, place: int) -> "array[float]":
        if place not in self.loaded:
            self.loaded[place] = array("d", _ENTRIES.decode(self.volume.fetch(place)))
        return self.loaded[place]

    def between(self, low: float, high: float) -> list[float]:
        """The entries with `low <= hash < high`."""
        lasts = self.lasts
        entries: list[float] = []
        for place in range(bisect_left(lasts, low), len(lasts)):
            entries += _between(self.block(place), low, high)
            if lasts[place] >= high:
                break
        return entries


class _Notes:
    """The entries since a checkpoint, sorted a piece at a time while they are still at hand."""

    def __init__(self) -> None:
        self.shelf = Shelf()
        self.newest: dict[int, float] = {}  # the hashes and fractions that are in no piece yet
        self.pieces: list[list[float]] = [[]]  # the last has what `newest` had to make room for

    def add(self, hashes: list[int], page: int) -> None:
        newest, shelf = self.newest, self.shelf
        for hash in newest.keys() & hashes:
            insort(self.pieces[-1], hash + newest[hash])
        newest.update(zip(hashes, repeat(page % _CYCLE / _CYCLE)))
        shelf.first_page, shelf.last_page = shelf.first_page or page, page
        shelf.count += len(hashes)
        if len(newest) >= _BLOCK_ENTRIES:
            self.sort()

    def sort(self) -> None:
        self.pieces[-1] += map(add, self.newest.values(), self.newest)
        self.pieces[-1].sort()
        self.pieces.append([])
        self.newest.clear()

    def between(self, low: float, high: float) -> list[float]:
        """Of the pieces alone."""
        entries: list[float] = []
        for piece in self.pieces:
            entries += _between(piece, low, high)
        return entries


class Locator:
    def __init__(self, library: Library, shelves: list[Shelf], least_capacity: int) -> None:
        self._library = library
        self._runs = [_Run(library, shelf) for shelf in shelves]  # oldest first
        self._recent, self._frozen = _Notes(), _Notes()
        self._least_capacity = least_capacity
        self._filter: mmap.mmap | None = None  # until there is one, every key is a suspect
        self._next_filter: mmap.mmap | None = None
        self._room = 0

    def shelves(self) -> list[Shelf]:
        return [run.shelf for run in self._runs]

    def _layers(self, after: int) -> list[_Notes | _Run]:
        """Those with pages past one, newest first."""
        layers: list[_Notes | _Run] = [self._recent, self._frozen, *reversed(self._runs)]
        return [layer for layer in layers if layer.shelf.last_page > after]

    def pages(self, hash: int, after: int) -> Iterator[int]:
        """The pages past one that may hold a key, newest first."""
        recent = self._recent
        if hash in recent.newest:
            if (page := _page(recent.newest[hash], recent.shelf.last_page)) <= after:
                return
            yield page
        low, high = float(hash), hash + 1.0  # a float compares slowly with an integer
        for layer in self._layers(after):
            if entries := layer.between(low, high):
                pages = [_page(entry, layer.shelf.last_page) for entry in entries]
                yield from sorted((page for page in pages if page > after), reverse=True)

    def note(self, hashes: list[int], page: int) -> None:
        self._recent.add(hashes, page)

    def freeze(self) -> None:
        self._recent.sort()
        self._frozen, self._recent = self._recent, _Notes()

    def flush(self) -> Job:
        if self._frozen.shelf.count:
            run = yield from self._merged([self._frozen], 0)
            self._runs.append(run)
            self._frozen = _Notes()

    def forget(self, last_page: int) -> None:
        """The pages up to this one are gone."""
        while self._runs and self._runs[0].shelf.last_page <= last_page:
            self._library.discard(self._runs.pop(0).shelf.id)

    def merge(self, first_page: int) -> Job | None:
        """The merge that is worth doing, if any. It leaves out the pages before the first."""
        runs = [
            it for it in self._runs if self._runs[-1].shelf.last_page - it.shelf.first_page < _CYCLE
        ]
        start = merge_start([run.shelf.count for run in runs])
        return None if start is None else self._replace(runs[start:], first_page)

    def _replace(self, old: list[_Run], first_page: int) -> Job:
        run = yield from self._merged(old, first_page)
        place = self._runs.index(old[0])
        self._runs[place : place + len(old)] = [run]
        for gone in old:
            self._library.discard(gone.shelf.id)

    def _merged(self, old: Sequence[_Notes | _Run], first_page: int) -> Generator[int, None, _Run]:
        last_page = old[-1].shelf.last_page
        run = _Run(self._library, Shelf(0, 0, max(first_page, old[0].shelf.first_page), last_page))
        run.lasts = []
        # Hashes are spread evenly, so equal ranges of them make blocks of about equal size.
        width = _HASHES * _BLOCK_ENTRIES // sum(it.shelf.count for it in old)
        for low in range(0, _HASHES, width):
            entries = []
            for layer in old:
                some = layer.between(float(low), float(low + width))
                if layer.shelf.first_page < first_page:
                    some = [it for it in some if _page(it, last_page) >= first_page]
                entries += some
            if entries:
                entries.sort()
                run.loaded[len(run.lasts)] = array("d", entries)
                run.lasts.append(entries[-1])
                run.shelf.count += len(entries)
                run.volume.append([encode(entries)])
                yield _BLOCK_ENTRIES // 6
                yield from run.volume.spill()
        run.volume.append([encode(run.lasts)])
        yield from run.volume.finish()
        run.shelf.id = run.volume.id
        return run

    def may_know(self, hash: int) -> bool:
        return self._filter is None or may_hold(self._filter, hash)

    def suspects(self, hashes: list[int]) -> list[int]:
        """Those that may have a receipt. All of them are then taken to have one."""
        self._room -= len(hashes)
        if self._next_filter is not None:
            admit(self._next_filter, hashes)
        return hashes if self._filter is None else admit(self._filter, hashes)

    @property
    def needs_filter(self) -> bool:
        return self._room < 0

    def build_filter(self, unnoted: list[int]) -> Job:
        """From the entries, and the hashes that have none yet."""
        runs, pieces = self._runs.copy(), [*self._frozen.pieces, *self._recent.pieces]
        count = sum(layer.shelf.count for layer in self._layers(0)) + len(unnoted)
        capacity = _FILTER_GROWTH * count + self._least_capacity
        self._room = capacity - count
        # Unlike a bytearray, this is not zeroed all at once.
        self._next_filter = filter = mmap.mmap(-1, filter_bytes(capacity), access=mmap.ACCESS_COPY)
        admit(filter, [*self._recent.newest, *unnoted])
        blocks = (run.block(place) for run in runs for place in range(len(run.lasts)))
        for entries in chain(pieces, blocks):
            admit(filter, map(floor, entries))
            yield _BLOCK_ENTRIES // 4
        self._filter, self._next_filter = filter, None
