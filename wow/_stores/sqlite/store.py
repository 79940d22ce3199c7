"""The store protocol over one connection, which a lock hands from thread to thread.

A second connection for reads would lose its page cache at every commit, hold the WAL back, and
need a view of the tails in memory as of its snapshot. Only `verify` and `backup`, which are long,
open their own.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Final, TypeVar

from ..._errors import CorruptStoreError, StoreError, WowError
from ..protocol import (
    NO_LEASE,
    Change,
    Commit,
    LogPage,
    Receipt,
    RequestKey,
    RowKey,
    Stream,
    StreamRange,
)
from . import files, rows
from .checkpoints import Checkpoints
from .contents import Contents
from .database import FAULTS, explain, explain_write
from .mark import Mark

T = TypeVar("T")

_MARK_INTERVAL_SECONDS: Final = 1.0


class SQLiteStore:
    """A store in the file at `path`, or in memory if that is None.

    With `read_only` it takes no lock and writes nothing, and follows a runtime that has the file
    open. `tail_limit` is how many records, and how many commits, may wait to be indexed.
    """

    def __init__(
        self, path: Path | None, *, read_only: bool = False, tail_limit: int = 32_768
    ) -> None:
        self._path = None if path is None else path.resolve()
        self._name = str(self._path or "memory:")
        self._tail_limit = tail_limit
        self._lock = threading.Lock()
        self._follows = read_only and path is not None
        self._refusal = "it was opened read-only" if read_only else None
        self._refusal_type = StoreError
        self._contents: Contents | None = None
        self._data_version = None
        self._mark: Mark | None = None
        self._mark_due = 0.0
        with self._explaining(), ExitStack() as resources:
            if self._path is None:
                self._database = files.open_memory(resources)
            elif read_only:
                self._database = files.open_for_reading(self._path, resources)
            else:
                self._database, self._mark = files.open_for_writing(self._path, resources)
            self._checkpoints = Checkpoints(self._database)
            if not self._follows:
                self._loaded().receipts.index()
            self._resources = resources.pop_all()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except FAULTS as fault:
            raise explain(self._name, fault) from fault

    def _loaded(self) -> Contents:
        if self._contents is None:
            self._contents = Contents(self._database, self._tail_limit)
        return self._contents

    @contextmanager
    def _reading(self) -> Iterator[Contents]:
        with self._lock, self._explaining():
            if not self._follows:
                yield self._loaded()
                return
            with self._database.transaction("DEFERRED"):
                version = self._database.value("PRAGMA data_version")
                if version != self._data_version:
                    self._contents, self._data_version = None, version
                yield self._loaded()

    def _write(
        self,
        action: Callable[[Contents], T],
        describe: Callable[[str, BaseException], WowError] = explain,
    ) -> T:
        with self._lock:
            if self._refusal is not None:
                raise self._refusal_type(
                    f"{self._name} takes no writes: {self._refusal}. Nothing was stored."
                )
            try:
                return action(self._loaded())
            except BaseException as fault:
                error = describe(self._name, fault) if isinstance(fault, FAULTS) else fault
                self._refusal = f"an earlier write failed ({error}), so it must be opened again"
                if isinstance(error, CorruptStoreError):
                    self._refusal_type = CorruptStoreError
                self._contents = None
                if error is fault:
                    raise
                raise error from fault

    def commit(self, changes: Sequence[Change], now: float) -> Commit:
        return self._write(lambda contents: contents.commit(changes, now), explain_write)

    def tidy(self) -> None:
        self._write(self._tidy)

    def _tidy(self, contents: Contents) -> None:
        streams = contents.tidy()
        if self._mark is not None:
            self._checkpoints.tick(streams)
            if (now := time.monotonic()) >= self._mark_due:
                self._mark_due = now + _MARK_INTERVAL_SECONDS
                self._mark.advance(contents.progress)

    def expire(self, now: float, limit: int) -> bool:
        more = self._write(lambda contents: contents.expire(now, limit))
        self.tidy()  # an idle store has no commit to bring its mark up to date
        return more

    def prune(self, log: int, positions: Sequence[int], lease: int = NO_LEASE) -> None:
        self._write(lambda contents: contents.prune(log, positions))

    def compact(self) -> None:
        # Even `secure_delete` misses the copies of a row that rebalancing leaves in other pages.
        self._write(lambda _: self._database.vacuum())
        with self._lock, self._explaining():
            self._checkpoints.empty_wal()

    def close(self) -> None:
        with self._explaining(), self._resources:
            refusal, self._refusal = self._refusal, "it is closed"
            if refusal is None and self._mark is not None:
                self._mark.advance(self._loaded().progress)

    def get(self, keys: Sequence[RowKey]) -> list[bytes | None]:
        with self._lock, self._explaining():
            return rows.get(self._database, keys)

    def scan(
        self, space: str, start: bytes, stop: bytes | None, limit: int, *, reverse: bool = False
    ) -> list[tuple[bytes, bytes]]:
        with self._lock, self._explaining():
            return rows.scan(self._database, space, start, stop, limit, reverse)

    def spaces(self) -> list[str]:
        with self._lock, self._explaining():
            return rows.spaces(self._database)

    def streams(self, ranges: Sequence[StreamRange]) -> list[Stream]:
        with self._reading() as contents:
            return contents.logs.streams(ranges)

    def stream_ids(self, program: int, after: str, limit: int) -> list[str]:
        with self._reading() as contents:
            return contents.logs.stream_ids(program, after, limit)

    def read_log(self, log: int, after: int, limit: int) -> LogPage:
        with self._reading() as contents:
            return contents.logs.read(log, after, limit)

    def count_log(self, log: int, after: int) -> int:
        with self._reading() as contents:
            return contents.logs.count(log, after)

    def last_position(self) -> int:
        with self._reading() as contents:
            return contents.progress.position

    def receipts(self, keys: Sequence[RequestKey], now: float) -> list[Receipt | None]:
        with self._reading() as contents:
            found = contents.receipts.find(keys)
        live = {key: receipt for key, (_, receipt) in found.items() if now < receipt.expires}
        return [live.get(key) for key in keys]

    def scan_receipts(
        self, token: bytes, limit: int
    ) -> tuple[list[tuple[RequestKey, Receipt]], bytes | None]:
        with self._reading() as contents:
            return contents.receipts.scan(token, limit)

    @contextmanager
    def _snapshot(self) -> Iterator[tuple["SQLiteStore", Contents]]:
        """A view that can be held for long. If the store is a file, commits go on meanwhile."""
        with ExitStack() as stack:
            store = self
            if self._path is not None and not self._follows:
                store = stack.enter_context(closing(SQLiteStore(self._path, read_only=True)))
            yield store, stack.enter_context(store._reading())

    def verify(self) -> None:
        with self._snapshot() as (_, contents):
            contents.verify()

    def backup(self, destination: Path) -> None:
        with self._snapshot() as (store, _):
            files.copy(store._database, destination)
