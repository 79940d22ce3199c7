"""Giving records to a handler: in order for each id, with retries, and parking ids that fail.

The cursor goes on past a parked id. Its row says where its own records were left, and once it is
resumed they are read again from there, up to the cursor, before the next batch.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import count
from typing import Any, TypeAlias

import attrs
import trio
from msgspec.structs import replace

from ..._model.chores import describe
from ..._model.records import Recorded
from ..._stores.protocol import RequestKey, RowWrite
from .cursors import Parked
from .reader import Batch, Reader
from .subscription import Retry

logger = logging.getLogger("wow")

_Item: TypeAlias = tuple[int, Recorded[Any] | None]  # a position, and None for an erasure


@attrs.frozen
class Turn:
    """How to handle one batch, and what to commit along with its cursor."""

    handle: Callable[[Recorded[Any]], Awaitable[object]]
    forget: Callable[[str], Awaitable[object]] | None = None
    hopeless: tuple[type[Exception], ...] = ()  # failures that no retry can mend
    rows: list[RowWrite] = attrs.Factory(list)
    releases: list[tuple[RequestKey, float]] = attrs.Factory(list)


Begin: TypeAlias = Callable[[Reader, Batch[Any]], Awaitable[Turn]]


@asynccontextmanager
async def open_handling(
    opening: AbstractAsyncContextManager[Reader], begin: Begin, retry: Retry, concurrency: int
) -> AsyncIterator["Handling"]:
    async with opening as reader:
        yield Handling(reader, begin, retry, concurrency)


class Handling:
    def __init__(self, reader: Reader, begin: Begin, retry: Retry, concurrency: int) -> None:
        self.reader = reader
        self._begin = begin
        self._retry = retry
        self._concurrency = concurrency
        self._parked: dict[str, Parked] = {}
        reader.handles_parked_ids = True
        reader.has_resumed_ids = True  # They may have been resumed while nothing was running.

    async def take_turn(self) -> None:
        reader = self.reader
        await reader.wait()
        start = reader.position
        try:
            if reader.has_resumed_ids:
                await self._catch_up_resumed()
            if batch := await reader.poll():
                await self._take_batch(batch, start)
        except Exception:
            reader.position, reader.has_resumed_ids = start, True
            raise

    async def _take_batch(self, batch: Batch[Any], after: int) -> None:
        forgotten = dict.fromkeys(id for id in batch.erased if id in self._parked)
        queues = {
            id: queue
            for id, queue in _by_id(batch, batch.erased, after).items()
            if id not in self._parked or id in forgotten
        }
        turn = await self._begin(self.reader, batch)
        failed = await self._handle(turn, queues)
        await self._commit(batch._through, turn, {**forgotten, **failed})

    async def _catch_up_resumed(self) -> None:
        reader, storage = self.reader, self.reader.kernel.storage
        async with reader.kernel.readers.lock:
            reader.has_resumed_ids = False
            self._parked = await storage.read(reader.rows.parked, storage.store)
        resumed = {id: it for id, it in self._parked.items() if it.resumed and reader.owns(id)}

        def is_owed(id: str, position: int) -> bool:
            return (
                id in resumed and resumed[id].position <= position and reader.has_read(id, position)
            )

        after = min((it.position - 1 for it in resumed.values()), default=0)
        end = max(reader.position, reader.cursor.ceiling)
        while resumed:
            batch = await reader.read(after, end, is_owed)
            batch.erased = ()  # The cursor's own pass has dealt with these.
            queues = _by_id(batch, [id for id, it in resumed.items() if it.erasure], after)
            turn = await self._begin(reader, batch)
            failed = await self._handle(turn, queues)
            after = batch._through
            moved = {
                id: replace(
                    resumed[id], erasure=False, position=max(after + 1, resumed[id].position)
                )
                for id in queues
            }
            changes = dict.fromkeys(resumed) if after >= end else moved
            if changes:
                await self._commit(reader.position, turn, {**changes, **failed})
            resumed = {id: it for id, it in (resumed | moved).items() if id not in failed}
            if after >= end:
                break

    async def _commit(self, position: int, turn: Turn, changes: dict[str, Parked | None]) -> None:
        reader = self.reader
        if not changes:
            await reader.ack(position, turn.rows, turn.releases)
            return
        async with reader.kernel.readers.lock:
            await reader.ack(position, turn.rows + reader.rows.to_park(changes), turn.releases)
        for id, parked in changes.items():
            if parked is None:
                del self._parked[id]
            else:
                self._parked[id] = parked

    async def _handle(self, turn: Turn, queues: dict[str, list[_Item]]) -> dict[str, Parked]:
        """Work off each id's queue, and give the ids to park."""
        failed: dict[str, Parked] = {}
        waiting = iter(queues.items())

        async def retry_aside(
            id: str, items: Iterator[_Item], item: _Item, error: Exception
        ) -> None:
            if parked := await self._persist(turn, id, item, error, slots, failed):
                failed[id] = parked
            else:
                await work_off(id, items)

        async def work_off(id: str, items: Iterator[_Item]) -> None:
            async with slots:
                for item in items:
                    if (error := await self._attempt(turn, id, item)) is not None:
                        nursery.start_soon(retry_aside, id, items, item, error)
                        return

        async def work() -> None:
            for id, queue in waiting:
                await work_off(id, iter(queue))

        slots = trio.CapacityLimiter(self._concurrency)
        async with trio.open_nursery() as nursery:
            for _ in range(min(self._concurrency, len(queues))):
                nursery.start_soon(work)
        return failed

    async def _persist(
        self,
        turn: Turn,
        id: str,
        item: _Item,
        error: Exception,
        slots: trio.CapacityLimiter,
        failed: dict[str, Parked],
    ) -> Parked | None:
        """Retry an item that has failed once, until it succeeds or its id is to be parked."""
        retry, kernel, (position, record) = self._retry, self.reader.kernel, item
        # The exception's text may hold a payload, so that is stored, and not logged.
        for failures in count(1):
            has_room = id in self._parked or len(self._parked) + len(failed) < retry.max_parked
            is_spent = failures >= retry.attempts or isinstance(error, turn.hopeless)
            if (is_spent and has_room) or not kernel.is_open:
                break
            logger.warning("%s failed on %r with %s.", self.reader, id, type(error).__name__)
            await trio.sleep(retry.delay(failures))
            async with slots:
                again = await self._attempt(turn, id, item)
            if again is None:
                return None
            error = again
        if kernel.is_open:
            problem = "%s has parked %r after %s. List the consumers, then resume or skip it."
            logger.error(problem, self.reader, id, type(error).__name__)
        version = 0 if record is None else record.version
        return Parked(position, version, kernel.clock.now(), describe(error), record is None)

    @trio.lowlevel.disable_ki_protection
    async def _attempt(self, turn: Turn, id: str, item: _Item) -> Exception | None:
        _, record = item
        await trio.lowlevel.checkpoint()  # A handler may have none of its own.
        try:
            with trio.move_on_after(self._retry.time_limit):
                if record is not None:
                    await turn.handle(record)
                elif turn.forget is not None:
                    await turn.forget(id)
                return None
        except Exception as error:
            await trio.lowlevel.checkpoint_if_cancelled()
            return error
        return TimeoutError(f"it took more than its time limit of {self._retry.time_limit} s")


def _by_id(batch: Batch[Any], erased: Iterable[str], after: int) -> dict[str, list[_Item]]:
    queues: dict[str, list[_Item]] = {id: [(after + 1, None)] for id in erased}
    for position, record in zip(batch._positions, batch, strict=True):
        queues.setdefault(record.id, []).append((position, record))
    return queues
