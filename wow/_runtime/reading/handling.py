"""Taking a handler through a log, and parking the ids that it fails on.

The cursor goes on past a parked id. Its row says where its own records were left, and once it is
resumed they are read again from there, up to the cursor, before the next batch.
"""

from collections import defaultdict, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeAlias

from msgspec.structs import replace

from .crew import Crew, Item, Turn
from .cursors import Parked
from .reader import Batch, Reader
from .subscription import Retry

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

    async def _handle(self, turn: Turn, queues: dict[str, deque[Item]]) -> dict[str, Parked]:
        crew = Crew(self.reader, turn, self._retry, self._concurrency, self._parked)
        return await crew.work_off(queues)

    async def _commit(self, position: int, turn: Turn, changes: dict[str, Parked | None]) -> None:
        reader = self.reader
        if not changes:
            await reader.ack(position, turn.rows, turn.spent)
            return
        for id in changes.keys() & self._parked.keys():
            before, after = self._parked[id], changes[id]
            if after is not None and after.version == before.version:  # It may be the same record.
                receipts = tuple(dict.fromkeys(before.receipts + after.receipts))
                changes[id] = replace(after, receipts=receipts)
            else:
                turn.spent.extend(before.receipts)
        async with reader.kernel.readers.lock:
            await reader.ack(position, turn.rows + reader.rows.to_park(changes), turn.spent)
        for id, parked in changes.items():
            if parked is None:
                del self._parked[id]
            else:
                self._parked[id] = parked


def _by_id(batch: Batch[Any], erased: Iterable[str], after: int) -> dict[str, deque[Item]]:
    queues: defaultdict[str, deque[Item]] = defaultdict(deque)
    for id in dict.fromkeys(erased):
        queues[id].append((after + 1, None))
    for position, record in zip(batch._positions, batch, strict=True):
        queues[record.id].append((position, record))
    return queues
