"""The store protocol over a journal.

Readers and the writer share one lock, which the writer does not hold while a commit is synced.
"""

import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import chain, compress, islice
from pathlib import Path
from typing import Final, TypeVar

from ..._errors import CorruptStoreError, OutcomeUnknown, StoreError
from ...journal._core import BlockingJournal
from ...journal._disk import Disk
from ...journal._options import Options
from ...journal._snapshot import Snapshot
from ..conflicts import conflicts_among
from ..protocol import (
    NO_LEASE,
    PAGE_BYTES,
    Change,
    Commit,
    Conflicts,
    LogPage,
    Receipt,
    RequestKey,
    RowKey,
    Stream,
    StreamRange,
)
from .contents import Contents, keys_of
from .receipts import decode_key
from .tail import Group
from .upkeep import Upkeep
from .volumes import encode

T = TypeVar("T")

_USER_VERSION: Final = 0x776F7701  # "wow", then the store's format
_FOLLOWING_TRIES: Final = 5
_RECEIPTS_A_CENSUS_STEP: Final = 32
_TOKEN: Final = struct.Struct(">QI")  # a page of receipts, and a place in it


class JournalStore:
    """With `read_only` it takes no lock and writes nothing, and follows a running store.

    `tail_limit` is about how many changes, or events, wait in memory for a checkpoint.
    """

    def __init__(
        self,
        directory: Path,
        *,
        read_only: bool = False,
        disk: Disk | None = None,
        segment_bytes: int = 10 * 1024 * 1024,
        compact_min_files: int = 10,
        tail_limit: int = 32_768,
    ) -> None:
        options = Options(
            segment_bytes=segment_bytes,
            min_files=1,
            compact_min_files=compact_min_files,
            user_version=_USER_VERSION,
        )

        def load() -> Contents:
            with ExitStack() as stack:
                journal = BlockingJournal(directory, options, read_only=read_only, disk=disk)
                stack.enter_context(closing(journal))
                contents = Contents(journal, tail_limit)
                stack.pop_all()
            return contents

        self._load = load
        self._name = str(directory)
        self._follows = read_only
        self._refusal = "it was opened read-only" if read_only else None
        self._refusal_type = StoreError
        self._is_half_applied = False
        self._lock = threading.Lock()
        self._writing = threading.Lock()
        self._long_task = threading.Lock()  # a backup, a check or a requested compaction
        self._contents = _patiently(load) if read_only else load()
        self._upkeep = Upkeep(self._contents)

    def _read(self, action: Callable[[Contents], T]) -> T:
        with self._lock:
            if self._is_half_applied:
                raise self._refusal_type(f"{self._name} cannot be read: {self._refusal}.")
            if not self._follows:
                return action(self._contents)
            return _patiently(lambda: action(self._current()))

    def _current(self) -> Contents:
        if self._contents.journal.is_stale():
            old, self._contents = self._contents, self._load()
            self._upkeep = Upkeep(self._contents)
            old.library.close()
        return self._contents

    def _write(self, action: Callable[..., T], *arguments: object) -> T:
        with self._writing:
            if self._refusal is not None:
                raise self._refusal_type(
                    f"{self._name} takes no writes: {self._refusal}. Nothing was stored."
                )
            try:
                return action(*arguments)
            except BaseException as fault:
                if self._refusal is None:
                    self._refuse(fault)
                raise

    def _refuse(self, fault: BaseException) -> None:
        self._refusal = f"an earlier write failed ({fault}), so it must be opened again"
        if isinstance(fault, CorruptStoreError):
            self._refusal_type = CorruptStoreError

    def _store(self, group: Group, keys: list[bytes], hashes: list[int]) -> None:
        contents, data = self._contents, encode(group)
        contents.tail.append(group, data)
        try:
            contents.journal.flush()
            with self._lock:
                try:
                    contents.apply(group, keys, hashes)
                except BaseException as fault:  # erasures and releases read pages
                    self._is_half_applied = True
                    self._refuse(fault)
                    raise
        except StoreError as error:
            raise OutcomeUnknown(f"{error} Then retry with the same request id.") from error
        self._upkeep.earn(len(data))

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        return self._write(self._commit, changes, now)

    def _commit(self, changes: Sequence[Change], now: float) -> Commit:
        receipts, (keys, hashes) = self._contents.receipts, keys_of(changes)
        conflicts: Conflicts = {}
        if suspects := receipts.locator.count(hashes):
            doubtful = compress(keys, map(set(suspects).__contains__, hashes))
            with self._lock:
                found = {
                    decode_key(key): live for key in doubtful if (live := receipts.live(key, now))
                }
            if found and (conflicts := conflicts_among(changes, found)):
                changes = [change for index, change in enumerate(changes) if index not in conflicts]
                keys, hashes = keys_of(changes)
        for it in changes:
            writes = it.events or it.rows or it.records or it.releases or it.erases
            if writes or any(it.receipts.values()):
                self._store(Group(changes, now), keys, hashes)
                break
        return Commit(conflicts, self._contents.position)

    def tidy(self) -> None:
        self._write(self._tidy)

    def _tidy(self) -> None:
        with self._lock:
            self._upkeep.do_slice()
            self._contents.journal.maintain()

    def expire(self, now: float, limit: int) -> bool:
        return self._write(self._expire, now)

    def _expire(self, now: float) -> bool:
        receipts = self._contents.receipts
        is_behind = receipts.needs_sweep
        if not is_behind and not receipts.is_empty:
            self._store(Group(now=now, expires=True), [], [])
        self._upkeep.survey()
        self._tidy()  # an idle store has no commit to drive its upkeep
        return is_behind or receipts.needs_sweep

    def prune(self, log: int, positions: Sequence[int], lease: int = NO_LEASE) -> None:
        self._write(self._prune, log, positions)

    def _prune(self, number: int, positions: Sequence[int]) -> None:
        with self._lock:
            held = log.holding(positions) if (log := self._contents.logs.get(number)) else []
        if held:
            self._store(Group(prunes=(number, held)), [], [])

    def compact(self) -> None:
        with self._long_task:
            self._write(self._compact)

    def _compact(self) -> None:
        steps = chain(self._upkeep.purge(), self._contents.journal.compacting())
        while True:
            with self._lock:
                if next(steps, self) is self:
                    return

    def close(self) -> None:
        self._refusal = "it is closed"
        self._contents.library.close()

    def get(self, keys: Sequence[RowKey]) -> list[bytes | None]:
        return self._read(
            lambda it: [
                it.rows[space].get(key) if space in it.rows else None for space, key in keys
            ]
        )

    def scan(
        self, space: str, start: bytes, stop: bytes | None, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        def page(contents: Contents) -> list[tuple[bytes, bytes]]:
            rows, size = [], 0
            if table := contents.rows.get(space):
                for row in islice(table.scan(start, stop, reverse), limit):
                    rows.append(row)
                    if (size := size + len(row[1])) >= PAGE_BYTES:
                        break
            return rows

        return self._read(page)

    def spaces(self) -> list[str]:
        return self._read(lambda it: sorted(s for s, table in it.rows.items() if any(table.scan())))

    def streams(self, ranges: Sequence[StreamRange]) -> list[Stream]:
        return self._read(lambda it: [it.stream(*range) for range in ranges])

    def stream_ids(self, program: int, after: str, limit: int) -> list[str]:
        return self._read(
            lambda it: (
                list(islice(it.streams[program].ids(after), limit)) if program in it.streams else []
            )
        )

    def read_log(self, log: int, after: int, limit: int) -> LogPage:
        return self._read(lambda it: it.read_log(log, after, limit))

    def count_log(self, log: int, after: int) -> int:
        return self._read(lambda it: it.logs[log].count(after) if log in it.logs else 0)

    def last_position(self) -> int:
        return self._read(lambda it: it.position)

    def receipts(self, keys: Sequence[RequestKey], now: float) -> list[Receipt | None]:
        return self._read(lambda it: [it.receipts.live(encode(key), now) for key in keys])

    def scan_receipts(
        self, token: bytes, limit: int
    ) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
        start = _TOKEN.unpack(token) if token else (0, 0)

        def scan(contents: Contents) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
            if self._follows:  # A census pays in a long scan, so it gets a share of the time.
                deque(islice(self._upkeep.census, limit // _RECEIPTS_A_CENSUS_STEP), 0)
            found: list[tuple[RequestKey, Receipt]] = []
            size = 0
            for page, place, key, receipt in contents.receipts.scan(*start):
                if len(found) >= limit or size >= PAGE_BYTES:
                    return found, _TOKEN.pack(page, place)
                found.append((decode_key(key), receipt))
                size += len(receipt.body)
            return found, None

        return self._read(scan)

    @contextmanager
    def _paused(self) -> Iterator[Snapshot]:
        with self._long_task:
            with self._writing:
                snapshot = self._read(lambda it: it.journal.pause())
            try:
                yield snapshot
            finally:
                self._contents.journal.resume()

    def _with_snapshot(self, action: Callable[[Snapshot], None]) -> None:
        def attempt() -> None:
            with self._paused() as snapshot:
                action(snapshot)

        _patiently(attempt, _FOLLOWING_TRIES if self._follows else 1)

    def verify(self) -> None:
        self._with_snapshot(Snapshot.verify)
        self._read(Contents.verify)

    def backup(self, destination: Path) -> None:
        self._with_snapshot(lambda snapshot: snapshot.copy(destination))


def _patiently(action: Callable[[], T], tries: int = _FOLLOWING_TRIES) -> T:
    """Beside a running store, a file that is written or reclaimed meanwhile looks damaged."""
    for _ in range(tries - 1):
        with suppress(StoreError):
            return action()
    return action()
