"""What the store holds: the last checkpoint's blocks, and the groups committed since."""

import struct
from collections.abc import Iterator, Sequence
from typing import Final

import msgspec

from wow._errors import CorruptStoreError
from wow._stores.protocol import PAGE_BYTES, Change, Stream
from wow.journal._core import BlockingJournal

from .blocks import GROUP, MANIFEST, PART, Blocks, Job, encode
from .log import Extent, Log
from .receipts import Receipts, StoredReceipts
from .runs import Listing
from .table import Table

_MANIFEST_ID: Final = 0
_VERSION_BYTES: Final = 8
_POSITION_BYTES: Final = 8
_TAIL_BYTES_AN_ITEM: Final = 512
_MAX_GARBAGE: Final = 2048  # records


class Group(msgspec.Struct, array_like=True):
    changes: Sequence[Change] = ()
    now: float = 0
    expires: bool = False
    prunes: tuple[int, Sequence[int]] | None = None


class Manifest(msgspec.Struct):
    position: int = 0
    logs: dict[int, list[Extent]] = {}
    streams: dict[int, list[Listing]] = {}
    rows: dict[str, list[Listing]] = {}
    receipts: StoredReceipts = msgspec.field(default_factory=StoredReceipts)
    # The other records that are older than the manifest: groups to replay, and garbage.
    loose: list[int] = []


_GROUP: Final = msgspec.msgpack.Decoder(Group)
_MANIFEST: Final = msgspec.msgpack.Decoder(Manifest)


def _stream_key(id: str, version: int) -> bytes:
    return id.encode() + b"\0" + version.to_bytes(_VERSION_BYTES)


def _positions(stretch: bytes) -> tuple[int, ...]:
    return struct.unpack(f">{len(stretch) // _POSITION_BYTES}Q", stretch)


def receipt_keys(changes: Sequence[Change]) -> list[bytes]:
    return [encode((it.program, it.id, it.request)) for it in changes if it.request is not None]


def fitting(bodies: Sequence[bytes], room: int = PAGE_BYTES) -> int:
    """How many of the bodies make a page."""
    if sum(map(len, bodies)) >= room:
        for count, body in enumerate(bodies, 1):
            if (room := room - len(body)) <= 0:
                return count
    return len(bodies)


class Contents:
    def __init__(self, journal: BlockingJournal, tail_limit: int) -> None:
        self.journal = journal
        self.blocks = blocks = Blocks(journal)
        self._tail_limit = tail_limit
        self._tail_weight = 0
        manifest, manifest_id = Manifest(), 0
        if pointer := journal.read(_MANIFEST_ID):
            blocks.garbage.append(manifest_id := int.from_bytes(pointer[0].body or b""))
            manifest = blocks.read(manifest_id, _MANIFEST)
        self.position = manifest.position
        self.logs = {number: Log(blocks, it) for number, it in manifest.logs.items()}
        self.streams = {
            number: Table(blocks, runs, _VERSION_BYTES) for number, runs in manifest.streams.items()
        }
        self.rows = {space: Table(blocks, runs) for space, runs in manifest.rows.items()}
        self.receipts = Receipts(blocks, manifest.receipts, tail_limit)
        # By program and id, the stream's positions since the last freeze, which its table shares.
        # Unlike lists, bytes cost the garbage collector nothing.
        self._stretches: dict[int, dict[str, bytearray]] = {}
        self._tail_ids: list[int] = []
        self._tail_is_open = False
        self._replay(sorted([*manifest.loose, *(id for id in journal.ids() if id > manifest_id)]))

    def _replay(self, ids: list[int]) -> None:
        for id in ids:
            if self.journal.type_of(id) not in (PART, GROUP):
                self.blocks.garbage.append(id)  # or of a checkpoint or a merge that never ended
                continue
            self._tail_ids.append(id)
            parts = []
            for record in self.journal.read(id):
                parts.append(record.body or b"")
                if record.type == GROUP:
                    group = _GROUP.decode(data := b"".join(parts))
                    self.apply(group, receipt_keys(group.changes), len(data))
                    parts.clear()

    def tables(self) -> list[Table]:
        return [*self.streams.values(), *self.rows.values(), self.receipts.erased]

    def append(self, data: bytes) -> None:
        """Add an encoded group to the journal, to be flushed."""
        journal = self.journal
        parts = self.blocks.parts(data)
        transaction = journal.begin() if len(parts) > 1 else 0
        for count, part in enumerate(parts, 1):
            write = journal.update
            if not self._tail_is_open:
                self.blocks.last_id += 1
                self._tail_ids.append(self.blocks.last_id)
                write, self._tail_is_open = journal.add, True
            write(self._tail_ids[-1], GROUP if count == len(parts) else PART, part, transaction)
        if transaction:
            journal.commit(transaction)

    def apply(self, group: Group, keys: list[bytes], size: int) -> None:
        self._tail_weight += max(1, len(group.changes), size // _TAIL_BYTES_AN_ITEM)
        receipts, program, place = self.receipts.recent.values, None, 0
        for change in group.changes:
            if change.erases:
                self._erase(change)
            if events := change.events:
                if change.program != program:
                    program = change.program
                    positions, _, bodies = msgspec.structs.astuple(self._log(program).tail)
                    stretches = self._stretches.setdefault(program, {})
                stretch = stretches.get(change.id) or self._begin_stretch(change)
                for body in events:
                    self.position = position = self.position + 1
                    stretch += position.to_bytes(_POSITION_BYTES)
                    positions.append(position)
                    bodies.append(body)
            if change.request is not None:
                if change.receipt is not None:
                    receipts[keys[place]] = change.receipt
                place += 1
            if change.rows or change.records or change.releases:
                self._apply_rest(change, group.now)
        if group.expires:
            self.receipts.expire(group.now)
        if group.prunes:
            number, positions = group.prunes
            self._log(number).remove([it for it in positions if it <= self.position])

    def _log(self, number: int) -> Log:
        return self.logs.get(number) or self.logs.setdefault(number, Log(self.blocks))

    def _begin_stretch(self, change: Change) -> bytearray:
        if change.program not in self.streams:
            self.streams[change.program] = Table(self.blocks, suffix=_VERSION_BYTES)
        stretch = self._stretches[change.program][change.id] = bytearray()
        key = _stream_key(change.id, change.version - len(change.events))
        self.streams[change.program].recent.values[key] = stretch
        return stretch

    def _apply_rest(self, change: Change, now: float) -> None:
        for space, key, value in change.rows:
            if (table := self.rows.get(space)) is None:
                table = self.rows[space] = Table(self.blocks)
            table.recent.values[key] = value
        for number, body in change.records:
            self.position += 1
            tail = self._log(number).tail
            tail.positions.append(self.position)
            tail.ids.append(change.id)
            tail.bodies.append(body)
        for request, expires in change.releases:
            self.receipts.release(encode(request), expires, now)

    def _erase(self, change: Change) -> None:
        id = change.id
        for number in change.erases:
            log = self._log(number)
            if table := self.streams.get(number):
                self._stretches.get(number, {}).pop(id, None)
                for key, stretch in list(table.scan(*self._bounds(id))):
                    table.recent.values[key] = None
                    log.remove(_positions(stretch))
            else:
                for records, _ in log.after(0):
                    owned = zip(records.positions, records.ids, strict=True)
                    log.remove([position for position, owner in owned if owner == id])
            if number == change.program:
                self.receipts.erase(number, id)

    @staticmethod
    def _bounds(id: str, first: int = 0, stop: int = 2**64 - 1) -> tuple[bytes, bytes]:
        return _stream_key(id, first), _stream_key(id, stop)

    def stream(self, program: int, id: str, after: int, limit: int) -> Stream:
        table = self.streams.get(program)
        if table is None or not (last := next(table.scan(*self._bounds(id), True), None)):
            return Stream([], 0)
        skipped = int.from_bytes(last[0][-_VERSION_BYTES:])
        length, stretches = skipped + len(last[1]) // _POSITION_BYTES, iter([last])
        if after < skipped:
            start = next(table.scan(*self._bounds(id, 0, after + 1), True), None) if after else None
            first = 0 if start is None else int.from_bytes(start[0][-_VERSION_BYTES:])
            stretches = table.scan(*self._bounds(id, first, after + limit))
        positions: list[int] = []
        for key, stretch in stretches:
            place = max(0, after - int.from_bytes(key[-_VERSION_BYTES:]))
            stop = place + limit - len(positions)
            positions += _positions(stretch[place * _POSITION_BYTES : stop * _POSITION_BYTES])
        bodies: list[bytes] = []
        size = 0
        for some in self.logs[program].bodies_at(positions):
            bodies += some
            if (size := size + sum(map(len, some))) >= PAGE_BYTES:
                return Stream(bodies[: fitting(bodies)], length)
        return Stream(bodies, length)

    def stream_ids(self, program: int, after: str) -> Iterator[str]:
        if table := self.streams.get(program):
            for key, _ in table.scan(after.encode() + b"\1"):
                if (id := key[: -_VERSION_BYTES - 1].decode()) != after:
                    yield (after := id)

    @property
    def needs_checkpoint(self) -> bool:
        weight = max(self._tail_weight, len(self.receipts.recent.values))
        return weight >= self._tail_limit or len(self.blocks.garbage) > _MAX_GARBAGE

    def checkpoint(self) -> Job:
        """Move all that is committed now into blocks. Commits may come between, but no merge."""
        manifest = Manifest(self.position)
        folded, self._tail_ids = self._tail_ids, []
        self._tail_is_open, self._tail_weight = False, 0
        self._stretches.clear()
        logs, tables = list(self.logs.values()), self.tables()
        for log in logs:
            log.freeze(self.position)
        for table in tables:
            table.freeze()
        self.receipts.freeze()
        for log in logs:
            yield from log.flush()
        for table in tables:
            yield from table.flush()
        yield from self.receipts.flush()
        manifest.logs = {number: log.extents() for number, log in self.logs.items()}
        manifest.streams = {number: table.listings() for number, table in self.streams.items()}
        manifest.rows = {space: it.listings() for space, it in self.rows.items() if it.runs}
        manifest.receipts = self.receipts.stored()
        yield from self._replace_manifest(manifest, folded)

    def _replace_manifest(self, manifest: Manifest, folded: list[int]) -> Job:
        journal, blocks = self.journal, self.blocks
        garbage = set(blocks.garbage) - {0}  # 0 stands for what was only in memory
        manifest.loose = [*self._tail_ids, *blocks.loose()]
        blocks.garbage = [id := blocks.write(manifest)]
        transaction = journal.begin()
        for dead in _MANIFEST_ID, *folded:
            journal.try_delete(dead, transaction)
        journal.add(_MANIFEST_ID, MANIFEST, id.to_bytes(8), transaction)
        journal.commit(transaction)
        journal.flush()
        for count, dead in enumerate(sorted(garbage), 1):
            journal.try_delete(dead)
            if not count % 64:
                yield 512

    def purge(self) -> Job:
        """Leave in the journal's live records nothing that was removed or replaced."""
        yield from self.checkpoint()
        for _ in range(len(self.receipts.batches)):
            yield from self.receipts.sweep()
            if self.needs_checkpoint:
                yield from self.checkpoint()
            if merge := self.receipts.merge():
                yield from merge
        self.receipts.erased.clear()
        for table in self.tables():
            yield from table.merge(0)
        yield from self.checkpoint()

    def verify(self) -> None:
        """Read every block, and check that each program's streams cover just its log."""
        for table in self.tables():
            sum(1 for _ in table.scan())
        if not self.receipts.verify():
            raise self._wrong_index("the receipts")
        for number, log in self.logs.items():
            held = sum(sum(records.positions) for records, _ in log.after(0))
            index = self.streams.get(number)
            if index and held != sum(sum(_positions(stretch)) for _, stretch in index.scan()):
                raise self._wrong_index(f"log {number}")

    def _wrong_index(self, subject: str) -> CorruptStoreError:
        path = self.journal.path
        return CorruptStoreError(f"{path}: the index of {subject} is wrong. Restore a backup.")
