"""Receipts, in pages in the order in which they came. Each checkpoint adds a batch of pages.

Of two receipts under one key the newer counts, and None stands for one that was removed. Space
comes back from the old end: what still counts in the oldest batch is stored again, and the batch
is dropped. So dropping a receipt never uncovers an older one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import islice
from math import inf
from operator import attrgetter
from typing import Final

import msgspec

from wow._stores.protocol import Receipt, RequestKey

from .blocks import Blocks, Job, encode
from .locator import Locator, Shelf, entries_for
from .runs import Listing
from .table import Recent, Table

_PAGE_RECEIPTS: Final = 512
_PAGE_BODY_BYTES: Final = 256 * 1024
_EXPIRY_SAMPLES: Final = 16
_PAGE: Final = msgspec.msgpack.Decoder(tuple[list[bytes], list[Receipt | None]])
decode_key: Final = msgspec.msgpack.Decoder(RequestKey).decode


class Batch(msgspec.Struct, array_like=True):
    pages: list[int]
    count: int
    expiries: list[float]  # a sample, in order
    horizon: float = -inf  # the receipts that expire by this time are gone
    replaced: int = 0  # by releases

    @property
    def last(self) -> int:
        return self.pages[-1]

    @property
    def waste(self) -> float:
        """About how many of its receipts no longer count."""
        expired = bisect_right(self.expiries, self.horizon) / len(self.expiries)
        return min(self.count, self.replaced + self.count * expired)


class StoredReceipts(msgspec.Struct, array_like=True):
    batches: list[Batch] = []
    shelves: list[Shelf] = []
    erased: list[Listing] = []


def _owner(program: int, id: str) -> bytes:
    """What the keys of an id start with."""
    return encode((program, id, b""))[:-2]


class Receipts:
    def __init__(self, blocks: Blocks, stored: StoredReceipts, tail_limit: int) -> None:
        self._blocks = blocks
        self.batches = stored.batches
        self.locator = Locator(blocks, stored.shelves, 16 * tail_limit)
        # For an erased id, the last page whose receipts went with it.
        self.erased = Table(blocks, stored.erased)
        self.recent = Recent()
        self._frozen = Recent()  # being written by a checkpoint
        self._frozen_horizons: list[float] = []

    def _in_memory(self) -> dict[bytes, Receipt | None]:
        return self._frozen.values | self.recent.values

    def _batch(self, page: int) -> Batch:
        return self.batches[bisect_left(self.batches, page, key=attrgetter("last"))]

    def _newest(self, key: bytes, after: int) -> tuple[int, Receipt | None] | None:
        """The last page past one that holds the key, or 0 for memory, and what it holds."""
        for values in self.recent.values, self._frozen.values:
            if key in values:
                return 0, values[key]
        for page in self.locator.pages(key, after):
            if self._blocks.may_hold(page, key):
                keys, receipts = self._blocks.read(page, _PAGE, keep=True)
                if key in keys:
                    return page, receipts[keys.index(key)]
        return None

    def _is_erased(self, key: bytes, page: int) -> bool:
        if self.erased.is_empty:
            return False
        last_page = self.erased.get(_owner(*decode_key(key)[:2]))
        return last_page is not None and page <= int.from_bytes(last_page)

    def _find(self, key: bytes, now: float) -> tuple[int, Receipt] | None:
        found = self._newest(key, self.batches[0].pages[0] - 1 if self.batches else 2**32)
        page, receipt = found or (0, None)
        if receipt is None or receipt.expires <= now:
            return None
        if page and (receipt.expires <= self._batch(page).horizon or self._is_erased(key, page)):
            return None
        return page, receipt

    def live(self, key: bytes, now: float) -> Receipt | None:
        return found[1] if (found := self._find(key, now)) else None

    def _counting(
        self, batch: Batch, page: int, start: int
    ) -> Iterator[tuple[int, bytes, Receipt]]:
        """The receipts of a page that still count, each with its place."""
        rows = enumerate(zip(*self._blocks.read(page, _PAGE), strict=True))
        for place, (key, receipt) in islice(rows, start, None):
            is_unexpired = receipt is not None and receipt.expires > batch.horizon
            if is_unexpired and not self._newest(key, page) and not self._is_erased(key, page):
                yield place, key, receipt

    def scan(self, first_page: int, start: int) -> Iterator[tuple[int, int, bytes, Receipt]]:
        """Each receipt with its page and place. One that moves meanwhile may come again."""
        page = 0
        for batch in self.batches:
            page = batch.last
            for id in batch.pages[bisect_left(batch.pages, first_page) :]:
                rows = self._counting(batch, id, start if id == first_page else 0)
                yield from ((id, *row) for row in rows)
        rows_in_memory = enumerate(self._in_memory().items())
        for place, (key, receipt) in islice(rows_in_memory, start * (page < first_page), None):
            if receipt is not None:
                yield page + 1, place, key, receipt

    def release(self, key: bytes, expires: float, now: float) -> None:
        if found := self._find(key, now):
            page, receipt = found
            self.recent.values[key] = Receipt(receipt.body, expires)
            if page:
                self._batch(page).replaced += 1

    def erase(self, program: int, id: str) -> None:
        owner = _owner(program, id)
        for layer in self._frozen, self.recent:
            for keys, _ in layer.pieces(owner, owner + b"\xff", False):
                self.recent.values.update(dict.fromkeys(keys))
        if self.batches:
            self.erased.recent.values[owner] = self.batches[-1].last.to_bytes(8)

    def expired_in_memory(self, now: float) -> list[bytes]:
        return [key for key, it in self._in_memory().items() if it and it.expires <= now]

    def expire(self, now: float) -> None:
        self.recent.values.update(dict.fromkeys(self.expired_in_memory(now)))
        for batch in self.batches:
            batch.horizon = max(batch.horizon, now)

    def freeze(self) -> None:
        self._frozen, self.recent = self.recent, Recent()
        self._frozen_horizons = [batch.horizon for batch in self.batches]

    def flush(self) -> Job:
        keys, receipts = list(self._frozen.values), list(self._frozen.values.values())
        if not keys:
            return
        sample = receipts[:: len(keys) // _EXPIRY_SAMPLES + 1]
        batch = Batch([], len(keys), sorted(it.expires if it else -inf for it in sample))
        entries: list[int] = []
        while len(entries) < len(keys):
            span = slice(len(entries), len(entries) + _PAGE_RECEIPTS)
            size = sum([len(it.body) for it in receipts[span] if it])
            if size > _PAGE_BODY_BYTES:
                count = max(1, len(receipts[span]) * _PAGE_BODY_BYTES // size)
                span = slice(span.start, span.start + count)
            batch.pages.append(page := self._blocks.write((keys[span], receipts[span])))
            entries += entries_for(keys[span], page)
            yield max(_PAGE_RECEIPTS // 2, size // 128)
        yield from self.locator.add(entries)
        self._blocks.journal.flush()
        self.batches.append(batch)
        self._frozen = Recent()

    def stored(self) -> StoredReceipts:
        """Without expiry since the freeze: a release must find at replay what it found at first."""
        horizons = zip(self.batches, [*self._frozen_horizons, -inf], strict=False)
        batches = [msgspec.structs.replace(batch, horizon=it) for batch, it in horizons]
        return StoredReceipts(batches, self.locator.shelves(), self.erased.listings())

    @property
    def needs_sweep(self) -> bool:
        if not (batches := self.batches):
            return False
        waste, count = sum(it.waste for it in batches), sum(it.count for it in batches)
        return batches[0].waste >= 0.9 * batches[0].count or waste >= 0.5 * count

    def sweep(self) -> Job:
        """Drop the oldest batch. The next manifest comes after its survivors are stored again."""
        batch = self.batches[0]
        for page in batch.pages:
            survivors = {key: receipt for _, key, receipt in self._counting(batch, page, 0)}
            self.recent.values.update(survivors)
            yield _PAGE_RECEIPTS // 2 + 8 * len(survivors)
        del self.batches[0]
        self.locator.forget(batch.last)
        self._blocks.garbage += batch.pages

    def upkeep(self) -> Job | None:
        """The job that is most worth doing, if any. Only a checkpoint may come between steps."""
        if self.locator.needs_filter:
            return self.locator.build_filter([*self._frozen.values, *self.recent.values])
        return self.merge() or (self.sweep() if self.needs_sweep else None)

    def merge(self) -> Job | None:
        return self.locator.merge(self.batches[0].pages[0]) if self.batches else None

    def verify(self) -> bool:
        """Read every page, and say whether the locator leads to all of its keys."""
        return all(
            page in self.locator.pages(key, page - 1)
            for batch in self.batches
            for page in batch.pages
            for key in self._blocks.read(page, _PAGE)[0]
        )
