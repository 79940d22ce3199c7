"""Receipts, in numbered pages in the order in which they came. A checkpoint stores a batch of them.

An encoded page never changes. A receipt stops counting when a newer one has its key, when its id is
erased, or when a sweep's time passes its expiry. Space comes back from the old end: what still
counts in the oldest batch is stored again, and the batch is dropped. So dropping a receipt never
uncovers an older one.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import count, islice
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
# Most releases come soon. While there are any, so many receipts wait to be changed in place.
_KEPT_BACK: Final = 1024
_DECODED_PAGES: Final = 16  # releases come in about the order that their receipts did
_SAMPLING_STRIDE: Final = 31
_EXPIRY_SAMPLES: Final = 16
_PAGE: Final = msgspec.msgpack.Decoder(tuple[list[bytes], list[Receipt]])
_first: Final = attrgetter("first")
_stop: Final = itemgetter(0)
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


class _NextPage(msgspec.Struct, gc=False):
    """The receipts that are not encoded yet."""

    keys: list[bytes] = []
    hashes: list[int] = []
    receipts: list[Receipt] = []
    places: dict[bytes, int] = {}  # of the first keys, since most commits never look
    placed: int = 0

    def place_of(self, key: bytes) -> int | None:
        if self.placed < len(self.keys):
            self.places.update(zip(self.keys[self.placed :], count(self.placed)))
            self.placed = len(self.keys)
        return self.places.get(key)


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
        self._next = _NextPage()
        self._kept_back = 0
        self._decoded = lru_cache(_DECODED_PAGES)(_decode)
        self._frozen = StoredReceipts()

    def _begin_batch(self, page: int) -> None:
        self.growing = Batch(page, page)
        self._batches.append(self.growing)
        self._volumes[page] = Volume(self._library)

    @property
    def is_empty(self) -> bool:
        return not (self._next.keys or self._batches[0].count)

    def add(self, keys: list[bytes], hashes: list[int], receipts: list[Receipt]) -> None:
        """The locator has counted the hashes, or has yet to begin its census."""
        waiting = self._next
        waiting.keys += keys
        waiting.hashes += hashes
        waiting.receipts += receipts
        if len(waiting.keys) >= _PAGE_RECEIPTS + 2 * self._kept_back:
            self._turn_page(self._kept_back)

    def _add_again(self, keys: list[bytes], receipts: list[Receipt]) -> None:
        self.locator.count(hashes := list(map(hash_of, keys)))
        self.add(keys, hashes, receipts)

    def _turn_page(self, keep: int = 0) -> None:
        if not (old := self._next).keys:
            return
        batch, start, cut = self.growing, 0, len(old.keys) - keep
        self._next = _NextPage(old.keys[cut:], old.hashes[cut:], old.receipts[cut:])
        del old.keys[cut:], old.receipts[cut:]
        pages, stops = paginate((old.keys, old.receipts), _PAGE_RECEIPTS)
        self._volumes[batch.first].append(pages)
        for stop in stops:
            self.locator.note(old.hashes[start:stop], batch.stop)
            batch.stop, start = batch.stop + 1, stop
        sample = old.receipts[-batch.count % _SAMPLING_STRIDE :: _SAMPLING_STRIDE]
        batch.expiries += [receipt.expires for receipt in sample]
        batch.count += cut

    def _page(self, page: int) -> tuple[Batch, dict[bytes, Receipt]]:
        if page == self.growing.stop:
            return self.growing, dict(zip(self._next.keys, self._next.receipts, strict=True))
        batch = self._batches[bisect_right(self._batches, page, key=_first) - 1]
        return batch, self._decoded(self._volumes[batch.first], page - batch.first)

    def _newest(self, key: bytes, hash: int, after: int) -> tuple[int, Batch, Receipt] | None:
        """The last page past one that holds the key, its batch, and what it holds."""
        if after < self.growing.stop and (place := self._next.place_of(key)) is not None:
            return self.growing.stop, self.growing, self._next.receipts[place]
        for page in self.locator.pages(hash, after):
            batch, receipts = self._page(page)
            if key in receipts:
                return page, batch, receipts[key]
        return None

    def _horizon(self, page: int) -> float:
        place = bisect_right(self._horizons, page, key=_stop)
        return self._horizons[place][1] if place < len(self._horizons) else -inf

    def _is_erased(self, key: bytes, page: int) -> bool:
        if self.erased.is_empty:
            return False
        return page < int.from_bytes(self.erased.get(encode(decode_key(key)[:2])) or b"")

    def _find(self, key: bytes, now: float) -> tuple[Batch, Receipt] | None:
        if not self.locator.census.may_have(hash := hash_of(key)):
            return None
        if not (found := self._newest(key, hash, self._batches[0].first - 1)):
            return None
        page, batch, receipt = found
        if receipt.expires <= now or receipt.expires <= self._horizon(page):
            return None
        return None if self._is_erased(key, page) else (batch, receipt)

    def live(self, key: bytes, now: float) -> Receipt | None:
        return found[1] if (found := self._find(key, now)) else None

    def _counting(self, page: int, start: int = 0) -> list[tuple[int, bytes, Receipt]]:
        """The receipts of a page that still count, each with its place."""
        horizon, may_repeat = self._horizon(page), self.locator.census.may_repeat
        return [
            (place, key, receipt)
            for place, (key, receipt) in islice(enumerate(self._page(page)[1].items()), start, None)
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
        self._kept_back = _KEPT_BACK
        if (place := self._next.place_of(key)) is not None:
            if (receipt := self._next.receipts[place]).expires > now:
                self._next.receipts[place] = Receipt(receipt.body, expires)
        elif found := self._find(key, now):
            batch, receipt = found
            batch.replaced += 1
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
        self._kept_back = 0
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
        wastes, total = list(map(self._waste, batches)), sum(it.count for it in batches)
        return wastes[0] >= 0.9 * batches[0].count or sum(wastes) >= 0.5 * total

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
        yield from self.locator.take_census(self._next.hashes)

    def merge(self) -> Job | None:
        return self.locator.merge(self._batches[0].first)

    def verify(self) -> bool:
        """Read every page, and say whether the locator has the entries for just its keys."""
        pages = range(self._batches[0].first, self.growing.stop)
        expected = sum(page * sum(set(map(hash_of, self._page(page)[1]))) for page in pages)
        return self.locator.sum_of_products(pages.start) == expected
