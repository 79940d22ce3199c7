"""Volumes: numbered pages, written once under one id of the journal.

The journal sees a few large records, which keeps its index small and quick to load. Each page has
a checksum of its own, so a reader fetches no more than the few kilobytes that it wants.
"""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from typing import Any, Final

import msgspec

from ...journal._core import BlockingJournal
from ...journal._format import checksum
from ...journal._joined import Joined
from .jobs import Job

VOLUME, MANIFEST, PART, GROUP = range(4)  # types of record
USUAL_PAGE_BYTES: Final = 4096
READ_BYTES: Final = 256 * 1024
_LARGE_PAGE_BYTES: Final = 2 * USUAL_PAGE_BYTES
_CACHED_PAGES: Final = 512
_RECORD_BYTES: Final = 512 * 1024
_MOST_UNSYNCED_BYTES: Final = 4 * _RECORD_BYTES
_BYTES_AN_EFFORT: Final = 512
_TRAILER_BYTES: Final = 8  # the length and then the checksum of the list of pages
_PAGE_LIST: Final = msgspec.msgpack.Decoder(tuple[list[int], list[int]])

encode: Final = msgspec.msgpack.Encoder().encode


def paginate(columns: Sequence[list[Any]], rows: int) -> tuple[list[bytes], list[int]]:
    """Pages of at least so many rows, or of fewer if they are large, and the row after each."""
    count = len(columns[0])
    shares = count // rows or 1
    pages: list[bytes] = []
    stops: list[int] = []
    start = 0
    for share in range(1, shares + 1):
        stop = count * share // shares
        page = encode(some := [column[start:stop] for column in columns])
        if len(page) <= _LARGE_PAGE_BYTES or stop - start == 1:
            pages.append(page)
            stops.append(stop)
        else:
            smaller, places = paginate(some, (stop - start) * USUAL_PAGE_BYTES // len(page) or 1)
            pages += smaller
            stops += [start + place for place in places]
        start = stop
    return pages, stops


class Library:
    """What the volumes of a journal share."""

    def __init__(self, journal: BlockingJournal) -> None:
        self.journal = journal
        self.full: dict[Volume, None] = {}  # they hold enough in memory to fill a record
        self.unsynced: dict[Volume, None] = {}  # they hold pages that they have written
        self.unfinished: set[int] = set()
        self.garbage: list[int] = []  # to delete once the next manifest is stored
        self.garbage_bytes = 0
        self.cached_page = lru_cache(_CACHED_PAGES)(Volume.fetch)
        self._last_id = max(journal.ids(), default=0)
        self._unsynced_bytes = 0

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def parts(self, data: bytes) -> list[bytes]:
        size = self.journal.max_body_bytes
        return [data[start : start + size] for start in range(0, len(data), size)]

    def write(self, volume: "Volume", data: bytes) -> None:
        """Append to a volume's record. The next commit's sync will serve this too."""
        journal, id = self.journal, volume.id
        for part in self.parts(data):
            (journal.update if id in self.unfinished else journal.add)(id, VOLUME, part)
            self.unfinished.add(id)
        self.unsynced[volume] = None
        self._unsynced_bytes += len(data)
        if self._unsynced_bytes > _MOST_UNSYNCED_BYTES:
            self.sync()

    def sync(self) -> None:
        """Flush the journal, so that volumes need hold their written pages no longer."""
        self.journal.flush()
        for volume in self.unsynced:
            volume.let_go()
        self.unsynced, self._unsynced_bytes = {}, 0

    def discard(self, id: int) -> None:
        """An id of 0 stands for what was only in memory."""
        if id:
            self.unfinished.discard(id)
            self.garbage.append(id)
            self.garbage_bytes += self.journal.joined(id).size

    def close(self) -> None:
        """Its volumes refer to it in turn, and a follower cannot wait for the garbage collector."""
        self.full.clear()
        self.unsynced.clear()
        self.cached_page.cache_clear()
        self.journal.close()


class Volume:
    """Without an id it is new, and takes pages until `finish`. It can be read at any time."""

    def __init__(self, library: Library, id: int = 0) -> None:
        self._library = library
        self.id = id
        self._held: list[bytes] = []  # the last pages, which cannot be read from the journal yet
        self._first_held = self._first_unwritten = sys.maxsize if id else 0
        if not id:
            self._pages = array("Q", [0]), array("I")

    @cached_property
    def _bytes(self) -> Joined:
        return self._library.journal.joined(self.id)

    @cached_property
    def _pages(self) -> "tuple[array[int], array[int]]":
        """Where each page starts and the last one ends, and their checksums."""
        if (end := self._bytes.size - _TRAILER_BYTES) < 0:
            raise self._bytes.damaged(0)
        length, expected = divmod(int.from_bytes(self._bytes.read(end, self._bytes.size)), 2**32)
        data = self._bytes.read(start := max(0, end - length), end)
        if checksum(data, self.id) != expected:
            raise self._bytes.damaged(start)
        offsets, checksums = _PAGE_LIST.decode(data)
        return array("Q", offsets), array("I", checksums)

    def __len__(self) -> int:
        return len(self._pages[1])

    def fetch(self, place: int) -> bytes:
        """A page that is in the journal, past the cache."""
        offsets, checksums = self._pages
        page = self._bytes.read(offsets[place], offsets[place + 1])
        if checksum(page) != checksums[place]:
            raise self._bytes.damaged(offsets[place])
        return page

    def page(self, place: int) -> bytes:
        if place >= self._first_held:
            return self._held[place - self._first_held]
        offsets = self._pages[0]
        if offsets[place + 1] - offsets[place] > _LARGE_PAGE_BYTES:
            return self.fetch(place)
        return self._library.cached_page(self, place)

    def last_page(self) -> bytes:
        return self.fetch(len(self) - 1)

    def pages(self, start: int, stop: int) -> list[bytes]:
        """In one read, since each lets go of the GIL."""
        if (end := min(stop, self._first_held)) - start <= 1:
            return list(map(self.page, range(start, stop)))
        offsets, checksums = self._pages
        data = self._bytes.read(base := offsets[start], offsets[end])
        pages = [data[low - base : high - base] for low, high in pairwise(offsets[start : end + 1])]
        if array("I", map(checksum, pages)) != checksums[start:end]:
            pages = list(map(self.fetch, range(start, end)))  # to name the damaged one
        return pages + self._held[: stop - end]

    def reach(self, start: int) -> int:
        """Where a read that starts at a page should stop, at the latest."""
        offsets = self._pages[0]
        return max(start + 1, bisect_right(offsets, offsets[start] + READ_BYTES) - 1)

    def browse(self, places: range, most: int) -> Iterator[list[bytes]]:
        """Pages up or down a range, in reads that grow to `most`. Each read's are in order."""
        count = 1
        while some := places[:count]:
            start = min(some[0], some[-1])
            if start + len(some) > self.reach(start):
                count //= 2
                continue
            yield self.pages(start, start + len(some))
            places, count = places[count:], min(2 * count, most)

    def append(self, pages: list[bytes]) -> None:
        offsets, checksums = self._pages
        offsets.extend(accumulate(map(len, pages), initial=offsets.pop()))
        checksums.extend(map(checksum, pages))
        self._held += pages
        if offsets[-1] - offsets[self._first_unwritten] >= _RECORD_BYTES:
            self._library.full[self] = None

    def spill(self) -> Job:
        """Write each record's worth of the pages that it holds."""
        offsets = self._pages[0]
        while offsets[-1] - (start := offsets[self._first_unwritten]) >= _RECORD_BYTES:
            yield self._write(bisect_left(offsets, start + _RECORD_BYTES))
        self._library.full.pop(self, None)

    def finish(self) -> Job:
        yield from self.spill()
        self.id = self.id or self._library.new_id()
        data = encode([column.tolist() for column in self._pages])
        trailer = len(data) * 2**32 + checksum(data, self.id)
        self._held.append(data + trailer.to_bytes(_TRAILER_BYTES))
        yield self._write(self._first_held + len(self._held))
        # Only in the step in which its owner lists it, or a manifest could miss it altogether.
        self._library.unfinished.remove(self.id)

    def discard(self) -> None:
        self._library.full.pop(self, None)
        self._library.discard(self.id)

    def let_go(self) -> None:
        """What it has written is synced."""
        self._bytes = self._library.journal.joined(self.id)
        del self._held[: self._first_unwritten - self._first_held]
        self._first_held = self._first_unwritten

    def _write(self, stop: int) -> int:
        pages = self._held[self._first_unwritten - self._first_held : stop - self._first_held]
        self.id, self._first_unwritten = self.id or self._library.new_id(), stop
        self._library.write(self, data := b"".join(pages))
        return len(data) // _BYTES_AN_EFFORT


def store_value(library: Library, value: object) -> int:
    """As a volume of one page. Gives its id."""
    volume = Volume(library)
    volume.append([encode(value)])
    for _ in volume.finish():
        pass
    return volume.id
