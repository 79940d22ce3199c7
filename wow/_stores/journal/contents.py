"""What the store holds: the last checkpoint's volumes, and the groups committed since."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, Final

import msgspec

from ..._errors import CorruptStoreError
from ...journal._core import BlockingJournal
from ..conflicts import requests_of
from ..protocol import PAGE_BYTES, Change, LogPage, Stream
from .filter import hash_of
from .jobs import Job
from .log import END, Extent, Log
from .receipts import Receipts, StoredReceipts
from .runs import Listing
from .streams import NUMBER_BYTES, Streams, pack_numbers
from .table import Table
from .tail import Group, Tail
from .volumes import MANIFEST, Library, Volume, encode, store_value

_MANIFEST_ID: Final = 0
_GARBAGE_BYTES_A_CHANGE: Final = 2048  # garbage goes at a checkpoint, so enough of it starts one
_NO_STREAM: Final = Stream((), 0)


class Manifest(msgspec.Struct):
    position: int = 0
    logs: dict[int, list[Extent]] = {}
    streams: dict[int, list[Listing]] = {}
    rows: dict[str, list[Listing]] = {}
    receipts: StoredReceipts = msgspec.field(default_factory=StoredReceipts)
    # The other records that are older than the manifest: groups to replay, and garbage.
    loose: list[int] = []


_MANIFEST: Final = msgspec.msgpack.Decoder(Manifest)


def keys_of(changes: Sequence[Change]) -> tuple[list[bytes], list[int]]:
    """The keys of their requests, and the hashes of those."""
    keys = list(map(encode, requests_of(changes)))
    return keys, list(map(hash_of, keys))


def _fitting(bodies: Sequence[bytes]) -> int:
    """How many of the bodies make a page."""
    room = PAGE_BYTES
    for count, body in enumerate(bodies, 1):
        if (room := room - len(body)) <= 0:
            return count
    return len(bodies)


class Contents:
    def __init__(self, journal: BlockingJournal, tail_limit: int) -> None:
        self.journal = journal
        self.library = library = Library(journal)
        self._tail_limit = tail_limit
        manifest, manifest_id = Manifest(), 0
        if pointer := journal.read(_MANIFEST_ID):
            library.discard(manifest_id := int.from_bytes(pointer[0].body or b""))
            manifest = _MANIFEST.decode(Volume(library, manifest_id).last_page())
        self.position = manifest.position
        self.logs = {number: Log(library, it) for number, it in manifest.logs.items()}
        self.streams = {number: Streams(library, it) for number, it in manifest.streams.items()}
        self.rows = {space: Table(library, runs) for space, runs in manifest.rows.items()}
        self.receipts = Receipts(library, manifest.receipts, tail_limit)
        self.tail = Tail(library)
        self._unsettled: dict[int, Log] = {}
        later = [id for id in journal.ids() if id > manifest_id]
        for group in self.tail.replay(manifest.loose + later):
            self.apply(group, *keys_of(group.changes))

    def tables(self) -> list[Table]:
        indexes = [streams.table for streams in self.streams.values()]
        return [*indexes, *self.rows.values(), self.receipts.erased]

    def apply(self, group: Group, keys: list[bytes], hashes: list[int]) -> None:
        program, position = None, self.position
        receipts: list[Any] = []
        for change in group.changes:
            if change.erases:
                self._erase(change)
            if change.events:
                if change.program != program:
                    program = change.program
                    tail, streams = self._log(program).tail, self._streams(program)
                    positions, bodies, stretches = tail.positions, tail.bodies, streams.growing
                stretch = stretches.get(change.id) or streams.begin(
                    change.id, change.version - len(change.events)
                )
                bodies += change.events
                if (count := len(change.events)) == 1:
                    positions.append(position := position + 1)
                    stretch += position.to_bytes(NUMBER_BYTES)
                else:
                    positions += range(position + 1, (position := position + count) + 1)
                    stretch += pack_numbers(positions[-count:])
            receipts += change.receipts.values()
            if change.rows or change.records or change.releases:
                position = self._apply_rest(change, position, group.now)
        self.position = position
        while self._unsettled:
            self._unsettled.popitem()[1].settle()
        if keys:
            if not all(receipts):
                keys, hashes = list(compress(keys, receipts)), list(compress(hashes, receipts))
                receipts = list(filter(None, receipts))
            self.receipts.add(keys, hashes, receipts)
        if group.expires:
            self.receipts.expire(group.now)
        if group.prunes:
            self.logs[group.prunes[0]].remove(group.prunes[1])

    def _log(self, number: int) -> Log:
        if (log := self.logs.get(number)) is None:
            log = self.logs[number] = Log(self.library)
        self._unsettled[number] = log
        return log

    def _streams(self, program: int) -> Streams:
        return self.streams.get(program) or self.streams.setdefault(program, Streams(self.library))

    def _apply_rest(self, change: Change, position: int, now: float) -> int:
        for space, key, value in change.rows:
            if (table := self.rows.get(space)) is None:
                table = self.rows[space] = Table(self.library)
            table.recent.values[key] = value
        for number, body in change.records:
            position += 1
            tail = self._log(number).tail
            tail.positions.append(position)
            tail.ids.append(change.id)
            tail.bodies.append(body)
        for request, expires in change.releases:
            self.receipts.release(encode(request), expires, now)
        return position

    def _erase(self, change: Change) -> None:
        id = change.id
        for number in change.erases:
            log = self._log(number)
            if streams := self.streams.get(number):
                log.remove(streams.erase(id))
            else:
                for records in log.whole():
                    owned = zip(records.positions, records.ids, strict=True)
                    log.remove([position for position, owner in owned if owner == id])
            if number == change.program:
                self.receipts.erase(number, id)

    def stream(self, program: int, id: str, after: int, limit: int) -> Stream:
        if (streams := self.streams.get(program)) is None:
            return _NO_STREAM
        positions, length = streams.find(id, after, limit)
        if not length:
            return _NO_STREAM
        bodies, size = self.logs[program].bodies_at(positions)
        return Stream(bodies if size < PAGE_BYTES else bodies[: _fitting(bodies)], length)

    def read_log(self, number: int, after: int, limit: int) -> LogPage:
        positions: list[int] = []
        bodies: list[bytes] = []
        size, reached = 0, after if number in self.logs else END
        while reached != END:
            records, reached = self.logs[number].past(reached, limit - len(bodies))
            positions += records.positions
            bodies += records.bodies
            size += sum(map(len, records.bodies))
            if len(bodies) >= limit or size >= PAGE_BYTES:
                count = limit if size < PAGE_BYTES else min(limit, _fitting(bodies))
                through = positions[count - 1] if count else after
                return LogPage(positions[:count], bodies[:count], through)
        return LogPage(positions, bodies, max(after, self.position))

    @property
    def backlog(self) -> float:
        """What waits for a checkpoint, as a multiple of what starts one."""
        garbage = self.library.garbage_bytes // _GARBAGE_BYTES_A_CHANGE
        return max(self.tail.weight, self.receipts.growing.count, garbage) / self._tail_limit

    @property
    def needs_checkpoint(self) -> bool:
        return self.backlog >= 1

    def checkpoint(self, *, purge: bool = False) -> Job:
        """Move all that is committed now into volumes. Commits may come between, but no merge."""
        manifest, folded = Manifest(self.position), self.tail.cut()
        logs = list(self.logs.values())
        others: list[Streams | Table | Receipts] = [
            *self.streams.values(),
            *self.rows.values(),
            self.receipts,
        ]
        for log in logs:
            log.freeze(purge=purge)
        for other in others:
            other.freeze()
        for log in logs:
            yield from log.flush(purge=purge)
        for other in others:
            yield from other.flush()
        manifest.logs = {number: log.extents() for number, log in self.logs.items()}
        manifest.streams = {number: it.table.listings() for number, it in self.streams.items()}
        manifest.rows = {space: it.listings() for space, it in self.rows.items() if it.runs}
        manifest.receipts = self.receipts.stored()
        self._replace_manifest(manifest, folded)

    def _replace_manifest(self, manifest: Manifest, folded: list[int]) -> None:
        journal, library = self.journal, self.library
        garbage, library.garbage = library.garbage, []
        manifest.loose = [*self.tail.ids, *library.unfinished]
        library.discard(id := store_value(library, manifest))
        library.garbage_bytes = 0
        transaction = journal.begin()
        for dead in _MANIFEST_ID, *folded, *garbage:
            journal.try_delete(dead, transaction)
        journal.add(_MANIFEST_ID, MANIFEST, id.to_bytes(8), transaction)
        journal.commit(transaction)
        library.sync()

    def purge(self) -> Job:
        """Leave in the journal's live records nothing that was removed or replaced."""
        yield from self.checkpoint(purge=True)
        yield from self.receipts.take_census()
        stop = self.receipts.growing.first
        while self.receipts.has_batch_before(stop):
            yield from self.receipts.sweep()
            if self.needs_checkpoint:
                yield from self.checkpoint()
            yield from self.receipts.merge() or ()
        self.receipts.erased.clear()
        for table in self.tables():
            yield from table.merge(table.runs.copy())
        yield from self.checkpoint()

    def verify(self) -> None:
        """Read every page, and check that each program's streams cover just its log."""
        for table in *self.rows.values(), self.receipts.erased:
            sum(1 for _ in table.scan())
        if not self.receipts.verify():
            raise self._wrong_index("the receipts")
        for number, log in self.logs.items():
            held = sum(sum(records.positions) for records in log.whole())
            if (streams := self.streams.get(number)) and held != streams.sum_of_positions():
                raise self._wrong_index(f"log {number}")

    def _wrong_index(self, subject: str) -> CorruptStoreError:
        path = self.journal.path
        return CorruptStoreError(f"{path}: the index of {subject} is wrong. Restore a backup.")
