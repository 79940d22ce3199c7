"""What is stored about a consumer. Everything here blocks, and needs only a store.

A store holds positions in two places, both here: `Mark.position` and `Parked.position`.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from hashlib import blake2b
from itertools import chain
from typing import Literal, TypeAlias, TypeVar

import msgspec
from msgspec.structs import replace

from ..._model.records import partition_of
from ..._stores.protocol import RequestKey, RowWrite, Store
from ..layout import Listing, encode, row_pages

T = TypeVar("T")

Kind: TypeAlias = Literal["consumer", "saga", "read model"]


class Registration(msgspec.Struct, frozen=True):
    kind: Kind
    topic: str | None  # None for the events
    life: str  # random, and new after a reset

    def log_in(self, listing: Listing) -> int:
        return listing.number if self.topic is None else listing.topics[self.topic]


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """How far one reader has acknowledged, in all of its partitions at once."""

    position: int
    partitions: str | None = None  # a bit for each, in hexadecimal; None for all

    def covered(self, count: int) -> Iterable[int]:
        if self.partitions is None:
            return range(count)
        bits = int(self.partitions, 16)
        return [partition for partition in range(count) if bits >> partition & 1]


class Parked(msgspec.Struct, frozen=True, omit_defaults=True):
    position: int  # the id's records from here on have not been handled
    version: int
    at: datetime
    error: str
    erasure: bool = False  # the id's erasure comes first, and is what failed
    resumed: bool = False
    receipts: tuple[RequestKey, ...] = ()  # of a saga's commands, to release once it is passed


def resumed(parked: Mapping[str, Parked], *, skip: bool) -> dict[str, Parked]:
    """Those not yet resumed, as they are once resumed, with or without the record that failed."""
    return {
        id: replace(
            it,
            resumed=True,
            erasure=it.erasure and not skip,
            position=it.position + (skip and not it.erasure),
        )
        for id, it in parked.items()
        if not it.resumed
    }


class Cursor:
    """A position for each partition: the furthest of the marks that cover it."""

    def __init__(self, marks: Iterable[Mark], partitions: int) -> None:
        self.positions = [0] * partitions
        for mark in sorted(marks, key=lambda mark: mark.position):
            for partition in mark.covered(partitions):
                self.positions[partition] = mark.position
        self.floor, self.ceiling = min(self.positions), max(self.positions)

    def has_passed(self, id: str, position: int) -> bool:
        return position <= self.positions[partition_of(id, len(self.positions))]


class ConsumerRows:
    """The rows of one consumer of the program with a given number."""

    def __init__(self, number: int, name: str) -> None:
        self.name = name
        self._key = name.encode()
        self._prefix = self._key + b"\0"
        self._consumers = _consumers_space(number)
        self._cursors = f"{number}/cursors"
        self._parked = f"{number}/parked"
        self._erased = f"{number}/erased"

    def registration(self, store: Store) -> Registration | None:
        [value] = store.get([(self._consumers, self._key)])
        return None if value is None else msgspec.json.decode(value, type=Registration)

    def marks(self, store: Store) -> list[Mark]:
        return list(read_space(store, self._cursors, Mark, self._prefix).values())

    def cursor(self, store: Store, partitions: int) -> Cursor:
        return Cursor(self.marks(store), partitions)

    def parked(self, store: Store, id: str | None = None) -> dict[str, Parked]:
        """All parked ids, or just this one if it is parked."""
        if id is None:
            return read_space(store, self._parked, Parked, self._prefix)
        [value] = store.get([(self._parked, self._prefix + id.encode())])
        return {} if value is None else {id: msgspec.json.decode(value, type=Parked)}

    def times_erased(self, store: Store, digests: list[str]) -> list[int]:
        keys = [(self._erased, self._prefix + digest.encode()) for digest in digests]
        return [int(value or 0) for value in store.get(keys)]

    def to_remove(self, store: Store) -> list[RowWrite]:
        rows: list[RowWrite] = [(self._consumers, self._key, None)]
        for space in self._cursors, self._parked, self._erased:
            rows += [(space, key, None) for key, _ in _scan(store, space, self._prefix)]
        return rows

    def to_register(self, registration: Registration, position: int) -> list[RowWrite]:
        return [(self._consumers, self._key, encode(registration)), self.to_mark(Mark(position))]

    def to_start_afresh(
        self, store: Store, registration: Registration, position: int
    ) -> list[RowWrite]:
        return self.to_remove(store) + self.to_register(registration, position)

    def to_mark(self, mark: Mark, *, remove: bool = False) -> RowWrite:
        key = self._prefix
        if mark.partitions is not None:
            key += blake2b(mark.partitions.encode(), digest_size=16).hexdigest().encode()
        return self._cursors, key, None if remove else encode(mark)

    def to_park(self, changes: Mapping[str, Parked | None]) -> list[RowWrite]:
        return [
            (self._parked, self._prefix + id.encode(), None if parked is None else encode(parked))
            for id, parked in changes.items()
        ]

    def to_count_erasures(self, digest: str, times: int) -> RowWrite:
        return self._erased, self._prefix + digest.encode(), encode(times)


def registrations(store: Store, number: int) -> dict[str, Registration]:
    return read_space(store, _consumers_space(number), Registration)


def pruned_key(number: int, topic: str) -> tuple[str, bytes]:
    """The row that is present once a topic has lost a record to the sweep."""
    return f"{number}/pruned", topic.encode()


def is_pruned(store: Store, number: int, topic: str | None) -> bool:
    return topic is not None and store.get([pruned_key(number, topic)]) != [None]


def read_space(store: Store, space: str, kind: type[T], prefix: bytes = b"") -> dict[str, T]:
    return {
        key[len(prefix) :].decode(): msgspec.json.decode(value, type=kind)
        for key, value in _scan(store, space, prefix)
    }


def _scan(store: Store, space: str, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
    stop = prefix + b"\xff"  # No UTF-8 holds that byte.
    return chain.from_iterable(row_pages(store, space, prefix, stop))


def _consumers_space(number: int) -> str:
    return f"{number}/consumers"
