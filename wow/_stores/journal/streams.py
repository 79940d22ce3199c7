"""Which positions of a program's log hold the events of each id.

Between two checkpoints an id's events make one stretch: the count of its earlier events and then
their positions, eight bytes each. Unlike lists, bytes cost the garbage collector nothing.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Final

from .filter import hash_of
from .jobs import Job
from .runs import Listing
from .table import Table
from .volumes import Library

NUMBER_BYTES: Final = 8
_END: Final = 2**64 - 1


def _key(id: str, earlier: int) -> bytes:
    return id.encode() + b"\0" + earlier.to_bytes(NUMBER_BYTES)


def _numbers(data: bytes | bytearray) -> tuple[int, ...]:
    return struct.unpack(f">{len(data) // NUMBER_BYTES}Q", data)


def pack_numbers(numbers: Sequence[int]) -> bytes:
    return struct.pack(f">{len(numbers)}Q", *numbers)


class Streams:
    def __init__(self, library: Library, listings: Sequence[Listing] = ()) -> None:
        self.table = Table(library, listings, NUMBER_BYTES)
        # By id, the stretches that the table has in memory. That of an erased id is empty.
        self.growing: dict[str, bytearray] = {}
        self._frozen: dict[str, bytearray] = {}

    def begin(self, id: str, earlier: int) -> bytearray:
        """A stretch for the caller to add positions to, until the next freeze."""
        key = _key(id, earlier)
        stretch = self.growing[id] = self.table.recent.values[key] = bytearray(key[-NUMBER_BYTES:])
        return stretch

    def erase(self, id: str) -> list[int]:
        """Gives the positions that the id had."""
        positions: list[int] = []
        for key, stretch in list(self.table.scan(_key(id, 0), _key(id, _END))):
            self.table.recent.values[key] = None
            positions += _numbers(stretch)[1:]
        self.growing[id] = bytearray()
        return positions

    def _downwards(self, id: str, stop: int) -> Iterator[bytes | bytearray]:
        """The stretches that start before a version, last first. Leave off at the first event.

        A later stretch is never in an older run, and all that is older than an erasure is erased.
        """
        for stretches in self.growing, self._frozen:
            if id in stretches:
                if not (held := stretches[id]):
                    return
                if int.from_bytes(held[:NUMBER_BYTES]) < stop:
                    yield held
        hash = hash_of(stem := id.encode() + b"\0")
        for run in reversed(self.table.runs):
            if run.filter.may_hold(hash):
                was_erased = False
                for stretch in run.downwards(stem, stem + stop.to_bytes(NUMBER_BYTES)):
                    if stretch is None:
                        was_erased = True
                    else:
                        yield stretch
                if was_erased:
                    return

    def find(self, id: str, after: int, limit: int) -> tuple[Sequence[int], int]:
        """The positions of some of a stream's events, and its length."""
        stretches = self._downwards(id, _END)
        if (stretch := next(stretches, None)) is None:
            return (), 0
        earlier = int.from_bytes(stretch[:NUMBER_BYTES])
        length, stop = earlier + len(stretch) // NUMBER_BYTES - 1, after + limit
        parts = [stretch]
        if after < earlier and limit:
            if stop <= earlier:
                parts, stretches = [], self._downwards(id, stop)
            for stretch in stretches:
                parts.append(stretch)
                if (earlier := int.from_bytes(stretch[:NUMBER_BYTES])) <= after:
                    break
            stretch = b"".join([stretch, *(it[NUMBER_BYTES:] for it in parts[-2::-1])])
        start = NUMBER_BYTES * (1 + after - earlier)
        return _numbers(stretch[start : start + NUMBER_BYTES * limit]), length

    def ids(self, after: str) -> Iterator[str]:
        for key, _ in self.table.scan(after.encode() + b"\1"):
            if (id := key[: -NUMBER_BYTES - 1].decode()) != after:
                yield (after := id)

    def sum_of_positions(self) -> int:
        return sum(sum(_numbers(stretch)[1:]) for _, stretch in self.table.scan())

    def freeze(self) -> None:
        self.table.freeze()
        self._frozen, self.growing = self.growing, {}

    def flush(self) -> Job:
        yield from self.table.flush()
        self._frozen = {}
