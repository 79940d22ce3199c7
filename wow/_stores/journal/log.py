"""One log, as chapters. Each checkpoint stores the records since the last as a chapter.

A removed record stays in its page, and is listed beside its chapter, until half of the chapter is
removed or the store is compacted.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Final

import msgspec

from ..protocol import PAGE_BYTES
from .jobs import Job
from .volumes import Library, Volume, encode, paginate, store_value

END: Final = 2**64
_PAGE_RECORDS: Final = 24
_RECORDS_A_STEP: Final = 1024


class Records(msgspec.Struct, array_like=True, gc=False):
    positions: list[int] = []
    ids: list[str] = []  # empty in a program's log, whose streams say whose each record is
    bodies: list[bytes] = []

    def extend(self, other: "Records") -> None:
        self.positions += other.positions
        self.ids += other.ids
        self.bodies += other.bodies

    def past(self, position: int) -> "Records":
        start = bisect_right(self.positions, position)
        return Records(self.positions[start:], self.ids[start:], self.bodies[start:])

    def remove(self, positions: Collection[int]) -> None:
        kept = [position not in positions for position in self.positions]
        for column in msgspec.structs.astuple(self):
            column[:] = compress(column, kept)


class Extent(msgspec.Struct, array_like=True, gc=False):
    """A chapter, as the manifest has it."""

    id: int = 0
    last: int = 0  # position
    count: int = 0  # of the records that are not removed
    removed_id: int = 0  # of the list of those that are


_RECORDS: Final = msgspec.msgpack.Decoder(Records)
_FENCES: Final = msgspec.msgpack.Decoder(tuple[list[int], list[int]])
_POSITIONS: Final = msgspec.msgpack.Decoder(set[int])
_last: Final = attrgetter("last")


class Chapter:
    def __init__(self, library: Library, extent: Extent) -> None:
        self._library = library
        self.extent = extent  # as of the last checkpoint
        self.volume = Volume(library, extent.id)
        self.last, self.count = extent.last, extent.count

    @cached_property
    def fences(self) -> "tuple[array[int], array[int]]":
        """For each page, its last position and how many records there are up to its end."""
        lasts, counts = _FENCES.decode(self.volume.last_page()) if self.extent.id else ([], [])
        return array("Q", lasts), array("I", counts)

    @cached_property
    def removed(self) -> set[int]:
        id = self.extent.removed_id
        return _POSITIONS.decode(Volume(self._library, id).last_page()) if id else set()

    def append(self, records: Records) -> None:
        lasts, counts = self.fences
        positions, before = records.positions, counts[-1] if counts else 0
        pages, stops = paginate((positions, records.ids, records.bodies), _PAGE_RECORDS)
        self.volume.append(pages)
        lasts.extend([positions[stop - 1] for stop in stops])
        counts.extend([before + stop for stop in stops])
        self.last, self.count = positions[-1], self.count + len(positions)

    def read(self, start: int, stop: int) -> Records:
        """Of these pages, with the removed records."""
        records, *others = map(_RECORDS.decode, self.volume.pages(start, stop))
        for other in others:
            records.extend(other)
        return records

    def past(self, position: int, count: int) -> Records:
        """One read's records, removed ones too. There must be one, and `count` would be enough."""
        lasts, counts = self.fences
        start = bisect_right(lasts, position)
        stop = bisect_left(counts, counts[start] + count - 1, start, len(counts) - 1) + 1
        return self.read(start, min(stop, self.volume.reach(start))).past(position)

    def around(self, positions: Sequence[int], first: int) -> Records:
        """The page that holds a position. If the next ones lie close, their pages too."""
        lasts = self.fences[0]
        start = bisect_left(lasts, positions[first])
        if first + 1 < len(positions):
            reach = min(len(lasts), self.volume.reach(start))
            last = bisect_right(positions, lasts[reach - 1], first) - 1
            stop = bisect_left(lasts, positions[last]) + 1
            if stop - start <= 2 * (last - first):
                return self.read(start, stop)
        return _RECORDS.decode(self.volume.page(start))

    def count_past(self, position: int) -> int:
        lasts, counts = self.fences
        place = bisect_right(lasts, position)
        in_page = len(self.read(place, place + 1).past(position).positions)
        return counts[-1] - counts[place] + in_page - sum(it > position for it in self.removed)

    def store(self) -> Job:
        self.volume.append([encode([column.tolist() for column in self.fences])])
        yield from self.volume.finish()
        self.extent = Extent(self.volume.id, self.last, self.fences[1][-1])


class Log:
    def __init__(self, library: Library, extents: Sequence[Extent] = ()) -> None:
        self._library = library
        self._chapters = [Chapter(library, extent) for extent in extents]
        self._growing: Chapter | None = None  # the last, until it is frozen
        self.tail = Records()  # those too few for a page. The caller appends, and then settles.
        self._changed: dict[Chapter, None] = {}
        self._frozen: dict[Chapter, set[int]] = {}  # each with what it had lost at the freeze

    def extents(self) -> list[Extent]:
        return [chapter.extent for chapter in self._chapters if chapter is not self._growing]

    def settle(self, least: int | None = None) -> None:
        """Encode the tail while it is still in the processor's cache, and let its objects go."""
        if len(self.tail.positions) >= (least or _PAGE_RECORDS):
            if self._growing is None:
                self._growing = Chapter(self._library, Extent())
                self._chapters.append(self._growing)
                self._changed[self._growing] = None
            self._growing.append(self.tail)
            self.tail = Records()

    def _chapter_at(self, position: int) -> Chapter | None:
        place = bisect_left(self._chapters, position, key=_last)
        return self._chapters[place] if place < len(self._chapters) else None

    def past(self, position: int, count: int) -> tuple[Records, int]:
        """One read's records, and up to where they are all, or `END`. `count` would be enough."""
        if (chapter := self._chapter_at(position + 1)) is None:
            return self.tail.past(position), END
        if not chapter.count:
            return Records(), chapter.last
        records = chapter.past(position, count + len(chapter.removed))
        through = records.positions[-1]
        if chapter.removed:
            records.remove(chapter.removed)
        return records, through

    def whole(self) -> Iterator[Records]:
        position = 0
        while position != END:
            records, position = self.past(position, _RECORDS_A_STEP)
            yield records

    def count(self, after: int) -> int:
        chapters = self._chapters[bisect_right(self._chapters, after, key=_last) :]
        return (
            (chapters[0].count_past(after) if chapters else 0)
            + sum(chapter.count for chapter in chapters[1:])
            + len(self.tail.past(after).positions)
        )

    def bodies_at(self, positions: Sequence[int]) -> tuple[list[bytes], int]:
        """Of the first of these records, or enough of them to fill a page, and their size."""
        bodies: list[bytes] = []
        size = 0
        while (first := len(bodies)) < len(positions) and size < PAGE_BYTES:
            chapter = self._chapter_at(positions[first])
            records = chapter.around(positions, first) if chapter else self.tail
            held, place = records.positions, bisect_left(records.positions, positions[first])
            stop = bisect_right(positions, held[-1], first + 1)
            if held[place + stop - first - 1] == positions[stop - 1]:
                some = records.bodies[place : place + stop - first]
            else:
                some = [records.bodies[bisect_left(held, it)] for it in positions[first:stop]]
            bodies += some
            size += sum(map(len, some))
        return bodies, size

    def holding(self, positions: Sequence[int]) -> list[int]:
        """Those of the positions at which it has a record."""
        wanted = sorted(set(positions))
        held: list[int] = []
        start = 0
        while start < len(wanted):
            records, through = self.past(wanted[start] - 1, len(wanted) - start)
            stop = bisect_right(wanted, through, start)
            held += set(records.positions).intersection(wanted[start:stop])
            start = stop
        return sorted(held)

    def remove(self, positions: Sequence[int]) -> None:
        """They are in order, and it has a record at each."""
        start = 0
        while start < len(positions) and (chapter := self._chapter_at(positions[start])):
            stop = bisect_right(positions, chapter.last, start)
            chapter.removed.update(positions[start:stop])
            chapter.count -= stop - start
            self._changed[chapter] = None
            start = stop
        if start < len(positions):
            self.tail.remove(set(positions[start:]))

    def freeze(self, *, purge: bool) -> None:
        self.settle(1)
        if purge:
            self._changed |= {it: None for it in self._chapters if it.extent.removed_id}
        self._frozen = {chapter: chapter.removed.copy() for chapter in self._changed}
        self._changed, self._growing = {}, None

    def flush(self, *, purge: bool) -> Job:
        """Store the chapters as they were at the freeze, since later removals are replayed."""
        for chapter, removed in self._frozen.items():
            left = chapter.count + len(chapter.removed) - len(removed)
            self._library.discard(chapter.extent.removed_id)
            if removed and (purge or left <= len(removed)):
                yield from self._rewrite(chapter, removed, left)
                continue
            if not chapter.extent.id:
                yield from chapter.store()
            if removed:
                chapter.extent.count = left
                chapter.extent.removed_id = store_value(self._library, sorted(removed))
            yield len(removed) // 4
        self._frozen = {}

    def _rewrite(self, old: Chapter, removed: set[int], left: int) -> Job:
        new, position = Chapter(self._library, Extent()), 0
        while new.count < left:
            records = old.past(position, _RECORDS_A_STEP)
            position = records.positions[-1]
            records.remove(removed)
            if records.positions:
                new.append(records)
                yield from new.volume.spill()
            yield _RECORDS_A_STEP // 2
        if left:
            yield from new.store()
        place = self._chapters.index(old)
        self._chapters[place : place + 1] = [new] if left else []
        old.volume.discard()
        self._changed.pop(old, None)
        self.remove(sorted(old.removed - removed))
