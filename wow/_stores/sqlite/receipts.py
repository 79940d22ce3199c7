"""Receipts. Those of one commit are kept together, in its row of `commits`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, TypeAlias

import msgspec
from xxhash import xxh32_intdigest as xxh32

from ..protocol import PAGE_BYTES, Receipt, RequestKey
from .database import Database, checksum, numbers, pack, to_json
from .progress import Progress
from .request_index import RequestIndex, request_hashes

Entry: TypeAlias = tuple[int, str, bytes, Receipt]  # program, id, request, receipt
# Receipts, each with the number of the commit that holds it.
Found: TypeAlias = dict[RequestKey, tuple[int, Receipt]]

_PURGED_PER_EXPIRED: Final = 3

_HEADS: Final = """
    SELECT number, position, expires, hashes, checksum FROM commits WHERE number > ? ORDER BY number
"""
_LOAD: Final = "SELECT receipts, receipts_checksum FROM commits WHERE number = ?"
_LISTED: Final = "SELECT number FROM expiries WHERE number > ?"
# Each table is the other's witness.
_NEXT: Final = """
    SELECT min(number) FROM (
        SELECT min(number) AS number FROM commits WHERE number > ?1 UNION ALL
        SELECT min(number) FROM expiries WHERE number > ?1
    ) WHERE number > ?1
"""
_entries: Final = msgspec.msgpack.Decoder(list[Entry])


def commit_row(
    number: int, position: int, expires: float, hashes: Sequence[int], entries: bytes
) -> tuple[object, ...]:
    """A row of `commits`, given its entries packed."""
    listed = to_json(hashes)
    expires += 0.0  # as SQLite reads it back: a float, and never a negative zero
    head = checksum(number, position, expires, listed)
    # `sqlite3` binds a bytearray at once, but looks for adapters of bytes.
    return number, position, expires, head, listed, xxh32(entries, number), bytearray(entries)


class Receipts:
    def __init__(self, database: Database, progress: Progress, tail_limit: int) -> None:
        """Carry `progress` on to the last commit."""
        self._database = database
        self._progress = progress
        self._tail_limit = tail_limit
        self._index: RequestIndex | None = None
        for number, position, _ in self._heads(progress.number):
            if number != progress.number + 1:
                raise database.damaged(f"commit {progress.number + 1} is missing")
            progress.number, progress.position = number, position

    def index(self) -> RequestIndex:
        """The first call rebuilds its tail, which one that only follows the logs never needs."""
        if self._index is None:
            index = RequestIndex(self._database, self._progress, self._tail_limit)
            for number, _, hashes in self._heads(min(self._progress.shards)):
                index.restore(number, hashes)
            self._index = index
        return self._index

    def _heads(self, after: int) -> Iterator[tuple[int, int, list[int]]]:
        """The number, position and hashes of each commit past a number."""
        database = self._database
        listed = {number for (number,) in database.execute(_LISTED, (after,))}
        for number, position, expires, hashes, stored in database.execute(_HEADS, (after,)):
            if checksum(number, position, expires, hashes) != stored:
                raise database.damaged(f"commit {number} fails its checksum")
            listed.discard(number)
            yield number, position, numbers.decode(hashes)
        if listed:
            raise database.damaged(f"commit {min(listed)} is missing")

    def _load(self, number: int) -> list[Entry]:
        database = self._database
        match database.execute(_LOAD, (number,)).fetchall():
            case [(bytes(blob), stored)] if xxh32(blob, number) == stored:
                return _entries.decode(blob)
            case [] if not database.value("SELECT count(*) FROM expiries WHERE number = ?", number):
                return []
        raise database.damaged(f"the receipts of commit {number} are lost or fail their checksum")

    def find(self, keys: Sequence[RequestKey]) -> Found:
        """The receipts, live or not, of those requests that have one."""
        wanted = set(keys)
        requests = {key[2] for key in keys}
        holders = (
            {number for _, number in self.index().look_up(request_hashes(keys))} if keys else ()
        )
        return {
            (program, id, request): (number, receipt)
            for number in holders
            for program, id, request, receipt in self._load(number)
            if request in requests and (program, id, request) in wanted
        }

    def set_expiries(self, found: Found, expiries: Mapping[RequestKey, float | None]) -> None:
        """Give receipts new expiry times. None removes one."""
        for number in {found[key][0] for key in expiries}:
            kept = []
            for entry in self._load(number):
                if (expires := expiries.get(entry[:3], entry[3].expires)) is not None:
                    kept.append((*entry[:3], Receipt(entry[3].body, expires)))
            self._rewrite(number, kept)

    def _rewrite(self, number: int, entries: Sequence[Entry]) -> None:
        """Replace a commit's receipts. Progress must be saved along with this."""
        execute = self._database.execute
        if not entries:
            execute("DELETE FROM commits WHERE number = ?", (number,))
            execute("DELETE FROM expiries WHERE number = ?", (number,))
            return
        expires = min(entry[3].expires for entry in entries)
        row = commit_row(number, 0, expires, request_hashes(entries), pack(entries))
        execute("INSERT OR REPLACE INTO commits VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        execute("INSERT OR REPLACE INTO expiries VALUES (?, ?)", (number, expires))

    def erase(self, program: int, id: str) -> None:
        # There is no index by id, so every commit is searched for the way that its entries begin.
        query = "SELECT number FROM commits WHERE instr(receipts, ?)"
        for (number,) in self._database.execute(query, (pack(program) + pack(id),)).fetchall():
            self._rewrite(number, [e for e in self._load(number) if e[:2] != (program, id)])

    def due(self, now: float, saved: int, limit: int) -> list[int]:
        """Commits that hold an expired receipt. `expiries` lists only those up to `saved`."""
        query = """
            SELECT json_group_array(number) FROM (
                SELECT number FROM expiries WHERE expires <= ?1 UNION ALL
                SELECT number FROM commits WHERE number > ?2 AND expires <= ?1 LIMIT ?3
            )
        """
        return self._database.decoded(numbers, query, now, saved, limit)

    def expire(self, due: Sequence[int], now: float, limit: int) -> bool:
        removed = 0
        for number in due:
            entries = self._load(number)
            live = [entry for entry in entries if now < entry[3].expires]
            self._rewrite(number, live)
            removed += max(1, len(entries) - len(live))
            if removed >= limit:
                break
        self.index().purge(removed * _PURGED_PER_EXPIRED)
        return removed >= limit

    def scan(
        self, token: bytes, limit: int
    ) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
        # The token names the last key given, not an offset, which a removal would shift.
        number, last = 0, None
        if token:
            number, last = msgspec.msgpack.decode(token, type=tuple[int, RequestKey])
        page: list[tuple[RequestKey, Receipt]] = []
        size_bytes = 0
        while number is not None:
            for key, receipt in sorted((entry[:3], entry[3]) for entry in self._load(number)):
                if last is None or key > last:
                    page.append((key, receipt))
                    size_bytes += len(receipt.body)
                    if len(page) >= limit or size_bytes >= PAGE_BYTES:
                        return page, pack((number, key))
            last = None
            number = self._database.value(_NEXT, number)
        return page, None

    def verify(self) -> None:
        for number, _, hashes in self._heads(0):
            self._load(number)
            commits = defaultdict(set)
            for each, holder in self.index().look_up(hashes):
                commits[holder].add(each)
            if commits[number] != set(hashes):
                raise self._database.damaged(f"the request index lacks part of commit {number}")
