"""How a sleeping task is told that it has something to do."""

import math
from collections.abc import AsyncGenerator, Generator
from typing import Final, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, Task

T = TypeVar("T")


class _Woken(outcome.Outcome[None]):
    """`outcome.Value(None)`, but reusable: making and unwrapping one costs a microsecond."""

    def unwrap(self) -> None:
        return None

    def send(self, gen: Generator[T, None, object]) -> T:
        return gen.send(None)

    async def asend(self, agen: AsyncGenerator[T, None]) -> T:
        return await agen.asend(None)


WOKEN: Final = _Woken()


class Bell:
    """An event for one waiter that resets itself. A ring with nobody waiting is kept."""

    __slots__ = ("_rung", "_waiter")

    def __init__(self) -> None:
        self._rung = False
        self._waiter: Task | None = None

    def ring(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is None:
            self._rung = True
        else:
            trio.lowlevel.reschedule(waiter, WOKEN)

    async def wait(self, deadline: float = math.inf) -> None:
        if self._rung:
            self._rung = False
            await trio.lowlevel.checkpoint()
        elif deadline == math.inf:
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        else:
            with trio.move_on_at(deadline):
                await self.wait()

    def _abort(self, _: RaiseCancelT) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED
