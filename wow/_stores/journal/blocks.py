"""Immutable values of any size, each under one id of the journal, behind a cache."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, Final, TypeAlias

import msgspec

from wow._errors import CorruptStoreError
from wow.journal._core import BlockingJournal

BLOCK, MANIFEST, PART, GROUP = range(4)  # types of record
BLOCK_BYTES: Final = 16 * 1024
_CACHE_BYTES: Final = 8 * 1024 * 1024

# Upkeep that goes a step at a time. Each step gives its effort, in units of about a microsecond.
Job: TypeAlias = Iterator[int]

encode: Final = msgspec.msgpack.Encoder().encode


def spans(count: int, total_bytes: int) -> Iterator[slice]:
    """Cut items into blocks, as if they were all of one size."""
    step = max(1, BLOCK_BYTES * count // max(1, total_bytes))
    return (slice(start, start + step) for start in range(0, count, step))


class Blocks:
    def __init__(self, journal: BlockingJournal) -> None:
        self.journal = journal
        self.last_id = max(journal.ids(), default=0)
        self.garbage: list[int] = []  # to delete once the next manifest is stored
        self._cache: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        self._cached_bytes = 0

    def parts(self, data: bytes) -> list[bytes]:
        size = self.journal.options.max_body_bytes
        return [data[start : start + size] for start in range(0, len(data), size)]

    def write(self, value: object) -> int:
        self.last_id += 1
        first, *rest = self.parts(encode(value))
        self.journal.add(self.last_id, BLOCK, first)
        for part in rest:
            self.journal.update(self.last_id, BLOCK, part)
        return self.last_id

    def read(self, id: int, decoder: msgspec.msgpack.Decoder[Any], *, keep: bool = False) -> Any:
        """With `keep`, the value is likely to be wanted again, and so is cached."""
        if id in self._cache:
            self._cache.move_to_end(id)
            return self._cache[id][0]
        if not (data := b"".join([record.body or b"" for record in self.journal.read(id)])):
            raise CorruptStoreError(f"{self.journal.path} lacks record {id}. Restore a backup.")
        value = decoder.decode(data)
        if keep:
            self._cache[id] = value, len(data)
            self._cached_bytes += len(data)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return value
