"""From the hash of a receipt's key to the pages that may hold it.

An entry is one float, since nothing else in Python sorts and merges so fast. Its whole part is the
hash, and its fraction the last 21 bits of the page's number. In front of the entries stands a
census, which most new keys do not pass.
"""

from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from math import floor
from operator import add
from typing import Final

import msgspec

from .filter import HASHES, Census
from .jobs import Job, merge_start
from .volumes import Library, Volume, encode

_CYCLE: Final = 2**21  # a run's pages lie closer together than this
_BLOCK_ENTRIES: Final = 2048
_PAGES_A_PIECE: Final = 48
_CENSUS_GROWTH: Final = 4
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
        self.pieces: list[array[float]] = []
        self.unsorted: dict[int, set[int]] = {}  # the hashes of the last pages

    def add(self, hashes: list[int], page: int) -> None:
        shelf = self.shelf
        shelf.first_page, shelf.last_page = shelf.first_page or page, page
        shelf.count += len(hashes)
        self.unsorted[page] = set(hashes)
        if len(self.unsorted) >= _PAGES_A_PIECE:
            self.sort()

    def sort(self) -> None:
        piece: list[float] = []
        for page, hashes in self.unsorted.items():
            piece += map(add, repeat(page % _CYCLE / _CYCLE), hashes)
        piece.sort()
        self.pieces.append(array("d", piece))
        self.unsorted = {}

    def sorted_copy(self) -> "_Notes":
        self.sort()
        copy = _Notes()
        copy.shelf.count, copy.pieces = self.shelf.count, self.pieces.copy()
        return copy

    def between(self, low: float, high: float) -> list[float]:
        """Of the pieces alone."""
        entries: list[float] = []
        for piece in self.pieces:
            entries += _between(piece, low, high)
        return entries


def _windows(layers: Sequence[_Notes | _Run]) -> Iterator[tuple[float, float]]:
    """Hashes are spread evenly, so equal ranges of them hold about a block of entries each."""
    width = HASHES * _BLOCK_ENTRIES // (sum(layer.shelf.count for layer in layers) or 1)
    return ((float(low), float(low + width)) for low in range(0, HASHES, width))


class Locator:
    def __init__(self, library: Library, shelves: list[Shelf], least_capacity: int) -> None:
        self._library = library
        self._runs = [_Run(library, shelf) for shelf in shelves]  # oldest first
        self._recent, self._frozen = _Notes(), _Notes()
        self._least_capacity = least_capacity
        self.census = Census(0)
        self._next_census: Census | None = None
        self._room = 0

    def shelves(self) -> list[Shelf]:
        return [run.shelf for run in self._runs]

    def _layers(self, after: int) -> list[_Notes | _Run]:
        """Those with pages past one, newest first."""
        layers: list[_Notes | _Run] = [self._recent, self._frozen, *reversed(self._runs)]
        return [layer for layer in layers if layer.shelf.last_page > after]

    def pages(self, hash: int, after: int) -> Iterator[int]:
        """The pages past one that may hold a key, newest first."""
        for page, hashes in reversed(self._recent.unsorted.items()):
            if hash in hashes and page > after:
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
        for low, high in _windows(old):
            entries = []
            for layer in old:
                some = layer.between(low, high)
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

    def sum_of_products(self, first_page: int) -> int:
        """Of each entry's hash and page, from this page on."""
        total = sum(page * sum(hashes) for page, hashes in self._recent.unsorted.items())
        for layer in self._layers(0):
            for low, high in _windows([layer]):
                for entry in layer.between(low, high):
                    if (page := _page(entry, layer.shelf.last_page)) >= first_page:
                        total += page * floor(entry)
        return total

    def count(self, hashes: list[int]) -> list[int]:
        """Each hash comes here before it is noted. Gives those that may have an entry already."""
        self._room -= len(hashes)
        if self._next_census is not None:
            self._next_census.count(hashes)
        suspects = self.census.count(hashes)
        if (counted := self.census.counted) < HASHES:
            suspects += [hash for hash in hashes if hash >= counted]
        return suspects

    @property
    def needs_census(self) -> bool:
        return self._room < 0

    def take_census(self, unnoted: list[int]) -> Job:
        """Of the entries, and of the hashes that have none yet."""
        count = sum(layer.shelf.count for layer in self._layers(0)) + len(unnoted)
        capacity = _CENSUS_GROWTH * count + self._least_capacity
        census, self._room = Census(capacity), capacity - count
        if self.census.counted:
            self._next_census = census
        else:
            self.census = census  # even a part of one is better than none
        # What is noted from here on is counted as it comes.
        layers: list[_Notes | _Run] = [*self._runs, self._frozen, self._recent.sorted_copy()]
        census.count(unnoted)
        for low, high in _windows(layers):
            for layer in layers:
                census.count(map(floor, layer.between(low, high)))
            census.counted = int(high)
            yield _BLOCK_ENTRIES // 4
        self.census, self._next_census = census, None
