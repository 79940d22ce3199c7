"""Which ids are active, and the passivator that decides when they stop being so."""

import math
from collections import OrderedDict
from typing import TYPE_CHECKING

import trio

from .._errors import InvalidValueError
from .bell import Bell
from .cache import Memory, StateCache
from .lane import Lane

if TYPE_CHECKING:
    from .deployment import Deployment
    from .kernel import Kernel


class Activations:
    def __init__(self, kernel: "Kernel") -> None:
        self._kernel = kernel
        self._capacity = kernel.options.capacity
        self._bell = Bell()
        self._passivator_sleeps = False
        self.cache = StateCache(kernel.options.cache_bytes, kernel.options.cache_count)
        self.idle: OrderedDict[Lane, float] = OrderedDict()  # since when, longest first
        self.count = 0
        self.passivated = 0

    def activate(self, deployment: "Deployment", id: str) -> Lane:
        """The caller must post a letter to the new lane at once."""
        cluster = self._kernel.cluster
        if (lease := cluster.lease_of(deployment, id)) is None:
            return deployment.lanes.setdefault(id, cluster.remote_lane(deployment, id))
        deployment.cold_reads.pop(id, None)
        lane = deployment.lanes[id] = Lane(deployment, id, lease)
        if (memory := self.cache.take((deployment.number, id))) is not None:
            lane.begin_with(memory)
        self.count += 1
        self._make_room()
        return lane

    def remove(self, lane: Lane) -> None:
        del lane.deployment.lanes[lane.id]
        self.count -= 1

    def rest(self, lane: Lane, now: float) -> None:
        self.idle[lane] = now
        if self._passivator_sleeps:
            self._passivator_sleeps = False
            self._bell.ring()
        if self.count > self._capacity:
            self._make_room()

    def remember(self, deployment: "Deployment", id: str, memory: Memory) -> None:
        if not memory.standing.version:
            return
        try:
            memory.estimate_size(len(deployment.program.states.encode(memory.standing.state)))
        except InvalidValueError:
            return  # Its size is unknown, so it would make the cache's bound a guess.
        self.cache.put((deployment.number, id), memory)

    async def run_passivator(self) -> None:
        patience = self._kernel.options.passivate
        while True:
            self._passivator_sleeps = not self.idle
            await self._bell.wait(next(iter(self.idle.values()), math.inf) + patience)
            self.passivate_idle(trio.current_time(), patience, limit=256)

    def passivate_idle(self, now: float, patience: float, limit: int) -> None:
        for _ in range(limit):
            if not self.idle or next(iter(self.idle.values())) + patience > now:
                return
            self._passivate_oldest()

    def _make_room(self) -> None:
        while self.count > self._capacity and self.idle:
            self._passivate_oldest()

    def _passivate_oldest(self) -> None:
        lane, _ = self.idle.popitem(last=False)
        kernel, memory = self._kernel, lane.memory
        if memory is not None:
            due = memory.standing.ledger.due
            if due is not None and due <= kernel.clock.now() and kernel.is_open:
                lane.deployment.nudge(lane.id)
                return
            self.remember(lane.deployment, lane.id, memory)
        self.remove(lane)
        self.passivated += 1
