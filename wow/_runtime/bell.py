"""How a background task is told that it has something to do."""

import math

import trio
from trio.lowlevel import Abort, RaiseCancelT, Task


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
            trio.lowlevel.reschedule(waiter)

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
