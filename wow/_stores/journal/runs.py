"""A run: keys in order with their values, in a volume whose pages are read when wanted."""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Final, TypeAlias

import msgspec

from .filter import BYTES_A_KEY, Filter, hash_of
from .jobs import Job
from .volumes import READ_BYTES, USUAL_PAGE_BYTES, Library, Volume, encode, paginate

# Keys in order, and their values, with None for a deleted key.
Piece: TypeAlias = tuple[list[bytes], list[bytes | None]]

_PAGE_KEYS: Final = 32
_PAGES_A_PIECE: Final = 16
_EFFORT_A_PIECE: Final = 128  # even one whose keys were all deleted
_PIECE: Final = msgspec.msgpack.Decoder(Piece)
_KEYS: Final = msgspec.msgpack.Decoder(list[bytes])


class Listing(msgspec.Struct, array_like=True):
    """A run, as the manifest has it."""

    id: int = 0
    count: int = 0


class Run:
    def __init__(self, library: Library, listing: Listing) -> None:
        self._volume = Volume(library, listing.id)
        self.listing = listing
        self.is_merging = False

    @cached_property
    def _lasts(self) -> list[bytes]:
        """The last key of each page."""
        return _KEYS.decode(self._volume.last_page())

    @cached_property
    def filter(self) -> Filter:
        """It tells, with no read, that a key is not in the run."""
        pages = self._volume.pages(len(self._lasts), len(self._volume) - 1)
        return Filter(bytearray().join(pages))

    def find(self, key: bytes) -> list[bytes | None]:
        """The key's value alone in a list, or an empty list."""
        if (place := bisect_left(self._lasts, key)) < len(self._lasts):
            keys, values = _PIECE.decode(self._volume.page(place))
            if keys[index := bisect_left(keys, key)] == key:
                return [values[index]]
        return []

    def downwards(self, start: bytes, stop: bytes) -> Iterator[bytes | None]:
        """The values of a short range of keys, last first."""
        lasts = self._lasts
        place = bisect_left(lasts, stop, 0, len(lasts) - 1)
        while place >= 0 and lasts[place] >= start:
            keys, values = _PIECE.decode(self._volume.page(place))
            yield from reversed(values[bisect_left(keys, start) : bisect_left(keys, stop)])
            place -= 1

    def pieces(self, start: bytes, stop: bytes | None, reverse: bool) -> Iterator[Piece]:
        lasts = self._lasts
        end = len(lasts) if stop is None else min(len(lasts), bisect_left(lasts, stop) + 1)
        places = range(bisect_left(lasts, start), end)
        for pages in self._volume.browse(places[::-1] if reverse else places, _PAGES_A_PIECE):
            (keys, values), *others = map(_PIECE.decode, pages)
            for more_keys, more_values in others:
                keys += more_keys
                values += more_values
            span = slice(
                bisect_left(keys, start), None if stop is None else bisect_left(keys, stop)
            )
            if piece := keys[span]:
                yield piece, values[span]

    def write(self, pieces: Iterator[Piece], most: int, suffix: int) -> Job:
        """Fill a new run with at most so many keys, whose last `suffix` bytes are not hashed.

        It may be read once this has ended, unless its count is 0.
        """
        volume = self._volume
        self._lasts, self.filter = lasts, filter = [], Filter(bytearray(BYTES_A_KEY * most))
        for keys, values, size in _regrouped(pieces):
            if keys:
                rows = min(_PAGE_KEYS, USUAL_PAGE_BYTES * len(keys) // (size + 1) + 1)
                pages, stops = paginate((keys, values), rows)
                lasts += [keys[stop - 1] for stop in stops]
                filter.admit(map(hash_of, [key[:-suffix] for key in keys] if suffix else keys))
                self.listing.count += len(keys)
                volume.append(pages)
            yield len(keys) + _EFFORT_A_PIECE
            yield from volume.spill()
        if lasts:
            for start in range(0, len(filter.bits), READ_BYTES):
                volume.append([bytes(filter.bits[start : start + READ_BYTES])])
                yield from volume.spill()
            volume.append([encode(lasts)])
            yield from volume.finish()
            self.listing.id = volume.id


def _regrouped(pieces: Iterator[Piece]) -> Iterator[tuple[list[bytes], list[bytes | None], int]]:
    """Pieces that fill a page and fit a step, with about the size of their values.

    While it gathers it gives empty ones, so that a step stays short.
    """
    keys: list[bytes] = []
    values: list[bytes | None] = []
    for more_keys, more_values in pieces:
        keys += more_keys
        values += more_values
        size = sum(map(len, filter(None, values)))
        if len(keys) < _PAGE_KEYS and size < USUAL_PAGE_BYTES:
            yield [], [], 0
            continue
        step = READ_BYTES * len(keys) // (size + 1) + 1
        for start in range(0, len(keys), step):
            some = keys[start : start + step]
            yield some, values[start : start + step], size * len(some) // len(keys)
        keys, values = [], []
    yield keys, values, 0
