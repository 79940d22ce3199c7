"""Which commits may hold the receipt of a request, by the request's hash.

Hashes are random, so each one put into a large table would dirty a page of its own. They wait in
memory instead, in shards by their leading bits, and a sweep goes round the shards and writes
many to a page. Until then they are durable in the rows of `commits`.

An entry is only a hint. It may outlive its receipt, and two requests may share a hash.

A lost entry would let a retry apply twice. So `request_sums` adds up the entries of each bucket of
hashes, and a bucket is compared with its sum before the first search of it is believed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Final

import msgspec
from xxhash import xxh3_64_intdigest as xxh3

from .database import Database, Procedure, to_json
from .progress import SAVE_PROGRESS, SHARD_BITS, Progress

_HASH_BITS: Final = 47  # what SQLite keeps in six bytes
_HASHES: Final = 1 << _HASH_BITS
_SHARD_SHIFT: Final = _HASH_BITS - SHARD_BITS
_SHARDS: Final = 1 << SHARD_BITS
_BUCKET_SHIFT: Final = 35
_BUCKETS: Final = _HASHES >> _BUCKET_SHIFT

_HASHES_IN_A_COMMIT: Final = 8  # the tail is bounded in commits, and in so many hashes for each
_SMALLEST_SLICE: Final = 256
_LARGEST_SLICE: Final = 4096
_ENTRIES_IN_A_CHECK: Final = 1024  # in a small store, one check covers many buckets

_DIGEST: Final = "hash % 2147483647 + number"
_ADD_TO_SUMS: Final = f"""
    INSERT INTO request_sums SELECT hash >> {_BUCKET_SHIFT}, {{sign}} sum({_DIGEST})
    FROM {{entries}} GROUP BY 1 ON CONFLICT DO UPDATE SET total = total + excluded.total;
"""
_NEW: Final = """(
    SELECT CAST(j.key AS INTEGER) AS hash, j.value AS number
    FROM json_each(NEW.shards) AS shards CROSS JOIN json_each(shards.value) AS j
)"""
_WRITE: Final = Procedure(
    "write_requests",
    "shards, progress, progress_checksum",
    f"""
    INSERT INTO requests SELECT * FROM {_NEW};
    {_ADD_TO_SUMS.format(sign="+", entries=_NEW)}
    {SAVE_PROGRESS}
    """,
)
_STALE: Final = """
    requests WHERE hash BETWEEN NEW.low AND NEW.high
    AND number NOT IN (SELECT number FROM expiries) AND number NOT IN (SELECT number FROM commits)
"""
_PURGE: Final = Procedure(
    "purge_requests",
    "low, high",
    f"{_ADD_TO_SUMS.format(sign='-', entries=_STALE)} DELETE FROM {_STALE};",
)
# The scan vouches for the entries, and for the way down the tree to the first. A second search
# vouches for the way to the last, so no damaged key outside the range can mislead one inside it.
_IS_INTACT: Final = f"""
    SELECT max(hash) IS (
        SELECT hash FROM requests WHERE hash BETWEEN ?1 AND ?2 ORDER BY hash DESC LIMIT 1
    ) AND coalesce(sum({_DIGEST}), 0) = (
        SELECT coalesce(sum(total), 0) FROM request_sums
        WHERE bucket BETWEEN ?1 >> {_BUCKET_SHIFT} AND ?2 >> {_BUCKET_SHIFT}
    ) FROM requests WHERE hash BETWEEN ?1 AND ?2
"""
_MATCHES: Final = "FROM json_each({}) CROSS JOIN requests ON hash = value"
ANY_INDEXED: Final = f"EXISTS (SELECT 1 {_MATCHES.format('NEW.hashes')})"
_LOOK_UP: Final = f"SELECT json_group_array(json_array(hash, number)) {_MATCHES.format('?')}"
_pairs: Final = msgspec.json.Decoder(list[tuple[int, int]])


def request_hashes(keys: Iterable[tuple[int, str, bytes, *tuple[object, ...]]]) -> list[int]:
    """The hash of the program, id and request that each key begins with."""
    shift = 64 - _HASH_BITS
    return [xxh3(key[2], xxh3(key[1].encode(), key[0])) >> shift for key in keys]


class RequestIndex:
    def __init__(self, database: Database, progress: Progress, tail_limit: int) -> None:
        self._database = database
        self._progress = progress
        self._commit_limit = tail_limit
        self._hash_limit = tail_limit * _HASHES_IN_A_COMMIT
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        # A shard has room for one commit a hash. These are the earlier ones, by shard.
        self._displaced: defaultdict[int, list[dict[int, int]]] = defaultdict(list)
        self._count = 0
        checks = min(progress.hashes_written // _ENTRIES_IN_A_CHECK, _BUCKETS - 1)
        self._check_shift = _HASH_BITS - checks.bit_length()
        self._unchecked = set(range(_HASHES >> self._check_shift))

    def restore(self, number: int, hashes: Iterable[int]) -> None:
        written = self._progress.shards
        self.add(number, [each for each in hashes if written[each >> _SHARD_SHIFT] < number])

    def add(self, number: int, hashes: Sequence[int]) -> None:
        if not self.add_if_new(number, hashes):
            for each in set(hashes):
                shard = each >> _SHARD_SHIFT
                if earlier := self._shards[shard].get(each):
                    self._displaced[shard].append({each: earlier})
                self._shards[shard][each] = number
                self._count += 1

    def add_if_new(self, number: int, hashes: Sequence[int]) -> bool:
        """Add all of a commit's hashes, or none if one is in memory already.

        Looking and adding are one step, because most of their cost is the processor's cache misses.
        """
        shards = self._shards
        holders = [shards[each >> _SHARD_SHIFT].setdefault(each, number) for each in hashes]
        self._count += len(hashes)
        if holders.count(number) < len(hashes):
            self.take_back(number, hashes)
            return False
        return True

    def take_back(self, number: int, hashes: Sequence[int]) -> None:
        """Undo `add_if_new`."""
        self._count -= len(hashes)
        for each in hashes:
            if (held := self._shards[each >> _SHARD_SHIFT]).get(each) == number:
                del held[each]

    def check(self, hashes: Iterable[int]) -> None:
        """Make sure that the table has lost no entry near these hashes."""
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
        pairs = self._database.decoded(_pairs, _LOOK_UP, to_json(hashes))
        for each in hashes:
            if number := self._shards[each >> _SHARD_SHIFT].get(each):
                earlier = self._displaced.get(each >> _SHARD_SHIFT, ())
                pairs += [(each, number), *((each, it[each]) for it in earlier if each in it)]
        return pairs

    def backlog(self) -> float:
        """The hashes in memory, or the commits that opening would read, as a share of the limit."""
        progress = self._progress
        commits = progress.number - progress.shards[progress.next_shard]
        return max(self._count / self._hash_limit, commits / self._commit_limit)

    def write_slice(self) -> None:
        """Move the next shards to the table. It saves."""
        progress = self._progress
        excess = self._count - self._hash_limit
        wanted = min(max(excess, _SMALLEST_SLICE), _LARGEST_SLICE, self._hash_limit)
        moved: list[dict[int, int]] = []
        count = 0
        for _ in range(_SHARDS):
            shard = progress.next_shard
            progress.shards[shard] = progress.number
            progress.next_shard = (shard + 1) % _SHARDS
            if held := self._shards[shard]:
                self._shards[shard], earlier = {}, self._displaced.pop(shard, ())
                moved += held, *earlier
                if (count := count + len(held) + len(earlier)) >= wanted:
                    self._count -= count
                    break
        else:
            self._count = 0
        progress.hashes_written += count
        self._database.call(_WRITE, (to_json(moved), *progress.arguments()))

    def purge(self, count: int) -> None:
        """Look at the table's next entries, and drop those whose commits are gone."""
        low = self._progress.next_purge
        query = "SELECT (SELECT hash FROM requests WHERE hash >= ? LIMIT 1 OFFSET ?)"
        high = self._database.value(query, low, count) or _HASHES - 1
        self._database.call(_PURGE, (low, high))
        self._progress.next_purge = (high + 1) % _HASHES
