"""The journal as a blocking object, with no thread or clock of its own."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Literal, TypeVar

import msgspec

from .._errors import CorruptStoreError, StoreError, StoreLockedError
from ._directory import Directory, explaining
from ._disk import Disk, RealDisk, await_writes
from ._format import (
    ADD,
    COMMIT,
    DELETE,
    PREPARE,
    RECORD_HEADER_BYTES,
    REPLACE,
    ROLLBACK,
    UPDATE,
    Entry,
)
from ._index import Index, Undecided
from ._joined import Joined
from ._options import Options, check_range
from ._recovery import recover
from ._snapshot import Snapshot
from ._summary import summarize
from ._writer import Writer

T = TypeVar("T")

_KINDS: dict[int, Literal["add", "update", "delete"]] = {
    ADD: "add",
    UPDATE: "update",
    REPLACE: "update",
    DELETE: "delete",
}


class Record(msgspec.Struct, frozen=True, gc=False):
    kind: Literal["add", "update", "delete"]
    id: int
    type: int
    body: bytes | None  # None if bodies were skipped


class FoundTransaction(msgspec.Struct, frozen=True):
    """A transaction that was undecided when the journal was opened."""

    number: int
    records: list[Record]
    extra: bytes | None  # what it was prepared with, or None if it never was


class Statistics(msgspec.Struct, frozen=True):
    files: int
    spare_files: int
    file_bytes: int
    live_bytes: int
    records: int
    open_transactions: int
    # These count from the opening.
    syncs: int
    compactions: int
    reclaimed_files: int


class BlockingJournal:
    """A journal whose appends wait in memory until `flush`, and whose upkeep is `maintain`.

    Calls are made one at a time, except that one thread may `read` what is already flushed while
    another appends and flushes. With `read_only` it takes no lock, writes nothing, and shows the
    journal as it was when opened.
    """

    def __init__(
        self,
        directory: str | PathLike[str],
        options: Options | None = None,
        *,
        read_only: bool = False,
        disk: Disk | None = None,
    ) -> None:
        self.path = Path(directory).absolute()
        self.options = options or Options()
        self.max_body_bytes = self.options.max_body_bytes
        self.failure: StoreError | None = None  # what stopped it
        self._directory = Directory(disk or RealDisk(), self.path, self.options)
        self._index = Index()
        self._writer: Writer | None = None
        with explaining(self.path), ExitStack() as resources:
            resources.callback(self._directory.close)
            self._open(read_only, resources)
            if read_only and disk is None:  # a write can be read while its sync is under way
                await_writes(self._directory.segments[-1].path)
            self._resources = resources.pop_all()

    def _open(self, read_only: bool, resources: ExitStack) -> None:
        directory, disk = self._directory, self._directory.disk
        if not read_only:
            self._lock(resources)
        names = directory.check_names() if disk.exists(self.path) else []
        # The mark is read first, so that beside a running writer it is never ahead of the rest.
        mark = directory.read_file("mark") if "mark" in names else b""
        summary = b""
        if "control" in names:
            summary = directory.load_control()
        elif not read_only:
            disk.sync_directory(self.path.parent)
            directory.control.identity = disk.random_bytes(16)
            directory.commit([], summary)
        if read_only and not directory.segments:
            raise StoreError(f"{self.path}: there is no journal here.")
        tail = None
        if directory.segments:
            tail = recover(directory, self._index, summary, directory.parse_mark(mark))
        found = [self._describe(*item) for item in self._index.transactions.items()]
        self.prepared = [it for it in found if it.extra is not None]
        self.incomplete = [it for it in found if it.extra is None]
        if not read_only:
            self._writer = Writer(directory, self._index, tail, resources)
            for transaction in self.incomplete:
                self.rollback(transaction.number)
            self.flush()

    def _lock(self, resources: ExitStack) -> None:
        disk = self._directory.disk
        if not disk.exists(self.path.parent):
            raise StoreError(
                f"{self.path}: the directory {self.path.parent} does not exist. Create it first."
            )
        if not disk.exists(self.path):
            disk.make_directory(self.path)
        self._directory.check_names()  # before a lock file is left in what is not ours
        try:
            resources.callback(disk.lock(self.path / "lock"))
        except BlockingIOError:
            raise StoreLockedError(
                f"{self.path} is open elsewhere. Close that one first, or use another directory."
            ) from None

    def _describe(self, number: int, transaction: Undecided) -> FoundTransaction:
        entries, is_prepared = transaction.entries, transaction.is_prepared
        records = [self._record(it, is_prepared) for it in entries if it.kind != PREPARE]
        extra = self._directory.read_body(entries[-1]) if is_prepared else None
        return FoundTransaction(number, records, extra)

    def _write(self, action: Callable[..., T], *arguments: object) -> T:
        self._directory.check_open()
        if self._writer is None:
            raise StoreError(f"{self.path} takes no writes: it was opened read-only.")
        if self.failure is not None:
            cause = f"an earlier write failed: {self.failure}"
            raise type(self.failure)(f"nothing was written, since {cause}")
        try:
            return action(self._writer, *arguments)
        except BaseException as error:
            kind = CorruptStoreError if isinstance(error, CorruptStoreError) else StoreError
            self.failure = kind(
                f"{self.path}: {error}. It takes no more writes. Remove the cause and reopen it."
            )
            if isinstance(error, OSError):
                raise self.failure from error
            raise

    def _append(self, kind: int, type: int, id: int, transaction: int, body: bytes) -> None:
        check_range("type", type, 0, 255)
        if not isinstance(body, bytes):
            raise TypeError(f"body must be bytes, got {body.__class__.__name__}")
        if len(body) > self.max_body_bytes:
            raise ValueError(
                f"a body may have {self.max_body_bytes:,} bytes, and this has "
                f"{len(body):,}. Split it, or raise segment_bytes."
            )
        self._write(Writer.append, kind, type, id, transaction, body)

    def _check_undecided(self, transaction: int, *, may_be_prepared: bool = False) -> None:
        if (undecided := self._index.transactions.get(transaction)) is None:
            raise ValueError(f"transaction {transaction!r} has ended, or never began")
        if undecided.is_prepared and not may_be_prepared:
            raise ValueError(f"transaction {transaction} is prepared: commit it or roll it back")

    def _exists(self, id: int, transaction: int) -> bool:
        check_range("id", id, 0, 2**64 - 1)
        if transaction:
            self._check_undecided(transaction)
        if (claim := self._index.claims.get(id)) and claim.transaction == transaction:
            return claim.exists
        return id in self._index.records

    def _check_unclaimed(self, id: int, transaction: int) -> None:
        if (claim := self._index.claims.get(id)) and claim.transaction != transaction:
            raise ValueError(
                f"transaction {claim.transaction} has added or deleted record {id}. Commit it or "
                "roll it back first."
            )

    def add(self, id: int, type: int, body: bytes, transaction: int = 0) -> None:
        if self._exists(id, transaction):
            raise ValueError(f"record {id} exists. Update it, or delete it first.")
        self._check_unclaimed(id, transaction)
        self._append(ADD, type, id, transaction, body)

    def try_update(self, id: int, type: int, body: bytes, transaction: int = 0) -> bool:
        if exists := self._exists(id, transaction):
            kind = REPLACE if type in self.options.replaceable else UPDATE
            self._append(kind, type, id, transaction, body)
        return exists

    def try_delete(self, id: int, transaction: int = 0) -> bool:
        if exists := self._exists(id, transaction):
            self._check_unclaimed(id, transaction)
            self._append(DELETE, 0, id, transaction, b"")
        return exists

    def update(self, id: int, type: int, body: bytes, transaction: int = 0) -> None:
        if not self.try_update(id, type, body, transaction):
            raise KeyError(f"there is no record {id} to update")

    def delete(self, id: int, transaction: int = 0) -> None:
        if not self.try_delete(id, transaction):
            raise KeyError(f"there is no record {id} to delete")

    def begin(self) -> int:
        return self._index.begin()

    def prepare(self, transaction: int, extra: bytes = b"") -> None:
        self._check_undecided(transaction)
        self._append(PREPARE, 0, 0, transaction, extra)

    def commit(self, transaction: int) -> None:
        self._check_undecided(transaction, may_be_prepared=True)
        self._append(COMMIT, 0, 0, transaction, b"")

    def rollback(self, transaction: int) -> None:
        self._check_undecided(transaction, may_be_prepared=True)
        self._append(ROLLBACK, 0, 0, transaction, b"")

    def flush(self) -> None:
        """Write and sync all that has been appended. If this fails, some of it may be stored."""
        self._write(Writer.flush)

    def new_segment(self) -> None:
        self._write(Writer.roll)

    def maintain(self) -> bool:
        """Do one bounded slice of upkeep, and say whether there may be more.

        If compaction was far overdue at the opening, the first call does all of it.
        """
        return self._write(Writer.maintain)

    def compacting(self) -> Iterator[None]:
        """Compact all that has been appended, a slice each step. Other calls may come between.

        At the end the bytes of what was deleted before the start are in none of the files.
        """
        started = False
        while (is_busy := self._write(lambda it: it.is_compacting)) or not started:
            if self._write(lambda it: it.pauses):
                raise StoreError(f"{self.path} is paused for a backup. Compact it afterwards.")
            self._write(Writer.maintain if is_busy else Writer.start_compaction)
            started = started or not is_busy
            yield
        self._write(lambda _: self._directory.purge())

    def compact(self) -> None:
        for _ in self.compacting():
            pass

    def pause(self) -> Snapshot:
        """Flush, and keep every file as it is, but for appends, until `resume`."""
        if self.failure is not None:  # the index may hold what was never written
            return Snapshot(self._directory, b"")
        if self._writer is not None:
            self.flush()
            self._writer.pauses += 1
        return Snapshot(self._directory, summarize(self._index, self._directory.segments))

    def resume(self) -> None:
        if self._writer is not None and self.failure is None:
            self._writer.pauses -= 1

    def _record(self, entry: Entry, with_body: bool) -> Record:
        self._directory.check_open()
        body = None
        if with_body:
            if entry.offset >= entry.segment.end:
                self.flush()
            with explaining(self.path):
                body = self._directory.read_body(entry)
        return Record(_KINDS[entry.kind], entry.id, entry.type, body)

    def ids(self) -> list[int]:
        return list(self._index.records)

    def type_of(self, id: int) -> int | None:
        """The type with which a record was added, or None."""
        return history[0].type if (history := self._index.records.get(id)) else None

    def read(self, id: int) -> list[Record]:
        """The record's add and then its updates, or nothing."""
        return [self._record(entry, True) for entry in self._index.records.get(id, ())]

    def joined(self, id: int) -> Joined:
        """What `read` gives, to be read in part. It must be flushed by then."""
        return Joined(self._directory, id, self._index.records.get(id, []))

    def load(self, *, bodies: bool = True) -> Iterator[Record]:
        """The adds and updates in the order committed, but for any deleted before their turn."""
        live = self._index.live
        return (self._record(entry, bodies) for entry in list(live) if entry in live)

    def is_stale(self) -> bool:
        """Whether a writer has changed the journal since it was opened read-only."""
        last = self._directory.segments[-1]
        with explaining(self.path):
            if self._directory.has_new_control():
                return True
            header = self._directory.reader(last).read(last.end, RECORD_HEADER_BYTES)
        return last.decode(header, last.end) is not None

    def statistics(self) -> Statistics:
        segments, writer = self._directory.segments, self._writer
        return Statistics(
            len(segments),
            len(self._directory.spares),
            sum(segment.size for segment in segments),
            sum(segment.live_bytes for segment in segments),
            len(self._index.records),
            len(self._index.transactions),
            *((writer.syncs, writer.compactions, writer.reclaimed) if writer else (0, 0, 0)),
        )

    def close(self) -> None:
        """Flush, unless the journal has failed, and release the files and the lock."""
        try:
            if self._writer is not None and self.failure is None and not self._directory.is_closed:
                self.flush()
                self._write(Writer.advance_mark)
        finally:
            self._resources.close()
