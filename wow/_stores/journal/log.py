"""One log, as chapters of blocks. Each checkpoint makes a chapter of the records since the last."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import Final, TypeAlias

import msgspec

from .blocks import Blocks, Job, effort_of, spans


class Records(msgspec.Struct, array_like=True):
    positions: list[int] = []
    ids: list[str] = []  # empty in a program's log, whose streams say whose each record is
    bodies: list[bytes] = []

    def without(self, removed: set[int]) -> "Records":
        kept = [position not in removed for position in self.positions]
        return Records(
            list(compress(self.positions, kept)),
            list(compress(self.ids, kept)),
            list(compress(self.bodies, kept)),
        )


_RECORDS: Final = msgspec.msgpack.Decoder(Records)
Extent: TypeAlias = tuple[int, int, int]  # of a chapter or a block: its id, last position and count
_EXTENTS: Final = msgspec.msgpack.Decoder(list[Extent])
_END: Final = 2**64
_last: Final = attrgetter("last")


class Page(msgspec.Struct, gc=False):
    """A block or, while `id` is 0, records in memory."""

    id: int
    last: int  # no record is past this position
    count: int
    records: Records | None = None
    removed: set[int] | None = None


class Chapter(msgspec.Struct, eq=False):
    id: int
    last: int
    count: int
    pages: list[Page] = []  # empty until they are wanted
    is_stale: bool = False  # its blocks, and its count, are not what it holds


class Log:
    def __init__(self, blocks: Blocks, extents: Sequence[Extent] = ()) -> None:
        self._blocks = blocks
        self._chapters = [Chapter(*extent) for extent in extents]
        self._open_tail()

    def _open_tail(self) -> None:
        self.tail = Records()
        self._chapters.append(Chapter(0, _END, 0, [Page(0, _END, 0, self.tail)], is_stale=True))

    def extents(self) -> list[Extent]:
        return [(it.id, it.last, it.count) for it in self._chapters[:-1]]

    def _pages(self, chapter: Chapter) -> list[Page]:
        if not chapter.pages:
            chapter.pages = [Page(*it) for it in self._blocks.read(chapter.id, _EXTENTS)]
        return chapter.pages

    def _find(self, position: int) -> tuple[Chapter, Page]:
        chapter = self._chapters[bisect_left(self._chapters, position, key=_last)]
        pages = self._pages(chapter)
        return chapter, pages[bisect_left(pages, position, key=_last)]

    def _load(self, page: Page) -> Records:
        records = page.records or self._blocks.read(page.id, _RECORDS, keep=True)
        return records.without(page.removed) if page.removed else records

    def _chapters_after(self, position: int) -> list[Chapter]:
        return self._chapters[bisect_right(self._chapters, position, key=_last) :]

    def _pages_after(self, chapter: Chapter, position: int) -> list[Page]:
        pages = self._pages(chapter)
        return pages[bisect_right(pages, position, key=_last) :]

    def after(self, position: int) -> Iterator[tuple[Records, int]]:
        """Each page's records, and the place of the first that is past the position."""
        for chapter in self._chapters_after(position):
            for page in self._pages_after(chapter, position):
                records = self._load(page)
                yield records, bisect_right(records.positions, position)

    def count(self, after: int) -> int:
        chapter, *chapters = self._chapters_after(after)
        page, *pages = self._pages_after(chapter, after)
        pages += [page for it in chapters if it.is_stale for page in self._pages(it)]
        positions = self._load(page).positions
        return (
            len(positions)
            - bisect_right(positions, after)
            + sum(
                it.count if it.id and not it.removed else len(self._load(it).bodies) for it in pages
            )
            + sum(it.count for it in chapters if not it.is_stale)
        )

    def bodies_at(self, positions: list[int]) -> Iterator[list[bytes]]:
        start = 0
        while start < len(positions):
            _, page = self._find(positions[start])
            stop, records = bisect_right(positions, page.last, start), self._load(page)
            wanted, first = positions[start:stop], bisect_left(records.positions, positions[start])
            if records.positions[first : first + len(wanted)] == wanted:
                yield records.bodies[first : first + len(wanted)]
            else:
                yield [records.bodies[bisect_left(records.positions, it)] for it in wanted]
            start = stop

    def remove(self, positions: Sequence[int]) -> None:
        for position in positions:
            chapter, page = self._find(position)
            page.removed = page.removed or set()
            page.removed.add(position)
            chapter.is_stale = True

    def freeze(self, position: int) -> None:
        chapter = self._chapters[-1]
        chapter.last = chapter.pages[0].last = position
        self._open_tail()

    def flush(self) -> Job:
        """Write the frozen records, and rewrite the blocks that have lost some."""
        for chapter in [it for it in self._chapters[:-1] if it.is_stale]:
            yield from self._rewrite(chapter)

    def _rewrite(self, chapter: Chapter) -> Job:
        blocks, old = self._blocks, chapter.pages
        # The pages as they are now. What is removed from here on is removed again at the end.
        seen = [msgspec.structs.replace(it, removed=set(it.removed or ())) for it in old]
        new = []
        for page in seen:
            if page.id and not page.removed:
                new.append(page)
                continue
            all = self._load(page)
            for span in spans(len(all.bodies), sum(map(len, all.bodies))):
                some = Records(all.positions[span], all.ids[span], all.bodies[span])
                new.append(Page(blocks.write(some), some.positions[-1], len(some.bodies)))
                yield effort_of(some.bodies)
            blocks.garbage.append(page.id)
            yield page.count // 4
        blocks.garbage.append(chapter.id)
        place = self._chapters.index(chapter)
        if new:
            id = blocks.write([(it.id, it.last, it.count) for it in new])
            blocks.journal.flush()
            self._chapters[place] = Chapter(id, new[-1].last, sum(it.count for it in new), new)
        else:
            del self._chapters[place]
        for page, before in zip(old, seen, strict=True):
            self.remove(list((page.removed or set()).difference(before.removed or ())))
