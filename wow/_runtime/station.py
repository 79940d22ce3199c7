"""A line of lanes, and the one task that serves it. Steppers and warmers are stations."""

from abc import ABC, abstractmethod
from collections import deque
from typing import TYPE_CHECKING

import trio

from .bell import Bell

if TYPE_CHECKING:
    from .deployment import Deployment
    from .lane import Lane


class Station(ABC):
    def __init__(self, deployment: "Deployment") -> None:
        self._deployment = deployment
        self._line: deque[Lane] = deque()
        self._bell = Bell()
        self._is_idle, self._has_task = True, False

    def add(self, lane: "Lane") -> None:
        self._line.append(lane)
        if self._is_idle:
            self._is_idle = False
            if self._has_task:
                self._bell.ring()
            else:
                self._has_task = True
                self._deployment.spawn(self._run, name=f"wow {type(self).__name__.lower()}")

    @abstractmethod
    async def _serve(self) -> None:
        """Serve some lanes from the head of the line. Each stays in it until it is passed on."""

    @trio.lowlevel.enable_ki_protection
    async def _run(self) -> None:
        line = self._line
        try:
            while True:
                self._is_idle = not line
                await (trio.lowlevel.checkpoint if line else self._bell.wait)()
                await self._serve()
        finally:
            self._is_idle, self._has_task = True, False
            while line:
                line.popleft().abandon()
