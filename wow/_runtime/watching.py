"""Following one id as it changes.

A watch keeps no queue. It asks for the current standing when its reader wants the next, so a slow
reader sees the latest and holds nobody up. It is registered only while it waits, so it needs no
cleaning up.
"""

from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import trio

from .._model.faults import not_found
from .._model.ledger import Standing

if TYPE_CHECKING:
    from .deployment import Deployment

S = TypeVar("S", covariant=True)


class Watchers:
    """The watches that are waiting, by id."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[trio.Event]] = {}

    def wake(self, id: str) -> None:
        for changed in self.waiting.get(id, ()):
            changed.set()

    def wake_all(self) -> None:
        for id in self.waiting:
            self.wake(id)


class StandingWatch:
    def __init__(self, deployment: "Deployment", id: str) -> None:
        self.deployment = deployment
        self.id = deployment.check_id(id)
        self._last: Standing | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Standing:
        waiting = self.deployment.watchers.waiting
        while True:
            changed = trio.Event()
            waiting.setdefault(self.id, []).append(changed)
            try:
                now, last = await self.deployment.standing(self.id), self._last
                if last is None or (now.version, now.state) != (last.version, last.state):
                    self._last = now
                    return now
                await changed.wait()
            finally:
                waiting[self.id].remove(changed)
                if not waiting[self.id]:
                    del waiting[self.id]


class StateWatch(Generic[S]):
    def __init__(self, standings: StandingWatch) -> None:
        self._standings = standings
        self._seen: list[Any] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> S:
        while True:
            standing = await anext(self._standings)
            if not standing.version and self._seen:
                raise not_found(self._standings.deployment.program, self._standings.id)
            if standing.version and self._seen != [standing.state]:
                self._seen = [standing.state]
                state: S = standing.state
                return state
