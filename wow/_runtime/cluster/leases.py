"""Keeping this node's leases: renewing them, and telling each holder what it has.

The store decides who holds what, and refuses a commit under a lease that has gone. So nothing here
is needed to keep writes safe, only to keep them moving.
"""

import logging
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Final, Protocol

import trio

from ..._errors import WowError
from ..._stores.protocol import Peers, Role
from ..bell import Bell
from ..threads import Threads

if TYPE_CHECKING:
    from ..kernel import Kernel

logger = logging.getLogger("wow")

BEATS_IN_A_LEASE: Final = 5
_RETRY_SECONDS: Final = 0.02


class Holder(Protocol):
    def is_willing(self) -> bool: ...

    async def offer(self, held: Mapping[int, int], quota: int) -> None:
        """These are the epochs that the node now has, by partition. Release any past the quota."""


class Leases:
    def __init__(self, kernel: "Kernel", peers: Peers, threads: Threads) -> None:
        self._kernel = kernel
        self._peers = peers
        self._threads = threads
        self._seconds = kernel.options.lease
        self._calling = trio.Lock()
        self._released: set[int] = set()
        self._round = trio.Event()
        self.bell = Bell()
        self.holders: dict[Role, Holder] = {}
        self.taken: set[int] = set()  # the epochs that `take` gave, while they last
        self.safe_until = -math.inf  # No other node can have any of these leases before then.

    async def run(self, afterwards: Callable[[], Awaitable[None]]) -> None:
        while True:
            this_round, self._round = self._round, trio.Event()
            start = trio.current_time()
            try:
                await self._renew()
                await afterwards()
            except WowError as error:
                logger.error("This node's leases could not be renewed: %s", error)
            finally:
                this_round.set()
            await self.bell.wait(start + self._seconds / BEATS_IN_A_LEASE)

    async def next_round(self) -> None:
        self.bell.ring()
        await self._round.wait()

    def release(self, epochs: Iterable[int]) -> None:
        if new := set(epochs) - self._released:
            self._released |= new
            self.taken -= new
            self.bell.ring()

    async def take(
        self, role: Role, partitions: Collection[int], leases: float
    ) -> list[int] | None:
        deadline, pause = trio.current_time() + leases * self._seconds, _RETRY_SECONDS
        take = partial(self._peers.take, self._seconds, role, partitions)
        while True:
            async with self._calling:
                if (epochs := await self._threads.run(take)) is not None:
                    self.taken.update(epochs)
                    return epochs
            if trio.current_time() >= deadline:
                return None
            await trio.sleep(pause)
            pause = min(1.5 * pause, self._seconds / BEATS_IN_A_LEASE)

    async def _renew(self) -> None:
        kernel = self._kernel
        async with self._calling:
            start, released = trio.current_time(), set(self._released)
            wanted = [
                (role, kernel.options.partitions)
                for role, holder in self.holders.items()
                if holder.is_willing() and kernel.committer.failure is None
            ]
            renew = partial(self._peers.renew, self._seconds, wanted, released)
            renewal = await self._threads.run(renew)
            self._released -= released
            self.taken &= {it for epochs in renewal.held.values() for it in epochs.values()}
            spoken_for = set(self.taken)
        # Read after the leases were taken, so it has whatever their last holders had deployed.
        await kernel.catalog.refresh()
        for role in dict.fromkeys([*self.holders, *renewal.held]):
            held = {
                partition: epoch
                for partition, epoch in renewal.held.get(role, {}).items()
                if epoch not in spoken_for and epoch not in self._released
            }
            if role in self.holders:
                await self.holders[role].offer(held, renewal.quotas.get(role, 0))
            else:
                self.release(held.values())
        self.safe_until = start + self._seconds
