"""The one task in which a program's loaded lanes take their turns.

Stepping many letters in a row is a fifth faster than stepping each in its sender's task, because
the processor then runs the same code again and again. A lane that has to await something leaves for
a task of its own, so it holds up no other.
"""

from collections import deque
from typing import TYPE_CHECKING, Final

import trio

from .bell import Bell

if TYPE_CHECKING:
    from .deployment import Deployment
    from .lane import Lane

_STEPS_BETWEEN_CHECKPOINTS: Final = 256


class Stepper:
    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._ready: deque[Lane] = deque()
        self._bell = Bell()
        self._has_task = False

    def add(self, lane: "Lane") -> None:
        if not self._ready:
            self._bell.ring()
            if not self._has_task:
                self._has_task = True
                self._deployment.spawn(self._run, name="wow stepper")
        self._ready.append(lane)

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        ready = self._ready
        try:
            while True:
                await (trio.lowlevel.checkpoint if ready else self._bell.wait)()
                steps = 0
                while ready and steps < _STEPS_BETWEEN_CHECKPOINTS:
                    steps += ready[0].take_turn()
                    ready.popleft().go_on()
        finally:
            self._has_task = False
            while ready:
                ready.popleft().abandon()
