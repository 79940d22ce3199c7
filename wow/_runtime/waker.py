"""The waker sleeps until the earliest stored time, and then nudges the ids that are due.

The times are rows, so timers cost no memory and no task, and they fire for passivated ids too.
For each program the waker keeps just one key, below which no row is waiting for a nudge.
"""

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Final

import trio

from .._errors import StoreError
from .._model.ledger import AT_ONCE
from .bell import Bell
from .layout import due_id, due_key, due_time
from .letter import Letter

if TYPE_CHECKING:
    from .deployment import Deployment
    from .kernel import Kernel

_PAGE: Final = 512
_PAGE_PATIENCE_SECONDS: Final = 0.25


class Waker:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel
        self._earliest: dict[Deployment, bytes] = {}
        self._bell = Bell()

    def arm(self, deployment: "Deployment", key: bytes = due_key(AT_ONCE)) -> None:
        earliest = self._earliest.get(deployment)
        if earliest is None or key < earliest:
            self._earliest[deployment] = key
            self._bell.ring()

    async def run(self) -> None:
        clock = self._kernel.clock
        while self._kernel.is_open:
            stop = due_key(clock.now() + timedelta(microseconds=1))
            for deployment in [it for it, key in self._earliest.items() if key < stop]:
                try:
                    await self._wake(deployment, self._earliest.pop(deployment), stop)
                except StoreError as error:
                    deployment.retry_later(f"{deployment.program.name}'s timers", error)
            earliest = min(self._earliest.values(), default=None)
            await self._bell.wait(clock.deadline(due_time(earliest)) if earliest else math.inf)

    async def _wake(self, deployment: "Deployment", start: bytes, stop: bytes) -> None:
        storage, space = self._kernel.storage, deployment.spaces.due
        rows = await storage.read(storage.store.scan, space, start, stop, _PAGE)
        if rows:
            ids = filter(deployment.owns, (due_id(key) for key, _ in rows))
            letters = [deployment.nudge(id) for id in ids]
            self.arm(deployment, rows[-1][0] + b"\0")
            if len(rows) == _PAGE:
                await pace(self._kernel, letters)
        else:
            for key, _ in await storage.read(storage.store.scan, space, stop, None, 1):
                self.arm(deployment, key)


async def pace(kernel: "Kernel", letters: Sequence[Letter]) -> None:
    """Wait for a page of nudges before the next: for a slow disk, but not for a stuck lane."""
    with trio.move_on_after(_PAGE_PATIENCE_SECONDS):
        for letter in letters:
            await letter.watch()
        return
    await kernel.committer.flush()
