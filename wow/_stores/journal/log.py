"""One log, as chapters of blocks. Each checkpoint makes a chapter of the records since the last."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Final

import msgspec

from .blocks import Blocks, spans


class Records(msgspec.Struct, array_like=True):
    positions: list[int] = []
    ids: list[str] = []
    bodies: list[bytes] = []

    def without(self, removed: set[int]) -> "Records":
        kept = [position not in removed for position in self.positions]
        return Records(
            list(compress(self.positions, kept)),
            list(compress(self.ids, kept)),
            list(compress(self.bodies, kept)),
        )


_RECORDS: Final = msgspec.msgpack.Decoder(Records)
_CHAPTER: Final = msgspec.msgpack.Decoder(list[tuple[int, int, int]])


class Page(msgspec.Struct, gc=False):
    """A block or, while `id` is 0, records in memory."""

    id: int
    last: int  # no record is past this position
    count: int
    chapter: int = 0
    records: Records | None = None
    removed: set[int] | None = None


def _last(page: Page) -> int:
    return page.last


class Log:
    def __init__(self, blocks: Blocks, chapters: Sequence[int] = ()) -> None:
        self._blocks = blocks
        self.chapters = list(chapters)
        self._pages = [
            Page(id, last, count, chapter)
            for chapter in chapters
            for id, last, count in blocks.read(chapter, _CHAPTER)
        ]
        self._stale: set[int] = set()  # chapters from which records were removed
        self._open_tail()

    def _open_tail(self) -> None:
        self.tail = Records()
        self._pages.append(Page(0, 2**64, 0, records=self.tail))

    def _load(self, page: Page) -> Records:
        records = page.records or self._blocks.read(page.id, _RECORDS)
        return records.without(page.removed) if page.removed else records

    def after(self, position: int) -> Iterator[tuple[Records, int]]:
        """Each page's records, and the place of the first that is past the position."""
        for place in range(bisect_right(self._pages, position, key=_last), len(self._pages)):
            records = self._load(self._pages[place])
            yield records, bisect_right(records.positions, position)

    def count(self, after: int) -> int:
        first, *rest = self._pages[bisect_right(self._pages, after, key=_last) :]
        positions = self._load(first).positions
        later = sum(
            it.count if it.id and not it.removed else len(self._load(it).ids) for it in rest
        )
        return len(positions) - bisect_right(positions, after) + later

    def bodies_at(self, positions: list[int]) -> Iterator[list[bytes]]:
        start = 0
        while start < len(positions):
            page = self._pages[bisect_left(self._pages, positions[start], key=_last)]
            stop, records = bisect_right(positions, page.last, start), self._load(page)
            wanted, first = positions[start:stop], bisect_left(records.positions, positions[start])
            if records.positions[first : first + len(wanted)] == wanted:
                yield records.bodies[first : first + len(wanted)]
            else:
                yield [records.bodies[bisect_left(records.positions, it)] for it in wanted]
            start = stop

    def remove(self, positions: Sequence[int]) -> None:
        for position in positions:
            page = self._pages[bisect_left(self._pages, position, key=_last)]
            page.removed = page.removed or set()
            page.removed.add(position)
            self._stale.add(page.chapter)

    def freeze(self, position: int) -> None:
        self._pages[-1].last = position
        self._open_tail()

    def flush(self) -> Iterator[None]:
        """Write the frozen records, and rewrite the blocks that have lost some."""
        stale, self._stale = self._stale, set()
        for chapter in sorted(stale | {0}):
            old = [page for page in self._pages[:-1] if page.chapter == chapter]
            seen = [set(page.removed or ()) for page in old]
            new = []
            for page in old:
                if page.id and not page.removed:
                    new.append(page)
                    continue
                all = self._load(page)
                for span in spans(len(all.ids), sum(map(len, all.bodies))):
                    some = Records(all.positions[span], all.ids[span], all.bodies[span])
                    new.append(Page(self._blocks.write(some), some.positions[-1], len(some.ids)))
                    yield
                self._blocks.garbage.append(page.id)
            id = self._blocks.write([(it.id, it.last, it.count) for it in new]) if new else 0
            self._blocks.journal.flush()
            self._blocks.garbage.append(chapter)
            meanwhile = [
                position
                for page, before in zip(old, seen, strict=True)
                for position in (page.removed or before) - before
            ]
            for page in new:
                page.chapter = id
            self._pages = (
                sorted([it for it in self._pages[:-1] if it.chapter != chapter] + new, key=_last)
                + self._pages[-1:]
            )
            self.remove(meanwhile)
        self.chapters = list(dict.fromkeys(page.chapter for page in self._pages[:-1]))

    def record_ids(self) -> list[int]:
        return self.chapters + [page.id for page in self._pages if page.id]
