"""Leases for what is not a lane: consumers, sweeps and locks."""

import math
from collections.abc import Callable, Collection, Mapping

from ..._stores.protocol import Role
from .leases import Leases
from .solo import Share


class EvenShare(Share):
    """It keeps what it is working on until `accept`, so a planned handover repeats nothing."""

    def __init__(
        self, leases: Leases, role: Role, is_current: Callable[[], bool], wake: Callable[[], None]
    ) -> None:
        self._leases = leases
        self._role = role
        self._is_current = is_current
        self._wake = wake
        self._held: dict[int, int] = {}
        self._quota = 0
        self._in_use: dict[int, int] = {}
        self.has_changed = True
        leases.holders[role] = self

    def is_willing(self) -> bool:
        return self._is_current()

    async def offer(self, held: Mapping[int, int], quota: int) -> None:
        self._held, self._quota = dict(held), quota if self._is_current() else 0
        if self._held != self._in_use or len(held) > self._quota:
            self.has_changed = True
            self._wake()

    async def accept(self) -> frozenset[int]:
        leases = sorted(self._held.items())
        self._leases.release(epoch for _, epoch in leases[self._quota :])
        self._held = self._in_use = dict(leases[: self._quota])
        # A node that is taken for dead loses all of its leases at once, so any one tells for all.
        self.lease = next(iter(self._in_use.values()), -1)
        self.has_changed = False
        return frozenset(self._in_use)

    def close(self) -> None:
        del self._leases.holders[self._role]
        self._leases.bell.ring()


class ExactShare(Share):
    def __init__(
        self, leases: Leases, role: Role, partitions: Collection[int], epochs: list[int]
    ) -> None:
        self._leases = leases
        self._role = role
        self._partitions = partitions
        self._epochs = epochs
        self.lease = epochs[0]

    @property
    def has_changed(self) -> bool:  # type: ignore[override]
        return self.lease not in self._leases.taken

    async def accept(self) -> None:
        epochs = await self._leases.take(self._role, self._partitions, math.inf)
        assert epochs is not None
        self._epochs, self.lease = epochs, epochs[0]

    def close(self) -> None:
        self._leases.release(self._epochs)
