"""The tasks that give one batch to a handler: in order for each id, and with retries."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import attrs
import trio

from ..._model.chores import describe
from ..._model.records import Recorded
from ..._stores.protocol import RequestKey, RowWrite
from ..backoff import delay
from .cursors import Parked
from .reader import Reader
from .subscription import Retry

logger = logging.getLogger("wow")

Item: TypeAlias = tuple[int, Recorded[Any] | None]  # a position, and None for an erasure


@attrs.frozen
class Turn:
    """How to handle one batch, and what to commit along with its cursor."""

    handle: Callable[[Recorded[Any]], Awaitable[object]]  # It has a checkpoint, unless it raises.
    forget: Callable[[str], Awaitable[object]] | None = None
    hopeless: tuple[type[Exception], ...] = ()  # failures that no retry can mend
    rows: list[RowWrite] = attrs.Factory(list)
    # Receipts that are kept for ever: those of handled records, and by id those of one in hand.
    spent: list[RequestKey] = attrs.Factory(list)
    needed: dict[str, dict[RequestKey, None]] = attrs.Factory(dict)


@attrs.define
class _Queue:
    id: str
    items: deque[Item]
    failures: int = 0  # of the first item


class Crew:
    """Up to `concurrency` workers. An id that is backing off occupies none of them."""

    def __init__(
        self,
        reader: Reader,
        turn: Turn,
        retry: Retry,
        concurrency: int,
        parked: Mapping[str, Parked],
    ) -> None:
        self._reader = reader
        self._turn = turn
        self._retry = retry
        self._vacancies = concurrency
        self._parked = parked
        self._failed: dict[str, Parked] = {}
        self._waiting: deque[_Queue] = deque()
        self._nursery: trio.Nursery

    async def work_off(self, queues: Mapping[str, deque[Item]]) -> dict[str, Parked]:
        """Give the ids to park."""
        async with trio.open_nursery() as self._nursery:
            for id, items in queues.items():
                self._waiting.append(_Queue(id, items))
                self._hire()
        return self._failed

    def _hire(self) -> None:
        if self._vacancies:
            self._vacancies -= 1
            self._nursery.start_soon(self._work)

    @trio.lowlevel.disable_ki_protection
    async def _work(self) -> None:
        waiting, turn, seconds = self._waiting, self._turn, self._retry.time_limit
        while waiting:
            try:
                # Moving a deadline costs far less than a scope for each record.
                with trio.CancelScope() as limit:
                    while waiting and not limit.cancel_called:
                        queue = waiting.popleft()
                        limit.deadline = trio.current_time() + seconds
                        if (record := queue.items[0][1]) is not None:
                            await turn.handle(record)
                        else:
                            await trio.lowlevel.checkpoint()
                            if turn.forget is not None:
                                await turn.forget(queue.id)
                        queue.items.popleft()
                        if queue.items:
                            queue.failures = 0
                            waiting.appendleft(queue)
            except Exception as error:
                await trio.lowlevel.checkpoint_if_cancelled()
                self._fail(queue, error)
            else:
                if limit.cancelled_caught:
                    problem = f"it took more than its time limit of {seconds} s"
                    self._fail(queue, TimeoutError(problem))
        self._vacancies += 1

    def _fail(self, queue: _Queue, error: Exception) -> None:
        reader, retry, id = self._reader, self._retry, queue.id
        queue.failures += 1
        has_room = id in self._parked or len(self._parked) + len(self._failed) < retry.max_parked
        is_spent = queue.failures >= retry.attempts or isinstance(error, self._turn.hopeless)
        # The exception's text may hold a payload, so that is stored, and not logged.
        if reader.kernel.is_open:
            if not (is_spent and has_room):
                logger.warning("%s failed on %r with %s.", reader, id, type(error).__name__)
                self._nursery.start_soon(self._back_off, queue)
                return
            problem = "%s has parked %r after %s. List the consumers, then resume or skip it."
            logger.error(problem, reader, id, type(error).__name__)
        position, record = queue.items[0]
        version, now = 0 if record is None else record.version, reader.kernel.clock.now()
        receipts = tuple(self._turn.needed.get(id, ()))
        self._failed[id] = Parked(
            position, version, now, describe(error), erasure=record is None, receipts=receipts
        )

    async def _back_off(self, queue: _Queue) -> None:
        await trio.sleep(delay(self._retry, queue.failures))
        self._waiting.appendleft(queue)
        self._hire()
