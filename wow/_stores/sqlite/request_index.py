"""Which commits may hold the receipt of a request, by the request's hash.

Hashes are random, so each one put into a large table would dirty a page of its own. They pass
through three levels instead, each small enough to move to the next many to a page: shards in
memory, `young_requests`, and `old_requests`. Both moves go round the space of hashes in slices.

An entry is only a hint. It may outlive its receipt, and two requests may share a hash.

A lost entry would let a retry apply twice. So `request_sums` adds up the entries of each bucket of
hashes, and a bucket is compared with its sum before the first search of it is believed.
"""

from collections.abc import Iterable, Sequence
from typing import Final
from zlib import adler32, crc32

import msgspec

from .database import Database, Procedure, to_json
from .progress import SAVE_PROGRESS, Progress

_HASHES: Final = 1 << 63
_SHARD_SHIFT: Final = 56
_SHARDS: Final = _HASHES >> _SHARD_SHIFT
_YOUNG_TAILS: Final = 24  # `young_requests` is emptied once for so many tails written into it
_TABLES: Final = "young_requests", "old_requests"

_BUCKET_SHIFT: Final = 51
_BUCKETS: Final = _HASHES >> _BUCKET_SHIFT
_ENTRIES_IN_A_CHECK: Final = 1024  # in a small store, one check covers many buckets

_DIGEST: Final = "hash % 2147483647 + number"
_ADD_TO_SUMS: Final = f"""
    INSERT INTO request_sums SELECT hash >> {_BUCKET_SHIFT}, {{sign}} sum({_DIGEST})
    FROM {{entries}} GROUP BY 1 ON CONFLICT DO UPDATE SET total = total + excluded.total;
"""
_NEW: Final = """(
    SELECT CAST(key AS INTEGER) AS hash, value AS number FROM json_each(NEW.entries) UNION ALL
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(NEW.displaced)
)"""
_WRITE: Final = Procedure(
    "write_requests",
    "entries, displaced, low, high, progress, progress_checksum",
    f"""
    INSERT INTO young_requests SELECT * FROM {_NEW};
    {_ADD_TO_SUMS.format(sign="+", entries=_NEW)}
    INSERT INTO old_requests
    SELECT * FROM young_requests WHERE hash BETWEEN NEW.low AND NEW.high;
    DELETE FROM young_requests WHERE hash BETWEEN NEW.low AND NEW.high;
    {SAVE_PROGRESS}
    """,
)
_STALE: Final = """
    old_requests WHERE hash BETWEEN NEW.low AND NEW.high
    AND number NOT IN (SELECT number FROM expiries) AND number NOT IN (SELECT number FROM commits)
"""
_PURGE: Final = Procedure(
    "purge_requests",
    "low, high",
    f"{_ADD_TO_SUMS.format(sign='-', entries=_STALE)} DELETE FROM {_STALE};",
)
# The scan vouches for the entries, and for the way down the tree to the first. A second search
# vouches for the way to the last, so no damaged key outside the range can mislead one inside it.
_SCAN: Final = f"""(
    SELECT iif(max(hash) IS (
        SELECT hash FROM {{0}} WHERE hash BETWEEN ?1 AND ?2 ORDER BY hash DESC LIMIT 1
    ), coalesce(sum({_DIGEST}), 0), NULL) FROM {{0}} WHERE hash BETWEEN ?1 AND ?2
)"""
_IS_INTACT: Final = f"""
    SELECT coalesce(sum(total), 0) = {" + ".join(map(_SCAN.format, _TABLES))} FROM request_sums
    WHERE bucket BETWEEN ?1 >> {_BUCKET_SHIFT} AND ?2 >> {_BUCKET_SHIFT}
"""
_MATCHES: Final = " UNION ALL ".join(
    f"SELECT hash, number FROM json_each({{0}}) CROSS JOIN {table} ON hash = value"
    for table in _TABLES
)
ANY_INDEXED: Final = f"EXISTS ({_MATCHES.format('NEW.asked')})"
_LOOK_UP: Final = (
    f"SELECT json_group_array(json_array(hash, number)) FROM ({_MATCHES.format('?1')})"
)
_pairs: Final = msgspec.json.Decoder(list[tuple[int, int]])


def request_hash(program: int, id: bytes, request: bytes) -> int:
    seed = crc32(id, program)
    return crc32(request, seed) << 31 ^ adler32(request, seed)


class RequestIndex:
    def __init__(self, database: Database, progress: Progress, tail_limit: int) -> None:
        self._database = database
        self._progress = progress
        self._tail_limit = tail_limit
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        # A shard has room for one commit a hash. These are the earlier ones.
        self._displaced: set[tuple[int, int]] = set()
        self._count = 0
        progress.shards = progress.shards or [0] * _SHARDS
        checks = min(progress.hashes_written // _ENTRIES_IN_A_CHECK, _BUCKETS - 1)
        self._check_shift = 63 - checks.bit_length()
        self._unchecked = set(range(_HASHES >> self._check_shift))

    def restore(self, number: int, hashes: Iterable[int]) -> None:
        written = self._progress.shards
        unwritten = [each for each in hashes if written[each >> _SHARD_SHIFT] < number]
        self.make_room(unwritten)
        self.add(number, unwritten)

    def make_room(self, hashes: Iterable[int]) -> None:
        self._displaced.update(self.in_memory(hashes))

    def add(self, number: int, hashes: Sequence[int]) -> None:
        """Note a commit's hashes. Call `make_room` first if `in_memory` knows any of them."""
        shards = self._shards
        for each in hashes:
            shards[each >> _SHARD_SHIFT][each] = number
        self._count += len(hashes)

    def in_memory(self, hashes: Iterable[int]) -> list[tuple[int, int]]:
        shards = self._shards
        return [
            (each, shards[each >> _SHARD_SHIFT][each])
            for each in hashes
            if each in shards[each >> _SHARD_SHIFT]
        ]

    def check(self, hashes: Iterable[int]) -> None:
        """Make sure that the tables have lost no entry near these hashes."""
        if not self._unchecked:
            return
        shift = self._check_shift
        for part in self._unchecked & {each >> shift for each in hashes}:
            low = part << shift
            if not self._database.value(_IS_INTACT, low, low + (1 << shift) - 1):
                raise self._database.damaged(f"the request index fails its sum after hash {low}")
            self._unchecked.remove(part)

    def look_up(self, hashes: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of a hash and a commit that may hold it."""
        self.check(hashes)
        pairs = self.in_memory(hashes)
        if pairs and self._displaced:
            wanted = set(hashes)
            pairs += [pair for pair in self._displaced if pair[0] in wanted]
        return pairs + self._database.decoded(_pairs, _LOOK_UP, to_json(hashes))

    def backlog(self) -> float:
        return self._count / self._tail_limit

    def write_slice(self) -> None:
        """Move the next shard to the young table, and as much from there to the old. It saves."""
        progress = self._progress
        entries: dict[int, int] = {}
        for _ in range(_SHARDS):
            shard = progress.next_shard
            entries |= self._shards[shard]
            self._shards[shard] = {}
            progress.shards[shard] = progress.number
            progress.next_shard = (shard + 1) % _SHARDS
            if len(entries) * _SHARDS >= self._tail_limit:
                break
        displaced = [pair for pair in self._displaced if pair[0] in entries]
        self._displaced.difference_update(displaced)
        self._count = sum(map(len, self._shards)) + len(self._displaced)
        lap = self._tail_limit * _YOUNG_TAILS
        laps, done = divmod(progress.hashes_written, lap)
        step = min(len(entries), lap - done)
        progress.hashes_written += step
        low = done * _HASHES // lap
        high = (done + step) * _HASHES // lap - 1 if laps else -1
        arguments = to_json(entries), to_json(displaced), low, high, *progress.arguments()
        self._database.call(_WRITE, arguments)

    def purge(self, count: int) -> None:
        """Look at the next old entries, and drop those whose commits are gone."""
        low = self._progress.next_purge
        query = "SELECT (SELECT hash FROM old_requests WHERE hash >= ? LIMIT 1 OFFSET ?)"
        high = self._database.value(query, low, count) or _HASHES - 1
        self._database.call(_PURGE, (low, high))
        self._progress.next_purge = (high + 1) % _HASHES
