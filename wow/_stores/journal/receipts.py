"""Receipts, in numbered pages in the order in which they came. A checkpoint stores a batch of them.

A page never changes. A receipt stops counting when a newer one has its key, when its id is erased,
or when a sweep's time passes its expiry. Space comes back from the old end: what still counts in
the oldest batch is stored again, and the batch is dropped. So dropping a receipt never uncovers an
older one.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from math import inf
from operator import attrgetter, itemgetter
from typing import Final, TypeAlias

import msgspec

from ..protocol import Receipt, RequestKey
from .filter import hash_of
from .jobs import Job
from .locator import Locator, Shelf
from .runs import Listing
from .table import Table
from .volumes import Library, Volume, encode, paginate

_PAGE_RECEIPTS: Final = 48
_DECODED_PAGES: Final = 16  # releases come in about the order that their receipts did
_SAMPLING_STRIDE: Final = 31
_EXPIRY_SAMPLES: Final = 16
_PAGE: Final = msgspec.msgpack.Decoder(tuple[list[bytes], list[Receipt]])
decode_key: Final = msgspec.msgpack.Decoder(RequestKey).decode

Horizon: TypeAlias = tuple[int, float]  # before this page, those that expire by this time are gone


class Batch(msgspec.Struct, array_like=True, gc=False):
    first: int  # page
    stop: int
    id: int = 0
    count: int = 0
    expiries: list[float] = []  # a sample, in order once it is stored
    replaced: int = 0  # by releases


class StoredReceipts(msgspec.Struct, array_like=True):
    next_page: int = 1
    horizons: list[Horizon] = []  # in the order of their pages, which is the reverse of their times
    batches: list[Batch] = []
    shelves: list[Shelf] = []
    erased: list[Listing] = []


def _decode(volume: Volume, place: int) -> dict[bytes, Receipt]:
    return dict(zip(*_PAGE.decode(volume.page(place)), strict=True))


class Receipts:
    def __init__(self, library: Library, stored: StoredReceipts, tail_limit: int) -> None:
        self._library = library
        self._horizons = stored.horizons
        self._batches = stored.batches  # the last is growing, and the one before may be frozen
        self._volumes = {batch.first: Volume(library, batch.id) for batch in stored.batches}
        self._begin_batch(stored.next_page)
        self.locator = Locator(library, stored.shelves, 16 * tail_limit)
        self.erased = Table(library, stored.erased)  # for an id, the first page of its new life
        # The next page.
        self._keys: list[bytes] = []
        self._hashes: list[int] = []
        self._receipts: list[Receipt] = []
        self._decoded = lru_cache(_DECODED_PAGES)(_decode)
        self._frozen = StoredReceipts()

    def _begin_batch(self, page: int) -> None:
        self.growing = Batch(page, page)
        self._batches.append(self.growing)
        self._volumes[page] = Volume(self._library)

    @property
    def is_empty(self) -> bool:
        return not (self._keys or self._batches[0].count)

    def add(self, keys: list[bytes], hashes: list[int], receipts: list[Receipt]) -> None:
        """The locator has counted the hashes, or has yet to begin its census."""
        self._keys += keys
        self._hashes += hashes
        self._receipts += receipts
        if len(self._keys) >= _PAGE_RECEIPTS:
            self._turn_page()

    def _add_again(self, keys: list[bytes], receipts: list[Receipt]) -> None:
        self.locator.count(hashes := list(map(hash_of, keys)))
        self.add(keys, hashes, receipts)

    def _turn_page(self) -> None:
        if not self._keys:
            return
        batch, start = self.growing, 0
        pages, stops = paginate((self._keys, self._receipts), _PAGE_RECEIPTS)
        self._volumes[batch.first].append(pages)
        for stop in stops:
            self.locator.note(self._hashes[start:stop], batch.stop)
            batch.stop, start = batch.stop + 1, stop
        sample = self._receipts[-batch.count % _SAMPLING_STRIDE :: _SAMPLING_STRIDE]
        batch.expiries += [receipt.expires for receipt in sample]
        batch.count += len(self._keys)
        self._keys, self._hashes, self._receipts = [], [], []

    def _batch(self, page: int) -> Batch:
        return self._batches[bisect_right(self._batches, page, key=attrgetter("first")) - 1]

    def _page(self, page: int) -> dict[bytes, Receipt]:
        if page == self.growing.stop:
            return dict(zip(self._keys, self._receipts, strict=True))
        first = self._batch(page).first
        return self._decoded(self._volumes[first], page - first)

    def _newest(self, key: bytes, hash: int, after: int) -> int:
        """The last page past one that holds the key, or 0."""
        if after < self.growing.stop and hash in self._hashes and key in self._keys:
            return self.growing.stop
        for page in self.locator.pages(hash, after):
            if key in self._page(page):
                return page
        return 0

    def _horizon(self, page: int) -> float:
        place = bisect_right(self._horizons, page, key=itemgetter(0))
        return self._horizons[place][1] if place < len(self._horizons) else -inf

    def _is_erased(self, key: bytes, page: int) -> bool:
        if self.erased.is_empty:
            return False
        return page < int.from_bytes(self.erased.get(encode(decode_key(key)[:2])) or b"")

    def _find(self, key: bytes, now: float) -> tuple[int, Receipt] | None:
        if not self.locator.census.may_have(hash := hash_of(key)):
            return None
        if not (page := self._newest(key, hash, self._batches[0].first - 1)):
            return None
        receipt = self._page(page)[key]
        if receipt.expires <= max(now, self._horizon(page)) or self._is_erased(key, page):
            return None
        return page, receipt

    def live(self, key: bytes, now: float) -> Receipt | None:
        return found[1] if (found := self._find(key, now)) else None

    def _counting(self, page: int, start: int = 0) -> list[tuple[int, bytes, Receipt]]:
        """The receipts of a page that still count, each with its place."""
        horizon, may_repeat = self._horizon(page), self.locator.census.may_repeat
        return [
            (place, key, receipt)
            for place, (key, receipt) in islice(enumerate(self._page(page).items()), start, None)
            if receipt.expires > horizon
            and not (may_repeat(hash := hash_of(key)) and self._newest(key, hash, page))
            and not self._is_erased(key, page)
        ]

    def scan(self, first_page: int, start: int) -> Iterator[tuple[int, int, bytes, Receipt]]:
        """Each receipt with its page and place. One that moves meanwhile may come again."""
        for page in range(max(first_page, self._batches[0].first), self.growing.stop + 1):
            for row in self._counting(page, start if page == first_page else 0):
                yield page, *row

    def release(self, key: bytes, expires: float, now: float) -> None:
        if found := self._find(key, now):
            page, receipt = found
            self._batch(page).replaced += 1
            self._add_again([key], [Receipt(receipt.body, expires)])

    def erase(self, program: int, id: str) -> None:
        if not self.is_empty:
            self._turn_page()
            self.erased.recent.values[encode((program, id))] = self.growing.stop.to_bytes(8)

    def expire(self, now: float) -> None:
        """A clock may go back, so this speaks only of the receipts that are here now."""
        self._turn_page()
        oldest, stop = self._batches[0].first, self.growing.stop
        self._horizons = [it for it in self._horizons if it[0] > oldest and it[1] > now]
        if not self._horizons or self._horizons[-1][0] < stop:
            self._horizons.append((stop, now))

    def freeze(self) -> None:
        """Later expiry is left to the replay, where a release must find what it found at first."""
        self._turn_page()
        if self.growing.count:
            self._begin_batch(self.growing.stop)
        self._frozen = StoredReceipts(self.growing.first, self._horizons.copy(), self._batches[:-1])
        self.locator.freeze()
        self.erased.freeze()

    def flush(self) -> Job:
        yield from self.erased.flush()
        for batch in [it for it in self._frozen.batches[-1:] if not it.id]:
            yield from self._volumes[batch.first].finish()
            yield from self.locator.flush()
            batch.id = self._volumes[batch.first].id
            stride = len(batch.expiries) // _EXPIRY_SAMPLES + 1
            batch.expiries = sorted(batch.expiries)[stride // 2 :: stride]

    def stored(self) -> StoredReceipts:
        shelves, erased = self.locator.shelves(), self.erased.listings()
        return msgspec.structs.replace(self._frozen, shelves=shelves, erased=erased)

    def _waste(self, batch: Batch) -> float:
        """About how many of its receipts no longer count."""
        expired = bisect_right(batch.expiries, self._horizon(batch.stop - 1)) / len(batch.expiries)
        return min(batch.count, batch.replaced + batch.count * expired)

    @property
    def needs_sweep(self) -> bool:
        if not (batches := [batch for batch in self._batches if batch.id]):
            return False
        wastes, count = list(map(self._waste, batches)), sum(it.count for it in batches)
        return wastes[0] >= 0.9 * batches[0].count or sum(wastes) >= 0.5 * count

    def has_batch_before(self, page: int) -> bool:
        return self._batches[0].first < page

    def sweep(self) -> Job:
        """Drop the oldest batch. The next manifest comes after its survivors are stored again."""
        batch = self._batches[0]
        for page in range(batch.first, batch.stop):
            survivors = self._counting(page)
            keys = [key for _, key, _ in survivors]
            self._add_again(keys, [receipt for _, _, receipt in survivors])
            yield 3 * len(survivors)
        del self._batches[0], self._volumes[batch.first]
        self.locator.forget(batch.stop - 1)
        self._library.discard(batch.id)

    def upkeep(self) -> Job | None:
        """The job that is most worth doing, if any. No other of its jobs may be under way."""
        if self.locator.needs_census:
            return self.take_census()
        return self.merge() or (self.sweep() if self.needs_sweep else None)

    def take_census(self) -> Job:
        yield from self.locator.take_census(self._hashes)

    def merge(self) -> Job | None:
        return self.locator.merge(self._batches[0].first)

    def verify(self) -> bool:
        """Read every page, and say whether the locator has the entries for just its keys."""
        pages = range(self._batches[0].first, self.growing.stop)
        expected = sum(page * sum(set(map(hash_of, self._page(page)))) for page in pages)
        return self.locator.sum_of_products(pages.start) == expected
