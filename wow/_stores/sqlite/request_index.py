"""Which commits may hold the receipt of a request, by the request's hash.

Hashes are random, so each one put into a large table would dirty a page of its own. They pass
through three levels instead, each small enough to move to the next many to a page: shards in
memory, `young_requests`, and `old_requests`. Both moves go round the space of hashes in slices.

An entry is only a hint. It may outlive its receipt, and two requests may share a hash.
"""

from collections.abc import Iterable, Sequence
from typing import Final
from zlib import adler32, crc32

import msgspec

from wow._stores.sqlite.database import Database, Procedure, to_json
from wow._stores.sqlite.progress import SAVE_PROGRESS, Progress

_HASHES: Final = 1 << 63
_SHARD_SHIFT: Final = 56
_SHARDS: Final = _HASHES >> _SHARD_SHIFT
_YOUNG_TAILS: Final = 24  # `young_requests` is emptied once for so many tails written into it
_TABLES: Final = "young_requests", "old_requests"

_WRITE: Final = Procedure(
    "write_requests",
    "entries, low, high, progress, progress_checksum",
    f"""
    INSERT OR IGNORE INTO young_requests SELECT key, value FROM json_each(NEW.entries);
    INSERT OR IGNORE INTO old_requests
    SELECT * FROM young_requests WHERE hash BETWEEN NEW.low AND NEW.high;
    DELETE FROM young_requests WHERE hash BETWEEN NEW.low AND NEW.high;
    {SAVE_PROGRESS}
    """,
)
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
        self._count = 0
        progress.shards = progress.shards or [0] * _SHARDS

    def restore(self, number: int, hashes: Iterable[int]) -> None:
        written = self._progress.shards
        self.add(number, [each for each in hashes if written[each >> _SHARD_SHIFT] < number])

    def add(self, number: int, hashes: Sequence[int]) -> None:
        """Note a commit's hashes. Any that `in_memory` knows must be spilled first."""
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

    def spill(self, hashes: Iterable[int]) -> None:
        """Write out what memory has for these hashes, since it holds one commit for each."""
        for pair in self.in_memory(hashes):
            self._database.execute("INSERT OR IGNORE INTO young_requests VALUES (?, ?)", pair)

    def look_up(self, hashes: Sequence[int]) -> list[tuple[int, int]]:
        """Pairs of a hash and a commit that may hold it."""
        return self.in_memory(hashes) + self._database.decoded(_pairs, _LOOK_UP, to_json(hashes))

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
        self._count = sum(map(len, self._shards))
        lap = self._tail_limit * _YOUNG_TAILS
        laps, done = divmod(progress.hashes_written, lap)
        step = min(len(entries), lap - done)
        progress.hashes_written += step
        low = done * _HASHES // lap
        high = (done + step) * _HASHES // lap - 1 if laps else -1
        self._database.call(_WRITE, (to_json(entries), low, high, *progress.arguments()))

    def purge(self, count: int) -> None:
        """Look at the next old entries, and drop those whose commits are gone."""
        low = self._progress.next_purge
        query = "SELECT (SELECT hash FROM old_requests WHERE hash >= ? LIMIT 1 OFFSET ?)"
        high = self._database.value(query, low, count) or _HASHES - 1
        self._database.execute(
            """DELETE FROM old_requests WHERE hash BETWEEN ? AND ?
            AND number NOT IN (SELECT number FROM expiries)""",
            (low, high),
        )
        self._progress.next_purge = (high + 1) % _HASHES
