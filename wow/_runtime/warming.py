"""Loading the lanes that have just been activated, many with one read and in one task.

Most ids load from their first read. A lane with a longer replay, or whose batch fails, falls back
on its own task and loads alone, so that one id's damage fails no other.
"""

from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Final

import trio

from .._errors import WowError
from . import loading

if TYPE_CHECKING:
    from .deployment import Deployment
    from .lane import Lane

_LANES_IN_A_BATCH: Final = 128
_EVENTS_IN_A_TURN: Final = 2048


class Warmer:
    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._cold: deque[Lane] = deque()
        self._has_task = False

    def add(self, lane: "Lane") -> None:
        if not self._has_task:
            self._has_task = True
            self._deployment.spawn(self._run, name="wow warmer")
        self._cold.append(lane)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        try:
            while self._cold:
                await self._warm_batch()
        finally:
            while self._cold:
                self._cold.popleft().abandon()
            self._has_task = False

    async def _warm_batch(self) -> None:
        kernel, cold = self._deployment.kernel, self._cold
        wanted = [cold[n].first_read() for n in range(min(len(cold), _LANES_IN_A_BATCH))]
        try:
            await kernel.storage.loader.run(partial(kernel.fetch_all, [it for _, it in wanted]))
        except WowError as error:
            if len(wanted) == 1:
                cold[0].fail_read(error)
            for _ in wanted:
                cold.popleft().go_on()
            return
        events = 0
        for letters, fetch in wanted:
            if events >= _EVENTS_IN_A_TURN:
                events = 0
                await trio.lowlevel.checkpoint()
            events += len(fetch.stream.bodies)
            try:
                memory = loading.restore(fetch)
            except WowError:
                memory = None
            if memory is not None and memory.standing.version >= fetch.stream.length:
                cold[0].begin_with(memory, letters, fetch.receipts)
            cold.popleft().go_on()
