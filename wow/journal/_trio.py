"""The journal for Trio: one task takes every waiting call to a thread, and syncs once for all."""

from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Final, TypeVar, cast

import msgspec
import outcome
import trio
import trio.testing

from .._errors import ClosedError, OutcomeUnknown, StoreError
from .._nursery import open_service_nursery
from ._core import BlockingJournal, Record, Statistics
from ._disk import Disk
from ._options import Options
from ._snapshot import Snapshot

T = TypeVar("T")

_IDLE_SECONDS: Final = 1.0
_PAGE_RECORDS: Final = 256
_PAGE_BYTES: Final = 4 * 1024 * 1024


async def _off_the_loop(call: Callable[[], T]) -> T:
    """Finish the call even if cancelled. A mock clock would jump while a thread worked."""
    with trio.CancelScope(shield=True):
        if isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock):
            await trio.lowlevel.checkpoint()
            return call()
        return await trio.to_thread.run_sync(call)
    raise AssertionError("a shielded scope is never cancelled")


class _Call(msgspec.Struct, eq=False):
    function: Callable[[], Any]
    sync: bool
    task: trio.lowlevel.Task


class _Driver:
    """Makes the calls in the order taken, and does upkeep between them."""

    def __init__(self, core: BlockingJournal) -> None:
        self.core = core
        self._waiting: dict[_Call, None] = {}
        self._wanted = trio.Event()
        self._is_closed = False
        self.failed = trio.Event()

    async def call(self, function: Callable[..., T], *arguments: object, sync: bool = False) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._is_closed:
            raise self._closed()
        call = _Call(partial(function, *arguments), sync, trio.lowlevel.current_task())
        self._waiting[call] = None
        self._wanted.set()

        def withdraw(_: object) -> trio.lowlevel.Abort:
            if call not in self._waiting:
                return trio.lowlevel.Abort.FAILED
            del self._waiting[call]
            return trio.lowlevel.Abort.SUCCEEDED

        return cast(T, await trio.lowlevel.wait_task_rescheduled(withdraw))

    def _closed(self) -> ClosedError:
        return ClosedError(f"{self.core.path} is closed. Use it inside its `async with`.")

    async def run(self) -> None:
        try:
            while True:
                await trio.lowlevel.checkpoint_if_cancelled()
                calls, self._waiting, self._wanted = list(self._waiting), {}, trio.Event()
                results = await _off_the_loop(partial(self._perform, calls)) if calls else []
                for call, result in zip(calls, results, strict=True):
                    trio.lowlevel.reschedule(call.task, result)
                has_more = await _off_the_loop(partial(self._maintain, is_idle=not calls))
                if self.core.failure is not None:
                    self.failed.set()
                if not has_more:
                    with trio.move_on_after(_IDLE_SECONDS):
                        await self._wanted.wait()
        finally:
            self._is_closed = True
            while self._waiting:
                call, _ = self._waiting.popitem()
                trio.lowlevel.reschedule(call.task, outcome.Error(self._closed()))

    def _perform(self, calls: list[_Call]) -> list[outcome.Outcome[Any]]:
        results: list[outcome.Outcome[Any]] = [outcome.capture(it.function) for it in calls]
        to_sync = [
            place
            for place, call in enumerate(calls)
            if call.sync and isinstance(results[place], outcome.Value)
        ]
        try:
            if to_sync:
                self.core.flush()
        except StoreError as error:
            for place in to_sync:
                doubt = OutcomeUnknown(f"this may or may not have been stored: {error}")
                results[place] = outcome.Error(doubt)
        return results

    def _maintain(self, is_idle: bool) -> bool:
        try:
            if is_idle:
                self.core.flush()
            return self.core.maintain()
        except StoreError:
            return False  # it is kept as `core.failure`


class Transaction:
    """Changes that take effect together, at `commit`, or not at all."""

    def __init__(self, driver: _Driver, number: int) -> None:
        self._call = driver.call
        self._core = driver.core
        self.number = number

    async def add(self, id: int, type: int, body: bytes) -> None:
        await self._call(self._core.add, id, type, body, self.number)

    async def update(self, id: int, type: int, body: bytes) -> None:
        await self._call(self._core.update, id, type, body, self.number)

    async def delete(self, id: int) -> None:
        await self._call(self._core.delete, id, self.number)

    async def prepare(self, extra: bytes = b"", *, sync: bool = True) -> None:
        """Keep the transaction, undecided, through reopenings."""
        await self._call(self._core.prepare, self.number, extra, sync=sync)

    async def commit(self, *, sync: bool = True) -> None:
        await self._call(self._core.commit, self.number, sync=sync)

    async def rollback(self, *, sync: bool = True) -> None:
        await self._call(self._core.rollback, self.number, sync=sync)


class Journal:
    """An open journal. A call that raises `trio.Cancelled` has appended nothing.

    Attributes:
        prepared: The transactions found prepared. Decide each through `transaction`.
        incomplete: Those found unfinished, which were rolled back.
        max_body_bytes: The size of the largest body.
    """

    def __init__(self, driver: _Driver) -> None:
        self._driver = driver
        self._call = driver.call
        self._core = driver.core
        self._one_at_a_time = trio.Lock()  # of backups and requested compactions
        self.prepared = self._core.prepared
        self.incomplete = self._core.incomplete
        self.max_body_bytes = self._core.max_body_bytes

    async def add(self, id: int, type: int, body: bytes, *, sync: bool = True) -> None:
        await self._call(self._core.add, id, type, body, sync=sync)

    async def update(self, id: int, type: int, body: bytes, *, sync: bool = True) -> None:
        await self._call(self._core.update, id, type, body, sync=sync)

    async def delete(self, id: int, *, sync: bool = True) -> None:
        await self._call(self._core.delete, id, sync=sync)

    async def try_update(self, id: int, type: int, body: bytes, *, sync: bool = True) -> bool:
        """Like `update`, but an unknown id gives False and not `KeyError`."""
        return await self._call(self._core.try_update, id, type, body, sync=sync)

    async def try_delete(self, id: int, *, sync: bool = True) -> bool:
        """Like `delete`, but an unknown id gives False and not `KeyError`."""
        return await self._call(self._core.try_delete, id, sync=sync)

    async def flush(self) -> None:
        """Sync all that has been appended."""
        await self._call(lambda: None, sync=True)

    async def begin(self) -> Transaction:
        return self.transaction(await self._call(self._core.begin))

    def transaction(self, number: int) -> Transaction:
        """The undecided transaction with this number."""
        return Transaction(self._driver, number)

    async def read(self, id: int) -> list[Record]:
        """The record's add and then its updates, or nothing."""
        return await self._call(self._core.read, id)

    async def load(self, *, bodies: bool = True) -> AsyncIterator[Record]:
        """The live adds and updates, in the order committed."""
        records = await self._call(partial(self._core.load, bodies=bodies))

        def next_page() -> list[Record]:
            page, size = [], 0
            for record in islice(records, _PAGE_RECORDS):
                page.append(record)
                if (size := size + len(record.body or b"")) >= _PAGE_BYTES:
                    break
            return page

        while page := await self._call(next_page):
            for record in page:
                yield record

    async def new_segment(self) -> None:
        await self._call(self._core.new_segment)

    def _turn(self) -> trio.Lock:
        if self._one_at_a_time.statistics().owner is trio.lowlevel.current_task():
            raise RuntimeError(
                "this task has paused the journal. Use the snapshot, or leave `paused()` first."
            )
        return self._one_at_a_time

    async def compact(self) -> None:
        """Return once what was deleted is in none of the files. Appends go on meanwhile."""
        async with self._turn():
            slices = self._core.compacting()
            while await self._call(next, slices, True) is None:
                pass

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[Snapshot]:
        """Hold off reclaiming and compaction, and give a consistent list of files."""
        async with self._turn():
            snapshot = await self._call(self._core.pause)
            try:
                yield snapshot
            finally:
                self._core.resume()

    async def backup(self, destination: str | PathLike[str]) -> None:
        """Copy the journal to a directory that does not exist yet."""
        async with self.paused() as snapshot:
            await _off_the_loop(partial(snapshot.copy, Path(destination)))

    async def verify(self) -> None:
        """Check every checksum, and raise `CorruptStoreError` at the first damage."""
        async with self.paused() as snapshot:
            await _off_the_loop(snapshot.verify)

    async def statistics(self) -> Statistics:
        return await self._call(self._core.statistics)

    async def wait_failed(self) -> StoreError:
        """Wait until a failed write or sync, in the background too, has stopped the journal."""
        await self._driver.failed.wait()
        assert self._core.failure is not None
        return self._core.failure


@asynccontextmanager
async def open_journal(
    directory: str | PathLike[str],
    *,
    segment_bytes: int = 10 * 1024 * 1024,
    min_files: int = 2,
    pool_size: int = 2,
    compact_min_files: int = 10,
    compact_percentage: int = 30,
    replaceable: Collection[int] = (),
    user_version: int = 0,
    disk: Disk | None = None,
) -> AsyncIterator[Journal]:
    """Open the journal in a directory, which is created if need be. Leaving the block flushes.

    Raises:
        StoreLockedError: It is open elsewhere.
        CorruptStoreError: Synced data is damaged or missing.
        StoreError: It is not a journal, or has another ``user_version``. Or, on leaving the
            block, a write has failed, and so appends that were not synced may be lost.
    """
    options = Options(
        segment_bytes=segment_bytes,
        min_files=min_files,
        pool_size=pool_size,
        compact_min_files=compact_min_files,
        compact_percentage=compact_percentage,
        replaceable=frozenset(replaceable),
        user_version=user_version,
    )
    await trio.lowlevel.checkpoint_if_cancelled()
    core = await _off_the_loop(partial(BlockingJournal, directory, options, disk=disk))
    try:
        async with open_service_nursery() as nursery:
            driver = _Driver(core)
            nursery.start_soon(driver.run)
            yield Journal(driver)
    finally:
        await _off_the_loop(core.close)
    if core.failure is not None:
        raise core.failure
