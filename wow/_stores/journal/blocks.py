"""Immutable values of any size, each under one id of the journal, behind a cache."""

from collections import OrderedDict
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Final, TypeAlias, TypeVar

import msgspec

from wow._errors import CorruptStoreError
from wow.journal._core import BlockingJournal

Key = TypeVar("Key", int, bytes)

BLOCK, MANIFEST, PART, GROUP = range(4)  # types of record
BLOCK_BYTES: Final = 16 * 1024
_CACHE_BYTES: Final = 8 * 1024 * 1024
_SORT_KEYS: Final = 4096
_MERGE_RATIO: Final = 4

# Upkeep that goes a step at a time. Each step gives its effort, in units of about a microsecond.
Job: TypeAlias = Iterator[int]

encode: Final = msgspec.msgpack.Encoder().encode


def spans(count: int, total_bytes: int) -> Iterator[slice]:
    """Cut items into blocks, as if they were all of one size."""
    step = max(1, BLOCK_BYTES * count // max(1, total_bytes))
    return (slice(start, start + step) for start in range(0, count, step))


def effort_of(values: Iterable[bytes | None]) -> int:
    """Of moving these bytes."""
    return sum(map(len, filter(None, values))) // 128


def sort_in_steps(unsorted: list[Key]) -> Generator[int, None, list[Key]]:
    keys: list[Key] = []
    for start in range(0, len(unsorted), _SORT_KEYS):
        keys += (some := sorted(unsorted[start : start + _SORT_KEYS]))
        yield len(some) // 4
    keys.sort()
    yield len(keys) // 8
    return keys


def merge_start(counts: list[int]) -> int | None:
    """Of runs with these sizes, oldest first, the first of those worth merging into one."""
    newer = sum(counts)
    for place, count in enumerate(counts):
        newer -= count
        if newer and newer >= _MERGE_RATIO * count:
            return place
    return None


class Blocks:
    def __init__(self, journal: BlockingJournal) -> None:
        self.journal = journal
        self.last_id = max(journal.ids(), default=0)
        self.garbage: list[int] = []  # to delete once the next manifest is stored
        self._unlisted: list[list[int]] = []
        self._cache: OrderedDict[int, tuple[Any, int]] = OrderedDict()
        self._cached_bytes = 0

    @contextmanager
    def unlisted(self, ids: list[int]) -> Iterator[None]:
        """A job is adding to this list the ids of blocks that nothing leads to yet."""
        self._unlisted.append(ids)
        yield
        self._unlisted = [it for it in self._unlisted if it is not ids]

    def loose(self) -> list[int]:
        """The blocks that would be garbage after a crash."""
        return [id for ids in (self.garbage, *self._unlisted) for id in ids if id]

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

    def _data(self, id: int) -> bytes:
        if not (data := b"".join([record.body or b"" for record in self.journal.read(id)])):
            raise CorruptStoreError(f"{self.journal.path} lacks record {id}. Restore a backup.")
        return data

    def may_hold(self, id: int, key: bytes) -> bool:
        """Much cheaper than decoding the block to find that it does not."""
        return id in self._cache or key in self._data(id)

    def read(self, id: int, decoder: msgspec.msgpack.Decoder[Any], *, keep: bool = False) -> Any:
        """With `keep`, the value is likely to be wanted again, and so is cached."""
        if id in self._cache:
            self._cache.move_to_end(id)
            return self._cache[id][0]
        value = decoder.decode(data := self._data(id))
        if keep:
            self._cache[id] = value, len(data)
            self._cached_bytes += len(data)
            while self._cached_bytes > _CACHE_BYTES:
                self._cached_bytes -= self._cache.popitem(last=False)[1][1]
        return value
